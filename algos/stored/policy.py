"""The policy of a run folder, as a module of the script that trained it."""

import dataclasses
import hashlib
import inspect
import secrets
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gpu_envs
from gpu_buffers.run import RunError
from gpu_buffers.run.messages.errors import notify
from gpu_buffers.run.sources import part_files
from gpu_buffers.run.stopping.simulator_faults import close_or_warn
from gpu_buffers.run.store import folder, released_scripts, upgrade
from gpu_buffers.run.store.checkpoint import load_checkpoint, scatter_state
from gpu_buffers.run.store.init_from import misfit
from gpu_buffers.run.store.kept_policies import find_checkpoint
from gpu_buffers.run.store.settings import with_secrets
from gpu_buffers.run.store.team_size import SHARED_WEIGHTS_ONLY, resized
from gpu_envs.interface.spaces import unpack_parts, unpack_space
from gpu_envs.sources import allow_imports_from, execute_file

from .trust import SHIPPED, is_shipped, require_own


def stored_policy(run: Path, checkpoint: str = "last", team: gpu_envs.Env | None = None) -> tuple[Any, dict[str, Any]]:
    """The `Policy(env, args)` of the script as it ran, with the checkpoint's weights, and that checkpoint.

    `team` is an environment, already reset, with other numbers of the same agents, which the policy is to play.
    """
    config, path, script = folder.read_config(run), find_checkpoint(run, checkpoint), run / folder.SCRIPT
    folder.require_one_policy(run, config)
    require_own(run, simulator=False)
    for needed in (path, script):
        if not needed.exists():
            raise RunError(f"{run} has no {needed.name}, so its policy cannot be rebuilt.")
    parts = {copy: config[part_files.KEY][flag] for flag, copy in part_files.copies_in(run, config).items()}
    for code, digest in ({script: config["script_sha256"]} | parts).items():
        if digest and code.exists() and hashlib.sha256(code.read_bytes()).hexdigest() != digest:
            notify(f"{code} has changed since it ran, so this may not be the policy that was trained.")
    saved = load_checkpoint(path)
    if replaced := released_scripts.is_replaced(source := script.read_bytes()):
        script = SHIPPED / f"{released_scripts.released_name(source)}.py"
    elif not is_shipped(source):
        allow_imports_from(Path())  # an edited script may import its neighbours
    with upgrade.advising_upgrade(script, config):
        module = execute_file(script, f"gatherrl_script_{secrets.token_hex(4)}")
    if not (hasattr(module, "Policy") and hasattr(module, "Args")):
        raise RunError(f"{script} has no class Policy(env, args), so its policy cannot be rebuilt.")
    # A flag that `Args` has gained since keeps its default.
    flags = config["args"] | part_files.from_copies(run, config)
    flags |= upgrade.flags_as_trained(config, module.Args) if replaced else {}
    names = {field.name for field in dataclasses.fields(module.Args) if field.init} & flags.keys()
    args = module.Args(**{name: flags[name] for name in names})
    # A language model's frozen weights are loaded in the precision that the adapter was trained on.
    takes_precision = "precision" in inspect.signature(module.Policy).parameters
    as_trained = {"precision": config["resolved"]["precision"]} if takes_precision else {}
    try:
        policy = module.Policy(team or stand_in(saved["interface"]), args, **as_trained)
    except AttributeError:  # an edited Policy wants more than the spaces
        require_own(run)
        kwargs = with_secrets(upgrade.stored_env_kwargs(config))
        env = gpu_envs.make(args.env_id, **kwargs)
        env.reset()
        policy = module.Policy(env, args, **as_trained)
        close_or_warn(env)
    state = saved["state"]
    if team:
        state = {
            "policy": resized(upgrade.migrated(state["policy"], policy), policy, saved["interface"], team.interface())
        }
        if problem := misfit(state["policy"], policy):
            raise RunError(f"The policy of {run} does not fit these agents: {problem}. {SHARED_WEIGHTS_ONLY}")
    scatter_state({"policy": policy}, state, path)
    return policy, saved


def stand_in(interface: dict[str, Any]) -> SimpleNamespace:
    """What a policy needs to know of its environment, with no simulator behind it."""
    if interface.get("text"):
        return SimpleNamespace(max_episode_steps=interface["max_episode_steps"])
    packed = {f"single_{name}": interface[name] for name in ("observation_space", "action_space")}
    return SimpleNamespace(
        **{name: unpack_space(space) for name, space in packed.items() if space},
        observation_parts=unpack_parts(interface.get("observation_parts", [])),
        critics_see_state=interface.get("critics_see_state", False),
        max_episode_steps=interface["max_episode_steps"],
        info_shapes=interface["info_shapes"],
        agents=interface["agents"] and gpu_envs.Agents(**interface["agents"]),
        turn_players=interface.get("turn_players", ()),
        hidden_information=interface.get("hidden_information", True),
        agents_talk=interface.get("agents_talk", False),
        surroundings=interface.get("surroundings") and gpu_envs.Surroundings(**interface["surroundings"]),
    )
