"""The Python values that a recorded call read or wrote. A replay is right only while they stay as they were."""

import array
import functools
import re
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, count, repeat
from operator import is_not
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..trace import Line, Problem
from .known import PLAIN

MISSING = object()
IN_A_TABLE = r"\.(?:_modules|_parameters|_buffers|__dict__)\['(\w+)'\]"  # which is written as an attribute
Reader = Callable[[Any, Any, Any], Any]
"""From an owner, a key and a default, as `getattr` and `dict.get` take them."""


class Place(NamedTuple):
    """How a call first got at a value."""

    name: str
    line: Line = ()
    in_part: bool = False
    by_library: bool = True

    def then(self, step: str) -> "Place":
        return Place(self.name + step, self.line, self.in_part, self.by_library)

    def problem(self, cause: str) -> Problem:
        """`cause` has {} for the name."""
        return Problem(cause.replace("{}", re.sub(IN_A_TABLE, r".\1", self.name)), self.line, self.in_part)


@dataclass
class Slots:
    """Parallel lists, which `map` goes through without any Python."""

    owners: list[Any] = field(default_factory=list)
    keys: list[Any] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)


def modes() -> tuple[Any, ...]:
    casts = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
    return torch.is_grad_enabled(), torch.get_default_dtype(), casts


def contents(value: Any) -> tuple[Any, ...]:
    return (np.ndarray.tobytes(value), value.shape, value.dtype) if isinstance(value, np.ndarray) else (bytes(value),)


def views_of(container: Any) -> list[Collection[Any]]:
    """What stays live as the container changes. A class counts as the dict of its members."""
    if isinstance(container, type):
        return [vars(container).keys(), vars(container).values()]
    if isinstance(container, dict):
        kind: Any = OrderedDict if isinstance(container, OrderedDict) else dict
        return [kind.keys(container), dict.values(container)]
    return [container]


def has_gradient(tensor: Tensor, key: str, default: Any) -> bool:
    return tensor.grad is not None


def layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad


def first_changed(now: list[Any], before: list[Any], places: Sequence[Place]) -> Place | None:
    """An equal number or text is no change."""
    for index in compress(count(), map(is_not, now, before)):
        new, old = now[index], before[index]
        if not (type(new) is type(old) and isinstance(new, PLAIN) and repr(new) == repr(old)):
            return places[index]
        before[index] = new
    return None


class Guards:
    """Each value is noted as it was before the call touched it, so a call that changes one fails its own guards."""

    def __init__(self) -> None:
        self.modes = modes()
        self.slots: dict[Reader, Slots] = {}
        self.noted: set[tuple[Reader, int, Any]] = set()
        self.containers: list[tuple[Any, list[list[Any]], Place]] = []
        self.arrays: list[tuple[Any, tuple[Any, ...], Place]] = []
        self.tensors: list[tuple[Tensor, Tensor, tuple[Any, ...], Place]] = []
        self.gradients: list[tuple[Tensor, Tensor]] = []
        """Weights to which each call gives a new `.grad`, and the tensor in which a replay leaves its values."""

    def note_slot(self, read: Reader, owner: Any, key: Any, place: Place) -> Any:
        """Returns the value, or MISSING if there is none or it has been noted before."""
        if (read, id(owner), key) in self.noted:
            return MISSING
        self.noted.add((read, id(owner), key))
        value, slots = read(owner, key, MISSING), self.slots.setdefault(read, Slots())
        slots.owners.append(owner), slots.keys.append(key), slots.values.append(value), slots.places.append(place)  # type: ignore[func-returns-value]
        return value

    def note_container(self, container: Any, place: Place) -> None:
        self.containers.append((container, [list(view) for view in views_of(container)], place))

    def note_array(self, value: Any, place: Place) -> None:
        self.arrays.append((value, contents(value), place))

    def note_tensor(self, tensor: Tensor, place: Place) -> None:
        """Its values are free to change. The alias keeps its memory, so that no other tensor gets that address."""
        self.tensors.append((tensor, tensor.detach(), layout(tensor), place))

    def allow_new_gradients(self, used: Collection[int], made: Collection[int]) -> None:
        """`zero_grad` and `backward` replace each `.grad`. These are addresses of storages that the call used and made.

        If the old one went unused, all that matters is that there was one.
        """
        slots = self.slots.get(getattr, Slots())
        for index, (owner, key, old) in enumerate(zip(slots.owners, slots.keys, slots.values, strict=True)):
            if key == "grad" and isinstance(owner, Tensor) and old is not None and (new := owner.grad) is not None:
                if old.untyped_storage().data_ptr() not in used and new.untyped_storage().data_ptr() in made:
                    self.gradients.append((owner, new))
                    self.note_slot(has_gradient, owner, key, slots.places[index])
                    slots.keys[index], slots.values[index] = "is_leaf", True

    def hand_out_gradients(self) -> None:
        """Copies, since whoever keeps a `.grad` must not see the next replay's in it."""
        for weights, gradient in self.gradients:
            weights.grad = gradient.clone()

    def finish(self) -> None:
        """Lay out what was noted for the quickest comparison."""
        filled = [row for row in self.containers if row[1][0]]
        self.empty = [views_of(container)[-1] for container, kept, _ in self.containers if not kept[0]]
        self.views = [view for container, _, _ in filled for view in views_of(container)]
        self.sizes = [len(items) for _, kept, _ in filled for items in kept]
        self.items = [item for _, kept, _ in filled for items in kept for item in items]
        self.places = [each for row in filled for each in item_places(*row)]
        self.live = [row[0] for row in self.tensors]
        self.addresses = [row[2][0] for row in self.tensors]
        self.same_layouts: Callable[[], bool] = lambda: False

    def changed(self) -> Place | None:
        """A value that is no longer what it was."""
        if modes() != self.modes:
            return Place("the gradient mode, autocast or the default dtype")
        for read, slots in self.slots.items():
            try:
                now = [*map(read, slots.owners, slots.keys, repeat(MISSING))]
            except ValueError:  # from a cell
                return Place("a variable that was deleted")
            if place := first_changed(now, slots.values, slots.places):
                return place
        if any(self.empty) or [*map(len, self.views)] != self.sizes:
            return next(place for each, kept, place in self.containers if len(views_of(each)[0]) != len(kept[0]))
        if place := first_changed([*chain.from_iterable(self.views)], self.items, self.places):
            return place
        for value, before, place in self.arrays:
            if contents(value) != before:
                return place
        if self.same_layouts() and [*map(Tensor.data_ptr, self.live)] == self.addresses:
            return None
        return self.changed_tensor()

    def changed_tensor(self) -> Place | None:
        for tensor, _, before, place in self.tensors:
            if layout(tensor) != before:
                return place._replace(name=f"the memory, shape or requires_grad of {place.name}")
        # Ten times as quick. It also fails if a dispatch mode has come or gone, and is then made anew.
        quick = torch._C._dynamo.guards.TensorGuards(*self.live, dynamic_dims_sizes=None, dynamic_dims_strides=None)  # type: ignore[arg-type, call-arg, misc]
        self.same_layouts = functools.partial(quick.check, *self.live)
        return None

    def put_back(self) -> None:
        """Undo what the call did to Python."""
        for container, kept, _ in self.containers:
            if any(not same_items(view, items) for view, items in zip(views_of(container), kept, strict=True)):
                refill(container, kept)
        for read, slots in self.slots.items():
            for owner, key, value in zip(slots.owners, slots.keys, slots.values, strict=True):
                if read in (getattr, dict.get) and read(owner, key, MISSING) is not value:
                    assign(owner, key, value, as_item=read is dict.get)
        for value, before, _ in self.arrays:
            if contents(value) != before and isinstance(value, np.ndarray):
                value[...] = np.frombuffer(before[0], value.dtype).reshape(value.shape)
            elif contents(value) != before:
                value[:] = array.array(value.typecode, before[0]) if isinstance(value, array.array) else before[0]
        for tensor, alias, before, _ in self.tensors:
            if layout(tensor) != before:
                tensor.requires_grad_(before[-1]).data = alias


def item_places(container: Any, kept: list[list[Any]], place: Place) -> Iterable[Place]:
    if len(kept) == 1:
        return repeat(place, len(kept[0]))
    return [*repeat(place, len(kept[0])), *(place.then(step_to(container, key)) for key in kept[0])]


def step_to(container: Any, key: Any) -> str:
    return f".{key}" if isinstance(container, type) else f"[{key!r}]" if isinstance(key, int | str) else "[...]"


def same_items(view: Collection[Any], items: list[Any]) -> bool:
    return len(view) == len(items) and not any(map(is_not, view, items))


def assign(owner: Any, key: Any, value: Any, as_item: bool) -> None:
    if value is MISSING:
        owner.pop(key) if as_item else delattr(owner, key)
    else:
        owner.__setitem__(key, value) if as_item else setattr(owner, key, value)


def refill(container: Any, kept: list[list[Any]]) -> None:
    if isinstance(container, type):
        before = dict(zip(*kept, strict=True))
        for key in {*vars(container), *before}:
            if vars(container).get(key, MISSING) is not before.get(key, MISSING):
                assign(container, key, before.get(key, MISSING), as_item=False)
        return
    container.clear()
    if isinstance(container, list | deque):
        container.extend(kept[0])
    else:
        container.update(kept[0] if isinstance(container, set) else dict(zip(*kept, strict=True)))
