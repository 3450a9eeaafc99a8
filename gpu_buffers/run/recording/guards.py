"""The Python values that a recorded call could have read. A replay is right only while they stay as they were."""

import functools
import inspect
import random
from collections import deque
from collections.abc import Callable, Iterator
from operator import getitem, is_, setitem
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .trace import Line, Problem, Trace, is_library, line_naming

PLAIN = (int, float, complex, str, bytes, np.generic)
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
HOOKS = {"_forward_hooks", "_forward_pre_hooks"}
MODULE_INTERNALS = {*vars(nn.Module()), *vars(nn.Module)} - {"training", "forward"}
# Of a longer container or array only the length is guarded on every call. The later recordings see to the rest.
MOST_ITEMS = 1024


class Guards:
    """Follows cells and globals, and from there the items of containers and the attributes that the code names.

    An object whose class sets `unguarded` is not entered: it reports reads of what changes, with `note_host_value`.
    """

    def __init__(self, function: Callable[[], Any], trace: Trace) -> None:
        self.file, self.codes = source_file(function), trace.codes
        self.names = {name for code in self.codes for name in (*code.co_names, *code.co_consts) if type(name) is str}
        self.names -= {"__dict__", "__class__"}
        # For each way of reading, parallel lists of arguments, the values found, and names for messages.
        self.reads: dict[Any, list[tuple[tuple[Any, ...], Any, str]]] = {getattr: [], getitem: []}
        self.measures: dict[Any, list[tuple[Any, Any, str]]] = {len: [], Tensor.data_ptr: [], np.ndarray.tobytes: []}
        self.seen: dict[int, Any] = {}
        self.problem: Problem | None = None
        self.enter(function, "")
        for code, space in self.codes.items():
            for name in code.co_names if not is_library(code.co_filename) else ():
                if isinstance(space.get(name), ModuleType | type):
                    self.enter(space[name], name)
                elif name in space:
                    self.guard(getitem, space, name, name)
        for tensor in (buffer.tensor for buffer in trace.buffers if buffer.address):
            self.measure(Tensor.data_ptr, tensor, "the memory of a tensor")
            for name in ("requires_grad", "grad") if isinstance(tensor, nn.Parameter) else ():
                self.reads[getattr].append(((tensor, name), getattr(tensor, name), f"a parameter's {name}"))
        self.modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        self.quick_reads: list[Any] = [
            (read, *zip(*[(*arguments, value) for arguments, value, _ in rows], strict=True))
            for read, rows in self.reads.items()
            if rows
        ]
        self.quick_measures = [
            (measure, [row[0] for row in rows], [row[1] for row in rows])
            for measure, rows in self.measures.items()
            if rows
        ]

    def changed(self, ignore: str = "") -> str | None:
        """The name of a value that is no longer what it was."""
        if (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) != self.modes:
            return "the gradient or autocast mode"
        try:
            for read, owners, keys, values in self.quick_reads:
                if not all(map(is_, map(read, owners, keys), values)):
                    break
            else:
                if all([*map(measure, owners)] == values for measure, owners, values in self.quick_measures):
                    return None
        except (LookupError, AttributeError, ValueError):
            pass
        return next((name for name in self.all_changed() if name != ignore), None)

    def all_changed(self) -> Iterator[str]:
        for measure, measured in self.measures.items():
            yield from (name for owner, value, name in measured if measure(owner) != value)
        for read, rows in self.reads.items():
            for arguments, value, name in rows:
                try:
                    now = read(*arguments)
                except (LookupError, AttributeError, ValueError):
                    now = self
                if now is not value and not (isinstance(now, PLAIN) and repr(now) == repr(value)):
                    yield name

    def put_back(self) -> None:
        writes: dict[Any, Any] = {getattr: setattr, getitem: setitem}
        for read, rows in self.reads.items():
            for arguments, value, _ in rows:
                if read(*arguments) is not value:
                    writes[read](*arguments, value)

    def line_of(self, name: str) -> Line:
        return line_naming(name, self.codes, self.file)

    def guard(self, read: Any, owner: Any, key: Any, name: str) -> None:
        if (id(owner), key) in self.seen:
            return
        self.seen[id(owner), key] = owner  # type: ignore[index]
        value = read(owner, key)
        self.reads[read].append(((owner, key), value, name))
        self.enter(value, name)

    def measure(self, measure: Any, owner: Any, name: str) -> None:
        self.measures[measure].append((owner, measure(owner), name))

    def enter(self, value: Any, name: str) -> None:
        if value is None or isinstance(value, (*PLAIN, Tensor)) or id(value) in self.seen:
            return
        self.seen[id(value)] = value
        if isinstance(value, GENERATORS) or (isinstance(value, Iterator) and "next" in self.names):
            cause = f"takes values from {name}, which advances in Python: draw or count in a tensor"
            self.problem = self.problem or Problem(cause, self.line_of(name))
        elif isinstance(value, FunctionType):
            for cell, variable in zip(value.__closure__ or (), value.__code__.co_freevars, strict=True):
                if value.__code__ in self.codes and cell != type(cell)():  # which is empty
                    self.guard(getattr, cell, "cell_contents", variable)
            self.enter((value.__defaults__, value.__kwdefaults__), name)
        elif isinstance(value, MethodType):
            self.enter((value.__self__, value.__func__), name)
        elif isinstance(value, functools.partial):
            self.enter((value.func, value.args, value.keywords), name)
        elif isinstance(value, tuple):
            for item in value:
                self.enter(item, name)
        elif isinstance(value, np.ndarray):
            self.measure(np.ndarray.tobytes if value.size <= MOST_ITEMS else len, value, name)
        elif isinstance(value, dict | list | deque | set):
            self.measure(len, value, name)
            if len(value) <= MOST_ITEMS and not isinstance(value, set):
                for key in list(value) if isinstance(value, dict) else range(len(value)):
                    self.guard(getitem, value, key, f"{name}[{key if isinstance(key, int | str) else '...'!r}]")
        elif not getattr(type(value), "unguarded", False):
            self.enter_object(value, name)

    def enter_object(self, value: Any, name: str) -> None:
        if isinstance(value, ModuleType | type) and is_library(source_file(value)):
            return
        if isinstance(value, nn.Module):
            for members in (value._modules, value._parameters, value._buffers):
                for key in members:
                    self.guard(getitem, members, key, f"{name}.{key}")
            for members in (value._modules, *(getattr(value, hooks) for hooks in HOOKS)):
                self.measure(len, members, f"the layers or hooks of {name}")
                self.enter(tuple(members.values()), name)
        own = getattr(value, "__dict__", {})
        inherited = {key for kind in type(value).__mro__[:-1] for key in vars(kind)}
        for key in sorted(self.names & {*own, *inherited}):
            found = own[key] if key in own else inspect.getattr_static(value, key, None)
            if isinstance(value, nn.Module) and key in MODULE_INTERNALS:
                continue
            if key in own and isinstance(own, dict):
                self.guard(getitem, own, key, f"{name}.{key}")
            elif inspect.ismemberdescriptor(found) and hasattr(value, key):
                self.guard(getattr, value, key, f"{name}.{key}")
            elif not hasattr(found, "__get__") and not key.startswith("__"):
                self.guard(getattr, value, key, f"{name}.{key}")  # the class's, until the instance gets its own


def source_file(value: Any) -> str:
    """Where a function, class or module is defined. Anything built in counts as the standard library's."""
    if isinstance(value, functools.partial):
        return source_file(value.func)
    if not isinstance(value, FunctionType | MethodType | ModuleType | type) and not inspect.isbuiltin(value):
        return ""
    try:
        return inspect.getfile(inspect.unwrap(value) if callable(value) else value)
    except (TypeError, OSError):
        return "" if getattr(value, "__module__", "") == "__main__" else "<frozen>"
