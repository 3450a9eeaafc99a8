"""Any action space as one of the three that scripts take: Discrete, MultiDiscrete, or a Box of floats."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from ...errors import EnvError
from .parts import Space, children, lay_out, leaves, nest

MOST_CHOICES = 256  # a whole number with more values than this is a rounded float
LARGEST_WHOLE = 2.0**53  # float64 holds every whole number up to here
WITHOUT_MASKS = "To train without masks, add --env-kwargs action_masks=False."


class Choices(NamedTuple):
    """How many values each entry has, and the first of them. Both have the shape of the space."""

    counts: np.ndarray
    starts: np.ndarray


def choices_of(space: Any) -> Choices | None:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return Choices(np.array(counts, np.int64), np.array(space.start, np.int64))
    if isinstance(space, spaces.MultiBinary):
        return Choices(np.full(space.shape, 2), np.zeros(space.shape, np.int64))
    counts = space.high.astype(np.float64) - space.low.astype(np.float64) + 1
    if space.dtype.kind == "f" or counts.max() > MOST_CHOICES:
        return None
    return Choices(np.array(counts, np.int64), np.array(space.low, np.int64))


def columns_of(counts: np.ndarray) -> np.ndarray:
    """[entries, most choices]: where each choice is when all stand end to end. Padding repeats an entry's first."""
    counts, choice = counts.reshape(-1, 1), np.arange(counts.max())
    return counts.cumsum(0) - counts + choice * (choice < counts)


def require_supported(space: Space) -> None:
    plain = spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary | spaces.Box
    found = [leaf for _, leaf in leaves(space)]
    if not found or not all(isinstance(leaf, plain) and spaces.flatdim(leaf) for leaf in found):
        raise EnvError(
            f"Actions of {space} are not supported. Wrap the simulator to take Gymnasium's Box, Discrete, "
            "MultiDiscrete or MultiBinary, or a Dict or Tuple of them."
        )


class ActionLayout:
    """`space` is what scripts see. Calling it turns a batch of those actions into the original space's.

    If every entry is a choice, so is `space`. Otherwise, or with `as_numbers`, `space` is a Box, in which a choice has
    a score for each of its values and the highest wins. With a `device`, it takes tensors in place of NumPy's arrays.
    """

    def __init__(self, original: Space, as_numbers: bool = False, device: torch.device | None = None) -> None:
        require_supported(original)
        self.original, self.device, entries = original, device, dict(leaves(original))
        choices = [choices_of(space) for space in entries.values()]
        self.discrete = all(choices) and not as_numbers
        self.parts = lay_out(entries, self._width)
        if self.discrete:
            counts, starts = (np.concatenate(each, None) for each in zip(*filter(None, choices), strict=True))
            self.space: Any = self._choice_space(counts, starts)
            self.mask_shape: tuple[int, ...] = (*tuple(self.space.shape or ()), int(counts.max()))
            self.mask_size, self.mask_columns = int(counts.sum()), columns_of(counts).reshape(self.mask_shape)
            self.all_allowed = (np.arange(counts.max()) < counts[:, None]).reshape(self.mask_shape)
        else:
            self.space = self._number_space()
        self.unchanged = self.space is original
        self.changed_parts = () if self.unchanged else self.parts
        self._constants = [self._constants_of(part.space) for part in self.parts]

    def __call__(self, actions: Any) -> Any:
        """From [batch, *space.shape]. The original's arrays, however nested, each get that batch axis."""
        if self.unchanged:
            return self._cast(actions, self.original.dtype)
        return nest(self.original, self._values(actions.reshape(len(actions), -1)))

    def one(self, action: np.ndarray) -> Any:
        """For a single simulator, which gets a Discrete action as an int."""
        if self.unchanged:
            return int(action) if isinstance(self.space, spaces.Discrete) else action.astype(self.space.dtype)
        pairs = zip(self.parts, self._values(action.reshape(1, -1)), strict=True)
        return nest(self.original, (int(x[0]) if isinstance(p.space, spaces.Discrete) else x[0, ...] for p, x in pairs))

    def mask(self, given: Any) -> np.ndarray:
        """A simulator's mask as [*space.shape, most choices]. It has that shape, or all choices end to end."""
        if not self.discrete:
            raise EnvError(f"An action mask cannot be honoured for {self.original}, which has numbers. {WITHOUT_MASKS}")
        if given is None:
            return self.all_allowed.copy()
        flat = end_to_end(given, self.original)
        if flat.size == self.mask_size:
            return flat.reshape(self.mask_shape) if flat.size == self.all_allowed.size else self._padded(flat)
        if flat.size == self.all_allowed.size:
            return flat.reshape(self.mask_shape) & self.all_allowed
        raise EnvError(
            f"Every action_mask must have {self.mask_size} entries, one for each choice of {self.original}, and this "
            f"has {flat.size}. {WITHOUT_MASKS}"
        )

    def _padded(self, flat: np.ndarray) -> np.ndarray:
        return flat[self.mask_columns] & self.all_allowed

    def _width(self, space: Any) -> int:
        choices = choices_of(space)
        return int(choices.counts.sum() if choices and not self.discrete else np.prod(space.shape))

    def _choice_space(self, counts: np.ndarray, starts: np.ndarray) -> Space:
        original = self.original
        if isinstance(original, spaces.Discrete | spaces.MultiDiscrete):
            return original
        # A batched simulator's own callers send it actions in the shape that it has declared.
        keeps_shape = isinstance(original, spaces.MultiBinary) or (self.device and not children(original))
        if len(counts) == 1 and not keeps_shape:
            return spaces.Discrete(int(counts[0]), start=int(starts[0]))
        shape = original.shape or counts.shape
        return spaces.MultiDiscrete(counts.reshape(shape), start=starts.reshape(shape))

    def _number_space(self) -> Space:
        boxes: list[Any] = [
            spaces.Box(-1, 1, (self._width(part.space),)) if choices_of(part.space) else part.space
            for part in self.parts
        ]
        if boxes[0] is self.original and np.dtype(self.original.dtype).name in ("float16", "float32", "float64"):
            return self.original
        dtype = np.float64 if any(box.dtype == np.float64 for box in boxes) else np.float32
        low = np.concatenate([np.where(box.bounded_below, box.low, -np.inf).ravel() for box in boxes])
        high = np.concatenate([np.where(box.bounded_above, box.high, np.inf).ravel() for box in boxes])
        return spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype)

    def _constants_of(self, space: Any) -> dict[str, Any]:
        arrays: dict[str, np.ndarray] = {}
        if (choices := choices_of(space)) and not self.discrete:
            arrays = {"columns": columns_of(choices.counts), "starts": choices.starts.ravel()}
        elif not choices and space.dtype.kind != "f":
            bounds = {"low": space.low, "high": space.high}
            arrays = {name: np.float64(x).clip(-LARGEST_WHOLE, LARGEST_WHOLE).ravel() for name, x in bounds.items()}
        return {name: torch.tensor(x, device=self.device) if self.device else x for name, x in arrays.items()}

    def _values(self, flat: Any) -> Iterator[Any]:
        for part, constants in zip(self.parts, self._constants, strict=True):
            value = flat[:, part.columns]
            if "columns" in constants:
                value = value[:, constants["columns"]].argmax(-1) + constants["starts"]
            elif "low" in constants:
                value = self._cast(value, np.float64).round().clip(constants["low"], constants["high"])
            yield self._cast(value, part.space.dtype).reshape(len(flat), *part.space.shape or ())

    def _cast(self, value: Any, dtype: Any) -> Any:
        return value.to(getattr(torch, np.dtype(dtype).name)) if self.device else value.astype(dtype)


def end_to_end(mask: Any, space: Any = None) -> np.ndarray:
    """One new row of booleans, from a mask that may be nested as the space is. An entry without one is free."""
    if isinstance(mask, Mapping) and isinstance(space, spaces.Dict):
        return np.concatenate([end_to_end(mask.get(key), child) for key, child in children(space)])
    if mask is None and space is not None:
        return np.ones(ActionLayout(space).mask_size, dtype=bool)
    if isinstance(mask, tuple | list) and len(mask) and not all(map(np.isscalar, mask)):
        below = [child for _, child in children(space)]
        return np.concatenate(list(map(end_to_end, mask, below if len(below) == len(mask) else [None] * len(mask))))
    return np.array(mask, dtype=bool).ravel()


def random_action(space: Any, mask: np.ndarray | None, random: np.random.Generator) -> np.ndarray:
    """Of a space that scripts take. It obeys the mask, and is of moderate size where there are no bounds."""
    if (choices := choices_of(space)) is None:
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        wide, near = ~(high / 2 - low / 2 < 1e8), np.clip(0.0, low, high)
        low, high = np.where(wide, np.maximum(near - 1, low), low), np.where(wide, np.minimum(near + 1, high), high)
        return np.array(random.uniform(low, high), space.dtype)
    counts, starts = choices
    exists = np.arange(counts.max()) < counts[..., None]
    allowed = mask if mask is not None and mask.shape == exists.shape else exists
    return np.array(np.argmax(random.random(exists.shape) + 2 * exists + allowed, -1) + starts, np.int64)


def batched_layout(space: Space, agents: int, device: torch.device) -> ActionLayout | None:
    """None where actions and masks pass as they are."""
    whole_numbers = isinstance(space, spaces.Box) and np.dtype(space.dtype).kind != "f"
    if not agents:
        needs_one = whole_numbers or isinstance(
            space, spaces.Dict | spaces.Tuple | spaces.MultiBinary | spaces.MultiDiscrete
        )
        return ActionLayout(space, device=device) if needs_one else None
    if isinstance(space, spaces.Dict | spaces.Tuple):
        raise EnvError(f"Several agents' actions must be one MultiDiscrete, or a Box with a row for each, not {space}.")
    if (whole_numbers or isinstance(space, spaces.MultiBinary)) and space.shape == (agents,):
        return layout if (layout := ActionLayout(space, device=device)).discrete else None
    return None
