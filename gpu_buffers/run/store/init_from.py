"""`--init-from`: a new run starts with another's weights and normalisers."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..messages.errors import RunError, notify
from ..messages.redaction import redacted
from ..sources.inputs import files_of
from ..startup.flag import Role, Roles, spell
from .checkpoint import load_checkpoint, save_checkpoint, scatter_state
from .entry_order import require_same_order
from .folder import CHECKPOINT, read_config
from .kept_policies import require_ours
from .settings import free_flags, without_secrets
from .team_size import SHARED_WEIGHTS_ONLY, is_resized, resized
from .upgrade import history_of, migrated, unsafe_defaults

INITIAL = "initial.pt"
"""What was loaded, for a run that is killed before its first checkpoint."""


def learned(parts: Mapping[str, Any]) -> dict[str, Any]:
    """Modules, parameters, and a normaliser that is a bare tensor."""
    return {name: x for name, x in parts.items() if isinstance(x, nn.Module | nn.Parameter) or name.endswith("moments")}


def read_parent(roles: Roles, env: Any, parts: Mapping[str, Any]) -> dict[str, Any]:
    """`origin`, for config.json, and the `state` of each part that fits."""
    args = roles.args
    config = read_config(parent := Path(args.init_from.replace("{seed}", str(args.seed))))
    if not (parent / CHECKPOINT).exists():
        raise RunError(f"--init-from {parent} has no {CHECKPOINT} yet, so it has no weights to give.")
    saved = load_checkpoint(parent / CHECKPOINT)
    interfaces = saved["interface"], env.interface()
    for name, here in {} if is_resized(*interfaces) else env.outline().items():
        if (there := config["spaces"][name]) != here:
            raise RunError(f"--init-from {parent} was trained for {name} of {there}, and {args.env_id} has {here}.")
    if not is_resized(*interfaces):
        require_same_order(*interfaces, args.env_id, f"--init-from {parent}")
    given = {
        name: resized(migrated(saved["state"][name], part), part, *interfaces)
        for name, part in learned(parts).items()
        if name in saved["state"]
    }
    if problem := misfit(given["policy"], parts["policy"]):
        remedy = "Use its script and its networks' flags." + f" {SHARED_WEIGHTS_ONLY}" * is_resized(*interfaces)
        raise RunError(f"The policy of --init-from {parent} does not fit: {problem}. {remedy}")
    for name in roles.names(Role.STRUCTURAL):  # no shape shows them
        default, now = json.loads(
            json.dumps([getattr(type(args), name, getattr(args, name)), getattr(args, name)], default=str)
        )
        if (was := config["args"].get(name, default)) != redacted(now, name):
            raise RunError(f"--init-from {parent} was trained with {spell(name)} {was}: use that.")
    state = {name: value for name, value in given.items() if not misfit(value, parts[name])}
    origin = {"folder": str(parent), "run_id": config["run_id"], "step": saved["step"], "script": config["script"]}
    origin |= {"method": method_of(parent, config, saved["step"]), "loaded": list(state)}
    return {"origin": origin, "state": state}


def method_of(run: Path, config: Mapping[str, Any], step: int) -> str:
    """The same for runs that differ only in their seeds, and in their parents' seeds."""
    ignored = {*free_flags(config), "seed", "init_from", "env_kwargs"}
    config, unused = without_secrets(config), {"worker_processes", *unsafe_defaults(config)}
    flags = {name: value for name, value in config["args"].items() if name not in ignored}
    kwargs = {name: value for name, value in config["env_kwargs"].items() if name not in unused}
    past = [config.get("origin", {}).get("method"), [(x["changed"], x["was"]) for x in history_of(run, config)]]
    traits = [
        config["script_sha256"],
        config["simulator_sha256"],
        flags,
        kwargs,
        past,
        min(step, flags["total_timesteps"]),
        *config.get("parts_sha256", {}).values(),
        *sorted(entry["sha256"] for entry in files_of(config).values() if entry["at_start"] and entry["sha256"]),
    ]
    return hashlib.sha256(json.dumps(traits, sort_keys=True).encode()).hexdigest()[:8]


def misfit(saved: Any, part: Any) -> str | None:
    """The first difference in names or shapes."""
    states = [
        x if isinstance(x, Mapping) else {"it": x}
        for x in (saved, part if isinstance(part, Tensor) else part.state_dict())
    ]
    there, here = ({name: str(tuple(getattr(x, "shape", ()))) for name, x in state.items()} for state in states)
    for name in there | here:
        if there.get(name) != here.get(name):
            return f"{name} is {there.get(name, 'missing')} there and {here.get(name, 'missing')} here"
    return None


def start_from_parent(folder: Path, roles: Roles, env: Any, parts: Mapping[str, Any], restarts: bool) -> dict[str, Any]:
    """Returns the origin. A run that `restarts` has its own copy of what it loaded."""
    path = folder / INITIAL
    if restarts and path.exists():
        start = load_checkpoint(path)
    else:
        require_ours(path, "origin")
        save_checkpoint(path, start := read_parent(roles, env, parts))
    loaded = {name: part for name, part in learned(parts).items() if name in start["state"]}
    scatter_state(loaded, start["state"], path)
    for part in loaded.values():
        if hasattr(part, "end_episodes"):
            part.end_episodes()
    fresh = [name for name in parts if name not in (*loaded, "env", "obs", "members") and "." not in name]
    source = f"step {start['origin']['step']:,} of {start['origin']['folder']}"
    notify(f"Loaded from {source}: {', '.join(loaded)}. Fresh: {', '.join([*fresh, 'schedules'])}.")
    return start["origin"]
