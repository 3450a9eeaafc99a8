"""What a closure reads that a call on the host could change. That would happen in mid-replay, past the guards."""

import dis
import gc
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from ..trace import Problem
from . import known
from .reach import Reach
from .values import MISSING, Array, Container

SHARED = "reads {}, which the simulator may change in Python: pass it in `info`, as a tensor"
CONSTRUCTORS = ("__init__", "__post_init__")
BY_ANY_NAME = {"setattr", "delattr", "vars", "globals", "__dict__", "__setattr__"}


def shared_value(reach: Reach, calls: Iterable[Any]) -> Problem | None:
    """`calls` are the functions and their arguments. What our own libraries read around them is theirs to keep."""
    held, codes = held_by(calls)
    guards = reach.guards
    wholes: list[Container | Array] = [*guards.containers, *guards.arrays]
    for whole in wholes:
        unused = isinstance(whole.owner, type) or (whole.place.name.endswith(".__dict__") and not whole[1])
        if id(whole.owner) in held and not (whole.place.by_library or unused):
            return whole.place.problem(SHARED)
    stored: set[str] | None = None
    for _, owner, key, value, place in guards.slots.values():
        holder = reach.owners.get(id(owner), owner)
        if place.by_library or not (id(holder) in held or id(owner) in held):
            continue
        if not isinstance(holder, ModuleType | dict | type) and is_ours(type(holder)):
            continue
        stored = {name for code in codes for name in assigned_by(code)} if stored is None else stored
        is_data = not (value is MISSING or callable(value) or isinstance(value, ModuleType) or key == "__dict__")
        if ("*" in stored and is_data) or (place.name if key == "cell_contents" else key) in stored:
            return place.problem(SHARED)
    return None


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith(("gpu_envs", "gpu_buffers"))


def held_by(roots: Iterable[Any]) -> tuple[dict[int, Any], list[CodeType]]:
    """All that they could get at on any path through their code, and that code. Libraries keep nothing of a user's."""
    held: dict[int, Any] = {}
    codes, waiting = [], list(roots)
    while waiting:
        if type(value := waiting.pop()) in known.PLAIN or id(value) in held:
            continue
        held[id(value)], kind = value, type(value)
        if kind is FunctionType:
            waiting += [value.__closure__, value.__defaults__, value.__kwdefaults__]
            if not known.is_library(value.__code__.co_filename):
                own = list(with_nested(value.__code__))
                codes += own
                held[id(value.__globals__)] = value.__globals__
                waiting += [vars(value), *(value.__globals__.get(name) for code in own for name in code.co_names)]
        elif issubclass(kind, type | ModuleType):
            file = known.source_file(value)
            if not known.is_library(file) and (issubclass(kind, type) or "-packages" not in file):
                waiting += [*vars(value).values(), *getattr(value, "__bases__", ())]
        elif not issubclass(kind, Tensor | FrameType):
            waiting += gc.get_referents(value)
    return held, codes


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def assigned_by(code: CodeType) -> Iterator[str]:
    """The attributes, globals and shared variables that it may assign, or `*` for any."""
    if code.co_name in CONSTRUCTORS:
        return
    if BY_ANY_NAME.intersection(code.co_names) and "-packages" not in code.co_filename:
        yield "*"
    for step in dis.get_instructions(code):
        action, _, kind = step.opname.partition("_")
        if action in ("STORE", "DELETE") and (kind in ("ATTR", "GLOBAL") or step.argval in code.co_freevars):
            yield step.argval
