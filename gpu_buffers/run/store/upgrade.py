"""Run folders of version 0.1: the keys of their checkpoints, and what their actors and critics saw."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .folder import CHECKPOINT, CONFIG, read_config
from .settings import unsafe_defaults

# These follow from the action space, so they are no longer stored.
OF_THE_SPACE = ("low", "high", "centre", "reach", "padding", "start", "one_hot")
# A config.json without the key `privileged` is of a run whose actor saw every entry of its observations.
SAME_FOR_CRITICS = {"privileged_keys": None}


def stored_env_kwargs(config: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that make a run's environment as it was."""
    kwargs = {name: x for name, x in config["env_kwargs"].items() if name not in unsafe_defaults(config)}
    return {**kwargs, **({} if config.get("privileged") else SAME_FOR_CRITICS)}


def kwargs_to_resume(run: Path) -> dict[str, Any]:
    """What the environment needs, besides the user's arguments, to fit the checkpoint in this folder."""
    if not (run / CONFIG).exists() or (config := read_config(run)).get("privileged"):
        return {}
    had_masks = True
    with contextlib.suppress(Exception):  # loading it in earnest says what is wrong with it
        saved = torch.load(run / CHECKPOINT, map_location="cpu", weights_only=True, mmap=True)
        had_masks = "action_mask" in saved["interface"]["info_shapes"]
    return SAME_FOR_CRITICS | masks_as_stored(config, had_masks)


def masks_as_stored(config: Mapping[str, Any], had_masks: bool) -> dict[str, Any]:
    """Version 0.1 looked for masks in fewer places. None is False, but never goes to a simulator's own **kwargs."""
    return (
        {}
        if config.get("privileged") or had_masks or "action_masks" in config["env_kwargs"]
        else {"action_masks": None}
    )


def migrated(saved: Any, part: Any) -> Any:
    """A part's saved state under the keys that the part has today."""
    if not isinstance(part, nn.Module) or saved.keys() <= (own := part.state_dict().keys()):
        return saved
    renamed = {key if key in own else key.removeprefix("distribution."): value for key, value in saved.items()}
    return {key: value for key, value in renamed.items() if key in own or key not in OF_THE_SPACE}
