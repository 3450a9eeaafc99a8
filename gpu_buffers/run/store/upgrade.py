"""All that is known of versions 0.1 and 0.2: what their run folders mean, and what copies of their scripts expect."""

import contextlib
import dataclasses
import hashlib
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..messages.errors import RunError
from ..sources.trusted_code import fingerprint
from ..startup.args import RunArgs
from ..startup.flag import Role, Roles, declared_roles
from .folder import CHECKPOINT, CONFIG, SCRIPT, read_config
from .released_scripts import released_name

Config = Mapping[str, Any]

# A config.json without this is of version 0.1, whose actors saw every entry of their observations.
SINCE_0_2 = {"privileged": True}
SAME_FOR_CRITICS = {"privileged_keys": None}
# These follow from the action space, so they are no longer stored.
OF_THE_SPACE = ("low", "high", "centre", "reach", "padding", "start", "one_hot")
# What version 0.1 did, where it had no flag.
WITHOUT_THE_FLAG = {"signalling": 0.0, "geometry": False, "n_step": 1}
# And what both did.
SINCE_0_3 = {
    **dict.fromkeys(["norm_obs", "norm_reward", "norm_layers", "norm_state", "near_mean", "stop_at_plateau"], False),
    **dict.fromkeys(["logit_penalty", "reward_offset"], 0.0),
    "exploration_hold": 1,
}
VARIANCE_FLOOR = 1e-8
# A copy of a 0.2 script has no `flag` types, and its config.json no `roles`. These names had them.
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
SECRET_WORD = re.compile("key|token|secret|pass|pwd|credential|auth|pin", re.IGNORECASE)
UPGRADE_STEP = (
    "In a copy from version 0.1, import RunArgs from gpu_buffers.run, write `class Args(RunArgs)`, delete any "
    "compile_pays= and unroll=, and import only what the reference lists. Its runs then go on with "
    "--allow-changed-code."
)


def require_run_args(args_class: type) -> None:
    if not issubclass(args_class, RunArgs):
        raise RunError(f"A script's Args must derive from RunArgs. {UPGRADE_STEP}")


@contextlib.contextmanager
def advising_upgrade(script: Path, config: Config) -> Iterator[None]:
    """Around the import of a folder's edited script, which may name what only version 0.1 had."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        if not (is_of_0_1(config) and "'gpu_" in str(error)):
            raise
        raise RunError(f"{script} needs an edit: {error}. {UPGRADE_STEP}") from None


def roles_of(args: Any) -> Roles:
    return Roles(args, declared_roles(args) or ROLES_BY_NAME)


def stored_role(config: Config, role: Role) -> Sequence[str]:
    """The flags of a run that have it."""
    return config["roles"].get(role.name.lower(), ()) if "roles" in config else ROLES_BY_NAME[role]


def borrow(args: Any) -> Callable[[], None]:
    """A 0.2 script reads what a run settles from its own `args`, not from `run.args`. Returns what puts that back."""
    given = {name: vars(args)[name] for name in ("gamma", "env_kwargs") if name in vars(args)}
    return lambda: vars(args).update(given)


def is_successor(source: bytes, run: Path, config: Config) -> bool:
    """Whether the run was trained with a released script, and `source` is today's of that name, both unedited."""
    held = (run / SCRIPT).read_bytes() if (run / SCRIPT).is_file() else b""
    if hashlib.sha256(held).hexdigest() != config["script_sha256"] or not (name := released_name(held)):
        return False
    import gpu_algos  # for the scripts' text: none of them is imported

    today = Path(gpu_algos.__file__).with_name(f"{name}.py")
    return fingerprint(source) in map(fingerprint, (today.read_bytes(), gpu_algos.standalone(today)))


def is_of_0_1(config: Config) -> bool:
    return not config.get("privileged")


def flags_as_trained(config: Config, script: Any) -> dict[str, Any]:
    """The values that an earlier release's run had in effect, for flags that today's `Args` has gained since."""
    stored, names = config["args"], {field.name for field in dataclasses.fields(script)}
    off = {name: x for name, x in WITHOUT_THE_FLAG.items() if is_of_0_1(config) and stored.get(name, x) == x}
    always = {"norm_obs": True, "norm_reward": True} if "bonus_gamma" in stored else {}  # in ppo_explore_gpu
    off |= {name: x for name, x in (SINCE_0_3 | always).items() if name not in stored}
    return {name: x for name, x in off.items() if name in names}


def flags_to_resume(run: Path, args: Any, free: Collection[str]) -> dict[str, Any]:
    """A run that began in an earlier release goes on with its own values, wherever today's defaults would apply."""
    if not (run / CONFIG).exists() or ("roles" in (config := read_config(run)) and not config.get("upgraded")):
        return {}
    defaults = {field.name: field.default for field in dataclasses.fields(args) if field.name not in free}
    defaults = {name: x for name, x in defaults.items() if x is not None or name in SINCE_0_3}
    unset = [name for name, default in defaults.items() if getattr(args, name) == default]
    kept = {name: config["args"][name] for name in unset if name in config["args"]}
    return {name: tuple(x) if isinstance(x, list) else x for name, x in kept.items()} | flags_as_trained(config, args)


def not_stored(run: Path) -> set[str]:
    """What scripts keep today, and the checkpoint of this 0.1 run goes on without."""
    with contextlib.suppress(Exception):  # loading it in earnest says what is wrong with it
        state = torch.load(run / CHECKPOINT, map_location="cpu", weights_only=True, mmap=True)["state"]
        fields = [name for name, *_ in state["replay"]["fields"]] if "replay" in state else ["alive", "goal_info"]
        return {"alive", "goal_info", "state_moments"} - {*fields, *state}
    return set()


def migrated(saved: Any, part: Any) -> Any:
    """A part's saved state under the keys that the part has today."""
    if not isinstance(part, nn.Module) or saved.keys() == (own := part.state_dict().keys()):
        return saved
    floors = [key for key in own - saved.keys() if key.rpartition(".")[2] == "floor"]
    saved = {**saved, **{key: torch.full_like(part.get_buffer(key), VARIANCE_FLOOR) for key in floors}}
    renamed = {key if key in own else key.removeprefix("distribution."): value for key, value in saved.items()}
    return {key: value for key, value in renamed.items() if key in own or key not in OF_THE_SPACE}


def stored_env_kwargs(config: Config) -> dict[str, Any]:
    """The arguments that make a run's environment as it was."""
    kwargs = {name: x for name, x in config["env_kwargs"].items() if name not in unsafe_defaults(config)}
    return kwargs | layout_as_stored(config)


def unsafe_defaults(config: Config) -> dict[str, Any]:
    """Those of an outside simulator's constructor that version 0.2 recorded, although they may be secrets."""
    prefix, colon, _ = config["args"]["env_id"].partition(":")
    kwargs = config["env_kwargs"] if colon and prefix not in ("web", "miniwob") else {}
    unset = {name: x for name, x in kwargs.items() if name not in config["args"]["env_kwargs"]}
    return {name: x for name, x in unset.items() if isinstance(x, str) or SECRET_WORD.search(name)}


def implied_kwargs(config: Config) -> dict[str, Any]:
    """Version 0.2 trained Playground's robots on their nominal models, and had no argument for that."""
    nominal = config["args"]["env_id"].startswith("playground:") and "domain_randomization" not in config["env_kwargs"]
    return {"domain_randomization": False} if nominal else {}


def layout_as_stored(config: Config) -> dict[str, Any]:
    return dict(SAME_FOR_CRITICS) if is_of_0_1(config) else {}


def masks_as_stored(config: Config, had_masks: bool) -> dict[str, Any]:
    """Version 0.1 looked for masks in fewer places. None is False, but never goes to a simulator's own **kwargs."""
    return {"action_masks": None} if "action_masks" in supplied_kwargs(config) and not had_masks else {}


def kwargs_to_resume(run: Path) -> dict[str, Any]:
    """What the environment needs, besides the user's arguments, to fit the checkpoint in this folder."""
    if not (run / CONFIG).exists() or not is_of_0_1(config := read_config(run)):
        return {}
    had_masks = True
    with contextlib.suppress(Exception):  # loading it in earnest says what is wrong with it
        saved = torch.load(run / CHECKPOINT, map_location="cpu", weights_only=True, mmap=True)
        had_masks = "action_mask" in saved["interface"]["info_shapes"]
    return SAME_FOR_CRITICS | masks_as_stored(config, had_masks)


def supplied_kwargs(config: Config) -> set[str]:
    """Those that `kwargs_to_resume` may add, and that are no settings of the run's."""
    return {"privileged_keys", "action_masks"} - config["env_kwargs"].keys() if is_of_0_1(config) else set()


def keep_version(config: dict[str, Any], old: Config) -> None:
    """A run that goes on stays one of its time."""
    config |= {"upgraded": True} if "roles" not in old or old.get("upgraded") else {}
    if is_of_0_1(old):
        del config["privileged"]
    for name in supplied_kwargs(old):
        config["env_kwargs"].pop(name, None)
        config["args"]["env_kwargs"].pop(name, None)


def history_of(run: Path, config: Config, steps: Sequence[int] = ()) -> list[dict[str, Any]]:
    """A folder of version 0.1 has no record, but it kept each script that it ran before its last.

    Given the `steps` of its rows, one that no interval called for was once the last. Many mean another interval.
    """
    if "history" in config:
        return list(config["history"])
    places = run.absolute().parents[:2] if "member" in config else [run]
    kept = sorted(path for place in places for path in place.glob(f"script.{'[0-9a-f]' * 8}.py"))
    events = [{"changed": "script", "was": path.name.split(".")[1], "step": None} for path in kept]
    periods = [period for name in ("log_interval", "eval_interval") if (period := config["args"].get(name))]
    pairs = itertools.pairwise([0, *steps[:-1]]) if periods else ()
    ends = [step for before, step in pairs if all(before // period == step // period for period in periods)]
    return [*events, *({"changed": "total_timesteps", "was": step, "step": step} for step in ends if len(ends) <= 2)]
