"""What config.json records, and which differences from it stop a run from resuming."""

import hashlib
import json
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..messages.errors import RunError
from ..messages.redaction import PLACEHOLDER, redacted
from ..sources import trusted_code
from ..sources.inputs import KEY, Files, disagreements, edited_since, files_of
from ..sources.part_files import code_hashes
from ..startup.flag import Role, Roles, spell
from ..startup.hardware import describe_hardware, describe_versions
from ..startup.parsing import parse_value
from . import upgrade
from .folder import CONFIG, FORMAT, SCRIPT, replacing, write_json

# Where and how fast a run goes, and what is said about it, but not what it computes.
FREE_FLAGS = frozenset(
    "device execution precision run_dir preset checkpoint_seconds allow_changed_code progress keep_checkpoints "
    "verdict log_interval eval_interval eval_episodes track wandb_project_name wandb_entity tensorboard "
    "exp_name capture_video".split()
)


def free_flags(config: Mapping[str, Any]) -> frozenset[str]:
    return FREE_FLAGS.union(upgrade.stored_role(config, Role.FREE))


def make_config(roles: Roles, env: Any, script: Path, source: bytes) -> dict[str, Any]:
    simulator = Path(env.source_file).read_bytes() if env.source_file else None
    config = {
        "format": FORMAT,
        "run_id": secrets.token_hex(8),
        "script": script.name,
        "args": {"preset": None, **vars(roles.args)},
        "roles": {role.name.lower(): names for role in Role if (names := roles.names(role))},
        "env_kwargs": env.kwargs,
        **upgrade.SINCE_0_2,
        "spaces": env.outline(),
        **({"seats": seats} if (seats := getattr(env, "policy_seats", ())) else {}),
        "script_sha256": hashlib.sha256(source).hexdigest(),
        "simulator_sha256": None if simulator is None else hashlib.sha256(simulator).hexdigest(),
    }
    return without_secrets(json.loads(json.dumps(config, default=str)))  # as it will read back, so that two compare


def without_secrets(config: Mapping[str, Any]) -> dict[str, Any]:
    return {**config, **{name: redacted(config[name]) for name in ("args", "env_kwargs") if name in config}}


def with_secrets(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A run's stored arguments, with each secret that the user has not given again taken from its variable."""
    variables = {name: f"GATHERRL_{name.upper()}" for name, x in kwargs.items() if PLACEHOLDER.search(repr(x))}
    if missing := [name for name, variable in variables.items() if variable not in os.environ]:
        pairs, exports = (
            " ".join(f"{name}=VALUE" for name in missing),
            " and ".join(map(variables.__getitem__, missing)),
        )
        raise RunError(
            f"A run does not store its secrets, and this one needs {' and '.join(missing)}. Set {exports}, "
            f"or where the command takes it add --env-kwargs {pairs}."
        )
    given = {name: os.environ[variable] for name, variable in variables.items()}
    whole = {
        **kwargs,
        **{n: parse_value(text) if text.startswith(("(", "[", "{")) else text for n, text in given.items()},
    }
    redacted(whole)
    return whole


def changed_inputs(old: Mapping[str, Any], new: Mapping[str, Any]) -> Files:
    """The modules and data files that differ, as they were."""
    names = {*edited_since(old), *disagreements(as_last_read(files_of(old)), files_of(new))}
    return {name: old[KEY][name] for name in sorted(names)}


def as_last_read(files: Files) -> Files:
    return {name: x | {"sha256": x["sha256"] and x["sha256"].rpartition("+")[2]} for name, x in files.items()}


def write_config(folder: Path, config: dict[str, Any], old: dict[str, Any] | None, source: bytes) -> None:
    """Complete `config`, and write it and the script. An earlier version of the script is kept."""
    script = folder / SCRIPT
    if old:
        config["run_id"] = old["run_id"]
        config |= {"origin": old["origin"]} if "origin" in old else {}
        upgrade.keep_version(config, old)
        if old["script_sha256"] != config["script_sha256"] and script.exists():
            script.replace(script.with_name(f"script.{old['script_sha256'][:8]}.py"))
    config["versions"] = describe_versions()
    config["hardware"] = describe_hardware(torch.device(config["resolved"]["device"]))
    write_json(folder / CONFIG, config)
    trusted_code.remember(source, trusted_code.task_of(config), trusted_code.run_at(folder, config))
    with replacing(script) as file:
        file.write(source)


def require_same_run(folder: Path, old: dict[str, Any], new: dict[str, Any], source: bytes) -> None:
    """Refuse to go on under other settings or, unless allowed, other code. `source` is the new script."""
    changed = [name for name, (was, now) in code_hashes(old, new).items() if was != now]
    if "script" in changed and upgrade.is_successor(source, folder, old):
        changed.remove("script")
    edited = f"changed since the run in {folder} began. Use another --run-dir, or go on with "
    if changed and not new["args"]["allow_changed_code"]:
        raise RunError(f"The {' and the '.join(changed)} {edited}the new code by adding --allow-changed-code.")

    # A flag that only one version of an edited script has cannot be compared.
    shared = (old["args"].keys() & new["args"].keys()) - free_flags(new) - {"env_kwargs"}
    shared.discard("max_minutes")
    if old["args"].get("stop_at_plateau") and not new["args"]["stop_at_plateau"]:  # a budget takes the cap's place
        shared -= {"stop_at_plateau", "total_timesteps"}
    if new["args"]["total_timesteps"] >= old["args"]["total_timesteps"]:
        shared.discard("total_timesteps")
    # Replay may be widened, as the remedy for an overflow.
    shared -= {name for name in upgrade.stored_role(new, Role.HALF_STORAGE) if not new["args"].get(name)}
    pairs = {spell(name): (old["args"][name], new["args"][name]) for name in sorted(shared)}
    pairs["--init-from"] = (old["args"].get("init_from"), new["args"].get("init_from"))
    pairs["the number of ranks"] = (old.get("ranks", 1), new.get("ranks", 1))
    free = {"worker_processes", *upgrade.supplied_kwargs(old)}
    for name in sorted((old["env_kwargs"] | new["env_kwargs"]).keys() - free):
        # A later version of an environment may have more arguments. Left at their defaults, they change nothing.
        is_dropped = name not in old["args"]["env_kwargs"] | new["env_kwargs"]
        if (name in old["env_kwargs"] and not is_dropped) or name in new["args"]["env_kwargs"]:
            pairs[f"--env-kwargs {name}"] = (old["env_kwargs"].get(name, "unset"), new["env_kwargs"].get(name, "unset"))
    for name, was in upgrade.implied_kwargs(old).items():
        pairs[f"--env-kwargs {name}"] = (was, new["env_kwargs"].get(name, was))
    if lines := [f"  {name}: {was} then, {now} now" for name, (was, now) in pairs.items() if was != now]:
        remedy = "Repeat those settings to resume it, or use another --run-dir."
        remedy += " A secret is not stored, and must be given again." * bool(PLACEHOLDER.search("".join(lines)))
        raise RunError("\n".join([f"The run in {folder} began with other settings:", *lines, remedy]))
    if (files := list(changed_inputs(old, new))) and not new["args"]["allow_changed_code"]:
        names = ", ".join(files[:5]) + f" and {len(files) - 5} more" * (len(files) > 5)
        raise RunError(f"{names} {edited}what is there now by adding --allow-changed-code.")
