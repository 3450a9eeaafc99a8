"""The arguments `agent_teams` and `weight_groups`, with which a user says who is with whom."""

import re
from dataclasses import replace
from typing import Any

from ..errors import EnvError
from ..interface import Env


def label_each(option: str, value: Any, names: tuple[str, ...]) -> tuple[str, ...]:
    labels = value.strip("[]()").split(",") if isinstance(value, str) else value
    is_list = isinstance(labels, list | tuple)
    labels = tuple(str(label).strip() for label in labels) if is_list else ()
    if len(labels) != len(names) or not all(re.fullmatch(r"[\w\-]+", label) for label in labels):
        raise EnvError(
            f"{option} takes one word for each of {', '.join(names)}, in that order and with commas between, "
            f"not {value!r}."
        )
    return labels


def regroup(env: Env, env_id: str, agent_teams: Any = None, weight_groups: Any = None) -> None:
    if agent_teams is None and weight_groups is None:
        return
    if not env.agents:
        raise EnvError(f"agent_teams and weight_groups are for agents that act at once, which {env_id} does not have.")
    if agent_teams is not None:
        env.agents = replace(env.agents, teams=label_each("agent_teams", agent_teams, env.agents.names), groups=())
    if weight_groups is not None:
        env.agents = replace(env.agents, groups=label_each("weight_groups", weight_groups, env.agents.names))
    env._statistics.teams = env.agents.teams


def how_to_state_teams(env: Env) -> str:
    count = len(env.agents or ())
    example = ",".join(["red", "blue"][2 * agent >= count] for agent in range(count))
    return f"If its agents are rivals, add --env-kwargs agent_teams={example}, or the like." * (count > 1)
