"""A script's environment as a stream of steps: what its copies show now, and what follows an action."""

import copy
import math
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gpu_envs
from gpu_envs.wrappers.lockstep import LockstepEnv

from ..memory import BufferSizeError
from ..replay import ReplayBuffer
from .messages.errors import RunError, notify
from .networks import RunningMoments
from .opponents.loading import POOL
from .opponents.sides import Evaluate, Sides
from .precision_checks import half_if_it_fits, warn_if_unscaled
from .startup.randomness import keeping_random_state
from .startup.supports import Supports
from .stopping.simulator_faults import close_or_warn
from .tasks.random_play import players_see_the_same

Tensors = dict[str, Tensor]


class Step(NamedTuple):
    """What followed an action."""

    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    done: Tensor
    """Either of those two."""
    final: dict[str, Any]
    """The successor of `now()`, with the same names. Where an episode has ended, it is from before the reset."""
    info: Tensors
    """The environment's."""
    for_goals: Tensors
    """What a reward depends on besides the goals, if the stream was opened with `goals`."""

    def outcome(self) -> Tensors:
        """`reward`, `terminated` and `done`."""
        return {"reward": self.reward, "terminated": self.terminated, "done": self.done}

    def readings(self) -> Tensors:
        """For `run.watch`: the new observation, any state, and the reward."""
        state = {"state": self.final["state"]} if "state" in self.final else {}
        return {"observation": self.final["obs"], **state, "reward": self.reward}

    def transition(self, done: bool = True) -> Tensors:
        """What replay needs besides `now()` and the action: the outcome, `next_obs`, and `final_` for the others."""
        ends = {"terminated": self.terminated} | ({"done": self.done} if done else {})
        others = {f"final_{name}": value for name, value in self.final.items() if name != "obs"}
        return {"reward": self.reward, "next_obs": self.final["obs"], **ends, **others, **self.for_goals}


class Stream:
    """`run.open` makes one. It holds the current observation of `env`, and carries it from each step to the next."""

    _sides: Sides

    def __init__(
        self,
        env_id: str,
        env_kwargs: Mapping[str, Any],
        device: torch.device,
        not_stored: Collection[str],
        limits: Mapping[str, Any],
    ) -> None:
        self._env_id, self._env_kwargs, self._device, self._not_stored = env_id, env_kwargs, device, not_stored
        self._limits, self._offset, self._forgone = limits, 0.0, 0.0

    def now(self) -> dict[str, Any]:
        """`obs`, and the environment's `action_mask`, `state`, `alive` and `player`, if any. Steps leave them alone."""
        return {name: value.clone() for name, value in self._current.items()}

    def step(self, action: Tensor) -> Step:
        """One step of every copy. Those whose episode ends start another."""
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._carry(obs, info)
        final = {name: info[f"final_{name}"] for name in self._current}
        final["obs"] = final["obs"].float() if self._as_floats else final["obs"]
        for_goals = {name: info[name] for name in self._for_goals}
        return Step(
            self.less_offset(reward, terminated), terminated, truncated, terminated | truncated, final, info, for_goals
        )

    def less_offset(self, reward: Tensor, terminated: Tensor) -> Tensor:
        """As float32, without `--reward-offset`. A termination forgoes all later offsets, so the best policy stays."""
        if not self._offset:
            return reward.float()
        forgone = terminated.view(*terminated.shape, *[1] * (reward.dim() - terminated.dim())) * self._forgone
        return (reward - self._offset - forgone).float()

    def reset(self, **options: Any) -> None:
        """Start a new episode in every copy."""
        self._carry(*self.env.reset(options=options))

    def blank_step(self) -> Step:
        """With a step's shapes and dtypes, for a buffer's example."""
        obs = self._current["obs"]
        reward = torch.zeros(len(obs), *filter(None, [len(self.env.reward_teams)]), device=obs.device)
        never = torch.zeros(len(obs), dtype=torch.bool, device=obs.device)
        return Step(reward, never, never, never, self.now(), {}, self._for_goals)

    def with_outcome(self, *numbers: str, **fields: Tensor) -> Tensors:
        """For a buffer that is given `**step.outcome()`, these fields, and `numbers` that are shaped as rewards are."""
        blank = self.blank_step()
        return fields | dict.fromkeys(numbers, blank.reward) | blank.outcome()

    def example(self, action: Tensor, done: bool = True) -> Tensors:
        """For a buffer that is given `**now`, `action` and `**step.transition(done)`."""
        fields = self.now() | {"action": action} | self.blank_step().transition(done)
        first = ("obs", "action", "reward", "next_obs", "terminated", "done")
        pairs = [prefix + name for name in self._current for prefix in ("", "final_")]
        return {name: fields[name] for name in (*first, *pairs, *fields) if name in fields}

    def team_replay(
        self, capacity: int, on_cpu: bool, in_half: bool, done: bool = False, advice: str = ""
    ) -> ReplayBuffer:
        """With the fields of `example`, where each agent's action is a vector. `advice` is for one that cannot fit.

        Joint observations are large, so each is stored once though it is in two transitions, and with `in_half` as
        float16 if it fits.
        """
        assert self.env.agents is not None
        obs = self._current["obs"]
        example = self.example(obs.new_zeros(*obs.shape[:2], max(self.env.agents.action_sizes)), done)
        successors = {"obs": "next_obs"} | ({"state": "final_state"} if self.state_size else {})
        half = half_if_it_fits(obs, self.env.single_observation_space) if in_half else {}
        storage = "cpu" if on_cpu else None
        try:
            return ReplayBuffer(capacity, example, self._device, storage, successors=successors, storage_dtypes=half)
        except BufferSizeError as error:
            raise BufferSizeError(f"{error} {advice}".strip()) from None

    def state_moments(self) -> RunningMoments | None:
        """A new normaliser for `state`. None if there is no state."""
        wanted = self.state_size and "state_moments" not in self._not_stored
        return RunningMoments(self.state_size).to(self._device) if wanted else None

    def warn_if_unscaled(self, remedy: str) -> None:
        """For a script whose networks take the readings as they are."""
        warn_if_unscaled({"observations" if name == "obs" else name: x for name, x in self._current.items()}, remedy)

    def players_see_the_same(self) -> bool:
        """Whether two players of a turn-based game get one observation in a little random play."""
        with keeping_random_state(self._device):
            if found := players_see_the_same(self._make_on_cpu):
                notify(
                    "Two players can get the same observation, so the policy also takes `player`, the mover's index."
                )
        return found

    def _make(self, count: int) -> gpu_envs.Env:
        return self._sides.wrap(gpu_envs.make(self._env_id, count, self._device, **self._env_kwargs))

    def _make_on_cpu(self, count: int) -> gpu_envs.Env:
        return gpu_envs.make(self._env_id, count, **self._env_kwargs)

    def _evaluator(self, policy: Any, episodes: int, accelerate: Any) -> Evaluate:
        def evaluator(policy: Any, is_fast: bool) -> Evaluate:
            speed_up = accelerate if is_fast else lambda step: step
            given = self._env_id, episodes, self._device, self._env_kwargs, speed_up
            return gpu_envs.evaluator(policy, *given, worker_copies=self.env.num_envs)

        return self._sides.scoring(self.env, policy, evaluator)

    def _play(self, policy: Any, episodes: int) -> gpu_envs.Evaluation:
        kwargs = gpu_envs.without_training_defaults(self._env_id, self._env_kwargs)
        return self._play_once(policy, self._env_id, episodes, self._device, kwargs)

    def _play_once(self, policy: Any, *given: Any, **named: Any) -> gpu_envs.Evaluation:
        named["worker_copies"] = self.env.num_envs
        return self._sides.scoring(
            self.env, policy, lambda each, _: partial(gpu_envs.evaluate, each, *given, **named)
        )()

    def _shift_rewards(self, offset: float, gamma: float) -> None:
        if offset and gamma == 1:
            raise RunError("--reward-offset needs a discount below 1: add --reward-offset 0.")
        self._offset, self._forgone = offset, offset and offset * gamma / (1 - gamma)

    def _start(
        self,
        count: int,
        seed: int,
        supports: Supports,
        options: dict[str, Any],
        as_floats: bool = False,
        goals: bool = False,
        lacks_encoder: bool = False,
    ) -> None:
        self.env = env = self._make(count)
        obs, info = env.reset(seed=seed, options=options)
        supports.check(env, self._env_id, lacks_encoder)
        self._sides.settle(env)
        self._offline = supports.offline
        if goals and not env.goals:
            close_or_warn(env)
            cause = "Hindsight replay needs an environment that declares its goals, such as reach"
            raise RunError(f"{cause}. {self._env_id} does not.")
        has_state = supports.state == "any" or (supports.state == "privileged" and env.critics_see_state)
        self.state_size = math.prod(env.info_shapes.get("state", [0])) if has_state else 0
        wanted = {
            "state": self.state_size,
            "alive": env.agents,
            "action_mask": True,
            "player": env.turn_players,
            "goal_info": goals,
        }
        kept = {name: info[name] for name in wanted if wanted[name] and name in info and name not in self._not_stored}
        self._for_goals = {name: kept.pop(name) for name in kept.keys() & {"goal_info"}}
        self._as_floats, self._current = as_floats, {"obs": obs.float() if as_floats else obs, **kept}

    def _carry(self, obs: Tensor, info: Mapping[str, Tensor]) -> None:
        for name, value in self._current.items():
            value.copy_(obs if name == "obs" else info[name])


class PoolStream(Stream):
    """`run.open_pool` makes one. Its copies step at their own pace on the CPU, and an `AsyncCollector` steps them."""

    env: Any

    @property
    def inputs(self) -> Tensors:
        """As `now()`, but the tensors themselves, for the collector to keep current."""
        return self._current

    def _make(self, count: int) -> gpu_envs.Env:
        if self._sides.args.opponent == POOL:
            raise RunError("This script collects while it learns, so it has no moment to change a pool: use ppo_gpu.")
        if self._sides.args.opponent:
            return LockstepEnv(self._sides.wrap(self._make_on_cpu(count)))
        return gpu_envs.make_async(self._env_id, count, **self._limits, **self._env_kwargs)

    def _evaluator(self, policy: Any, episodes: int, accelerate: Any) -> Evaluate:
        self._sides.eval_opponent(self.env)  # now, rather than after training
        return lambda: self._play(policy, episodes)

    def _play(self, policy: Any, episodes: int) -> gpu_envs.Evaluation:
        """With no more workers than training has."""

        def make(env_id: str, num_envs: int, device: str, **kwargs: Any) -> gpu_envs.Env:
            return gpu_envs.make_async(env_id, num_envs, **self._limits, **kwargs)

        kwargs = gpu_envs.without_training_defaults(self._env_id, self._env_kwargs)
        kwargs |= {"worker_processes": self.env.processes} if self.env.processes else {}
        policy = copy.deepcopy(policy).cpu() if policy.state_dict() else policy
        return self._play_once(
            policy, self._env_id, episodes, "cpu", kwargs, make=gpu_envs.make if self._sides.args.opponent else make
        )


def with_known(defaults: Mapping[str, Any], env_id: str, env_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The user's arguments, over those of the script's defaults that the environment takes."""
    known = gpu_envs.default_kwargs(env_id) if defaults else {}
    return {**{name: value for name, value in defaults.items() if name in known}, **env_kwargs}
