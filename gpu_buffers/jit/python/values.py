"""The kinds of guard. Each keeps one value as it was, can tell whether it still is, and can put it back."""

import array
import gc
import re
from collections import OrderedDict, deque
from collections.abc import Callable, Collection
from operator import is_
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..trace import Line, Problem
from .known import PLAIN

MISSING = object()
ACCESSES = (
    "__getattribute__",
    "__setattr__",
    "__delattr__",
)  # which a recording replaces in the classes that it watches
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
    """One attribute, variable or entry, or its absence."""

    read: Reader
    owner: Any
    key: Any
    value: Any
    place: Place

    def is_unchanged(self) -> bool:
        return is_same(self.read(self.owner, self.key, MISSING), self.value)

    def put_back(self) -> None:
        if self.read in (getattr, dict.get):
            assign(self.owner, self.key, self.value, as_item=self.read is dict.get)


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
        keys, items = contents_of(self.owner)
        now = dict(zip(keys or (), items, strict=False))
        for key, item in zip(self.keys or (), self.items, strict=False):
            if not is_same(now.get(key, item), item):
                return self.place.then(f".{key}" if isinstance(self.owner, type) else step_to(key))
        return self.place

    def put_back(self) -> None:
        owner, before = self.owner, dict(zip(self.keys or (), self.items, strict=False))
        if isinstance(owner, type):
            for key in {*vars(owner), *before} - {*ACCESSES}:
                if vars(owner).get(key, MISSING) is not before.get(key, MISSING):
                    assign(owner, key, before.get(key, MISSING), as_item=False)
            return
        owner.clear()
        if isinstance(owner, list | deque):
            owner.extend(self.items)
        else:
            owner.update(self.items if self.keys is None else before)


class Array(NamedTuple):
    """A NumPy array, an `array` or a `bytearray`."""

    owner: Any
    content: tuple[Any, ...]
    place: Place

    def is_unchanged(self) -> bool:
        return content(self.owner) == self.content

    def span(self) -> tuple[int, int]:
        """The addresses that it lies between."""
        whole = np.asarray(self.owner)
        start, reaches = (
            whole.ctypes.data,
            [(size - 1) * step for size, step in zip(whole.shape, whole.strides, strict=True)],
        )
        return start + sum(min(x, 0) for x in reaches), start + sum(max(x, 0) for x in reaches) + whole.itemsize

    def put_back(self) -> None:
        owner, data = self.owner, self.content[0]
        if isinstance(owner, np.ndarray):
            owner[...] = np.frombuffer(data, owner.dtype).reshape(owner.shape)
        else:
            owner[:] = array.array(owner.typecode, data) if isinstance(owner, array.array) else data


class Layout(NamedTuple):
    """A tensor's values are free to change. The alias keeps its memory, so that no other tensor gets that address."""

    owner: Tensor
    alias: Tensor
    layout: tuple[Any, ...]
    place: Place

    def is_unchanged(self) -> bool:
        return layout(self.owner) == self.layout

    def put_back(self) -> None:
        self.owner.requires_grad_(self.layout[-1]).data = self.alias


Guard = Slot | Container | Array | Layout


def table_of(owner: Any) -> Any:
    """For a class, the dict behind its read-only `__dict__`."""
    return gc.get_referents(vars(owner))[0] if isinstance(owner, type) else owner


def contents_of(container: Any) -> tuple[Collection[Any] | None, Collection[Any]]:
    """Its keys and its items, past whatever a subclass defines. Those of a dict or a list are live."""
    if isinstance(container, type):
        members = {name: member for name, member in vars(container).items() if name not in ACCESSES}
        return members.keys(), members.values()
    if isinstance(container, dict):
        kind: Any = OrderedDict if isinstance(container, OrderedDict) else dict
        return kind.keys(container), kind.values(container)
    return None, container


def content(value: Any) -> tuple[Any, ...]:
    return (np.ndarray.tobytes(value), value.shape, value.dtype) if isinstance(value, np.ndarray) else (bytes(value),)


def layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad


def is_same(new: Any, old: Any) -> bool:
    """An equal number or text is no change."""
    return new is old or (type(new) is type(old) and isinstance(new, PLAIN) and repr(new) == repr(old))


def same_items(now: Collection[Any], before: Collection[Any]) -> bool:
    return len(now) == len(before) and (all(map(is_, now, before)) or all(map(is_same, now, before)))


def step_to(key: Any) -> str:
    return f"[{key!r}]" if isinstance(key, int | str) else "[...]"


def assign(owner: Any, key: Any, value: Any, as_item: bool) -> None:
    if value is MISSING:
        owner.pop(key) if as_item else delattr(owner, key)
    else:
        owner.__setitem__(key, value) if as_item else setattr(owner, key, value)
