"""Replay that pretends a goal reached later in the episode was the one wanted (Andrychowicz et al., 2017)."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .replay import ReplayBuffer


class HindsightReplayBuffer(ReplayBuffer):
    """Needs the fields `obs` and `next_obs` [envs, size], and `reward`, `terminated` and `done` [envs].

    `achieved` and `desired` are where an observation holds the two goals. `judge(achieved, desired)` gives the
    reward and `terminated` of a step that ends at `achieved`. A field `goal_info` is its third argument.
    `review` is as in `gpu_envs.Goals`.
    """

    _own_row_bytes = 16

    def __init__(
        self,
        capacity: int,
        example: Mapping[str, Tensor],
        device: torch.device | str = "cpu",
        storage_device: torch.device | str | None = None,
        *,
        achieved: slice,
        desired: slice,
        judge: Callable[..., tuple[Tensor, Tensor]],
        review: Callable[..., Tensor] | None = None,
    ) -> None:
        super().__init__(capacity, example, device, storage_device)
        self._require_fields("Hindsight", "obs", "next_obs", "reward", "terminated", "done")
        self.achieved, self.desired, self.judge, self.review = achieved, desired, judge, review
        # Each environment has a ring of episodes. A transition knows its episode, and an episode its latest transition.
        self._ring = (capacity // self._num_envs + 1) * self._num_envs
        self._running = torch.arange(self._num_envs, device=self.storage_device)
        self._episode, self._latest = self._running.new_zeros(capacity), self._running.new_zeros(self._ring)

    def add(self, **fields: Tensor) -> None:
        self._given.check(fields, self._num_envs)
        numbers = self._added + torch.arange(self._num_envs, device=self.storage_device)
        super().add(**fields)
        self._episode.index_copy_(0, numbers % self.capacity, self._running)
        self._latest.index_copy_(0, self._running, numbers)
        self._running.add_(self._num_envs * fields["done"].to(self.storage_device)).remainder_(self._ring)

    def end_episodes(self) -> None:
        if not self._empty:
            newest = self._gather(self._added + torch.arange(-self._num_envs, 0, device=self.storage_device))
            self._running.add_(self._num_envs * ~newest["done"].to(self.storage_device)).remainder_(self._ring)
        super().end_episodes()

    def sample_relabelled(self, batch_size: int, share: float = 0.8) -> dict[str, Tensor]:
        """With chance `share`, a transition's goal is what it or a later step of its episode achieved."""
        numbers = self._draw(batch_size, self._added)
        latest = self._latest.index_select(0, self._episode.index_select(0, numbers % self.capacity))
        steps = torch.randint_like(numbers, 2**62) % ((latest - numbers) // self._num_envs + 1)
        batch, later = self._gather(numbers), self._gather(numbers + self._num_envs * steps)
        achieved, wanted = batch["next_obs"][:, self.achieved], batch["next_obs"][:, self.desired]
        goal, changed = later["next_obs"][:, self.achieved], torch.rand(batch_size, device=self.device) < share
        info = [batch["goal_info"]] if "goal_info" in batch else []
        for_real_goal, explained = self.judge(achieved, wanted, *info)
        if self.review:
            explained = self.review(batch["reward"], batch["terminated"], achieved, wanted, *info)
        reward, terminated = self.judge(achieved, goal, *info)
        # What the real goal does not explain, such as the cost of a collision, stays under any goal.
        reward = reward + (batch["reward"] - for_real_goal.to(batch["reward"].dtype))
        # So does an end such as a fall.
        terminated = terminated | (batch["terminated"] & ~explained)
        relabelled = {
            "reward": torch.where(changed, reward.to(batch["reward"].dtype), batch["reward"]),
            "terminated": torch.where(changed, terminated, batch["terminated"]),
        }
        for name in ("obs", "next_obs"):
            relabelled[name] = batch[name].clone()
            relabelled[name][:, self.desired] = torch.where(changed[:, None], goal, batch[name][:, self.desired])
        return {**batch, **relabelled}

    def state_dict(self) -> dict[str, Any]:
        filled = int(self._added)
        rings = {"episode": self._episode[:filled], "latest": self._latest[: filled + self._num_envs]}
        return {**super().state_dict(), "running": self._running, **rings}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        for name, own in (("running", self._running), ("episode", self._episode), ("latest", self._latest)):
            own.zero_()[: len(state[name])] = state[name]
