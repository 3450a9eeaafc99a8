"""Follows the Python of one call, line by line, and hands what each line names to a `Reach`."""

import contextlib
import importlib.util
import signal
import sys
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
from .bytecode import catching_ranges, names_by_line
from .reach import REPORTER, UNSEEN, Reach, own_dict
from .values import ACCESSES, Place

SEEDS = "seeds or sets a random generator, which a replay would not do again: draw such values once, during set-up"
RECOMPUTES = "has checkpoint() set the random state: give it preserve_rng_state=False, if no dropout is inside"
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


class Watcher:
    """torch's and NumPy's lines are not followed, but what they read of an object that the call gave them is.

    While `paused`, nothing is. `in_part` marks what is met inside a part that could be called on the host instead.
    """

    def __init__(self, function: Callable[[], Any], refuse: Callable[[Problem], None]) -> None:
        self.function, self.file, self.refuse = function, known.source_file(function), refuse
        self.reach = Reach(refuse, self.on_function, self.on_partly_pure)
        self.routines: dict[int, Routine] = {}
        self.accessed: set[tuple[int, str]] = set()
        self.generators: set[int] = set()
        self.partly_pure: set[type] = set()
        self.methods: dict[str, Place] = {}
        self.paused = self.in_part = False
        self.catching: dict[int, list[range]] = {}
        self.follow = self.on_line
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
        if (code := frame.f_code) is REPORTER:
            return self.on_access(frame)
        caller = frame.f_back
        file, routine = code.co_filename, self.routines.get(id(code))
        directly = caller is not None and caller.f_trace is self.follow
        if id(code) in self.handlers or file.startswith("<frozen importlib"):
            self.paused, frame.f_trace_lines = True, False
            return self.until_return
        if known.is_trusted(file):
            by_name = routine is not None or code.co_name in ("__init__", "__new__")  # and not as a finaliser
            if not known.may_call(file, code.co_name, directly and by_name):
                cause = SEEDS if file.endswith("random.py") else UNSEEN
                recomputes = caller is not None and caller.f_globals.get("__name__") == "torch.utils.checkpoint"
                self.refuse(self.place(f"{code.co_name}()").problem(RECOMPUTES if recomputes else cause))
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
            if routine.code.co_exceptiontable and not known.is_library(routine.code.co_filename):
                self.catching |= {id(routine.code): ranges} if (ranges := catching_ranges(routine.code)) else {}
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
                reach.slot(dict.get, frame.f_builtins, name, place)
            for value in list(frame.f_locals.values()) if name == "super" else ():  # which passes the class by
                if id(value) in reach.objects:
                    reach.all_slots(value, place)
        elif kind == "variable" and name not in routine.variables:
            routine.variables[name] = place
            for function, _ in list(routine.functions):
                reach.cell((function.__closure__ or ())[routine.code.co_freevars.index(name)], place)
        elif kind == "import":
            whole = importlib.util.resolve_name(name, frame.f_globals.get("__package__") or "__main__")
            for module in (whole, whole.partition(".")[0]):
                reach.slot(dict.get, sys.modules, module, place._replace(name=module))
        elif name in known.NEVER_PURE:
            self.refuse(place.problem(UNSEEN))
        elif any(name in names for names in known.IMPURE_METHODS.values()) and (kind == "method" or "_" in name):
            self.methods.setdefault(name, place)
            self.check_methods()
        elif name in ACCESSES and routine.code.co_name not in ACCESSES:  # `object.__setattr__` passes the class by
            for value in list(frame.f_locals.values()):
                if id(value) in reach.objects:
                    reach.attribute(value, "__dict__", place)

    def on_partly_pure(self, value: Any) -> None:
        if isinstance(value, torch.Generator):
            self.generators.add(value._cdata)  # type: ignore[attr-defined]
        kind = value if isinstance(value, type) else type(value)
        self.partly_pure.update(base for base in known.IMPURE_METHODS if issubclass(kind, base))
        self.check_methods()

    def check_methods(self) -> None:
        """Nothing reports a method of a class in C. So it is enough that the call has such an object, and the name."""
        for kind in self.partly_pure:
            for name in known.IMPURE_METHODS[kind] & self.methods.keys():
                self.refuse(self.methods[name].problem(SEEDS if kind is torch.Generator else UNSEEN))

    def is_in_a_try(self) -> bool:
        """Whether a user's line would catch an error that is raised now."""
        frame: FrameType | None = sys._getframe(1) if self.catching else None
        while frame:
            if frame.f_trace is self.follow and any(
                frame.f_lasti in x for x in self.catching.get(id(frame.f_code), ())
            ):
                return True
            frame = frame.f_back
        return False

    def on_access(self, frame: FrameType) -> None:
        """`frame` is that of a class's reporter."""
        owner, name, reader = frame.f_locals["owner"], frame.f_locals["name"], frame
        if id(owner) not in self.reach.objects or (id(owner), name) in self.accessed:
            return
        while reader.f_code is frame.f_code and reader.f_back:  # a base class may report as well
            reader = reader.f_back
        if isinstance(owner, ModuleType) and reader.f_trace is not self.follow:
            return
        for each in MODULE_TABLES if name == "__dict__" and id(reader.f_code) in MODULE_LOOKUPS else (name,):
            if (id(owner), each) not in self.accessed and each != "__class__":
                self.accessed.add((id(owner), each))
                shown = each[1:] if each == f"_{reader.f_code.co_name}" else each  # behind a property
                with self.pausing():
                    self.reach.attribute(owner, each, self.place(f"{self.reach.objects[id(owner)]}.{shown}"))
                if frame.f_locals["method"] == "__setattr__":
                    self.reach.guards.assigned_first.append((dict.get, id(own_dict(owner)), each))
