"""mjlab's tasks. They follow Isaac Lab's convention, but can leave resets to us, which keeps final observations."""

import contextlib
import io
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...errors import EnvError, import_extra, require_number, suggest
from ...interface import Env
from ...interface.reading import USUAL, Reading, score_key
from ..factory import Factory, parameters_of
from ..isolation.context import Context
from .isaac import IsaacConvention, as_dict, rows_of

# Of the figures that it logs at a reset, these are means over the episodes that ended, and the last are counts of them.
MEANS, COUNTS = ("Episode_Reward/", "Episode_Metrics/", "Metrics/"), "Episode_Termination/"


def quietly() -> Any:
    """It prints tables as it starts, and Warp prints a line for each kernel."""
    return contextlib.redirect_stdout(io.StringIO())


def mjlab_factory(env_id: str, name: str) -> Factory:
    with quietly():
        registry = import_extra("mjlab.tasks.registry", "mjlab", env_id)
    if name not in registry.list_tasks():
        raise EnvError(f"mjlab has no task {name!r}. {suggest(name, registry.list_tasks())}")

    def build(
        num_envs: int, device: torch.device | str, reading: Reading = USUAL, episode_length_s: float | None = None
    ) -> Env:
        config, place = registry.load_env_cfg(name), torch.device(device)
        config.scene.num_envs, config.auto_reset = num_envs, False
        if episode_length_s is not None:
            require_number("episode_length_s", episode_length_s, low=1e-6)
            config.episode_length_s = episode_length_s
        if reading.info_scores:
            raise EnvError(f"{env_id} reports all of its figures, and takes no info_scores.")
        # Terrains, and what is randomised once for each copy, are drawn now, from torch's generator as it stands.
        with quietly(), Context():
            make = import_extra("mjlab.envs", "mjlab", env_id).ManagerBasedRlEnv
            simulator = make(config, "cpu" if place.type == "cpu" else f"cuda:{place.index or 0}")
            return Mjlab(simulator, env_id, device, reading, getattr(registry.load_rl_cfg(name), "obs_groups", None))

    parameters = parameters_of(build)
    del parameters["reading"]
    return Factory(env_id, build, parameters, is_batched=True, reads=True)


def key_of(figure: str) -> str:
    return score_key(figure.removeprefix("Episode_").removeprefix("Metrics/").replace("/", "_").lower())


class Mjlab(IsaacConvention):
    def _trial(self, extras: Mapping[str, Any]) -> list[str]:
        self._figures = [name for name in extras["log"] if name.startswith((*MEANS, COUNTS))]
        return list(map(key_of, self._figures))

    def _begin(self, seed: int | None) -> tuple[Any, Mapping[str, Any]]:
        self._first_episode = torch.ones(self.inner.num_envs, dtype=torch.bool, device=self._place)
        with quietly():
            return super()._begin(seed)

    def _advance(self, action: Tensor) -> tuple[Any, Any, Tensor, Tensor, Tensor, dict[str, Tensor]]:
        with quietly():
            obs, reward, terminated, truncated, _ = self.simulator.step(action)
        final = obs = as_dict(obs)
        reward, terminated, truncated = reward.clone(), terminated.clone(), truncated.clone()
        done, scores = terminated | truncated, {name: torch.full_like(reward, torch.nan) for name in self._scores}
        # An evaluation counts first episodes only, and training may leave them out. So they have means of their own.
        for ended in (done & self._first_episode, done & ~self._first_episode) if done.any() else ():
            if count := int(ended.sum()):
                fresh, extras = self.simulator.reset(env_ids=ended.nonzero()[:, 0])
                obs = rows_of(ended, as_dict(fresh), obs)  # a reset draws new noise for every copy's observations
                for name in self._figures:
                    scores[key_of(name)][ended] = extras["log"].get(name, torch.nan) / (
                        count if name.startswith(COUNTS) else 1
                    )
        self._first_episode &= ~done
        if self.inner.cfg.is_finite_horizon:  # its time limit is part of the task
            terminated, truncated = done, torch.zeros_like(done)
        return obs, final, reward, terminated, truncated, scores
