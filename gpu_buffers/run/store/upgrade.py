"""Run folders of version 0.1: the keys of their checkpoints, and what their actors and critics saw."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..messages.errors import RunError
from ..startup.args import RunArgs
from ..startup.flag import Role
from .folder import CHECKPOINT, CONFIG, read_config
from .settings import unsafe_defaults

# These follow from the action space, so they are no longer stored.
OF_THE_SPACE = ("low", "high", "centre", "reach", "padding", "start", "one_hot")
# A config.json without the key `privileged` is of a run whose actor saw every entry of its observations.
SAME_FOR_CRITICS = {"privileged_keys": None}


# A copy of a 0.2 script has no `flag` types. These names had the roles.
ROLES_BY_NAME = {
    Role.DISCOUNT: ["gamma"],
    Role.WIDTH: ["hidden_size"],
    Role.BATCH_SIZE: ["batch_size"],
    Role.ROLLOUT_STEPS: ["num_steps"],
    Role.MINIBATCHES: ["num_minibatches"],
    Role.WARM_UP: ["learning_starts"],
    Role.UPDATE_PERIOD: ["steps_per_update"],
    Role.UPDATE_DELAY: ["policy_frequency"],
    Role.HALF_STORAGE: ["buffer_in_half"],
    Role.PART: ["bonus", "augmentation", "encoder"],
    Role.FREE: ["buffer_on_cpu"],
    Role.STRUCTURAL: ["activation", "model"],
}
# What version 0.1 did, where it had no flag.
WITHOUT_THE_FLAG = {"signalling": 0.0, "geometry": False, "n_step": 1}


def require_run_args(args: Any) -> None:
    if not isinstance(args, RunArgs):
        raise RunError(
            "A script's Args must derive from RunArgs. In a copy from version 0.1, import that from gpu_buffers.run, "
            "write `class Args(RunArgs)`, and delete any compile_pays= and unroll=. Its runs then go on with "
            "--allow-changed-code."
        )


def borrow(args: Any) -> Callable[[], None]:
    """A 0.2 script reads what a run settles from its own `args`, not from `run.args`. Returns what puts that back."""
    given = {name: vars(args)[name] for name in ("gamma", "env_kwargs") if name in vars(args)}
    return lambda: vars(args).update(given)


def flags_to_resume(run: Path, args: Any) -> dict[str, Any]:
    """The values that a 0.1 run had in effect, for flags that have come since."""
    stored = read_config(run)["args"]
    return {name: x for name, x in WITHOUT_THE_FLAG.items() if hasattr(args, name) and stored.get(name, x) == x}


def not_stored(run: Path) -> set[str]:
    """What scripts keep today, and the checkpoint of this 0.1 run goes on without."""
    with contextlib.suppress(Exception):  # loading it in earnest says what is wrong with it
        state = torch.load(run / CHECKPOINT, map_location="cpu", weights_only=True, mmap=True)["state"]
        fields = [name for name, *_ in state["replay"]["fields"]] if "replay" in state else ["alive", "goal_info"]
        return {"alive", "goal_info", "state_moments"} - {*fields, *state}
    return set()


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
