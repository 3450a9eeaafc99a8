"""The Python values that a recorded call read or wrote. A replay is right only while they stay as they were."""

import array
import gc
import re
from collections import OrderedDict, deque
from collections.abc import Callable, Collection
from itertools import chain, compress, repeat
from operator import is_, is_not, ne
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..trace import Line, Problem
from .known import PLAIN
from .versions import detach, version_reader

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


class Slot(NamedTuple):
    read: Reader
    owner: Any
    key: Any
    value: Any
    place: Place

    def is_unchanged(self) -> bool:
        return is_same(self.read(self.owner, self.key, MISSING), self.value)


class Container(NamedTuple):
    """A dict, list, set or deque, or a class as the dict of its members."""

    owner: Any
    keys: list[Any] | None
    items: list[Any]
    place: Place

    def is_unchanged(self) -> bool:
        if self.keys is None:
            return same_items(self.owner, self.items)
        keys, items = contents_of(self.owner)
        return same_items(items, self.items) and same_items(keys or (), self.keys)

    def changed_entry(self) -> Place:
        now = dict(zip(*contents_of(self.owner), strict=True)) if self.keys else {}  # type: ignore[misc]
        for key, item in zip(self.keys or (), self.items, strict=False):
            if not is_same(now.get(key, item), item):
                return self.place.then(f".{key}" if isinstance(self.owner, type) else step_to(key))
        return self.place


class Array(NamedTuple):
    owner: Any
    content: tuple[Any, ...]
    place: Place

    def is_unchanged(self) -> bool:
        return content(self.owner) == self.content


class Layout(NamedTuple):
    """A tensor's values are free to change. The alias keeps its memory, so that no other tensor gets that address."""

    owner: Tensor
    alias: Tensor
    layout: tuple[Any, ...]
    place: Place


def modes() -> tuple[Any, ...]:
    on_cpu = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    on_cuda = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    return torch.is_grad_enabled(), torch.get_default_dtype(), on_cpu, on_cuda


def table_of(owner: Any) -> Any:
    """For a class, the dict behind its read-only `__dict__`."""
    return gc.get_referents(vars(owner))[0] if isinstance(owner, type) else owner


def contents_of(container: Any) -> tuple[Collection[Any] | None, Collection[Any]]:
    """Live views of its keys and its items, past whatever a subclass defines."""
    if isinstance(container, type):
        return vars(container).keys(), vars(container).values()
    if isinstance(container, dict):
        kind: Any = OrderedDict if isinstance(container, OrderedDict) else dict
        return kind.keys(container), kind.values(container)
    return None, container


def content(value: Any) -> tuple[Any, ...]:
    return (np.ndarray.tobytes(value), value.shape, value.dtype) if isinstance(value, np.ndarray) else (bytes(value),)


def layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad


def has_gradient(tensor: Tensor, key: str, default: Any) -> bool:
    return tensor.grad is not None


def is_same(new: Any, old: Any) -> bool:
    """An equal number or text is no change."""
    return new is old or (type(new) is type(old) and isinstance(new, PLAIN) and repr(new) == repr(old))


def same_items(now: Collection[Any], before: Collection[Any]) -> bool:
    return len(now) == len(before) and (all(map(is_, now, before)) or all(map(is_same, now, before)))


class Guards:
    """Each value is noted as it was before the call touched it, so a call that changes one fails its own guards."""

    def __init__(self) -> None:
        self.modes = modes()
        self.slots: dict[tuple[Reader, int, Any], Slot] = {}
        self.containers: list[Container] = []
        self.arrays: list[Array] = []
        self.tensors: list[Layout] = []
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
        self.tensors.append(Layout(tensor, tensor.detach(), layout(tensor), place))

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

    def finish(self) -> None:
        """Lay out what was noted so that `map` can compare it, with next to no Python.

        Most guards are of dicts, whose entries need a look only if the version that torch keeps of them has moved.
        """
        tables: dict[int, tuple[Any, list[Slot | Container]]] = {}
        self.others: list[Slot | Container | Array] = [*self.arrays]
        self.attributes: list[Slot] = []
        self.classes: list[Slot] = []
        self.empty: list[Container] = []
        self.sequences: list[Container] = []
        for guard in (*self.slots.values(), *self.containers):
            table = table_of(guard.owner) if isinstance(guard, Container) else guard.read is dict.get and guard.owner
            if isinstance(guard, Container) and not guard.items:
                self.empty.append(guard)
            elif type(table) is dict:
                tables.setdefault(id(table), (table, []))[1].append(guard)
            elif isinstance(guard, Slot) and guard.read is getattr:
                (self.classes if guard.key == "__class__" else self.attributes).append(guard)
            elif isinstance(guard, Container) and guard.keys is None:
                self.sequences.append(guard)
            else:
                self.others.append(guard)
        self.tables, self.entries = [table for table, _ in tables.values()], [each for _, each in tables.values()]
        self.version, self.versions = version_reader(), [-1] * len(tables)
        for table in self.tables:
            detach(table)
        self.owners, self.names, self.values = ([slot[column] for slot in self.attributes] for column in (1, 2, 3))
        self.objects, self.kinds = [slot.owner for slot in self.classes], [slot.value for slot in self.classes]
        self.lists, self.sizes = [each.owner for each in self.sequences], [len(each.items) for each in self.sequences]
        self.items = [item for each in self.sequences for item in each.items]
        self.views = [contents_of(each.owner)[1] for each in self.empty]
        self.live, self.addresses = [each.owner for each in self.tensors], [each.layout[0] for each in self.tensors]
        self.same_layouts: Callable[..., bool] = lambda *tensors: False

    def changed(self) -> Place | None:
        """A value that is no longer what it was."""
        if modes() != self.modes:
            return Place("the gradient mode, autocast or the default dtype")
        suspects: list[Any] = [*self.others, *self.empty] if any(self.views) else [*self.others]
        if (versions := [*map(self.version, self.tables)]) != self.versions:
            suspects += chain.from_iterable(compress(self.entries, map(ne, versions, self.versions)))
        if [*map(type, self.objects)] != self.kinds:
            suspects += self.classes
        if [*map(len, self.lists)] != self.sizes or any(map(is_not, chain.from_iterable(self.lists), self.items)):
            suspects += self.sequences
        try:
            now = map(getattr, self.owners, self.names, repeat(MISSING))
            suspects += compress(self.attributes, map(is_not, now, self.values))
        except ValueError:  # from a cell
            return Place("a variable that was deleted")
        for guard in suspects:
            if not guard.is_unchanged():
                return guard.changed_entry() if isinstance(guard, Container) else guard.place
        self.versions = versions
        unchanged = self.same_layouts(*self.live) and [*map(Tensor.data_ptr, self.live)] == self.addresses
        return None if unchanged else self.changed_tensor()

    def changed_tensor(self) -> Place | None:
        for tensor, _, before, place in self.tensors:
            if layout(tensor) != before:
                return place._replace(name=f"the memory, shape or requires_grad of {place.name}")
        # Ten times as quick. It also fails if a dispatch mode has come or gone, and is then made anew.
        quick: Any = torch._C._dynamo.guards.TensorGuards
        self.same_layouts = quick(*self.live, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        return None

    def put_back(self) -> None:
        """Undo what the call did to Python."""
        for container in self.containers:
            if not container.is_unchanged():
                refill(container)
        for read, owner, key, value, _ in self.slots.values():
            if read in (getattr, dict.get) and read(owner, key, MISSING) is not value:
                assign(owner, key, value, as_item=read is dict.get)
        for owner, before, _ in self.arrays:
            if content(owner) != before and isinstance(owner, np.ndarray):
                owner[...] = np.frombuffer(before[0], owner.dtype).reshape(owner.shape)
            elif content(owner) != before:
                owner[:] = array.array(owner.typecode, before[0]) if isinstance(owner, array.array) else before[0]
        for tensor, alias, before, _ in self.tensors:
            if layout(tensor) != before:
                tensor.requires_grad_(before[-1]).data = alias


def step_to(key: Any) -> str:
    return f"[{key!r}]" if isinstance(key, int | str) else "[...]"


def assign(owner: Any, key: Any, value: Any, as_item: bool) -> None:
    if value is MISSING:
        owner.pop(key) if as_item else delattr(owner, key)
    else:
        owner.__setitem__(key, value) if as_item else setattr(owner, key, value)


def refill(container: Container) -> None:
    owner, keys, items, _ = container
    before = dict(zip(keys or (), items, strict=False))
    if isinstance(owner, type):
        for key in {*vars(owner), *before}:
            if vars(owner).get(key, MISSING) is not before.get(key, MISSING):
                assign(owner, key, before.get(key, MISSING), as_item=False)
        return
    owner.clear()
    owner.extend(items) if isinstance(owner, list | deque) else owner.update(items if keys is None else before)
