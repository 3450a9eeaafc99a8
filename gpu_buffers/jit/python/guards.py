"""The Python values that a recorded call read or wrote. A replay is right only while they stay as they were."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from .sieve import Sieve
from .values import MISSING, Array, Container, Guard, Layout, Place, Reader, Slot, content, contents_of, layout


def modes() -> tuple[Any, ...]:
    on_cpu = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    on_cuda = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    return torch.is_grad_enabled(), torch.get_default_dtype(), on_cpu, on_cuda, torch.is_anomaly_enabled()


def has_gradient(tensor: Tensor, key: str, default: Any) -> bool:
    return tensor.grad is not None


class Guards:
    """Each value is noted as it was before the call touched it, so a call that changes one fails its own guards."""

    def __init__(self) -> None:
        self.modes = modes()
        self.slots: dict[tuple[Reader, int, Any], Slot] = {}
        self.containers: list[Container] = []
        self.arrays: list[Array] = []
        self.tensors: list[Layout] = []
        self.assigned_first: list[tuple[Reader, int, Any]] = []
        """The slots whose earlier value the call never saw."""
        self.gradients: list[tuple[Tensor, Tensor]] = []
        """Weights to which each call gives a new `.grad`, and the tensor in which a replay leaves its values."""

    def note_slot(self, read: Reader, owner: Any, key: Any, place: Place) -> Any:
        """Returns the value, or MISSING if there is none or it has been noted before."""
        if (read, id(owner), key) in self.slots:
            return MISSING
        self.slots[read, id(owner), key] = Slot(read, owner, key, value := read(owner, key, MISSING), place)
        return value

    def note_container(self, container: Any, place: Place) -> None:
        keys, items = contents_of(container)
        self.containers.append(Container(container, None if keys is None else list(keys), list(items), place))

    def note_array(self, value: Any, place: Place) -> None:
        self.arrays.append(Array(value, content(value), place))

    def note_tensor(self, tensor: Tensor, place: Place) -> None:
        named = place._replace(name=f"the memory, shape or requires_grad of {place.name}")
        self.tensors.append(Layout(tensor, tensor.detach(), layout(tensor), named))

    def allow_new_gradients(self, used: Collection[int], made: Collection[int]) -> None:
        """`zero_grad` and `backward` replace each `.grad`. These are addresses of storages that the call used and made.

        If the old one went unused, all that matters is that there was one.
        """
        for name, (_, owner, key, old, place) in self.slots.items():
            if key != "grad" or not isinstance(owner, Tensor) or old is None or (new := owner.grad) is None:
                continue
            if old.untyped_storage().data_ptr() not in used and new.untyped_storage().data_ptr() in made:
                self.gradients.append((owner, new))
                self.slots[name] = Slot(has_gradient, owner, key, True, place)

    def hand_out_gradients(self) -> None:
        """Copies, since whoever keeps a `.grad` must not see the next replay's in it."""
        for weights, gradient in self.gradients:
            weights.grad = gradient.clone()

    def all(self) -> list[Guard]:
        return [*self.containers, *self.slots.values(), *self.arrays, *self.tensors]

    def unlike_before(self) -> list[Guard]:
        """The slow way, which works at any time."""
        return [guard for guard in self.all() if not guard.is_unchanged()]

    def finish(self) -> None:
        """Nothing more will be noted. A flag that the call only sets is as the next call would leave it."""
        for slot in filter(None, map(self.slots.get, self.assigned_first)):
            if type(now := slot.owner.get(slot.key)) is bool:
                self.slots[slot.read, id(slot.owner), slot.key] = slot._replace(value=now)
        self.sieve = Sieve(self.all())

    def changed(self) -> Place | None:
        """A value that is no longer what it was."""
        if modes() != self.modes:
            return Place("torch's mode of gradients, autocast, dtype or anomalies")
        try:
            guard = self.sieve.first_failure()
        except ValueError:  # from a cell
            return Place("a variable that was deleted")
        return guard and (guard.changed_entry() if isinstance(guard, Container) else guard.place)

    def put_back(self) -> None:
        """Undo what the call did to Python."""
        for guard in self.unlike_before():
            guard.put_back()
