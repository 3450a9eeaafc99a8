"""Passes most guards in bulk, with next to no Python, and asks only the suspects one by one."""

import functools
import sys
from collections.abc import Callable, Sequence
from itertools import chain, compress, count, repeat
from operator import is_not, ne
from typing import Any

import torch
from torch import Tensor

from .values import MISSING, Container, Guard, Layout, Slot, contents_of, table_of

# What torch has for the guards of its own compiler, whose import this does not need.
TORCH_GUARDS: Any = torch._C._dynamo.guards
dict_version: Callable[[dict[Any, Any]], int] = TORCH_GUARDS.dict_version
_numbers = count()


class Sieve:
    """Most guards are of dicts, whose entries need a look only if the dict's version has moved."""

    def __init__(self, guards: Sequence[Guard]) -> None:
        tables: dict[int, tuple[Any, list[Guard]]] = {}
        self.others: list[Guard] = []
        self.attributes: list[Slot] = []
        self.classes: list[Slot] = []
        self.empty: list[Container] = []
        self.sequences: list[Container] = []
        self.layouts: list[Layout] = []
        for guard in guards:
            if isinstance(guard, Container) and not guard.items:
                self.empty.append(guard)
            elif type(table := dict_of(guard)) is dict:
                tables.setdefault(id(table), (table, []))[1].append(guard)
            elif isinstance(guard, Slot) and guard.read is getattr:
                (self.classes if guard.key == "__class__" else self.attributes).append(guard)
            elif isinstance(guard, Container) and guard.keys is None:
                self.sequences.append(guard)
            elif isinstance(guard, Layout):
                self.layouts.append(guard)
            else:
                self.others.append(guard)
        self.tables, self.entries = [table for table, _ in tables.values()], [each for _, each in tables.values()]
        self.version, self.versions = version_reader(), [-1] * len(tables)
        for table in self.tables:
            detach(table)
        self.owners, self.names = [each.owner for each in self.attributes], [each.key for each in self.attributes]
        self.values = [each.value for each in self.attributes]
        self.objects, self.kinds = [each.owner for each in self.classes], [each.value for each in self.classes]
        self.views = [contents_of(each.owner)[1] for each in self.empty]
        self.lists, self.sizes = [each.owner for each in self.sequences], [len(each.items) for each in self.sequences]
        self.items = [item for each in self.sequences for item in each.items]
        self.tensors, self.addresses = [each.owner for each in self.layouts], [each.layout[0] for each in self.layouts]
        self.same_layouts: Callable[..., bool] = lambda *tensors: False

    def first_failure(self) -> Guard | None:
        suspects = self.others.copy()
        if (versions := [*map(self.version, self.tables)]) != self.versions:
            suspects += chain.from_iterable(compress(self.entries, map(ne, versions, self.versions)))
        if any(self.views):
            suspects += self.empty
        if any(map(is_not, map(getattr, self.owners, self.names, repeat(MISSING)), self.values)):
            suspects += self.attributes
        if [*map(type, self.objects)] != self.kinds:
            suspects += self.classes
        if [*map(len, self.lists)] != self.sizes or any(map(is_not, chain.from_iterable(self.lists), self.items)):
            suspects += self.sequences
        if moved := not self.same_layouts(*self.tensors) or [*map(Tensor.data_ptr, self.tensors)] != self.addresses:
            suspects += self.layouts
        for guard in suspects:
            if not guard.is_unchanged():
                return guard
        self.versions = versions
        if moved:  # torch's check also fails once a dispatch mode has come or gone
            quick = TORCH_GUARDS.TensorGuards(*self.tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            self.same_layouts = quick.check
        return None


def dict_of(guard: Guard) -> Any:
    if isinstance(guard, Container):
        return table_of(guard.owner)
    return guard.owner if isinstance(guard, Slot) and guard.read is dict.get else None


def detach(table: dict[Any, Any]) -> None:
    """Python 3.13 keeps an object's attributes beside its `__dict__`, and changes them behind the version's back.

    A key that is no text moves them into the dict for good. Modules and classes need none, and are slower for one.
    """
    if sys.version_info >= (3, 13) and "__spec__" not in table and "__module__" not in table:
        table[detach] = None
        del table[detach]


@functools.cache
def version_reader() -> Callable[[dict[Any, Any]], int]:
    """On a Python where a write can still go unnoticed, every dict always counts as changed."""

    class Probe:
        count = 0

    probe = Probe()
    probe.count = 0
    detach(table := vars(probe))
    versions = {dict_version(table)}
    for number in range(1, 100):  # often enough for Python to take its shortcuts
        probe.count = number
        versions.add(dict_version(table))
    return dict_version if len(versions) == 100 else lambda table: next(_numbers)
