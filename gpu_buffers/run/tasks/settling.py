"""Give a value to each flag that was left to the task: that of the stored run, or else that of its rule."""

import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from ..messages.redaction import scrubbed
from ..startup.flag import Role, Roles, open_flags, spell
from ..stopping.simulator_faults import close_or_warn
from .random_play import FEWEST_STEPS, STEPS_FOR_TEAMS, NoteStep, examine

COPIES, TEAMS = 8, "agent_teams"
# Of a budget that the user has set.
SHARE_FOR_RANDOM_PLAY = 0.1


def settled(
    roles: Roles, stored: Mapping[str, Any] | None, make: Callable[[int], Any], trains_teams: bool, note_step: NoteStep
) -> dict[str, Any]:
    """`stored` are the flags in the run folder. `make(count)` gives new copies of the environment."""
    args, rules = roles.args, open_flags(roles.args)
    wanted = [*rules, *["reward_offset"] * (args.reward_offset is None)]
    values = {name: stored[name] for name in wanted if stored and stored.get(name) is not None}
    if (name := roles.name(Role.DISCOUNT)) in values and stored:  # what is stored is the discount of a whole chunk
        values[name] = stored["env_kwargs"].get("chunk_gamma", values[name])
    values |= {"plateau_above": stored.get("plateau_above")} if stored and args.plateau_above is None else {}
    values |= {"eval_opponent": stored.get("eval_opponent")} if stored and args.eval_opponent is None else {}
    plateau = bool(stored.get("stop_at_plateau")) if stored and "total_timesteps" in values else True
    stops = {"stop_at_plateau": "total_timesteps" in rules and plateau} if args.stop_at_plateau is None else {}

    count = min(args.num_envs or math.inf, max(COPIES, args.env_kwargs.get("worker_processes") or 0))
    steps = SHARE_FOR_RANDOM_PLAY * (args.total_timesteps or math.inf) / count
    plays = any(
        name in wanted and name not in values
        for name in (roles.name(Role.DISCOUNT), "reward_offset", "total_timesteps")
    )
    finds_sides = trains_teams and not (stored or args.opponent)
    if rules.keys() <= values.keys() and not (finds_sides or (plays and steps >= FEWEST_STEPS)):
        return {"reward_offset": args.reward_offset or 0.0} | values | stops
    env = make(int(count))
    try:
        # Who plays whom must not depend on the budget. Our own single teams are known to be one.
        is_known = type(env).__module__.startswith("gpu_envs.builtin") and len(set(env.reward_teams)) < 2
        for_teams = STEPS_FOR_TEAMS * (finds_sides and bool(env.agents) and not is_known)
        task = examine(env, max(steps if plays else 0, for_teams), note_step)
    finally:
        close_or_warn(env)
    chosen = {"reward_offset": task.reward_offset} if "reward_offset" in set(wanted) - values.keys() else {}
    stops = {name: value and not task.opposing_teams for name, value in stops.items()}
    if task.pays and not stored and args.plateau_above is None and stops.get("stop_at_plateau", args.stop_at_plateau):
        chosen["plateau_above"] = 0.0
    order = ["total_timesteps", "num_envs", "eval_episodes", *rules]
    known = SimpleNamespace(**vars(args) | values | stops)
    for name in sorted(rules.keys() - values.keys(), key=order.index):
        setattr(known, name, chosen.setdefault(name, rules[name](task, known)))
    shown = [f"{spell(name)} {value:_}" for name, value in chosen.items() if value or name != "reward_offset"]
    if finds_sides:
        if task.true_teams and TEAMS not in args.env_kwargs and not args.init_from:
            values["env_kwargs"] = args.env_kwargs | {TEAMS: ",".join(task.true_teams)}
            shown.append(f"--env-kwargs {TEAMS}={','.join(task.true_teams)}")
        if task.has_rivals and args.eval_opponent is None and (not task.true_teams or "env_kwargs" in values):
            values["eval_opponent"] = env.usual_opponent
            shown.append(f"--eval-opponent {env.usual_opponent}")
    shown += ["--stop-at-plateau"] * bool(stops.get("stop_at_plateau"))
    if shown:
        print(scrubbed(f"For {args.env_id} ({task}): {' '.join(shown)}"), flush=True)
    return values | chosen | stops
