"""From a value that a call got at to all that it can get at through that value.

A container is guarded whole. Of an object or a module only the attributes that the call really uses are, however it
comes by their names: for as long as the recording lasts, the object's class reports each one.
"""

import array
import contextlib
import functools
import gc
import random
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..trace import Problem, is_plain
from . import known
from .guards import Guards
from .values import ACCESSES, MISSING, Place, Reader, contents_of, step_to, table_of

# Comparing takes about 20 ns an item and 50 µs a megabyte, before every call.
MOST_ITEMS, MOST_BYTES = 2**15, 2**20
TOO_LARGE = "reads {}, which is too large to compare before every call: make it a tensor"
RANDOM = "draws from Python's or NumPy's random numbers, or may, through {}: draw with torch"
UNSEEN = "reads or changes something through {} that no guard can follow in Python: move that to the loop"
ADVANCES = "takes values from {}, which advances in Python: draw or count in a tensor"
CONTAINERS = (dict, OrderedDict, defaultdict, list, deque, set)
WHOLE = ("__dict__", "__getstate__", "__reduce__", "__reduce_ex__")
OPERATORS = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket, torch._library.custom_ops.CustomOpDef)


class WatchedModule(types.ModuleType):
    """A module's class while it is watched, since its own cannot be changed."""


def referent(reference: weakref.ref[Any], key: Any, default: Any) -> Any:
    return reference()


def cell_contents(cell: types.CellType, key: str, default: Any) -> Any:
    """For an empty cell, where `getattr` raises."""
    return default if cell == types.CellType() else cell.cell_contents


class Reach:
    """Whoever traces the call should tell `attribute` of each call of a `REPORTER` with one of the `objects`.

    `on_function` is told of each function, and `on_partly_pure` of each object or class that has some impure methods.
    """

    def __init__(
        self,
        refuse: Callable[[Problem], None],
        on_function: Callable[[types.FunctionType, Place], None],
        on_partly_pure: Callable[[Any], None],
    ) -> None:
        self.refuse, self.on_function, self.on_partly_pure = refuse, on_function, on_partly_pure
        self.guards, self.undo = Guards(), contextlib.ExitStack()
        self.entered: dict[int, Any] = {}
        self.objects: dict[int, str] = {}
        """The name of each object whose attributes are reported."""
        self.owners: dict[int, Any] = {}
        """Those objects and their classes, by their `__dict__`."""
        self.reporting: set[type] = set()
        self.waiting: list[tuple[Any, Place]] = []
        self.items = self.bytes = 0

    def slot(self, read: Reader, owner: Any, key: Any, place: Place) -> None:
        self.enter(self.guards.note_slot(read, owner, key, place), place)

    def cell(self, cell: types.CellType, place: Place) -> None:
        empty = cell_contents(cell, "", MISSING) is MISSING
        self.slot(cell_contents if empty else getattr, cell, "cell_contents", place)

    def attribute(self, owner: Any, name: str, place: Place) -> None:
        """Wherever Python may look for it: in the object, in its class, and with `__getattr__` if it is a module."""
        own, kind = own_dict(owner), type(owner)
        if name in ACCESSES:  # which are ours for now
            return None
        if name in WHOLE:
            return self.enter(own, place._replace(name=f"{self.objects[id(owner)]}.__dict__"))
        if own is not None:
            self.slot(dict.get, own, name, place)
            if isinstance(owner, types.ModuleType) and name not in own:
                self.slot(dict.get, own, "__getattr__", place)
        for base in kind.__mro__:
            if not known.is_native(base) and base is not WatchedModule:
                self.owners[id(table := table_of(base))] = base
                self.slot(dict.get, table, name, place)
            if name in vars(base):
                if type(vars(base)[name]) is types.MemberDescriptorType:  # of `__slots__`
                    self.slot(getattr, owner, name, place)
                break

    def all_slots(self, owner: Any, place: Place) -> None:
        for base in (base for base in type(owner).__mro__ if vars(base).get("__slots__")):
            for name, member in vars(base).items():
                if type(member) is types.MemberDescriptorType:
                    self.slot(getattr, owner, name, place._replace(name=f"{self.objects[id(owner)]}.{name}"))

    def enter(self, value: Any, place: Place) -> None:
        if value is MISSING or type(value) in known.PLAIN or id(value) in self.entered:
            return
        self.waiting.append((value, place))
        if len(self.waiting) > 1:  # a loop below is at work, where recursion would overflow on a long chain
            return
        try:
            for value, place in self.waiting:
                if id(value) not in self.entered:
                    self.entered[id(value)] = value
                    self.look_into(value, place)
        except Exception:  # such as from a proxy that answers every question in its own way
            self.refuse(place.problem(UNSEEN))
        finally:
            self.waiting.clear()

    def look_into(self, value: Any, place: Place) -> None:
        kind = type(value)
        if issubclass(value if issubclass(kind, type) else kind, tuple(known.IMPURE_METHODS)):
            self.on_partly_pure(value)
        if issubclass(kind, type):
            self.enter_class(value, place)
        elif issubclass(kind, Tensor):
            with torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
                self.enter_tensor(value, place)
        elif kind is types.FunctionType:
            self.on_function(value, place)
            if not known.is_library(value.__code__.co_filename):
                self.enter(vars(value), place.then(".__dict__"))
        elif kind in (staticmethod, classmethod):
            self.enter(value.__func__, place)
        elif kind is torch.Generator:  # a replay draws from it as it then is
            pass
        elif kind is torch.jit.ScriptFunction and "prim::Print" in str(value.inlined_graph):
            self.refuse(place.problem(UNSEEN))
        elif issubclass(kind, known.FUNCTIONS_IN_C):
            self.enter_c_function(value, place)
        elif kind in known.DESCRIPTORS_IN_C:
            self.enter(value.__objclass__, place)
        elif issubclass(kind, OPERATORS):  # only a custom one's gradient is Python that runs in the closure
            for each in vars(value).values():
                self.enter(each if type(each) is types.FunctionType else None, place)
        elif known.module_of(kind) != "typing":
            self.enter_instance(value, place)

    def enter_c_function(self, function: Any, place: Place) -> None:
        if module := getattr(function, "__module__", None):
            if not known.is_pure(module, function.__name__):
                self.refuse(place.problem(UNSEEN))
        elif any(function.__name__ in names for names in known.IMPURE_METHODS.values()):
            self.refuse(place.problem(UNSEEN))
        else:
            self.enter(function.__self__, place)

    def enter_class(self, kind: type, place: Place) -> None:
        """Nothing reports what is read of a class, so all of it counts."""
        if known.is_native(kind):
            if not known.is_pure(known.module_of(kind), kind.__name__):
                self.refuse(place.problem(why_unseen(kind, kind)))
            return
        if kind is contextlib.suppress:
            self.refuse(place.problem(UNSEEN))
        if known.is_trusted(file := known.source_file(kind)):
            return
        named = place._replace(name=kind.__name__)
        if not known.is_library(file):
            self.guards.note_container(kind, named)
        for name, member in vars(kind).items():
            special = name == "_abc_impl" or (name.startswith("__") and name.endswith("__"))
            if not special or callable(member) or isinstance(member, classmethod | property):
                self.enter(member, named.then(f".{name}"))
        for other in (*kind.__bases__, type(kind)):
            self.enter(other, place)

    def enter_tensor(self, tensor: Tensor, place: Place) -> None:
        if not is_plain(tensor):
            return self.refuse(place.problem("uses {}, which is not a plain dense tensor"))
        self.guards.note_tensor(tensor, place)
        self.enter(vars(tensor), place.then(".__dict__"))
        if tensor.requires_grad:
            self.slot(getattr, tensor, "_backward_hooks", place._replace(name=f"the hooks of {place.name}"))
        if tensor.is_leaf and (tensor.requires_grad or tensor.grad is not None):
            self.slot(getattr, tensor, "grad", place.then(".grad"))
            self.slot(getattr, tensor, "_post_accumulate_grad_hooks", place._replace(name=f"the hooks of {place.name}"))

    def enter_instance(self, value: Any, place: Place) -> None:
        kind = type(value)
        native = next(base for base in kind.__mro__ if known.is_native(base) and known.module_of(base) != "typing")
        if native in CONTAINERS:
            self.enter_container(value, native, place)
        elif native in (np.ndarray, bytearray, array.array):
            self.enter_array(value, place)
        elif issubclass(native, known.TRANSPARENT):
            own = own_dict(value)
            for each in gc.get_referents(value):
                self.enter(None if each is own else each, place)
        elif native is weakref.ref:
            self.slot(referent, value, None, place)
        elif not (native in (object, types.ModuleType) or issubclass(native, known.IMMUTABLE) or is_cache_link(native)):
            return self.refuse(place.problem(why_unseen(native, value)))
        if kind is types.ModuleType:
            value.__class__ = WatchedModule
            self.undo.callback(setattr, value, "__class__", kind)
        elif known.is_native(kind):
            return self.enter(own_dict(value), place.then(".__dict__"))
        else:
            self.guards.note_slot(getattr, value, "__class__", place)
            if not known.is_library(known.source_file(kind)):
                self.guards.note_slot(getattr, value, "__dict__", place)
            if id(kind) not in self.entered:  # now, since its members are about to be changed
                self.entered[id(kind)] = kind
                self.enter_class(kind, place)
        self.objects[id(value)], self.owners[id(own_dict(value))] = place.name, value
        self.report_accesses(type(value))

    def enter_container(self, container: Any, native: type, place: Place) -> None:
        kind: Any = type(container)
        if not issubclass(native, dict) and (kind.__iter__, kind.__len__) != (native.__iter__, native.__len__):  # type: ignore[attr-defined]
            return self.refuse(place.problem(UNSEEN))
        keys, items = contents_of(container)
        self.items += len(items)
        if self.items > MOST_ITEMS:
            return self.refuse(place.problem(TOO_LARGE))
        self.guards.note_container(container, place)
        if native is defaultdict:
            self.slot(getattr, container, "default_factory", place)
        for key, value in enumerate(items) if keys is None else zip(keys, items, strict=True):
            if type(key) not in known.PLAIN:
                self.enter(key, place)
            if type(value) not in known.PLAIN:
                self.enter(value, place.then(step_to(key)))

    def enter_array(self, value: Any, place: Place) -> None:
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            return self.refuse(place.problem(UNSEEN))
        self.bytes += value.nbytes if isinstance(value, np.ndarray) else memoryview(value).nbytes
        if self.bytes > MOST_BYTES:
            return self.refuse(place.problem(TOO_LARGE))
        self.guards.note_array(value, place)

    def report_accesses(self, kind: type) -> None:
        if kind in self.reporting:
            return
        self.reporting.add(kind)
        for method in ACCESSES:
            own = vars(kind).get(method)
            type.__setattr__(kind, method, reporter(kind, method, own))
            restore = (type.__delattr__, kind, method) if own is None else (type.__setattr__, kind, method, own)
            self.undo.callback(*restore)


def reporter(kind: type, method: str, own: Any) -> Callable[..., Any]:
    """It does what the class did. But it is Python, so a tracer sees its calls, and only in the tracer's own thread."""

    def access(owner: Any, name: str, *value: Any) -> Any:
        inherited = super(kind, owner)  # type: ignore[arg-type]
        return (getattr(inherited, method) if own is None else own.__get__(owner, kind))(name, *value)

    return access


REPORTER = reporter(object, "", None).__code__


def own_dict(value: Any) -> dict[str, Any] | None:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


def is_cache_link(kind: type) -> bool:
    """Its key and its result are among what the cached function refers to."""
    return (known.module_of(kind), kind.__name__) == (functools.__name__, "_lru_list_elem")


def why_unseen(kind: type, value: Any) -> str:
    if issubclass(random.Random, kind) or (known.module_of(value) or known.module_of(kind)).startswith("numpy.random"):
        return RANDOM
    return (
        ADVANCES
        if issubclass(kind, Iterator) and not (hasattr(kind, "write") or kind in weakref.ProxyTypes)
        else UNSEEN
    )
