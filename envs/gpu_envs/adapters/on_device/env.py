"""The step that the adapters of simulators with device tensors share."""

from abc import abstractmethod

import torch
from torch import Tensor

from ...interface import Env, Start, Step
from ...interface.env import as_step


class OnDeviceEnv(Env):
    """The simulator is called from Python, and the work around that call can be recorded."""

    @torch.no_grad()
    def step(self, action: Tensor) -> Step:
        self._check_action(action)
        obs, reward, terminated, truncated, info = as_step(self._simulate(action))
        self._statistics.record_scores(terminated | truncated, info)
        self._statistics.record(reward, terminated | truncated)
        return obs, reward, terminated, truncated, info

    def _seed_stream(self, seed: int) -> None:
        """Seed the global generators as the simulator sees them, with a stream that a learner of that seed lacks."""

    def _start(self, seen: dict[str, Tensor], scores: dict[str, Tensor], stagger: bool) -> Start:
        """The result of a reset, from `obs` and any `state`."""
        self._statistics.reset(count_first_episodes=not stagger)
        info = seen | {f"final_{name}": value.clone() for name, value in seen.items()} | scores
        obs = info.pop("obs")
        self._note_info(info)
        return obs, info

    @abstractmethod
    def _simulate(self, action: Tensor) -> dict[str, Tensor]:
        """The step's info, with `obs`, `reward`, `terminated` and `truncated` in it. Mark it `on_host`."""
