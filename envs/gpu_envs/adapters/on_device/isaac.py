"""Vector environments in torch that follow Isaac Lab's convention, whose tensors stay on the device."""

import inspect
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.utils._pytree import tree_map

from ...errors import EnvError, suggest, warn_once
from ...interface import Start
from ...interface.attributes import apply
from ...interface.env import final_twins
from ...interface.on_host import on_host
from ...interface.reading import MASK_NAMES, PRIVILEGED_NAMES, USUAL, Reading
from ...interface.spaces.plain_data import box_like
from ...interface.tensor_reader import (
    TensorObservations,
    in_words,
    joined,
    require_scores,
    scores_in,
    space_of,
    where_rows,
)
from ...randomness import seed_globals
from ..host.copies import STEP, unpack
from ..isolation.context import Context
from .env import OnDeviceEnv

ACTOR_GROUPS = ("policy", "actor")
FINAL_NAMES = ("final_obs", "final_observation")


def follows_isaac_lab(made: Any) -> bool:
    """Gymnasium's own vector environments have an adapter of their own, unless they name a group for the policy."""
    inner = getattr(made, "unwrapped", made)
    if isinstance(made, gymnasium.vector.VectorEnv):
        seen = made.single_observation_space
        return hasattr(inner, "device") and isinstance(seen, spaces.Dict) and "policy" in seen.spaces
    return hasattr(inner, "num_envs") and hasattr(inner, "step") and not hasattr(inner, "possible_agents")


def action_space_of(simulator: Any, env_id: str) -> spaces.Space[Any]:
    space = getattr(simulator, "single_action_space", None)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return space
    if hasattr(space, "low"):  # also a Box of the simulator's own class
        return box_like(space)
    if space is None and hasattr(simulator, "num_actions"):
        return spaces.Box(-np.inf, np.inf, (simulator.num_actions,))
    raise EnvError(
        f"{env_id} must have a single_action_space that is a Box, Discrete or MultiDiscrete, or num_actions."
    )


def as_dict(obs: Any) -> Any:
    """A copy, also of a TensorDict: these simulators reuse their tensors."""
    return {key: as_dict(value) for key, value in obs.items()} if hasattr(obs, "items") else obs.detach().clone()


def actor_groups(declared: Any, known: list[str], env_id: str) -> list[str]:
    """Those that `obs_groups` gives to the actor, in rsl_rl's form. Empty if it names none."""
    if not isinstance(declared, Mapping):
        return []
    named = [name for role in ACTOR_GROUPS for name in declared.get(role, ())]
    for name in named:
        if name not in known:
            raise EnvError(
                f"The obs_groups of {env_id} name {name!r}, which it does not observe. {suggest(name, known)}"
            )
    return named


class IsaacConvention(OnDeviceEnv):
    """Observations are a dict of groups. `step` resets what ends, and gives Gymnasium's five results as tensors."""

    def __init__(
        self, simulator: Any, env_id: str, device: torch.device | str, reading: Reading = USUAL, groups: Any = None
    ) -> None:
        """`groups` stands in for the simulator's `obs_groups`."""
        self.simulator, self.inner = simulator, getattr(simulator, "unwrapped", simulator)
        self._env_id, self._reading = env_id, reading
        self._place = torch.device(getattr(self.inner, "device", "cpu"))
        self._context = Context({"folder": os.getcwd(), "dtype": torch.get_default_dtype()})  # as it was made in
        with self._context:
            obs, extras = self._begin(None)
        if not (isinstance(obs, Mapping) and obs.keys() & {*ACTOR_GROUPS}):
            raise EnvError(f"{env_id} has num_envs, so its observations must be a dict of tensors with the key policy.")
        if obs.keys() & {*MASK_NAMES}:
            raise EnvError(f"{env_id} has an action mask, which this convention does not deliver: use a BatchedEnv.")
        named = actor_groups(groups or getattr(self.inner, "obs_groups", None), list(obs), env_id)
        if named and reading.privileged_keys is not None:
            others = [name for name in obs if name not in (*named, *PRIVILEGED_NAMES)]
            reading = replace(reading, privileged_keys=(*reading.privileged_keys, *others))
        self._observations = read = TensorObservations(space_of(obs), reading, self._place)
        reading.require_found(read.privileged, (), list(obs))
        unplaced = sorted({str(part.path[0]) for part in read.parts} - {*(named or ACTOR_GROUPS)})
        if unplaced and reading.privileged_keys is not None:
            hidden = ",".join([*reading.privileged_keys, *unplaced])
            raise EnvError(
                f"{env_id} also observes {', '.join(unplaced)}, which a deployed policy may not have. For the critic "
                f"alone, add --env-kwargs privileged_keys={hidden}. For the actor, give the simulator the attribute "
                f"obs_groups = {{'policy': {[name for name in obs if name in (*ACTOR_GROUPS, *unplaced)]}}}."
            )
        limit = getattr(self.inner, "max_episode_length", None)
        super().__init__(
            self.inner.num_envs, device, read.space, action_space_of(self.inner, env_id), limit and int(limit)
        )
        self.observation_parts = read.parts
        self._scores = self._trial(extras)

    def _trial(self, extras: Mapping[str, Any]) -> list[str]:
        """Many fill their extras only in steps. Says what this one cannot give, and returns the keys of its scores."""
        space = self.single_action_space
        space.seed(0)
        action = torch.as_tensor(np.array([space.sample()] * self.num_envs), device=self._place)
        with self._context:
            _, reward, terminated, truncated, extras = unpack(self.simulator.step(action), "step", STEP)
        for name, value in (("reward", reward), ("terminated", terminated), ("truncated", truncated)):
            if not isinstance(value, Tensor) or value.numel() != self.num_envs:
                raise EnvError(f"{self._env_id} must give {name} as a tensor of all copies, not {in_words(value)}.")
        require_scores([extras], self._reading)
        if not any(name in extras for name in FINAL_NAMES):
            warn_once(
                f"{self._env_id} gives no extras['final_obs'] in a trial step. Where an episode ends without one, the "
                "observation before its last step stands in, as in rsl_rl, so values at time limits are less exact."
            )
        if unread := extras.keys() & {*PRIVILEGED_NAMES, *MASK_NAMES}:
            raise EnvError(f"{self._env_id} has {min(unread)} in its extras, which this convention does not deliver.")
        if extras.keys() & {"log", "episode"}:
            warn_once(
                f"The means in the extras of {self._env_id} are not reported: "
                "name a tensor with an entry for each copy in info_scores."
            )
        return list(scores_in([extras], self._reading))

    def _begin(self, seed: int | None) -> tuple[Any, Mapping[str, Any]]:
        if seed is not None:
            seed_globals(seed)
        takes_seed = "seed" in inspect.signature(self.simulator.reset).parameters
        obs, extras = unpack(self.simulator.reset(**{"seed": seed} if takes_seed else {}), "reset", "observation, info")
        return as_dict(obs) if hasattr(obs, "items") else obs, extras

    def _advance(self, action: Tensor) -> tuple[Any, Any, Tensor, Tensor, Tensor, dict[str, Tensor]]:
        """The observations after and before any reset, the reward, the two ends, and the scores."""
        obs, reward, terminated, truncated, extras = self.simulator.step(action)
        obs, done = as_dict(obs), (terminated.bool() | truncated.bool()).flatten()
        given = next((as_dict(extras[name]) for name in FINAL_NAMES if extras.get(name) is not None), self._latest)
        return obs, rows_of(done, given, obs), reward, terminated, truncated, scores_in([extras], self._reading)

    def reset(self, *, seed: int | None = None, options: Mapping[str, Any] | None = None) -> Start:
        stagger = self._wants_stagger(options) and hasattr(self.inner, "episode_length_buf")
        with self._context:
            self._latest, _ = self._begin(seed)
            if stagger:
                self.inner.episode_length_buf.random_(self.max_episode_steps)
        if seed is not None:
            self._seed_stream(seed)
        return self._start(self._see(self._latest), self._all_scores({}), stagger)

    @on_host
    @torch.no_grad()
    def _simulate(self, action: Tensor) -> dict[str, Tensor]:
        action = action.to(self._place, copy=True)
        with self._context:
            self._latest, final, *outcome, scores = self._advance(action)
        dtypes = {"reward": torch.float32, "terminated": torch.bool, "truncated": torch.bool}
        info = {
            name: x.flatten().to(self.device, dtypes[name], copy=True) for name, x in zip(dtypes, outcome, strict=True)
        }
        return info | self._see(self._latest) | final_twins(self._see(final)) | self._all_scores(scores)

    def _seed_stream(self, seed: int) -> None:
        self._context.seed(seed)

    def _see(self, obs: Any) -> dict[str, Tensor]:
        seen, privileged = {"obs": self._observations(obs)}, self._observations.state(obs)
        seen |= {"state": joined(privileged)} if privileged else {}
        return {name: value.to(self.device) for name, value in seen.items()}

    def _all_scores(self, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        blank = torch.full((self.num_envs,), torch.nan, device=self.device)
        return {name: given.get(name, blank).to(self.device, copy=True) for name in self._scores}

    def _each(self, verb: str, name: str, *given: Any) -> list[Any]:
        with self._context:
            return [apply(self.inner, verb, name, *given)]

    def _end_next_step(self, row: int) -> None:
        if self.max_episode_steps and hasattr(self.inner, "episode_length_buf"):
            self.inner.episode_length_buf[row] = self.max_episode_steps

    def close(self) -> None:
        if hasattr(self.simulator, "close"):
            with self._context:
                self.simulator.close()


def rows_of(chosen: Tensor, first: Any, second: Any) -> Any:
    """Observations with the `chosen` rows from the first, and the others from the second."""
    return tree_map(lambda a, b: where_rows(chosen, a, b), first, second)
