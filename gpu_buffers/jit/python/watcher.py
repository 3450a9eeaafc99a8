"""Follows the Python of one call, line by line, and hands what each line names to a `Reach`."""

import contextlib
import dis
import functools
import importlib.util
import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ..trace import Line, Problem
from . import known
from .reach import ACCESSES, UNSEEN, Reach
from .values import Place

SEEDING = {"manual_seed", "initial_seed", "get_state", "set_state", "get_offset", "set_offset", "graphsafe_set_state"}
SEEDS = "seeds or sets a random generator, which a replay would not do again: draw such values once, during set-up"
# These take the module's `__dict__` only to get at its three tables.
MODULE_LOOKUPS = {id(method.__code__) for method in (nn.Module.__getattr__, nn.Module.__setattr__)}
MODULE_TABLES = ("_parameters", "_buffers", "_modules")


@dataclass
class Routine:
    """A code object, the lasting functions that have it, and what it has used so far."""

    code: CodeType
    functions: list[tuple[FunctionType, Place]] = field(default_factory=list)
    ran: bool = False
    lines: set[tuple[int, int]] = field(default_factory=set)
    variables: dict[str, Place] = field(default_factory=dict)


@functools.lru_cache(4096)
def names_by_line(code: CodeType, identity: int) -> dict[int | None, list[tuple[str, str]]]:
    """Each name with its kind. Code that compares equal may still lie on other lines."""
    names, steps = defaultdict(list), list(dis.get_instructions(code))
    for index, step in enumerate(steps):
        line = step.positions.lineno if step.positions else None
        if step.opname == "IMPORT_NAME":
            names[line].append(("import", "." * steps[index - 2].argval + step.argval))
        elif step.opcode in dis.hasname:
            is_global = step.opname.endswith(("_GLOBAL", "_NAME", "_GLOBALS"))
            names[line].append(("global" if is_global else "attribute", step.argval))
        elif step.opcode in dis.hasfree or step.opcode in dis.haslocal:
            both = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            names[line] += [("variable", name) for name in both if name in code.co_freevars]
    return names


class Watcher:
    """torch's and NumPy's lines are not followed, but what they read of an object that the call gave them is.

    While `paused`, nothing is. `in_part` marks what is met inside a part that could be called on the host instead.
    """

    def __init__(self, function: Callable[[], Any], refuse: Callable[[Problem], None]) -> None:
        self.function, self.file, self.refuse = function, known.source_file(function), refuse
        self.reach = Reach(refuse, self.on_access, self.on_function, self.on_generator)
        self.routines: dict[int, Routine] = {}
        self.accessed: set[tuple[int, str]] = set()
        self.generators: set[int] = set()
        self.seeding: Place | None = None
        self.paused = self.in_part = False
        self.thread, self.follow = threading.get_ident(), self.on_line
        handlers = (signal.getsignal(number) for number in signal.valid_signals())
        self.handlers = {id(getattr(getattr(each, "func", each), "__code__", None)) for each in handlers}
        # Modes that were entered around the call look on. They are no part of it.
        modes = (*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack())
        self.onlookers = {known.source_file(type(mode)) for mode in modes}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        earlier, tracer = sys.gettrace(), self.on_call
        with self.reach.undo:
            with self.pausing():
                self.reach.enter(self.function, Place(getattr(self.function, "__name__", "the closure")))
            sys.settrace(tracer)
            try:
                yield
                if sys.gettrace() is not tracer:
                    self.refuse(Problem("starts a debugger or another tracer"))
            finally:
                self.paused = True
                sys.settrace(earlier)

    @contextlib.contextmanager
    def pausing(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = before

    def place(self, name: str = "") -> Place:
        """With the closure's own line, after the line that it called if that is in a user's other file."""
        frame: FrameType | None = sys._getframe(1)
        inner: Line = ()
        by_library = None
        while frame:
            file = frame.f_code.co_filename
            if by_library is None and not (known.is_trusted(file) or known.is_support(file) or file in self.onlookers):
                by_library = known.is_library(file)
            if file == self.file:
                return Place(name, (*inner, (file, frame.f_lineno)), self.in_part, bool(by_library))
            if not (inner or known.is_library(file) or file in self.onlookers):
                inner = ((file, frame.f_lineno),)
            frame = frame.f_back
        return Place(name, inner, self.in_part, bool(by_library))

    def on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self.paused:
            return None
        code, caller = frame.f_code, frame.f_back
        file, routine = code.co_filename, self.routines.get(id(code))
        directly = caller is not None and caller.f_trace is self.follow
        if id(code) in self.handlers or file.startswith("<frozen importlib"):
            self.paused, frame.f_trace_lines = True, False
            return self.until_return
        if known.is_trusted(file):
            if not known.may_call(file, code.co_name, directly):
                seeds = file.endswith("random.py")
                self.refuse(self.place(f"{code.co_name}()").problem(SEEDS if seeds else UNSEEN))
            elif code.co_name in ("_call_impl", "wrapper") or routine:
                self.start_trusted(frame, routine)
            return None
        if not routine and (file in self.onlookers or (known.is_support(file) and not directly)):
            return None
        if not (routine or known.is_support(file)):
            self.refuse(self.place(code.co_name).problem("runs {}(), whose variables cannot be found from the closure"))
            return None
        if not (routine := routine or self.routine(code)).ran:
            self.start(routine)
        return self.follow

    def until_return(self, frame: FrameType, event: str, argument: Any) -> Any:
        self.paused = event != "return"
        return self.until_return

    def routine(self, code: CodeType) -> Routine:
        return self.routines.get(id(code)) or self.routines.setdefault(id(code), Routine(code))

    def start(self, routine: Routine) -> None:
        routine.ran = True
        with self.pausing():
            for constant in routine.code.co_consts:
                if isinstance(constant, CodeType):  # such a function has only variables that this one gives it
                    self.routine(constant)
            for function, place in list(routine.functions):
                self.open(function, routine, self.place(place.name))

    def start_trusted(self, frame: FrameType, routine: Routine | None) -> None:
        """Of torch's globals, only the hooks for every module and every optimiser are the user's to change."""
        if not (routine := routine or self.routine(frame.f_code)).ran:
            with self.pausing():
                for name in (name for name in frame.f_code.co_names if name.startswith("_global_")):
                    self.reach.enter(frame.f_globals.get(name), self.place(f"torch's {name}"))
            self.start(routine)

    def on_function(self, function: FunctionType, place: Place) -> None:
        (routine := self.routine(function.__code__)).functions.append((function, place))
        if routine.ran:
            self.open(function, routine, place)

    def open(self, function: FunctionType, routine: Routine, place: Place) -> None:
        """Its defaults, and those of its variables that lines have named so far."""
        file, cells = routine.code.co_filename, function.__closure__ or ()
        if known.is_trusted(file):  # such as a decorator, around the user's function
            for cell in cells:
                with contextlib.suppress(ValueError):  # if it is empty
                    self.reach.enter(cell.cell_contents if type(cell.cell_contents) is FunctionType else None, place)
            return
        for name in ("__defaults__", "__kwdefaults__", "__code__"):
            if known.is_library(file) or getattr(function, name) is None:
                self.reach.enter(getattr(function, name), place)
            else:
                self.reach.slot(getattr, function, name, place.then(f".{name}"))
        for name, cell in zip(routine.code.co_freevars, cells, strict=True):
            if name in routine.variables:
                self.reach.cell(cell, routine.variables[name])

    def on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        routine, line = self.routines[id(frame.f_code)], (frame.f_lineno, id(frame.f_globals))
        if event == "line" and not self.paused and line not in routine.lines:
            routine.lines.add(line)
            with self.pausing():
                here = self.place()
                for kind, name in names_by_line(routine.code, id(routine.code)).get(frame.f_lineno, ()):
                    self.on_name(frame, routine, kind, here._replace(name=name))
        return self.follow

    def on_name(self, frame: FrameType, routine: Routine, kind: str, place: Place) -> None:
        reach, name = self.reach, place.name
        if kind == "global":
            reach.slot(dict.get, frame.f_globals, name, place)
            if name not in frame.f_globals:
                reach.enter(frame.f_builtins.get(name), place)
        elif kind == "variable" and name not in routine.variables:
            routine.variables[name] = place
            for function, _ in list(routine.functions):
                reach.cell((function.__closure__ or ())[routine.code.co_freevars.index(name)], place)
        elif kind == "import":
            whole = importlib.util.resolve_name(name, frame.f_globals.get("__package__") or "__main__")
            for module in (whole, whole.partition(".")[0]):
                reach.slot(dict.get, sys.modules, module, place._replace(name=module))
        elif name in SEEDING:
            self.seeding = place
            self.on_generator(None)
        elif name in ACCESSES and routine.code.co_name not in ACCESSES:  # `object.__setattr__` passes the class by
            for value in list(frame.f_locals.values()):
                if id(value) in reach.objects:
                    reach.attribute(value, "__dict__", place)

    def on_generator(self, generator: torch.Generator | None) -> None:
        self.generators |= {generator._cdata} if generator else set()  # type: ignore[attr-defined]
        if self.generators and self.seeding:
            self.refuse(self.seeding.problem(SEEDS))

    def on_access(self, owner: Any, name: str) -> None:
        if self.paused or (id(owner), name) in self.accessed or threading.get_ident() != self.thread:
            return
        self.paused = True
        try:
            reader = sys._getframe(2)
            while reader.f_code is sys._getframe(1).f_code and reader.f_back:  # a base class may report as well
                reader = reader.f_back
            if isinstance(owner, ModuleType) and known.is_trusted(reader.f_code.co_filename):
                return
            names = MODULE_TABLES if name == "__dict__" and id(reader.f_code) in MODULE_LOOKUPS else (name,)
            for each in names:
                if (id(owner), each) not in self.accessed and each != "__class__":
                    self.accessed.add((id(owner), each))
                    shown = each[1:] if each == f"_{reader.f_code.co_name}" else each  # behind a property
                    self.reach.attribute(owner, each, self.place(f"{self.reach.objects[id(owner)]}.{shown}"))
        finally:
            self.paused = False
