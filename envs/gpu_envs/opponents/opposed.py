"""A game as its learner sees it, with an opponent inside that plays the other seats."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..adapters.host.env import HostEnv
from ..errors import EnvError
from ..interface import Agents, BatchedEnv, Env, Start, Step
from ..interface.env import as_step
from ..interface.on_host import on_host
from ..interface.tensor_reader import where_rows
from ..player import Player
from .seats import Seats, View, marks, require_legal

Tensors = dict[str, Tensor]
CURRENT = ("obs", "action_mask", "state", "alive", "player")
BY_AGENT = ("obs", "action_mask", "alive", "reward", "difference_reward", "shaped_reward")
PASSED_ON = "kwargs source_file capturable critics_see_state least_bytes_each max_failures render_fps".split()
OWN, MOST_MOVES_IN_A_ROW = "opposed.", 10_000


class Opposed(Env):
    """`opponent(game)` gives a policy of the whole game, once that has been reset."""

    opponent_changes = False
    """Whether training's returns say nothing of progress, since the opponent gets better too."""

    def __init__(
        self, game: Env, opponent: Callable[[Env], Any], seen: Any, actions: Any, agents: Agents | None
    ) -> None:
        super().__init__(game.num_envs, game.device, seen, actions, game.max_episode_steps, agents)
        self.env, self.make_opponent, self.now, self.takes_groups = game, opponent, Tensors(), game.takes_groups
        for name in PASSED_ON:
            setattr(self, name, getattr(game, name))
        self.results = torch.zeros(self.num_envs, 2, dtype=torch.float64, device=self.device)
        """The learner's rewards and its finished episodes, summed until a pool takes them."""
        if hasattr(game, "state_dict"):  # a checkpoint saves what has these
            self.state_dict, self.load_state_dict = self._state_dict, self._load_state_dict

    @abstractmethod
    def _play(self, action: Tensor) -> Tensors:
        """A step's outcome and its info, as the learner has them."""

    @abstractmethod
    def _shown(self, results: Tensors) -> Tensors: ...

    def _earned(self, reward: Tensor) -> Tensor:
        return reward.reshape(self.num_envs, -1).mean(1)

    def _first(self, start: Tensors) -> Tensors:
        return self._shown(start)

    def meet(self, opponent: Any) -> None:
        """Before any closure is recorded."""
        self.opponent = Player(opponent)
        self.opponent.start(self.now["obs"])

    @torch.no_grad()
    def reset(self, *, seed: int | None = None, options: Mapping[str, Any] | None = None) -> Start:
        obs, info = self.env.reset(seed=seed, options=options)
        start = {"obs": obs, **info}
        if not self.now:
            self.now = {name: value.clone() for name, value in start.items() if name in CURRENT}
            self.meet(self.make_opponent(self.env))
            del self.make_opponent  # through which a recording would find the learner's weights in a step's reach
        self._carry(start, torch.ones(self.num_envs, dtype=torch.bool, device=self.device))
        self._statistics.reset(count_first_episodes=not self._wants_stagger(options))
        obs = (info := self._first(start)).pop("obs")
        self._note_info(info)
        return obs, info

    @torch.no_grad()
    def step(self, action: Tensor) -> Step:
        self._check_action(action)
        _, reward, terminated, truncated, info = step = as_step(self._play(action))
        if "restarted" in info:
            self._statistics.counted.logical_and_(~info["restarted"][:, None])
        self._statistics.record_scores(done := terminated | truncated, info)
        self._statistics.record(reward, done)
        self.results.add_(torch.stack([self._earned(reward).double(), done.double()], dim=1))
        return step

    def _joint_step(self, action: Tensor, learns: Tensor) -> Tensors:
        """For agents that act at once. `learns` is [environments or 1, agents]."""
        theirs = self.opponent(self.now["obs"], self.now).to(action.dtype)
        results = named(
            self.env.step(torch.where(learns.view(*learns.shape, *[1] * (action.dim() - 2)), action, theirs))
        )
        self._carry(results, results["terminated"] | results["truncated"])
        return results

    def _carry(self, results: Tensors, ended: Tensor) -> None:
        for name, value in self.now.items():
            value.copy_(results[name])
        if (hidden := self.opponent.hidden) is not None:
            hidden.copy_(where_rows(ended, torch.zeros_like(hidden), hidden))

    def _live(self) -> Tensors:
        memory = {} if self.opponent.hidden is None else {"hidden": self.opponent.hidden}
        own = self.now | memory | {"results": self.results} | self._statistics.state_dict()
        return {OWN + name: value for name, value in own.items()}

    def _state_dict(self) -> Tensors:
        return self.env.state_dict() | self._live()  # type: ignore[attr-defined]

    def _load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        self.env.load_state_dict({n: x for n, x in saved.items() if not n.startswith(OWN)})  # type: ignore[attr-defined]
        for name, value in self._live().items():
            value.copy_(saved[name])

    def render(self) -> np.ndarray:
        return self.env.render()

    def _each(self, verb: str, name: str, *given: Any) -> list[Any]:
        return self.env._each(verb, name, *given)

    def close(self) -> None:
        self.env.close()


class OneSide(Opposed):
    """The learner has only the agents of a view."""

    def __init__(self, game: Env, opponent: Callable[[Env], Any], view: View) -> None:
        super().__init__(game, opponent, view.observation_space, view.action_space, view.team)
        self.view, self.policy_seats, self.learns = view, view.seats, marks(game, view.seats)[None]
        self.agents_talk, self.surroundings = game.agents_talk, game.surroundings
        self.own_spaces = tuple(each for each in game.own_spaces if str(each.agent) in view.seats and not view.alone)

    def _play(self, action: Tensor) -> Tensors:
        return self._shown(self._joint_step(self.view.placed(action), self.learns))

    def _shown(self, results: Tensors) -> Tensors:
        return {n: self.view.of(n, x) if n.removeprefix("final_") in BY_AGENT else x for n, x in results.items()}


class EverySide(Opposed):
    """The learner has all agents, but in each environment only plays those that `learns` marks there.

    The others are not `alive`, so that a script leaves them out of what its policy learns.
    """

    def __init__(self, game: Env, opponent: Callable[[Env], Any], learns: Tensor) -> None:
        super().__init__(game, opponent, game.single_observation_space, game.single_action_space, game.agents)
        self.learns, self.own_spaces = learns, game.own_spaces
        self.agents_talk, self.surroundings = game.agents_talk, game.surroundings

    def _play(self, action: Tensor) -> Tensors:
        return self._shown(self._joint_step(action, self.learns))

    def _shown(self, results: Tensors) -> Tensors:
        return results | {name: self.learns & results.get(name, True) for name in ("alive", "final_alive")}

    def _earned(self, reward: Tensor) -> Tensor:
        return (reward * self.learns).sum(1) / self.learns.sum(1)


class OneSeat(Opposed):
    """A turn-based game, in which the learner has `seat[row]`. A step is its move, and all others up to its next."""

    def __init__(self, game: Env, opponent: Callable[[Env], Any], seat: Tensor, seats: Seats) -> None:
        if not isinstance(game, BatchedEnv | HostEnv):
            raise EnvError("An opponent needs a game that can hold one copy still, which a mixture cannot.")
        super().__init__(game, opponent, game.single_observation_space, game.single_action_space, None)
        self.game, self.seat, self.policy_seats = game, seat, seats
        self.own_spaces, self.observation_parts = game.own_spaces, game.observation_parts
        self.capturable &= game.longest_wait is not None

    def reset(self, *, seed: int | None = None, options: Mapping[str, Any] | None = None) -> Start:
        """A game that is cut short has no result, so none is staggered."""
        return super().reset(seed=seed, options={**(options or {}), "stagger": False})

    def _first(self, start: Tensors) -> Tensors:
        never = torch.zeros_like(self.seat, dtype=torch.bool)
        self._answer({"terminated": ~never, "truncated": never})
        return self._shown(start | {name: value.clone() for name, value in self.now.items()})

    def _play(self, action: Tensor) -> Tensors:
        return self._turn(action) if self.capturable else self._turn_on_host(action)

    def _turn(self, action: Tensor) -> Tensors:
        results = self._answer(self._move(action, torch.zeros_like(self.seat, dtype=torch.bool)))
        # After a time limit in another's turn, the learner has no observation to go on from.
        results["terminated"] = results["terminated"] | (results["truncated"] & (results["final_player"] != self.seat))
        for name, value in self.now.items():
            results[name] = value.clone()
        return self._shown(results)

    _turn_on_host = on_host(_turn)

    def _move(self, action: Tensor, waiting: Tensor) -> Tensors:
        results = named(self.game._step_unless(action, waiting))
        results["reward"] = results["reward"].gather(1, self.seat[:, None])[:, 0]
        current = {name: where_rows(waiting, value, results.pop(name)) for name, value in self.now.items()}
        self._carry(current, (results["terminated"] | results["truncated"]) & ~waiting)
        results.pop("unlisted_success", None)
        return results

    def _answer(self, results: Tensors) -> Tensors:
        """The others move until it is the learner's turn everywhere, in the next game where one has ended."""
        for _ in range((self.game.longest_wait or 0) if self.capturable else MOST_MOVES_IN_A_ROW):
            waiting = self.now["player"] == self.seat
            if not self.capturable and waiting.all():
                return results
            before = None if self.opponent.hidden is None else self.opponent.hidden.clone()
            action = self.opponent(self.now["obs"], self.now)
            if not self.capturable and "action_mask" in self.now:
                require_legal(action[~waiting], self.now["action_mask"][~waiting], self.single_action_space)
            if before is not None and self.opponent.hidden is not None:
                self.opponent.hidden.copy_(where_rows(waiting, before, self.opponent.hidden))
            new, settled = self._move(action, waiting), waiting | results["terminated"] | results["truncated"]
            new["reward"] = new["reward"] + results.get("reward", 0.0)
            results = {name: where_rows(settled, value, new[name]) for name, value in results.items()}
        if not self.capturable:
            raise EnvError(
                f"The other players have made {MOST_MOVES_IN_A_ROW:,} moves, and the learner's turn never came."
            )
        if "reward" in results:  # a false `longest_wait` must not pass unnoticed
            results["reward"] = results["reward"].masked_fill(self.now["player"] != self.seat, torch.nan)
        return results

    def _shown(self, results: Tensors) -> Tensors:
        return {name: value for name, value in results.items() if name not in ("player", "final_player")}


def named(step: Step) -> Tensors:
    return dict(zip(("obs", "reward", "terminated", "truncated"), step[:4], strict=True)) | step[4]
