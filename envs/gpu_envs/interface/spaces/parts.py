"""Where the entries of a Dict or Tuple are in the one vector that stands for it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gymnasium import spaces

from ...errors import EnvError

Space = spaces.Space[Any]
Path = tuple[Any, ...]


@dataclass(frozen=True)
class Part:
    """An entry that is no Dict or Tuple itself. In an observation, a Box is in C order and a choice is one-hot."""

    path: Path
    """The keys and positions that lead to it."""
    space: Space
    columns: slice

    @property
    def name(self) -> str:
        return "/".join(map(str, self.path))

    def pick(self, nested: Any) -> Any:
        """Its value in one that has the form of the whole space."""
        for key in self.path:
            try:
                nested = nested[key]
            except (KeyError, IndexError, TypeError):
                raise EnvError(f"The observation has no entry {self.name!r}, which its space declares.") from None
        return nested


def children(space: Space) -> list[tuple[Any, Space]]:
    """The keys and subspaces of a Dict or Tuple."""
    if isinstance(space, spaces.Dict):
        return list(space.spaces.items())
    return list(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else []


def leaves(space: Space, path: Path = ()) -> Iterator[tuple[Path, Space]]:
    """In the order of `gymnasium.spaces.flatten`."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield path, space
    for key, child in children(space):
        yield from leaves(child, (*path, key))


def lay_out(entries: Mapping[Path, Space], width: Any = spaces.flatdim) -> tuple[Part, ...]:
    """End to end, each in `width(space)` columns."""
    parts: list[Part] = []
    for path, space in entries.items():
        start = parts[-1].columns.stop if parts else 0
        parts.append(Part(path, space, slice(start, start + int(width(space)))))
    return tuple(parts)


def nest(space: Space, values: Iterator[Any]) -> Any:
    """The values of its leaves, in the form of the space."""
    if isinstance(space, spaces.Dict):
        return {key: nest(child, values) for key, child in children(space)}
    return tuple(nest(child, values) for child in space.spaces) if isinstance(space, spaces.Tuple) else next(values)


def flat_space(entries: Mapping[Path, Space]) -> spaces.Box:
    box = spaces.flatten_space(spaces.Tuple(entries.values()))
    assert isinstance(box, spaces.Box)
    return box


def require_fixed_size(space: Space) -> None:
    plain = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    for leaf in [leaf for _, leaf in leaves(space)] or [space]:
        if not isinstance(leaf, plain):
            raise EnvError(
                f"Observations of {type(leaf).__module__}.{type(leaf).__name__} are not supported. Wrap the simulator "
                "to use Gymnasium's Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them."
            )
