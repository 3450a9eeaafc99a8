"""Energy grids: the Müller–Brown surface, a user's file, and the exact barrier by graph search."""

import heapq
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...errors import EnvError

AXES = "xyz"
# Columns: A, a, b, c, and the centre's x and y.
MULLER_BROWN = [
    (-200, -1, 0, -10, 1, 0),
    (-100, -1, 0, -10, 0, 0.5),
    (-170, -6.5, 11, -6.5, -0.5, 1.5),
    (15, 0.7, 0.6, 0.7, -1, 1),
]
MULLER_BROWN_GRID = np.linspace(-1.5, 1.0, 41), np.linspace(-0.375, 2.0, 39)
MULLER_BROWN_ENDS = (15, 29), (34, 6)  # the cells nearest to its two deepest minima


def muller_brown(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    terms = [
        depth * np.exp(a * (x - x0) ** 2 + b * (x - x0) * (y - y0) + c * (y - y0) ** 2)
        for depth, a, b, c, x0, y0 in MULLER_BROWN
    ]
    return np.sum(terms, axis=0)


def load_landscape(path: object) -> np.ndarray:
    """A 2-D or 3-D grid of finite float64 energies. None gives the Müller–Brown surface."""
    if path is None:
        return muller_brown(*np.meshgrid(*MULLER_BROWN_GRID, indexing="ij"))
    if not isinstance(path, str | Path):
        raise EnvError(f"landscape must be the name of a .npy file, not a {type(path).__name__}.")
    try:
        with Path(path).expanduser().open("rb") as file:
            grid = np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise EnvError(f"Cannot read the landscape {path}: {error.strerror}.") from None
    except (ValueError, EOFError) as error:
        with Path(path).expanduser().open("rb") as file:
            pickled = file.read(1) == b"\x80" or "pickle" in str(error)
        cause = "is pickled, and opening a pickle can run code" if pickled else f"is no whole .npy file ({error})"
        raise EnvError(f"The landscape {path} {cause}. Write it with numpy.save(file, grid.astype(float)).") from None
    if grid.ndim not in (2, 3) or grid.size < 2:
        raise EnvError(
            f"The landscape {path} has rank {grid.ndim} and shape {grid.shape}: it must be a 2-D or 3-D grid."
        )
    if grid.dtype.kind not in "fiu":
        raise EnvError(f"The landscape {path} must hold real numbers, not {grid.dtype}.")
    for name, bad in (("NaN", np.isnan(grid)), ("infinite", np.isinf(grid))):
        if bad.any():
            first = ",".join(map(str, np.argwhere(bad)[0]))
            raise EnvError(
                f"The landscape {path} has {name} cells: {bad.sum():,}, the first at {first}. "
                "Give forbidden cells a high finite energy."
            )
    return np.ascontiguousarray(grid, dtype=np.float64)


def cell_on(grid: np.ndarray, name: str, value: object) -> tuple[int, ...]:
    if not isinstance(value, Sequence) or len(value) != grid.ndim or any(type(index) is not int for index in value):
        example = ",".join(["0"] * grid.ndim)
        raise EnvError(f"{name} must be a cell's {grid.ndim} indices, as in {name}={example}, not {value!r}.")
    if not all(0 <= index < size for index, size in zip(value, grid.shape, strict=True)):
        last = ",".join(str(size - 1) for size in grid.shape)
        raise EnvError(f"{name}={','.join(map(str, value))} is off the grid, whose cells count from 0 up to {last}.")
    return tuple(value)


def periodic_axes(grid: np.ndarray, value: object) -> tuple[bool, ...]:
    """Whether each axis wraps, from "x,y" or a list of names."""
    names = value.lower().replace(",", " ").split() if isinstance(value, str) else [] if value is None else value
    axes = list(AXES[: grid.ndim])
    if not isinstance(names, Sequence) or any(name not in axes for name in names):
        raise EnvError(f"periodic must name axes out of {','.join(axes)}, as in periodic=x,y, not {value!r}.")
    return tuple(axis in names for axis in axes)


def exact_barrier(grid: np.ndarray, start: tuple[int, ...], goal: tuple[int, ...], periodic: Sequence[bool]) -> float:
    """Flood the grid from the start, always at the lowest shore, until the water reaches the goal."""
    shore, seen, level = [(grid[start], start)], {start}, -math.inf
    while True:
        energy, cell = heapq.heappop(shore)
        level = max(level, energy)
        if cell == goal:
            return float(level - grid[start])
        for axis, size in enumerate(grid.shape):
            for index in (cell[axis] - 1, cell[axis] + 1):
                neighbour = (*cell[:axis], index % size, *cell[axis + 1 :])
                if (periodic[axis] or 0 <= index < size) and neighbour not in seen:
                    seen.add(neighbour)
                    heapq.heappush(shore, (grid[neighbour], neighbour))
