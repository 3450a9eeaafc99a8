"""Policies that play some seats of a game, and a match in which another plays the rest."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from ..controllers import Controller
from ..errors import EnvError, suggest
from ..interface import Agents, Env
from ..interface.spaces.action_map import ActionMap, mask_inputs
from ..interface.spaces.plain_data import outline_actions
from ..player import extra_inputs

Seats = tuple[str, ...]


def all_seats(game: Env) -> Seats:
    return game.agents.names if game.agents else game.turn_players


def sides_of(game: Env) -> dict[str, Seats]:
    """Each team's agents, or each player alone."""
    pairs = list(zip(all_seats(game), game.reward_teams, strict=True))
    return {team: tuple(name for name, own in pairs if own == team) for team in game.reward_teams}


def sides_to_play(game: Env, seats: Sequence[str]) -> dict[str, Seats]:
    """Those of a policy that was trained in these seats. With none named, it plays all."""
    sides = {team: own for team, own in sides_of(game).items() if not seats or set(own) <= set(seats)}
    if seats and game.agents and tuple(seats) not in sides.values():
        return {",".join(seats): tuple(seats)}
    return sides


def seats_named(game: Env, team: str, env_id: str) -> Seats:
    """From a team's name, or agents' names with commas between. Some seat must be left for an opponent."""
    sides, everyone, chosen = sides_of(game), all_seats(game), set[str]()
    if len(everyone) < 2:
        raise EnvError(f"{env_id} has one agent, and so no seat for an opponent.")
    for word in map(str.strip, team.split(",")):
        if word not in (*sides, *everyone):
            raise EnvError(f"{env_id} has no team or agent {word!r}. {suggest(word, [*sides, *everyone])}")
        chosen.update(sides.get(word, [word]))
    if len(chosen) == len(everyone):
        raise EnvError(f"{team} is everyone in {env_id}. Name the agents of one side, as in --team {everyone[0]}.")
    return tuple(name for name in everyone if name in chosen)


def marks(game: Env, seats: Seats) -> Tensor:
    return torch.tensor([name in seats for name in all_seats(game)], device=game.device)


def require_legal(action: Tensor, mask: Tensor | None, space: Any) -> None:
    """A forfeit would pass for a win of the other side's. Only a controller can make one."""
    if mask is not None:
        choices = action.cpu().long() - torch.tensor(space.start)
        if not mask.cpu().gather(-1, choices[..., None]).all():
            raise EnvError("A controller chose an illegal move. Give its function the parameter action_mask.")


class View:
    """Some of the agents that act at once, without the padding that only the others need.

    One that is `alone` has no agent axis, as in a single-agent task.
    """

    def __init__(self, game: Env, seats: Seats, alone: bool) -> None:
        assert game.agents
        rows = [game.agents.names.index(name) for name in seats]
        own: Any = {name: tuple(each[row] for row in rows if each) for name, each in vars(game.agents).items()}
        self.seats, self.alone, self.agents = seats, alone, replace(game.agents, **own)
        self.index, self.obs_size = torch.tensor(rows, device=game.device), max(self.agents.obs_sizes)
        self.action_size, seen, whole = (
            max(self.agents.action_sizes),
            game.single_observation_space,
            game.single_action_space,
        )
        assert isinstance(seen, spaces.Box)
        self.is_flat, self.whole_shape = len(seen.shape) == 2, whole.shape or ()
        where: Any = rows[0] if alone else rows
        part = (where, slice(self.obs_size))[: 1 + self.is_flat]
        self.observation_space = spaces.Box(seen.low[part], seen.high[part], dtype=seen.low.dtype.type)
        self.action_space: spaces.Space[Any]
        if isinstance(whole, spaces.Box):
            part = (where, slice(self.action_size))[: whole.low.ndim]
            self.action_space = spaces.Box(whole.low[part], whole.high[part], dtype=whole.low.dtype.type)
        else:
            assert isinstance(whole, spaces.MultiDiscrete)
            counts, start = whole.nvec[where], whole.start[where]
            self.choices = int(np.max(counts))
            is_one = np.ndim(counts) == 0
            self.action_space = (
                spaces.Discrete(counts, start=start) if is_one else spaces.MultiDiscrete(counts, start=start)
            )

    def outline(self) -> dict[str, str]:
        actions = outline_actions(self.action_space, None if self.alone else self.agents.action_sizes)
        return {"observations": f"shape {self.observation_space.shape}", "actions": actions}

    def of(self, name: str, value: Tensor) -> Tensor:
        """These agents' part of `obs`, `reward` or an entry of `info` that has an agent axis."""
        name, value = name.removeprefix("final_"), value.index_select(1, self.index)
        if name == "action_mask" or (name == "obs" and self.is_flat):
            value = value[..., : self.obs_size if name == "obs" else self.choices].contiguous()
        return value[:, 0] if self.alone else value

    def placed(self, action: Tensor) -> Tensor:
        """Among everyone's actions, with zeros for the others."""
        action = action[:, None] if self.alone else action
        if len(self.whole_shape) > 1:
            action = nn.functional.pad(action, (0, self.whole_shape[-1] - action.shape[-1]))
        return action.new_zeros(len(action), *self.whole_shape).index_copy(1, self.index, action)

    def mirrors(self, other: "View") -> bool:
        return self.outline() == other.outline() and self.agents.obs_sizes == other.agents.obs_sizes

    @property
    def team(self) -> Agents | None:
        return None if self.alone else self.agents


class Seated:
    """The policy of a view, as one of the whole game. Only its own seats' actions mean anything."""

    def __init__(self, policy: Any, view: View) -> None:
        self.inner_policies, self.view, self.extra_inputs = [policy], view, extra_inputs(policy)

    def __call__(self, obs: Tensor, *further: Tensor) -> Any:
        given = zip(("obs", *self.extra_inputs), (obs, *further), strict=True)
        output = self.inner_policies[0](*(x if name == "hidden" else self.view.of(name, x) for name, x in given))
        return (self.view.placed(output[0]), output[1]) if "hidden" in self.extra_inputs else self.view.placed(output)


class Match:
    """A policy of the whole game from two: the first plays `seats`, and the second the others."""

    def __init__(self, policy: Any, opponent: Any, game: Env, seats: Seats) -> None:
        self.inner_policies, self.first_plays = [policy, opponent], marks(game, seats)
        self.inputs, self.in_turns = [extra_inputs(policy), extra_inputs(opponent)], bool(game.turn_players)
        self.sizes = [inputs["hidden"].numel() if "hidden" in inputs else 0 for inputs in self.inputs]
        self.extra_inputs = self.inputs[0] | self.inputs[1]
        self.checks = self.in_turns and any(isinstance(side, Controller) for side in self.inner_policies)
        self.extra_inputs |= mask_inputs(game) if self.checks else {}
        self.actions = game.single_action_space
        self.extra_inputs |= {"player": torch.zeros((), dtype=torch.int64)} if self.in_turns else {}
        self.extra_inputs |= {"hidden": torch.zeros(sum(self.sizes))} if sum(self.sizes) else {}  # both, end to end

    def __call__(self, obs: Tensor, *further: Tensor) -> Any:
        given = dict(zip(self.extra_inputs, further, strict=True))
        plays = self.first_plays[given["player"]] if self.in_turns else self.first_plays[None]
        actions, memories = [], []
        for number, (side, inputs) in enumerate(zip(self.inner_policies, self.inputs, strict=True)):
            if "hidden" not in inputs:
                actions.append(side(obs, *(given[name] for name in inputs)))
                continue
            before = given["hidden"].split(self.sizes, dim=1)[number]
            own = given | {"hidden": before.reshape(-1, *inputs["hidden"].shape)}
            action, after = side(obs, *(own[name] for name in inputs))
            actions.append(action)
            # A player remembers its own turns alone.
            waits = plays[:, None] == bool(number)
            memories.append(torch.where(waits, before, after.flatten(1)) if self.in_turns else after.flatten(1))
        action = torch.where(plays.view(*plays.shape, *[1] * (actions[0].dim() - plays.dim())), actions[0], actions[1])
        if self.checks:
            require_legal(action, given.get("action_mask"), self.actions)
        return (action, torch.cat(memories, dim=1)) if memories else action

    def forget(self) -> None:
        for side in self.inner_policies:
            getattr(side, "forget", int)()


class RandomPlay(nn.Module):
    """Uniform over the legal actions of an environment that has been reset, in a form that can be compiled."""

    def __init__(self, env: Env) -> None:
        super().__init__()
        self.actions, self.extra_inputs = ActionMap(env.single_action_space).to(env.device), mask_inputs(env)

    def forward(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        noise = torch.rand(obs.shape[0], self.actions.size, device=obs.device)
        return self.actions(
            self.actions.logits(noise, action_mask).argmax(-1) if self.actions.discrete else 2 * noise - 1
        )


def seated_as_trained(policy: Any, game: Env, seats: Sequence[str], outline: Any) -> Any | None:
    """A policy of the whole game, from one that was trained in those seats, or all. None if its spaces do not fit."""
    if not set(seats) <= set(all_seats(game)):
        return None
    if not (seats and game.agents):
        return policy if outline == game.outline() else None
    views = [View(game, tuple(seats), alone) for alone in (False, True)[: 1 + (len(seats) == 1)]]
    return next((Seated(policy, view) for view in views if view.outline() == outline), None)
