"""`gatherrl eval A --against B`: one policy plays a team, and another plays everyone else."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import gpu_envs
from gpu_buffers.run import RunError
from gpu_envs.errors import suggest
from gpu_envs.player import extra_inputs


def teams_to_play(env_id: str, agents: gpu_envs.Agents | None, team: str | None) -> list[str]:
    teams = list(dict.fromkeys(agents.teams if agents else ()))
    if len(teams) < 2:
        raise RunError(f"--against needs opposing teams, and {env_id} has one {'team' if teams else 'agent'}.")
    if team is not None and team not in teams:
        raise RunError(f"{env_id} has no team {team!r}. {suggest(team, teams)}")
    return teams if team is None else [team]


class Match:
    """A policy. Each of the two acts for every agent, and each agent takes the action of its own side."""

    def __init__(self, policy: Any, opponent: Any, teams: Sequence[str], team: str) -> None:
        self.sides = [(side, extra_inputs(side)) for side in (policy, opponent)]
        self.first_plays = torch.tensor([name == team for name in teams])
        self.extra_inputs = self.sides[0][1] | self.sides[1][1]
        self.sizes = [inputs["hidden"].numel() if "hidden" in inputs else 0 for _, inputs in self.sides]
        self.extra_inputs |= {"hidden": torch.zeros(sum(self.sizes))}  # the two memories, end to end

    def __call__(self, obs: Tensor, *further: Tensor) -> tuple[Tensor, Tensor]:
        given = dict(zip(self.extra_inputs, further, strict=True))
        actions, memories = [], []
        for (side, inputs), memory in zip(self.sides, given["hidden"].split(self.sizes, dim=1), strict=True):
            own = given | {"hidden": memory.reshape(-1, *inputs["hidden"].shape)} if "hidden" in inputs else given
            output = side(obs, *(own[name] for name in inputs))
            action, memory = output if "hidden" in inputs else (output, memory)
            actions.append(action)
            memories.append(memory.flatten(1))
        plays = self.first_plays.view(-1, *[1] * (actions[0].dim() - 2))
        return torch.where(plays, actions[0], actions[1]), torch.cat(memories, dim=1)
