"""An environment's spaces and agents as plain data, so that a policy can be rebuilt without its simulator."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from .parts import Part, children, lay_out

FIELDS = {"Box": ("low", "high"), "Discrete": ("n", "start"), "MultiDiscrete": ("nvec", "start")}


def pack_space(space: spaces.Space[Any]) -> dict[str, Any] | None:
    kind = next((name for name in FIELDS if isinstance(space, getattr(spaces, name))), None)
    if kind is None:
        return None
    return {"kind": kind, **{name: torch.from_numpy(np.array(getattr(space, name))) for name in FIELDS[kind]}}


def unpack_space(packed: Mapping[str, Any]) -> spaces.Space[Any]:
    first, second = (packed[name].numpy().copy() for name in FIELDS[packed["kind"]])
    if packed["kind"] == "Discrete":
        return spaces.Discrete(int(first), start=int(second))
    if packed["kind"] == "MultiDiscrete":
        return spaces.MultiDiscrete(first, dtype=first.dtype.type, start=second)
    return spaces.Box(first, second, first.shape, dtype=first.dtype.type)


def plain_key(key: Any) -> Any:
    return key if type(key) in (int, str, type(None)) else str(key)


def pack_nested(space: Any) -> Any:
    """Also of Dicts, Tuples and MultiBinary."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return "Dict" if isinstance(space, spaces.Dict) else "Tuple", [
            (plain_key(key), pack_nested(child)) for key, child in children(space)
        ]
    return ("MultiBinary", list(space.shape)) if isinstance(space, spaces.MultiBinary) else ("", pack_space(space))


def unpack_nested(packed: Sequence[Any]) -> spaces.Space[Any]:
    kind, content = packed
    if kind in ("", "MultiBinary"):
        return spaces.MultiBinary(content) if kind else unpack_space(content)
    entries = [(key, unpack_nested(child)) for key, child in content]
    return spaces.Tuple(child for _, child in entries) if kind == "Tuple" else spaces.Dict(entries)


def box_like(space: Any) -> spaces.Box:
    """From another library's class with `low`, `high` and `shape`."""
    low, high = (np.broadcast_to(np.float32(bound), space.shape).copy() for bound in (space.low, space.high))
    return spaces.Box(low, high)


def pack_parts(parts: Sequence[Part]) -> list[Any]:
    """A MultiBinary is kept as a Box of its bits."""
    kept = [spaces.Box(0, 1, x.shape, np.int8) if isinstance(x := p.space, spaces.MultiBinary) else x for p in parts]
    return [(list(map(str, part.path)), pack_space(space)) for part, space in zip(parts, kept, strict=True)]


def unpack_parts(packed: Sequence[Any]) -> tuple[Part, ...]:
    return lay_out({tuple(path): unpack_space(space) for path, space in packed})


def outline_actions(space: spaces.Space[Any], agent_sizes: tuple[int, ...] | None) -> str:
    """A description that leaves out what is no matter to a policy: dtypes, and the bounds of padding."""
    if isinstance(space, spaces.Box):
        real = np.arange(space.shape[-1]) < np.array(agent_sizes)[:, None] if agent_sizes else ...
        return f"shape {space.shape} from {brief(space.low[real])} to {brief(space.high[real])}"
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        choices = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return f"shape {space.shape} with {brief(choices)} choices from {brief(space.start)}"
    return str(space)


def brief(values: Any) -> str:
    texts = [f"{value:g}" for value in np.ravel(values).tolist()]
    return texts[0] if len(set(texts)) == 1 else f"[{' '.join(texts)}]"
