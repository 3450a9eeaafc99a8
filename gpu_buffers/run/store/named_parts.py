"""What a script names for its checkpoints: taken apart, checked at the start, and compared with what it has."""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..messages.errors import RunError

# What a checkpoint can hold and still load with `weights_only=True`.
LOADABLE = (int, float, complex, str, bytes, bool, type(None), set, torch.dtype, torch.device, torch.Size)


def flattened(parts: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A list or a dict of parts gives one for each, such as `critics.0`, and None gives none."""
    for name, part in parts.items():
        if part is None:
            continue
        if isinstance(part, Tensor) or hasattr(part, "state_dict"):
            yield name, part
        elif isinstance(part, Mapping | list | tuple):
            items = part.items() if isinstance(part, Mapping) else enumerate(part)
            yield from flattened({f"{name}.{key}": each for key, each in items})
        else:
            raise RunError(
                f"run.restore() cannot save {name}, which is a {type(part).__name__}. Keep it in a tensor that is "
                "updated in place, or in an object with state_dict() and load_state_dict()."
            )


def require_loadable(parts: Mapping[str, Any]) -> None:
    for name, part in parts.items():
        if isinstance(part, Tensor):
            continue
        if not hasattr(part, "load_state_dict"):
            raise RunError(f"run.restore() could not load {name} again: give its class load_state_dict().")
        for leaf in tree_leaves(part.state_dict()):
            if not (isinstance(leaf, Tensor | dict) or type(leaf) in LOADABLE):
                raise RunError(
                    f"The state_dict() of {name} holds a {type(leaf).__module__}.{type(leaf).__name__}, which a "
                    "checkpoint could not load. Give it tensors, and Python's own numbers and text."
                )


def unnamed_optimisers(named: list[Any]) -> list[str]:
    """torch's optimisers and schedulers among the variables of the script's function that is running.

    They make their state in their first step, and the loop may be what steps them, so no closure need show it.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and (
        frame.f_code.co_name == "restore" or Path(frame.f_code.co_filename).is_relative_to(Path(__file__).parents[1])
    ):
        frame = frame.f_back
    kinds = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
    return [
        name
        for name, value in (frame.f_locals.items() if frame else ())
        for each in (tree_leaves(value) if type(value) in (list, tuple, dict) else [value])
        if isinstance(each, kinds) and not any(each is part for part in named)
    ]
