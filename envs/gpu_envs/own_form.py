"""Between a simulator's own observations and actions, such as Dicts, and the flat ones that scripts see."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from .interface.spaces.action_layout import ActionLayout, choices_of, columns_of
from .interface.spaces.parts import Part, children


def flat_actions(layout: ActionLayout, values_of: Callable[[Part], Any], count: int) -> np.ndarray:
    """What the layout turns back into these values of its parts. Among numbers, a choice scores 1 and the others −1."""
    flat = np.full((count, layout.parts[-1].columns.stop), -1.0)
    for part in layout.parts:
        values = np.asarray(values_of(part), np.float64).reshape(count, -1)
        if layout.discrete or not (choices := choices_of(part.space)):
            flat[:, part.columns] = values
        else:
            chosen = (values - choices.starts.ravel()).astype(np.int64)
            places = columns_of(choices.counts)[np.arange(chosen.shape[1]), chosen]
            np.put_along_axis(flat, part.columns.start + places, 1, axis=1)
    return flat.reshape(count, *layout.space.shape)


def outside(space: Any, values: np.ndarray) -> np.ndarray:
    """Which of a batch of a part's values it does not have. A number may be beyond a bound by rounding."""
    values = np.asarray(values, np.float64).reshape(len(values), -1)
    if choices := choices_of(space):
        place = values - choices.starts.ravel()
        return ~((place >= 0) & (place < choices.counts.ravel()) & (place == place.round())).all(1)
    low, high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
    return ~((values >= low - 1e-6 * np.abs(low)) & (values <= high + 1e-6 * np.abs(high))).all(1)


def nested_observations(original: Any, parts: tuple[Part, ...], flat: Any) -> Any:
    """A batch as the entries that it was made of, without the privileged ones."""
    nested: dict[Any, Any] = {}
    for part in parts:
        values, space, holder = flat[:, part.columns], part.space, nested
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and (choices := choices_of(space)):
            values = values[:, columns_of(choices.counts)].argmax(-1) + choices.starts.ravel()
        for key in part.path[:-1]:
            holder = holder.setdefault(key, {})
        holder[part.path[-1]] = values.reshape(len(flat), *space.shape or ())
    return with_tuples(original, nested)


def with_tuples(space: Any, nested: Any) -> Any:
    if not (below := dict(children(space))):
        return nested
    entries = {key: with_tuples(below[key], value) for key, value in nested.items()}
    return tuple(map(entries.get, below)) if isinstance(space, spaces.Tuple) else entries
