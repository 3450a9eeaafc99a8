"""VMAS's scenarios, which are batched in torch already, so their tensors stay on the device."""

import warnings
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ... import sources
from ...errors import EnvError, import_extra, require_count, suggest
from ...interface import Agents, Env, Start
from ...interface.attributes import apply
from ...interface.env import final_twins
from ...interface.on_host import on_host
from ...interface.reading import USUAL, Reading
from ...interface.tensor_reader import TensorObservations, joined, privileged_in, require_scores, scores_in, space_of
from ...randomness import RandomStream, global_state, separate_randomness
from ..factory import Factory, keywords, parameters_of
from ..pettingzoo import joint_action_space, team_of
from .env import OnDeviceEnv

SET_HERE = "seed wrapper dict_spaces multidiscrete_actions clamp_actions grad_enabled terminated_truncated"
MAX_STEPS = 100


def vmas_factory(env_id: str, name: str) -> Factory:
    """`name` is that of a scenario which VMAS ships, or a file with its class, which is `Scenario` unless named."""
    if ":" in name or name.endswith(".py"):
        return scenario_of_vmas(env_id, *sources.find(name if ":" in name else f"{name}:Scenario"))
    return scenario_of_vmas(env_id, name, None)


def scenario_of_vmas(env_id: str, scenario: Any, source_file: str | None) -> Factory:
    if not (isinstance(scenario, str) or hasattr(scenario, "reset_world_at")):
        raise EnvError(f"{env_id} is no scenario of VMAS's. Name any other simulator without `vmas:`.")

    def build(num_envs: int, device: torch.device | str, reading: Reading = USUAL, **kwargs: Any) -> Env:
        return Vmas(scenario, num_envs, device, kwargs, reading)

    # A scenario does not list its own arguments.
    parameters = parameters_of(build) | keywords({"continuous_actions": ..., "max_steps": MAX_STEPS})
    del parameters["reading"]
    refused = dict.fromkeys(SET_HERE.split(), "the adapter sets it")
    return Factory(env_id, build, parameters, source_file, is_batched=True, refused=refused, reads=True)


def own_stream(shared: list[Any]) -> RandomStream:
    """All of VMAS's environments share one random state on the CPU, and on a GPU they draw from the learner's."""

    def get_state() -> list[Any]:
        return [*shared, torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []]

    def set_state(state: list[Any]) -> None:
        shared[:] = state[:3]
        torch.cuda.set_rng_state_all(state[3])

    return RandomStream(get_state, set_state, global_state())


def judge_copies_apart(scenario: Any) -> None:
    """`World.collides` asks whether two bodies touch in any copy, and some rewards skip near misses in all if not.

    A copy's penalties would then depend on its neighbours, and be rarer in an evaluation than in a large batch.
    """
    world, reward = scenario.world, scenario.reward

    def can_collide(a: Any, b: Any) -> bool:
        if a is b or not (a.collides(b) and b.collides(a) and any(x.movable or x.rotatable for x in (a, b))):
            return False
        reach = a.shape.circumscribed_radius() + b.shape.circumscribed_radius() + scenario.min_collision_distance
        return bool((torch.linalg.vector_norm(a.state.pos - b.state.pos, dim=-1) <= reach).any())

    def own_reward(agent: Any) -> Tensor:
        world.collides = can_collide
        try:
            return reward(agent)
        finally:
            del world.collides

    scenario.reward = own_reward


class Vmas(OnDeviceEnv):
    """VMAS resets one environment at a time, chosen by the host, so its steps cannot be captured."""

    def __init__(
        self,
        scenario: Any,
        num_envs: int,
        device: torch.device | str,
        kwargs: Mapping[str, Any],
        reading: Reading = USUAL,
    ) -> None:
        vmas = import_extra("vmas", "vmas", name := f"vmas:{getattr(scenario, '__name__', scenario)}")
        known = [*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios]
        if isinstance(scenario, str) and scenario not in known:
            raise EnvError(f"VMAS has no scenario {scenario!r}. {suggest(scenario, known)}")
        own = dict(kwargs)
        require_count("max_steps", limit := own.pop("max_steps", MAX_STEPS))
        self._stream = own_stream(vmas.simulator.environment.Environment.vmas_random_state)
        with self._stream, warnings.catch_warnings():
            warnings.filterwarnings("error", "Scenario kwargs")  # VMAS only warns of an argument that it does not know
            try:
                self.env = vmas.make_env(
                    scenario if isinstance(scenario, str) else scenario(), num_envs, device, clamp_actions=True, **own
                )
            except UserWarning as warning:
                raise EnvError(f"{name}: {str(warning).partition(' This will')[0]}") from None
            obs, infos = self._look()
        if hasattr(self.env.scenario, "min_collision_distance"):
            judge_copies_apart(self.env.scenario)

        self._reading = reading
        self._observations = [TensorObservations(space_of(own), reading, torch.device(device)) for own in obs]
        privileged = [part for each in self._observations for part in each.privileged]
        known = [*(part.name for each in self._observations for part in each.parts), *chain(*infos)]
        reading.require_found(privileged, [name for info in infos for name in privileged_in(info, reading)], known)
        require_scores(infos, reading)
        each = [
            spaces.Discrete(space.n) if hasattr(space, "n") else spaces.Box(space.low, space.high)
            for space in self.env.action_space
        ]
        action_space, action_sizes = joint_action_space(each)
        names = tuple(agent.name for agent in self.env.agents)
        obs_sizes = tuple(spaces.flatdim(each.space) for each in self._observations)
        agents = Agents(names, tuple(map(team_of, names)), obs_sizes, action_sizes)
        observation_space = spaces.Box(-np.inf, np.inf, (len(names), max(agents.obs_sizes)))
        super().__init__(num_envs, device, observation_space, action_space, limit, agents)
        self._limit, self._action_sizes = limit, action_sizes
        self._elapsed = torch.zeros(num_envs, dtype=torch.int64, device=self.device)

    def reset(self, *, seed: int | None = None, options: Mapping[str, Any] | None = None) -> Start:
        stagger = self._wants_stagger(options)
        with self._stream, torch.enable_grad():
            obs, infos = self.env.reset(seed=seed, return_info=True)
        if seed is not None:
            self._seed_stream(seed)
        seen = self._see(obs, infos)
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        self._elapsed.copy_(torch.randint(self._limit if stagger else 1, (self.num_envs,), generator=generator))
        return self._start(seen, scores_in(infos, self._reading), stagger)

    @on_host
    @torch.enable_grad()
    def _simulate(self, action: Tensor) -> dict[str, Tensor]:
        actions = [
            (own[:, :size] if own.dim() == 2 else own[:, None]).detach().clone()
            for own, size in zip(action.unbind(1), self._action_sizes, strict=True)
        ]
        with self._stream:
            obs, rewards, terminated, infos = self.env.step(actions)
            final, reward = self._see(obs, infos), torch.stack(rewards, dim=1).reshape(self.num_envs, -1).float()
            truncated = self._elapsed.add_(1) >= self._limit
            done, seen = terminated | truncated, {name: value.clone() for name, value in final.items()}
            if len(ended := done.nonzero()[:, 0].tolist()) == self.num_envs:
                seen = self._see(*self.env.reset(return_info=True))
            elif ended:
                for index in ended:
                    self.env.reset_at(index, return_observations=False)
                for name, value in self._see(*self._look()).items():
                    seen[name][done] = value[done]
        self._elapsed.masked_fill_(done, 0)
        outcome = {"reward": reward, "terminated": terminated, "truncated": truncated}
        info = seen | final_twins(final) | outcome | scores_in(infos, self._reading)
        return {name: value.detach() for name, value in info.items()}

    def _seed_stream(self, seed: int) -> None:
        with self._stream:
            self.env.seed(seed ^ 2**31)

    def _each(self, verb: str, name: str, *given: Any) -> list[Any]:
        with separate_randomness():
            return [apply(self.env.scenario, verb, name, *given)]

    def _look(self) -> Any:
        """Each agent's observation and info."""
        return self.env.get_from_scenario(True, False, True, False)

    def _see(self, obs: list[Any], infos: list[Any]) -> dict[str, Tensor]:
        pairs = list(zip(self._observations, obs, strict=True))
        rows = [reader(own).flatten(1).float().T for reader, own in pairs]
        seen = {"obs": torch.nn.utils.rnn.pad_sequence(rows).permute(2, 1, 0).contiguous()}
        privileged = [value for reader, own in pairs for value in reader.state(own)]
        privileged += [value for info in infos for value in privileged_in(info, self._reading).values()]
        # A central critic sees the state in place of the observations.
        return seen | {"state": joined([seen["obs"], *privileged])} if privileged else seen

    def _end_next_step(self, row: int) -> None:
        self._elapsed[row] = self._limit
