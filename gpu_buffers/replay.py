"""Uniform replay in a ring of packed rows."""

import math
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from .lost import StepStore
from .memory import BufferSizeError, require_memory
from .rows import Batch, RowLayout
from .successors import SLOTS_PER_TRANSITION, SharedValues


class ReplayBuffer(StepStore):
    """Holds the latest `capacity` transitions, with the fields, shapes and dtypes of `example`.

    The first axis of every field is the environments. Batches arrive on `device`. The rows are kept there too,
    unless `storage_device` names another place; `add` and `sample` then cannot be captured in a CUDA graph.

    `successors={"obs": "next_obs"}` stores each value of such a pair once. `storage_dtypes={"obs": torch.float16}`
    rounds a float field, and its successor, while it is stored. `rounded` then has that dtype, and the least and the
    greatest value that each entry was given, by which a run tells whether the dtype is too narrow.
    """

    _own_row_bytes = 0  # what a subclass keeps for each transition

    def __init__(
        self,
        capacity: int,
        example: Mapping[str, Tensor],
        device: torch.device | str = "cpu",
        storage_device: torch.device | str | None = None,
        *,
        successors: Mapping[str, str] | None = None,
        storage_dtypes: Mapping[str, torch.dtype] | None = None,
    ) -> None:
        self.capacity = capacity
        self.device = torch.device(device)
        self.storage_device = torch.device(storage_device or device)
        self._given = RowLayout(example)
        self._num_envs = len(next(iter(example.values())))
        self._successors, self._dtypes = dict(successors or {}), dict(storage_dtypes or {})
        self._check_options()
        self._require_room(self._num_envs)

        pair_of_slots = torch.zeros(self._num_envs, 2, dtype=torch.int64)
        self._layout = RowLayout(self._as_stored(example, dict.fromkeys(self._successors, pair_of_slots)))
        shared = {name: self._dtypes.get(name, example[name].dtype) for name in self._successors}
        slot_bytes = sum(8 + example[name].shape[1:].numel() * dtype.itemsize for name, dtype in shared.items())
        row_bytes = self._layout.row_bytes + self._own_row_bytes + math.ceil(SLOTS_PER_TRANSITION * slot_bytes)
        require_memory(capacity, row_bytes, self.storage_device, "lower the capacity (--buffer-size)")
        self._blocks = self._layout.allocate(capacity, self.storage_device)
        self._shared = {n: SharedValues(capacity, example[n], shared[n], self.storage_device) for n in shared}
        self.rounded: dict[str, tuple[torch.dtype, Tensor, Tensor]] = {}
        for name, dtype in self._dtypes.items():
            low = example[name].new_full(example[name].shape[1:], math.inf, device=self.device)
            self.rounded[name] = dtype, low, -low
            if name in self._successors:  # apart too, since the start of an episode may hide how little follows it
                self.rounded[self._successors[name]] = dtype, low.clone(), -low
        # Transitions are numbered as they come. Tensors, because a captured graph would freeze Python integers.
        self._added = torch.zeros((), dtype=torch.int64, device=self.storage_device)
        self._oldest = torch.zeros_like(self._added)
        self._empty, self._whole_steps = True, True
        super().__init__()

    @classmethod
    def of_one_environment(cls, steps: Mapping[str, Tensor], device: torch.device | str = "cpu") -> Self:
        """A full buffer, whose first axis was these consecutive steps."""
        buffer = cls(len(steps["done"]), {name: values[:1] for name, values in steps.items()}, device)
        buffer.add(**steps)
        buffer._whole_steps = True
        return buffer

    def __len__(self) -> int:
        """How many transitions are held. It reads from the device, so keep it out of hot paths."""
        return int(self._added - self._oldest)

    def add(self, **fields: Tensor) -> None:
        """Copy in one transition per environment, over the oldest ones once the ring is full."""
        count = self._given.check(fields, self._num_envs if self._shared else None)
        self._require_room(count)
        for name, (_, low, high) in list(self.rounded.items())[::-1] if count else ():
            low.clamp_(max=fields[name].detach().amin(0).to(self.device))
            high.clamp_(min=fields[name].detach().amax(0).to(self.device))
            if name in self._successors:
                low.clamp_(max=self.rounded[self._successors[name]][1])
                high.clamp_(min=self.rounded[self._successors[name]][2])
        slots = {}
        for name, shared in self._shared.items():
            slots[name], oldest = shared.add(fields[name], fields[self._successors[name]], self._added)
            self._oldest.clamp_(min=oldest)
        index = (self._added + torch.arange(count, device=self.storage_device)) % self.capacity
        stored = {name: value.to(self.storage_device) for name, value in self._as_stored(fields, slots).items()}
        for dtype, rows in self._layout.pack(stored).items():
            self._blocks[dtype].index_copy_(0, index, rows)
        self._oldest.clamp_(min=self._added.add_(count) - self.capacity)
        if count:
            self._empty = False
        if count not in (0, self._num_envs):
            self._whole_steps = False

    def sample(self, batch_size: int, out: Batch | None = None) -> Batch:
        """Draw transitions uniformly, with replacement. `out`, an earlier batch, is refilled and returned."""
        numbers = self._draw(batch_size, self._added)
        batch = self._gather(numbers, out)
        for name, value in self._annotate(numbers).items():
            batch[name] = value if out is None else out[name].copy_(value)
        return batch

    def sample_n_step(self, batch_size: int, steps: int, gamma: float) -> dict[str, Tensor]:
        """Transitions that span `steps` steps, or fewer where the field `done` or the newest step comes first.

        `reward` is their discounted sum, and the new field `discount` is gamma ** (steps spanned). `done`, `terminated`
        and the fields named `next_...` or `final_...` are those of the last step.
        """
        self._require_fields("N-step sampling", "reward", "done")
        self._require_steps(steps)
        numbers = self._draw(batch_size, self._added)
        batch = {**self._gather(numbers), **self._annotate(numbers)}
        if steps == 1:
            return {**batch, "discount": torch.full((batch_size,), gamma, device=self.device)}

        ahead = torch.arange(steps, device=self.storage_device)
        window, stored = numbers[:, None] + self._num_envs * ahead, self._layout.unpack(self._blocks)
        reward, done = (stored[name][window % self.capacity] for name in ("reward", "done"))
        last = torch.where(done | (window + self._num_envs >= self._added), ahead, steps - 1).amin(1)
        per_step = (-1, steps, *[1] * (reward.dim() - 2))
        discounts = gamma ** ahead.view(per_step).to(batch["reward"].dtype)
        reward = torch.where((ahead <= last[:, None]).view(per_step), reward, 0) * discounts
        for name, value in self._gather(numbers + self._num_envs * last).items():
            if name in ("done", "terminated") or name.startswith(("next_", "final_")):
                batch[name] = value
        return {**batch, "reward": reward.sum(1).to(self.device), "discount": gamma ** (last + 1.0).to(self.device)}

    def sample_sequences(self, batch_size: int, length: int) -> dict[str, Tensor]:
        """Windows of consecutive steps of one environment, as [length, batch, ...]. They may span an episode's end."""
        window = self._windows(batch_size, length, span=length)
        return {name: x.unflatten(0, window.shape) for name, x in self._gather(window.flatten()).items()}

    def sample_episodes(self, batch_size: int, length: int) -> dict[str, Tensor]:
        """Such windows that start with a whole episode, if none is longer. Later episodes take the place of padding.

        Each starts after the first `done` of a uniform window, so an episode's own length does not change its chance.
        """
        self._require_fields("Sampling episodes", "reward", "done")
        window = self._windows(batch_size, length, span=2 * length)
        done = self._layout.unpack(self._blocks)["done"][window % self.capacity]
        torch._assert_async(done.any(0).all(), "An episode is longer than the sequences that should hold it.")
        window = window + self._num_envs * (1 + done.byte().argmax(0))
        return {name: x.unflatten(0, window.shape) for name, x in self._gather(window.flatten()).items()}

    def end_episodes(self) -> None:
        """Set the newest step's `done`, if there is such a field, because the environments were restarted."""
        if "done" in self._given.fields and self._whole_steps and not self._empty:
            newest = (self._added - 1 - torch.arange(self._num_envs, device=self.storage_device)) % self.capacity
            self._layout.unpack(self._blocks)["done"][newest] = True

    def state_dict(self) -> dict[str, Any]:
        """The filled rows, as views, and which transitions they hold."""
        return {
            "added": int(self._added),
            "oldest": int(self._oldest),
            "whole_steps": self._whole_steps,
            "capacity": self.capacity,
            "fields": self._describe_fields(),
            "blocks": {str(dtype): block[: int(self._added)] for dtype, block in self._blocks.items()},
            "shared": {name: shared.state_dict() for name, shared in self._shared.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved, own = (state["capacity"], sorted(state["fields"])), (self.capacity, sorted(self._describe_fields()))
        # Shared values have a ring of their own, so ones that were saved rounded can go on unrounded.
        unrounded = [(*field[:3], field[2], field[4]) if field[4] else field for field in saved[1]]
        if own not in (saved, (state["capacity"], unrounded)):
            raise ValueError(f"The saved buffer's capacity and fields are {saved}, but this one's are {own}.")
        self._added.fill_(state["added"])
        self._oldest.fill_(state["oldest"])
        self._empty, self._whole_steps = state["added"] == 0, state["whole_steps"]
        # The example may list its fields in another order than it did. Slots come last.
        stored, order = self._layout.unpack(self._blocks), [field[0] for field in state["fields"]]
        names = [name for name in order if name in stored and name not in self._shared] + list(self._shared)
        blocks = {dtype: state["blocks"][str(dtype)] for dtype in self._blocks}
        for name, rows in RowLayout({name: stored[name] for name in names}).unpack(blocks).items():
            stored[name][: len(rows)] = rows
        for name, shared in self._shared.items():
            shared.load_state_dict(state["shared"][name])

    def _position(self) -> Tensor:
        return self._added

    def _forget(self, since: int, lost: Tensor) -> bool:
        """The last real transition ends its episode, and a copy of it takes the lost one's place."""
        if len(lost) != self._num_envs or int(self._added) - since != len(lost) or since - len(lost) < self._oldest:
            self._oldest.clamp_(max=self._added.fill_(since))
            if len(self):
                self.end_episodes()
            return True
        new = since + lost.nonzero()[:, 0].to(self.storage_device)
        rows, last = new % self.capacity, (new - self._num_envs) % self.capacity
        stored = self._layout.unpack(self._blocks)
        if "done" in stored:
            stored["done"][last] = True
        for block in self._blocks.values():
            block[rows] = block[last]
        for name, shared in self._shared.items():
            slots = stored[name][rows].flatten()
            shared.needed_until[slots] = shared.needed_until[slots].clamp(min=self._added)
        return False

    def _as_stored(self, fields: Mapping[str, Tensor], slots: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What goes into a row: rounded fields, and slots in place of a shared pair."""
        plain = [name for name in self._given.fields if name not in slots and name not in self._successors.values()]
        return {**{n: fields[n].to(self._dtypes[n]) if n in self._dtypes else fields[n] for n in plain}, **slots}

    def _draw(self, count: int, end: Tensor) -> Tensor:
        self._require_transitions()
        # randint's bound cannot be a tensor. The remainder's bias is below capacity / 2**62.
        return torch.randint(2**62, (count,), device=self.storage_device) % (end - self._oldest) + self._oldest

    def _windows(self, count: int, length: int, span: int) -> Tensor:
        """[length, count] numbers of consecutive transitions, from starts that have `span` steps stored."""
        self._require_steps(span)
        end = self._added - (span - 1) * self._num_envs
        torch._assert_async(end > self._oldest, "The replay buffer holds too few steps for a sequence of this length.")
        return self._draw(count, end) + self._num_envs * torch.arange(length, device=self.storage_device)[:, None]

    def _annotate(self, numbers: Tensor) -> dict[str, Tensor]:
        """Further fields, about the draw."""
        return {}

    def _gather(self, numbers: Tensor, out: Batch | None = None) -> Batch:
        index = numbers % self.capacity
        if out is None:
            blocks = {dtype: block.index_select(0, index).to(self.device) for dtype, block in self._blocks.items()}
        else:
            blocks = out.blocks
            for dtype, block in self._blocks.items():
                if blocks[dtype].shape != (len(index), block.shape[1]):
                    raise ValueError(f"`out` must be an earlier batch of {len(index)} from this buffer.")
                if self.device == self.storage_device:
                    torch.index_select(block, 0, index, out=blocks[dtype])
                else:
                    blocks[dtype].copy_(block.index_select(0, index))
            if not self._shared and not self._dtypes:
                return out

        batch = self._layout.unpack(blocks)
        for name, shared in self._shared.items():
            slots = batch[name].to(self.storage_device)
            for column, field in enumerate((name, self._successors[name])):
                batch[field] = shared.values.index_select(0, slots[:, column]).to(self.device)
        for name in (*self._dtypes, *self._successors, *self._successors.values()):
            value = batch[name].to(self._given.fields[name].dtype)
            batch[name] = value if out is None else out[name].copy_(value)
        return batch if out is None else out

    def _describe_fields(self) -> list[tuple[Any, ...]]:
        return [
            (name, field.shape, str(field.dtype), str(self._dtypes.get(name, field.dtype)), self._successors.get(name))
            for name, field in self._given.fields.items()
        ]

    def _check_options(self) -> None:
        if not isinstance(self.capacity, int) or self.capacity < 1:
            raise BufferSizeError(f"A buffer's capacity must be a positive integer, not {self.capacity!r}.")
        fields, paired = self._given.fields, [*self._successors, *self._successors.values()]
        if unknown := {*paired, *self._dtypes} - fields.keys():
            raise ValueError(f"The example has no field {min(unknown)!r}. It has {list(fields)}.")
        if len(set(paired)) < len(paired) or any(fields[a][:2] != fields[b][:2] for a, b in self._successors.items()):
            raise ValueError("Each field can be in one pair of `successors`, with a field of its shape and dtype.")
        for name, dtype in self._dtypes.items():
            if not (dtype.is_floating_point and fields[name].dtype.is_floating_point):
                raise ValueError(f"Only floats can be stored as other floats, not {name!r} as {dtype}.")
            if name in self._successors.values():
                raise ValueError(f"{name!r} is stored with the field that it succeeds: give that one the dtype.")

    def _require_transitions(self) -> None:
        if self._empty:
            raise ValueError("The replay buffer is empty: add transitions before sampling.")

    def _require_fields(self, purpose: str, *names: str) -> None:
        fields = self._given.fields
        if not all(name in fields for name in names) or fields["done"][:2] != ((), torch.bool):
            raise ValueError(f"{purpose} needs the fields {', '.join(names)}; `done` is one bool for each environment.")
        if not fields["reward"].dtype.is_floating_point:
            raise ValueError(f"{purpose} needs rewards that are floats, not {fields['reward'].dtype}.")

    def _require_steps(self, length: int) -> None:
        if not self._whole_steps:
            raise ValueError(f"Sequences need every add() to hold one step of all {self._num_envs} environments.")
        if length < 1 or length * self._num_envs > self.capacity:
            raise BufferSizeError(
                f"Sequences of {length} steps need a length of at least 1, and a capacity (--buffer-size) of "
                f"{length * self._num_envs:,}."
            )

    def _require_room(self, count: int) -> None:
        if count > self.capacity:
            raise BufferSizeError(
                f"One step of {count:,} environments does not fit in a buffer of {self.capacity:,} transitions: "
                "raise the capacity (--buffer-size)."
            )
