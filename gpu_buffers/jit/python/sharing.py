"""What a closure shares with a function that it calls on the host, which acts in mid-replay, past the guards."""

import gc
import sys
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from ..trace import Problem
from . import known
from .bytecode import assigned_by, with_nested
from .reach import Reach
from .values import MISSING, Container, Guard, Layout, Slot

SHARED = "reads {}, which the simulator may change in Python: pass it in `info` as a tensor, or give each its own"
AROUND = "changes {} around the simulator's step, which a replay would not: keep it in a tensor, updated in place"
CONSTRUCTORS = {"__init__", "__post_init__"}
BY_ANY_NAME = {"setattr", "delattr", "vars", "globals", "__dict__", "__setattr__"}


class Sharing:
    """`calls` are those functions and their arguments. They hold all that any path through their code could get at."""

    def __init__(self, reach: Reach, calls: Iterable[Any]) -> None:
        self.reach, self.holds_anything = reach, False
        self.held: dict[int, Any] = {}
        self.codes: list[CodeType] = []
        self.assignments: dict[bool, set[str]] = {}
        waiting = list(calls)
        while waiting:
            if type(value := waiting.pop()) not in known.PLAIN and id(value) not in self.held:
                self.held[id(value)] = value
                waiting += self.within(value)

    def within(self, value: Any) -> list[Any]:
        """Libraries keep nothing of a user's."""
        if (kind := type(value)) is FunctionType:
            found = [value.__closure__, value.__defaults__, value.__kwdefaults__]
            if known.is_library(value.__code__.co_filename):
                return found
            self.codes += (codes := list(with_nested(value.__code__)))
            space = self.held[id(value.__globals__)] = value.__globals__
            names = {name for code in codes for name in code.co_names}
            if is_installed(value.__code__.co_filename):  # following its calls would lead through the whole package
                return found + [each for each in map(space.get, names) if type(each) in (dict, list, set)]
            found += [vars(value), *map(space.get, names)]
            return found + [vars(each).get(name) for each in found if type(each) is ModuleType for name in names]
        if issubclass(kind, torch._ops.OpOverload):  # its Python is found only if `custom_op` made it
            self.holds_anything = True
            return [torch._library.custom_ops._maybe_get_opdef(value)]
        if issubclass(kind, type | ModuleType):
            file = known.source_file(value)
            is_own = not known.is_library(file) and (issubclass(kind, type) or not is_installed(file))
            return [*vars(value).values(), *(value.__bases__ if issubclass(kind, type) else ())] if is_own else []
        return [] if value is sys.modules or issubclass(kind, Tensor | FrameType) else gc.get_referents(value)

    def problem(self, changed_around: Iterable[Guard]) -> Problem | None:
        """What our own libraries read around such a call is theirs to keep."""
        for guard in changed_around:
            if self.holds(guard) or (self.holds_anything and not guard.place.name.endswith(".grad")):
                return guard.place.problem(AROUND)
        for guard in self.reach.guards.all():
            if not guard.place.by_library and self.holds(guard) and self.may_change(guard):
                return guard.place.problem(SHARED)
        return None

    def holds(self, guard: Guard) -> bool:
        return id(guard.owner) in self.held or id(self.reach.owners.get(id(guard.owner), guard)) in self.held

    def may_change(self, guard: Guard) -> bool:
        holder = self.reach.owners.get(id(guard.owner), guard.owner)
        if isinstance(guard, Layout):
            return not self.assigned(False).isdisjoint(("data", "requires_grad"))
        if isinstance(guard, Slot):
            name = guard.place.name if guard.key == "cell_contents" else guard.key
            is_ours = known.module_of(type(holder)).startswith(("gpu_envs", "gpu_buffers"))
            return not is_ours and self.may_assign(holder, name, guard.value)
        if isinstance(guard, Container) and isinstance(holder, type):
            members = zip(guard.keys or (), guard.items, strict=True)
            return any(
                self.may_assign(holder, key, item) for key, item in members if not key.startswith(("_abc", "__"))
            )
        return not (isinstance(guard, Container) and guard.place.name.endswith(".__dict__") and not guard.items)

    def may_assign(self, holder: Any, name: str, value: Any) -> bool:
        """An installed package assigns to its own objects alone."""
        origin = holder if isinstance(holder, type | ModuleType) else type(holder)
        assigned = self.assigned(is_installed(known.source_file(origin)))
        is_code = callable(value) or hasattr(type(value), "__get__") or isinstance(value, ModuleType)
        return name in assigned or ("*" in assigned and not (value is MISSING or is_code or name.startswith("__")))

    def assigned(self, by_packages_too: bool) -> set[str]:
        """What their code assigns, and `*` for anything. Constructors work on new objects, unless called by name."""
        if by_packages_too not in self.assignments:
            own = [code for code in self.codes if not is_installed(code.co_filename)]
            named = {name for code in own if code.co_name not in CONSTRUCTORS for name in code.co_names}
            codes = (x for x in (self.codes if by_packages_too else own) if x.co_name not in CONSTRUCTORS - named)
            names = {name for code in codes for name in assigned_by(code)}
            self.assignments[by_packages_too] = names | ({"*"} if named & BY_ANY_NAME else set())
        return self.assignments[by_packages_too]


def is_installed(file: str) -> bool:
    return "-packages" in file
