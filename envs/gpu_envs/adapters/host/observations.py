"""Observations of Gymnasium's spaces as fixed-size arrays that tensors can hold."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from ...errors import EnvError
from ...interface.reading import Reading
from ...interface.spaces.parts import Part, Space, children, flat_space, lay_out, require_fixed_size

# torch has few operations on these, and int64 holds their every value.
WIDENED = {"uint16": np.int64, "uint32": np.int64}
STORED = {"bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"}


class Observations:
    """A Box keeps its shape and dtype. Anything else becomes the vector that `gymnasium.spaces.flatten` gives.

    The entries that `reading` finds privileged are left out of that vector, and `state` gives them.
    """

    def __init__(self, original: Space, reading: Reading) -> None:
        require_fixed_size(original)
        shown, self.privileged = reading.split(original)
        box = original if isinstance(original, spaces.Box) else flat_space(shown)
        assert box.dtype is not None
        if wider := WIDENED.get(box.dtype.name):
            box = spaces.Box(box.low.astype(wider), box.high.astype(wider), dtype=wider)
        elif str(box.dtype) not in STORED:
            raise EnvError(f"Tensors cannot hold observations of {box.dtype}: declare another dtype in {original}.")
        self.original, self.space, self._shown = original, box, lay_out(shown)
        self.parts = self._shown if children(original) else ()
        self._usual = (box.shape, box.dtype) if isinstance(original, spaces.Box) else None

    def one(self, obs: Any) -> np.ndarray:
        """A new array, whatever the simulator does with its own afterwards."""
        if type(obs) is np.ndarray and (obs.shape, obs.dtype) == self._usual:
            return obs.copy()
        return self._convert(obs, ())

    def many(self, obs: Any, count: int) -> np.ndarray:
        """The same for a vector environment's batch."""
        return self._convert(obs, (count,))

    def state(self, obs: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        return flatten(self.privileged, obs, batch, np.float32)

    def _convert(self, obs: Any, batch: tuple[int, ...]) -> np.ndarray:
        if not isinstance(self.original, spaces.Box):
            return flatten(self._shown, obs, batch, self.space.dtype)
        given, shape = np.asarray(obs), (*batch, *self.space.shape)
        if given.shape != shape:
            raise EnvError(f"The simulator gave an observation of shape {given.shape}, but its space says {shape}.")
        return cast(given, self.space.dtype, "")


def flatten(layout: Sequence[Part], obs: Any, batch: tuple[int, ...], dtype: Any) -> np.ndarray:
    flat = np.zeros((*batch, layout[-1].columns.stop if layout else 0), dtype)
    for part in layout:
        space, given = part.space, part.pick(obs)
        is_one_choice = isinstance(space, spaces.Discrete) and isinstance(given, int | np.integer) and not batch
        if is_one_choice and 0 <= (index := int(given) - int(space.start)) < space.n:  # type: ignore[attr-defined]
            flat[part.columns.start + index] = 1  # the general way takes longer than a small simulator's step
            continue
        given, place = np.asarray(given), f" in {part.name!r}" if part.path else ""
        shape = (*batch, *(space.shape or ()))
        if given.shape != shape and not leaves_no_doubt(given, batch, space.shape or ()):
            raise EnvError(f"The simulator gave the shape {given.shape}{place}, but its space says {shape}.")
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            given = cast(given, np.int64, place).reshape(shape)
            counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)
            choices = (given - np.int64(space.start)).reshape(*batch, -1)
            if np.any(choices < 0) or np.any(choices >= counts):  # it would light some other, valid column
                raise EnvError(f"The simulator gave the observation {given}, which is outside its space, {space}.")
            np.put_along_axis(flat, part.columns.start + choices + counts.cumsum() - counts, 1, axis=-1)
        else:
            flat[..., part.columns] = cast(given, space.dtype, place).reshape(*batch, -1)
    return flat


def leaves_no_doubt(given: np.ndarray, batch: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """It is flat already, or differs only by axes of size 1."""
    squeezed = tuple(size for size in (*batch, *shape) if size != 1)
    return given.shape == (*batch, np.prod(shape)) or given.squeeze().shape == squeezed


def cast(given: np.ndarray, dtype: Any, place: str) -> np.ndarray:
    copy = given.astype(dtype)
    if copy.dtype != given.dtype and copy.dtype.kind != "f" and not np.array_equal(copy, given):
        raise EnvError(
            f"The simulator gave values{place} that {copy.dtype} cannot hold: correct its observation space."
        )
    return copy


def row(space: Space, batch: Any, index: int) -> Any:
    if not (below := children(space)):
        return batch[index]
    values = {key: row(child, batch[key], index) for key, child in below}
    return values if isinstance(space, spaces.Dict) else tuple(values.values())
