"""Replay of stacked frames, each stored once."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .lost import StepStore
from .memory import BufferSizeError, require_memory
from .rows import RowLayout


class FrameReplayBuffer(StepStore):
    """`obs` and `next_obs` are [environments, frames, ...], oldest first; an episode's first repeats one frame.

    Each environment has a ring of slots. A slot holds one frame, and the other fields of the step that led to it. An
    episode's first frame takes a slot of its own, so `capacity` counts frames.
    """

    def __init__(self, capacity: int, example: Mapping[str, Tensor], device: torch.device | str = "cpu") -> None:
        self._given, self.device = RowLayout(example), torch.device(device)
        if missing := {"obs", "next_obs", "reward", "terminated", "done"} - example.keys():
            raise ValueError(f"Replay of frames needs the field {min(missing)!r}.")
        obs, next_obs, reward, done = (self._given.fields[name] for name in ("obs", "next_obs", "reward", "done"))
        if not obs.shape or obs[:2] != next_obs[:2] or reward.shape or done[:2] != ((), torch.bool):
            raise ValueError("`obs` and `next_obs` must be like stacks, `reward` one number and `done` one bool.")
        self._num_envs, self._stack, *frame = example["obs"].shape
        self._length = int(capacity) // self._num_envs
        if self._length <= self._stack + 1:
            least = (self._stack + 2) * self._num_envs
            raise BufferSizeError(f"These stacks need a capacity (--buffer-size) of at least {least:,}.")
        stored = {name: value for name, value in example.items() if name not in ("obs", "next_obs")}
        stored["frame"] = example["obs"][:, 0]
        require_memory(capacity, RowLayout(stored).row_bytes + 16, self.device, "lower the capacity (--buffer-size)")
        slots = (self._length, self._num_envs)
        self._frames = torch.zeros(*slots, *frame, dtype=stored.pop("frame").dtype, device=device)
        self._fields = {name: x.new_zeros(*slots, *x.shape[1:], device=device) for name, x in stored.items()}
        self._age = torch.zeros(slots, dtype=torch.int64, device=device)  # steps since the episode's first frame
        self._envs = torch.arange(self._num_envs, device=device)
        self._written, self._fresh = torch.zeros_like(self._envs), torch.ones_like(self._envs, dtype=torch.bool)
        # Steps are numbered as they come. Each is at a slot, counted past the ring's end, and they go stale in order.
        self._slot_of, self._steps = torch.zeros_like(self._age), self._envs.new_zeros(1)
        self._oldest = torch.zeros_like(self._envs)
        super().__init__()

    def add(self, **fields: Tensor) -> None:
        """One step of every environment. `obs` must be the last `next_obs`, unless that step was `done`."""
        self._given.check(fields, self._num_envs)
        written = self._written + self._fresh
        before, after = ((written - 1) % self._length, self._envs), (written % self._length, self._envs)
        age = self._age[before].masked_fill(self._fresh, 0)
        self._frames[before], self._age[before] = fields["obs"][:, -1], age
        self._frames[after], self._age[after] = fields["next_obs"][:, -1], age + 1
        for name, storage in self._fields.items():
            storage[after] = fields[name].detach()
        self._written.copy_(written + 1)
        self._fresh.copy_(fields["done"])
        self._slot_of.index_copy_(0, self._steps % self._length, written[None])
        self._steps.add_(1)
        # At most two frames were overwritten, and a frame is in the stacks of at most stack + 1 steps.
        oldest = self._oldest + torch.arange(2 * self._stack + 2, device=self.device)[:, None]
        stale = ~self._is_whole(self._slot_of[oldest % self._length, self._envs]) & (oldest < self._steps)
        self._oldest.add_(stale.sum(0))

    def sample_n_step(self, batch_size: int, steps: int, gamma: float) -> dict[str, Tensor]:
        """Uniform transitions that span up to `steps` steps, as `ReplayBuffer.sample_n_step` gives them."""
        if steps < 1:
            raise ValueError(f"A transition spans at least 1 step, not {steps}.")
        counts = (self._steps - self._oldest).cumsum(0)
        torch._assert_async(counts[-1] > 0, "The replay buffer is empty: add transitions before sampling.")
        drawn = torch.randint(2**62, (batch_size,), device=self.device) % counts[-1]
        env = torch.searchsorted(counts, drawn + 1)
        slot = self._slot_of[(self._steps - counts[env] + drawn) % self._length, env]
        slot, newer = slot % self._length, self._written[env] - 1 - slot

        ahead = torch.arange(steps, device=self.device)
        window = ((slot[:, None] + ahead) % self._length, env[:, None])
        spanned = ((ahead <= newer[:, None]) & (self._age[window] > 0)).long().cumprod(1).bool()
        last = (slot + spanned.sum(1) - 1) % self._length
        at_last = {"terminated", "done", *(name for name in self._fields if name.startswith(("next_", "final_")))}
        return {
            **{name: value[last if name in at_last else slot, env] for name, value in self._fields.items()},
            "obs": self._stack_at((slot - 1) % self._length, env, self._age[slot, env] - 1),
            "next_obs": self._stack_at(last, env, self._age[last, env]),
            "reward": (torch.where(spanned, self._fields["reward"][window], 0) * gamma**ahead).sum(1),
            "discount": gamma ** spanned.sum(1).float(),
        }

    def end_episodes(self) -> None:
        """The environments were restarted, so the next step begins an episode."""
        self._fresh.fill_(True)

    def state_dict(self) -> dict[str, Any]:
        filled = self._frames[: int(self._written.max())]
        fields = {f"fields.{name}": value for name, value in self._fields.items()}
        return {"frames": filled, "age": self._age, "written": self._written, "fresh": self._fresh, **fields}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["age"].shape != self._age.shape:
            raise ValueError(f"The saved buffer has {tuple(state['age'].shape)} slots, not {tuple(self._age.shape)}.")
        if (saved := tuple(state["frames"].shape[2:])) != self._frames.shape[2:]:
            raise ValueError(f"The saved buffer has frames of shape {saved}, not {tuple(self._frames.shape[2:])}.")
        self._written.copy_(state["written"])
        for name, own in self.state_dict().items():
            own.copy_(state[name])
        slots = self._written + torch.arange(-self._length, 0, device=self.device)[:, None]
        whole = self._is_whole(slots) & (self._age[slots % self._length, self._envs] > 0)
        self._slot_of.copy_(torch.where(whole, slots, -1).sort(0).values)
        self._steps.fill_(self._length)
        self._oldest.copy_(self._length - whole.sum(0))

    def _position(self) -> Tensor:
        return self._steps

    def _forget(self, since: int, lost: Tensor) -> bool:
        """A lost step's slot becomes one that no step led to, and the last real step is drawn in its place."""
        envs = lost.nonzero()[:, 0].to(self.device)
        for step in range(since, int(self._steps)):
            self._age[self._slot_of[step % self._length, envs] % self._length, envs] = 0
            self._slot_of[step % self._length, envs] = self._slot_of[(step - 1) % self._length, envs]
        self._oldest[envs] = torch.where(self._oldest[envs] < since, self._oldest[envs], self._steps)
        self._fresh[envs] = True
        return bool((self._oldest == self._steps).all())

    def _is_whole(self, slots: Tensor) -> Tensor:
        """Whether the steps at these slots, [count, environments], still have all their frames."""
        age = self._age[slots % self._length, self._envs]
        return slots - age.clamp(max=self._stack) >= self._written - self._length

    def _stack_at(self, slot: Tensor, env: Tensor, age: Tensor) -> Tensor:
        back = torch.minimum(torch.arange(self._stack - 1, -1, -1, device=self.device), age[:, None])
        rows = (slot[:, None] - back) % self._length * self._num_envs + env[:, None]
        return self._frames.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)
