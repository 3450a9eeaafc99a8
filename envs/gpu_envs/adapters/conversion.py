"""Gymnasium's spaces as fixed-size arrays that tensors can hold, and back."""

from typing import Any

import numpy as np
from gymnasium import spaces

from ..errors import EnvError
from ..interface.parts import lay_out, leaves

Space = spaces.Space[Any]
# torch has few operations on these, and int64 holds their every value.
WIDENED = {"uint16": np.int64, "uint32": np.int64}
STORED = {"bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"}


class Observations:
    """A Box keeps its shape and dtype. Anything else becomes the vector that `gymnasium.spaces.flatten` gives."""

    def __init__(self, original: Space) -> None:
        require_fixed_size(original)
        box = original if isinstance(original, spaces.Box) else spaces.flatten_space(original)
        assert isinstance(box, spaces.Box) and box.dtype is not None
        if wider := WIDENED.get(box.dtype.name):
            box = spaces.Box(box.low.astype(wider), box.high.astype(wider), dtype=wider)
        elif box.dtype.name not in STORED:
            raise EnvError(f"Tensors cannot hold observations of {box.dtype}: declare another dtype in {original}.")
        self.original, self.space = original, box
        self.parts = lay_out(dict(leaves(original))) if parts(original) else ()

    def one(self, obs: Any) -> np.ndarray:
        """A new array, whatever the simulator does with its own afterwards."""
        if isinstance(self.original, spaces.Box):
            return self._copy(obs, self.space.shape)
        require_valid_choices(self.original, obs)
        return self._copy(spaces.flatten(self.original, obs), self.space.shape)

    def many(self, obs: Any, count: int) -> np.ndarray:
        """The same for a vector environment's batch."""
        if isinstance(self.original, spaces.Box):
            return self._copy(obs, (count, *self.space.shape))
        return np.stack([self.one(row(self.original, obs, index)) for index in range(count)])

    def _copy(self, obs: Any, shape: tuple[int, ...]) -> np.ndarray:
        given = np.asarray(obs)
        if given.shape != shape:
            raise EnvError(f"The simulator gave an observation of shape {given.shape}, but its space says {shape}.")
        copy = given.astype(self.space.dtype)
        if copy.dtype != given.dtype and copy.dtype.kind != "f" and not np.array_equal(copy, given):
            raise EnvError(f"The simulator gave values that {copy.dtype} cannot hold: correct its observation space.")
        return copy


def parts(space: Space) -> list[tuple[Any, Space]]:
    """The keys and subspaces of a Dict or Tuple."""
    if isinstance(space, spaces.Dict):
        return list(space.spaces.items())
    return list(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else []


def row(space: Space, batch: Any, index: int) -> Any:
    if not (children := parts(space)):
        return batch[index]
    values = {key: row(child, batch[key], index) for key, child in children}
    return values if isinstance(space, spaces.Dict) else tuple(values.values())


def require_fixed_size(space: Space) -> None:
    plain = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    if not isinstance(space, plain) and not parts(space):
        raise EnvError(
            f"Observations of {type(space).__module__}.{type(space).__name__} are not supported. Wrap the simulator to "
            "use Gymnasium's Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them."
        )
    for _, child in parts(space):
        require_fixed_size(child)


def require_valid_choices(space: Space, obs: Any) -> None:
    """One-hot encoding would turn a value out of range into some other, valid one."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        choice = np.asarray(obs) - space.start
        if np.any(choice < 0) or np.any(choice >= (space.n if isinstance(space, spaces.Discrete) else space.nvec)):
            raise EnvError(f"The simulator gave the observation {obs}, which is outside its space, {space}.")
    for key, child in parts(space):
        require_valid_choices(child, obs[key])


def action_space_for(original: Space) -> Space:
    """The space that scripts see. An array of it, cast to the original's dtype, is an action of the original."""
    if isinstance(original, spaces.MultiBinary):
        return spaces.MultiDiscrete(np.full(original.shape, 2))
    if isinstance(original, spaces.Discrete | spaces.MultiDiscrete):
        return original
    if isinstance(original, spaces.Box) and str(original.dtype) in ("float16", "float32", "float64"):
        return original
    raise EnvError(
        f"Actions of {original} are not supported. Wrap the simulator to take Gymnasium's Discrete, MultiDiscrete, "
        "MultiBinary or a Box of floats."
    )
