"""On-policy storage: the latest steps of every environment, handed out in shuffled minibatches."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .lost import StepStore
from .memory import BufferSizeError, require_memory
from .rows import RowLayout


class RolloutBuffer(StepStore):
    """Holds `num_steps` steps as [steps, environments, ...], with the fields, shapes and dtypes of `example`.

    Both `add` and `minibatch` go round: after the last step or minibatch comes the first again.
    With `sequences`, a minibatch is all the steps of some environments, and stays [steps, environments, ...].
    With `groups`, that many equal stretches of the environments are shuffled apart, and a minibatch is [groups, ...].
    """

    def __init__(
        self,
        num_steps: int,
        example: Mapping[str, Tensor],
        device: torch.device | str = "cpu",
        num_minibatches: int = 1,
        *,
        sequences: bool = False,
        groups: int | None = None,
    ) -> None:
        self._layout = RowLayout(example)
        self.num_steps, self.num_envs = num_steps, len(next(iter(example.values())))
        self.device = torch.device(device)
        if not all(isinstance(size, int) and size > 0 for size in (num_steps, self.num_envs, num_minibatches)):
            raise BufferSizeError("A rollout's numbers of steps, environments and minibatches must be at least 1.")
        if groups is not None and (sequences or groups < 1 or self.num_envs % groups):
            raise ValueError(f"`groups` must divide the {self.num_envs:,} environments, and excludes `sequences`.")
        self._sequences, self._groups, envs = sequences, groups, self.num_envs // (groups or 1)
        size = envs * (1 if sequences else num_steps)
        if size % num_minibatches:
            raise BufferSizeError(
                f"{'The sequences' if sequences else f'{num_steps:,} steps'} of {envs:,} environments do not "
                f"split into {num_minibatches:,} equal minibatches: choose a --num-minibatches that divides {size:,}."
            )
        remedy = "lower --num-envs or --num-steps"
        require_memory(num_steps * self.num_envs, self._layout.row_bytes + 8, self.device, remedy)
        self._fields = {
            name: torch.zeros(num_steps, self.num_envs, *field.shape, dtype=field.dtype, device=device)
            for name, field in self._layout.fields.items()
        }
        self._order = torch.arange(size * (groups or 1), device=device).view(num_minibatches, -1)
        if groups:
            self._rows = self._order.view(num_steps, groups, envs).transpose(0, 1).reshape(groups, size).clone()
            self._deal(self._rows)
        # Tensors, because a captured graph would freeze Python integers.
        self._step = torch.zeros(1, dtype=torch.int64, device=device)
        self._minibatch = torch.zeros_like(self._step)
        self._broken: set[int] = set()  # environments whose whole episode was cut short by a crash
        super().__init__()

    def __getitem__(self, name: str) -> Tensor:
        """A field's live storage, [steps, environments, ...]. The next rollout overwrites it."""
        return self._fields[name]

    def __contains__(self, name: str) -> bool:
        return name in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def add(self, **fields: Tensor) -> None:
        """Copy in one step of every environment."""
        self._layout.check(fields, self.num_envs)
        for name, value in fields.items():
            self._fields[name].index_copy_(0, self._step, value.detach()[None].to(self.device))
        self._step.add_(1).remainder_(self.num_steps)

    def replace_lost_episodes(self, group_size: int = 1) -> bool:
        """For a rollout of whole episodes, whose field `playing` is False on padding. Call it once that is full.

        A group that has lost an episode with its worker becomes a copy of one that has not. False if there is none.
        """
        broken, self._broken = {env // group_size for env in self._broken}, set()
        intact = [group for group in range(self.num_envs // group_size) if group not in broken] if broken else []
        for group, source in zip(sorted(broken), itertools.cycle(intact)):
            for field in self._fields.values():
                groups = field.unflatten(1, (-1, group_size))
                groups[:, group] = groups[:, source]
        return bool(intact or not broken)

    def _position(self) -> Tensor:
        return self._step

    def _forget(self, since: int, lost: Tensor) -> bool:
        """The last real step ends its episode as a time limit would, and a copy of it takes the lost one's place."""
        fields, lost = self._fields, lost.to(self.device)
        is_one_step = len(lost) == self.num_envs and int(self._step) == (since + 1) % self.num_steps
        if is_one_step and "playing" in fields:
            self._broken.update((lost & fields["playing"][since]).nonzero()[:, 0].tolist())
            fields["playing"][since, lost] = False
            return False
        if not (is_one_step and since):
            self._step.fill_(since)
            return True
        if {"final_value", "value", "done"} <= fields.keys():  # such a value is only worked out at an episode's end
            running = lost & ~fields["done"][since - 1]
            fields["final_value"][since - 1, running] = fields["value"][since, running]
        for name, field in fields.items():
            if name in ("done", "truncated"):
                field[since - 1, lost] = True
            field[since, lost] = field[since - 1, lost]
        return False

    def state_dict(self) -> dict[str, Any]:
        """For steps that are kept from one iteration to the next. The order of the minibatches is not saved."""
        return {"fields": self._fields, "step": self._step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._step.copy_(state["step"])
        for name, field in self._fields.items():
            field.copy_(state["fields"][name])

    def shuffle(self) -> None:
        """Deal the transitions into new minibatches, and start again at the first."""
        if self._groups:
            self._deal(self._rows.gather(1, torch.rand_like(self._rows, dtype=torch.float64).argsort(1)))
        else:
            torch.randperm(self._order.numel(), out=self._order.view(-1))
        self._minibatch.zero_()

    def _deal(self, rows: Tensor) -> None:
        self._order.copy_(rows.unflatten(1, (len(self._order), -1)).transpose(0, 1).flatten(1))

    def minibatch(self, *names: str, **derived: Tensor) -> dict[str, Tensor]:
        """The next minibatch of the named fields (by default all) and of any further [steps, environments, ...]."""
        for name, value in derived.items():
            if name in self._fields or value.shape[:2] != (self.num_steps, self.num_envs):
                raise ValueError(f"{name!r} needs a new name, and a shape that starts {self.num_steps, self.num_envs}.")
        index = self._order.index_select(0, self._minibatch)[0]
        self._minibatch.add_(1).remainder_(self._order.shape[0])
        sources = {**{name: self._fields[name] for name in names or self._fields}, **derived}
        if self._sequences:
            return {name: value.index_select(1, index) for name, value in sources.items()}
        batch = {name: value.flatten(0, 1).index_select(0, index) for name, value in sources.items()}
        return {name: x.unflatten(0, (self._groups, -1)) for name, x in batch.items()} if self._groups else batch
