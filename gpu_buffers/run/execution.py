"""One closure, four ways to run it: as written, recorded and replayed, the same after compiling, or torch.compile."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from ..jit import Compiler, Problem, RecordedClosure
from ..jit.trace import replace
from .logs.clock import Clock
from .messages.errors import RunError, notify
from .parallel.rank_group import RankGroup
from .startup.hardware import missing_compiler
from .startup.threads import stop_idle_spinning

T = TypeVar("T")
RECORDED = ("capture", "graph")
# Steps of all evaluations together, from which compiling them pays.
LONG_EVALUATION = 10_000


def accelerate(function: Callable[[], T], execution: str, device: torch.device, calls: int = 1) -> Callable[[], T]:
    """Wrap a closure that keeps everything that changes in tensors, and updates them in place.

    The result calls it `calls` times, and returns the last outputs.
    """
    if execution not in ("eager", "compile", *RECORDED):
        raise ValueError(f"execution must be eager, capture, graph or compile, not {execution!r}.")
    if execution == "eager":
        return repeated(function, calls)
    missing = uses_inductor(execution, device) and missing_compiler(device)
    if missing and execution == "compile":
        raise RunError(f"Found no {missing}, so nothing can be compiled.")
    name, inductor = name_of(function), uses_inductor(execution, device) and not missing
    return RecordedClosure(
        function,
        calls,
        Compiler(notify_capture_fallback) if (execution, device.type) == ("graph", "cpu") else None,
        lambda problem: (
            refuse(name, execution, problem) if execution in RECORDED else notify(eager_notice(name, problem))
        ),
        inductor=inductor,
        separate=lambda problem: notify(simulator_notice(name, problem)),
        slower=lambda problem: notify(f"{name} {problem}"),
    )


def uses_inductor(execution: str, device: torch.device) -> bool:
    return execution == "compile" or (execution, device.type) == ("graph", "cuda")


def name_of(function: Callable[[], Any]) -> str:
    return f"{getattr(function, '__name__', 'a closure')}()"


def eager_notice(name: str, problem: Problem) -> str:
    return f"{name} runs eagerly, which is slower, because it {problem}"


def simulator_notice(name: str, problem: Problem) -> str:
    return f"{name} calls the simulator from Python, which is slower, because its step {problem}"


def notify_capture_fallback(cause: str) -> None:
    notify(f"{cause}, so this goes on in capture mode, which is slower.")


def refuse(name: str, execution: str, problem: Problem) -> NoReturn:
    remedy = "With --execution auto, such a closure runs eagerly."
    raise RunError(f"{execution} mode cannot replay {name}, which {problem}\n{remedy}")


class Accelerator:
    """Chooses how each closure of a run is wrapped. Unless `strict`, one that cannot be replayed runs eagerly."""

    def __init__(self, clock: Clock, group: RankGroup, strict: bool, on_capture: Callable[[], None]) -> None:
        self.device, self.group, self.strict, self.on_capture = clock.device, group, strict, on_capture
        self.starting = functools.partial(clock.charging, "startup")
        self.evaluating = self.long_evaluation = False
        self.numbers = itertools.count()
        self.closures: dict[int, RecordedClosure[Any]] = {}
        self.eager: dict[int, str] = {}
        """Why, by the closure's number."""
        self.separated: dict[int, str] = {}
        """The same for those that call their simulator from Python."""
        self.stand_ins: dict[int, Any] = {}
        self.setbacks: list[str] = []
        """All that has made training slower than its mode should be."""

    def tell(self, setback: str) -> None:
        self.setbacks.append(setback)
        self.group.notify(setback)

    def wrap(self, function: Callable[[], T], execution: str, capturable: bool, calls: int) -> Callable[[], T]:
        if execution == "eager" and not self.evaluating:
            next(self.numbers)  # a checkpoint knows the others by their place among all
        if execution == "eager" or (execution == "compile" and (self.evaluating or not capturable)):
            return repeated(function, calls)
        if execution in RECORDED and self.device.type == "cpu":
            stop_idle_spinning()
        if self.evaluating:
            return self.record_evaluation(function, execution, calls)
        return self.record(function, execution, capturable, calls)

    def compiler_for(self, execution: str) -> Compiler | None:
        return self.compiler if (execution, self.device.type) == ("graph", "cpu") else None

    @functools.cached_property
    def compiler(self) -> Compiler:
        def fall_back(cause: str) -> None:
            notify_capture_fallback(cause)
            self.on_capture()

        return Compiler(fall_back)

    def record(self, function: Callable[[], T], execution: str, capturable: bool, calls: int) -> Callable[[], T]:
        number, name, strict = next(self.numbers), name_of(function), self.strict and execution in RECORDED

        def give_up(problem: Problem) -> None:
            if strict:
                refuse(name, execution, problem)
            self.eager[number] = eager_notice(name, problem)
            self.tell(self.eager[number])

        def separate(problem: Problem) -> None:
            self.separated[number] = simulator_notice(name, problem)
            self.tell(self.separated[number])

        if number in self.eager and not strict:
            self.tell(self.eager[number])
            return repeated(function, calls)
        if number in self.separated:
            self.tell(self.separated[number])
        self.closures[number] = RecordedClosure(
            function,
            calls,
            self.compiler_for(execution),
            give_up,
            not capturable,
            self.starting,
            inductor=uses_inductor(execution, self.device),
            separate=separate,
            slower=lambda problem: self.tell(f"{name} {problem}"),
            stand_ins=replace(Tensor, lambda x: x.to(self.device, copy=True), self.stand_ins.get(number, ())),
        )
        return self.closures[number]

    def record_evaluation(self, function: Callable[[], T], execution: str, calls: int) -> Callable[[], T]:
        """A problem in evaluation never stops the run. Training has already told of one in the simulator."""
        return RecordedClosure(
            function,
            calls,
            self.compiler_for(execution) if self.long_evaluation else None,
            lambda problem: self.group.notify(eager_notice("Evaluation", problem)),
            slower=lambda problem: self.group.notify(f"Evaluation {problem}"),
        )

    @contextlib.contextmanager
    def evaluation(self, steps_in_all: float) -> Iterator[None]:
        self.evaluating, self.long_evaluation = True, steps_in_all >= LONG_EVALUATION
        yield
        self.evaluating = False

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint keeps how each closure ran, so that a resumed run rounds as it did before."""
        stand_ins = self.stand_ins | {n: each.stand_ins for n, each in self.closures.items() if each.stand_ins}
        return {"eager_closures": self.eager, "separated_closures": self.separated, "stand_ins": stand_ins}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.eager |= state.get("eager_closures", {})
        self.separated |= state.get("separated_closures", {})
        self.stand_ins |= state.get("stand_ins", {})


def repeated(function: Callable[[], T], calls: int) -> Callable[[], T]:
    def call_repeatedly() -> T:
        for _ in range(calls - 1):
            function()
        return function()

    return function if calls == 1 else call_repeatedly
