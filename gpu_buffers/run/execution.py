"""One closure, four ways to run it: as written, recorded and replayed, the same after compiling, or torch.compile."""

import contextlib
import functools
import itertools
import operator
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NoReturn, TypeVar

import torch

from .clock import Clock
from .cuda_graphs import CudaGraph, Starting
from .errors import RunError, notify
from .hardware import missing_compiler
from .op_counter import OpCounter
from .rank_group import RankGroup
from .recording import Compiler, Problem, RecordedClosure
from .threads import stop_idle_spinning

T = TypeVar("T")
RECORDED = ("capture", "graph")
LONGEST_COMPILED_LOOP = 24
# Steps of all evaluations together, from which compiling them pays.
LONG_EVALUATION = 10_000


def accelerate(
    function: Callable[[], T], execution: str, device: torch.device, calls: int = 1, unroll: bool = False
) -> Callable[[], T]:
    """Wrap a closure that keeps everything that changes in tensors, and updates them in place.

    The result calls it `calls` times, and returns the last outputs. `unroll` has no effect.
    """
    if execution not in ("eager", "compile", *RECORDED):
        raise ValueError(f"execution must be eager, capture, graph or compile, not {execution!r}.")
    if execution in RECORDED and device.type == "cpu":
        compiler = Compiler(notify_capture_fallback) if execution == "graph" else None
        return RecordedClosure(function, calls, compiler, lambda problem: refuse(function, execution, problem))
    missing = execution in ("compile", "graph") and missing_compiler(device)
    if missing and execution == "compile":
        raise RunError(f"Found no {missing}, so nothing can be compiled.")
    if execution in ("compile", "graph") and not missing:
        function = compile_whole(function, device)
    function = repeated(function, calls)
    return CudaGraph(function) if execution in RECORDED else function


def name_of(function: Callable[[], Any]) -> str:
    return f"{getattr(function, '__name__', 'a closure')}()"


def notify_capture_fallback(cause: str) -> None:
    notify(f"{cause}, so this goes on in capture mode, which is slower.")


def refuse(function: Callable[[], Any], execution: str, problem: Problem) -> NoReturn:
    remedy = "With --execution auto, such a closure runs eagerly."
    raise RunError(f"{execution} mode cannot replay {name_of(function)}, which {problem}\n{remedy}")


class Accelerator:
    """Chooses how each closure of a run is wrapped. Unless `strict`, one that cannot be replayed runs eagerly."""

    def __init__(self, clock: Clock, group: RankGroup, strict: bool, on_capture: Callable[[], None]) -> None:
        self.device, self.group, self.strict, self.on_capture = clock.device, group, strict, on_capture
        self.starting = functools.partial(clock.charging, "startup")
        self.counting = functools.partial(OpCounter, self.device)
        self.evaluating = self.long_evaluation = False
        self.training_graphs: list[CudaGraph[Any]] = []
        self.evaluation_graphs: list[CudaGraph[Any]] = []
        self.numbers = itertools.count()
        self.eager: dict[int, str] = {}
        """Why, by the closure's number. A checkpoint keeps this, so that a resumed run rounds as it did before."""

    def wrap(self, function: Callable[[], T], execution: str, capturable: bool, calls: int) -> Callable[[], T]:
        if execution in RECORDED and self.device.type == "cpu":
            stop_idle_spinning()
            if self.evaluating:
                return self.record_evaluation(function, execution, calls)
            return self.record(function, execution, capturable, calls)
        if execution in RECORDED and capturable:
            if self.evaluating:
                return self.capture_evaluation(repeated(function, calls))
            return self.capture(function, execution, calls)
        if execution == "compile" and capturable and not self.evaluating:
            return after_first_call(accelerate(function, "compile", self.device, calls), self.starting)
        return repeated(function, calls)

    @functools.cached_property
    def compiler(self) -> Compiler:
        def fall_back(cause: str) -> None:
            notify_capture_fallback(cause)
            self.on_capture()

        return Compiler(fall_back)

    def record(self, function: Callable[[], T], execution: str, capturable: bool, calls: int) -> Callable[[], T]:
        number, compiler = next(self.numbers), self.compiler if execution == "graph" else None

        def give_up(problem: Problem) -> None:
            if self.strict:
                refuse(function, execution, problem)
            self.eager[number] = f"{name_of(function)} runs eagerly, which is slower, because it {problem}"
            self.group.notify(self.eager[number])

        if number in self.eager and not self.strict:
            self.group.notify(self.eager[number])
            return repeated(function, calls)
        return RecordedClosure(function, calls, compiler, give_up, not capturable, self.starting)

    def record_evaluation(self, function: Callable[[], T], execution: str, calls: int) -> Callable[[], T]:
        compiler = self.compiler if execution == "graph" and self.long_evaluation else None
        return RecordedClosure(function, calls, compiler, lambda problem: self.evaluate_eagerly(f"it {problem}"))

    def capture(self, function: Callable[[], T], execution: str, calls: int) -> Callable[[], T]:
        """Capturing exchanges between GPUs works only with some versions of NCCL, so it must be asked for."""
        fast = repeated(compile_whole(function, self.device) if execution == "graph" else function, calls)
        self.training_graphs.append(graph := CudaGraph(fast, self.starting))
        if self.group.alone or self.strict:
            return graph
        trial, uncaptured = repeated(function, calls), after_first_call(fast, self.starting)
        return after_first_call(trial, self.counting, lambda did: uncaptured if did.exchanges else graph)

    def capture_evaluation(self, function: Callable[[], T]) -> Callable[[], T]:
        def choose(did: OpCounter) -> Callable[[], T]:
            if did.waits:
                self.evaluate_eagerly("the policy or its step waits for the GPU.")
                return function
            self.evaluation_graphs.append(graph := CudaGraph(function))
            return graph

        return after_first_call(function, self.counting, choose)

    def evaluate_eagerly(self, cause: str) -> None:
        """A problem in evaluation never stops the run."""
        self.group.notify(f"Evaluation runs eagerly, which is slower, because {cause}")

    @contextlib.contextmanager
    def evaluation(self, steps_in_all: float) -> Iterator[None]:
        """Each evaluation captures anew, and so sees whatever Python has changed by then."""
        self.evaluating, self.long_evaluation = True, steps_in_all >= LONG_EVALUATION
        yield
        self.evaluating = False
        for graph in self.evaluation_graphs:
            graph.release()

    def release(self) -> None:
        for graph in self.training_graphs:
            graph.release()


def after_first_call(
    function: Callable[[], T], context: Starting, choose: Callable[[Any], Callable[[], T]] | None = None
) -> Callable[[], T]:
    """The first call is made in `context()`. From what that gives, `choose` may pick another closure for the rest."""
    chosen: list[Callable[[], T]] = []

    def call() -> T:
        if chosen:
            return chosen[0]()
        with context() as seen:
            outputs = function()
        chosen.append(choose(seen) if choose else function)
        return outputs

    return call


def repeated(function: Callable[[], T], calls: int) -> Callable[[], T]:
    def call_repeatedly() -> T:
        for _ in range(calls - 1):
            function()
        return function()

    return function if calls == 1 else call_repeatedly


def compile_whole(function: Callable[[], T], device: torch.device) -> Callable[[], T]:
    import torch._dynamo  # takes seconds, which an eager run need not pay

    # torch's compiler warns about its own use of this, which nobody who trains can act on.
    warnings.filterwarnings("ignore", "`torch._prims_common.check` is deprecated")
    # Forward pass, gradient and optimiser step then form one graph.
    torch._dynamo.config.trace_autograd_ops = True
    # The pass that lets Python floats vary takes each float64 CPU tensor with no axes for one. It then traces the
    # closure again, and deletes the in-place updates of that tensor whose result goes unused.
    os.environ["TENSORIFY_PYTHON_SCALARS"] = "0"
    torch._dynamo.config.specialize_float = True
    options: dict[str, Any] = {
        "size_asserts": False,
        # Eager's random numbers, so that the two can be compared. On a CPU they are four times faster too.
        "fallback_random": True,
        # It moves a read of a ring past the write to it, and the whole ring is then copied at every step.
        "reorder_for_locality": False,
        # To time a kernel twice, it stages each tensor that the kernel changes in host memory: a whole replay buffer.
        "triton.autotune_pointwise": False,
    }
    if device.type == "cpu":
        options["cpp.enable_loop_tail_vec"] = False  # on short axes, masked vector loads are slower than scalar ones

    def entry() -> T:
        return function()

    # torch counts compilations by the outermost code object, and after eight it runs that code eagerly. So each closure
    # enters through a copy of its own.
    own_entry = FunctionType(entry.__code__.replace(), globals(), closure=entry.__closure__)
    return torch.compile(own_entry, dynamic=False, options=options, backend=inductor_but_for_long_loops)


def inductor_but_for_long_loops(graph: torch.fx.GraphModule, inputs: list[Any], options: dict[str, Any]) -> Any:
    """Inductor unrolls a loop over a rollout's steps, at about half a second each. Such a graph stays as it is."""
    writes = (node.args for node in graph.graph.nodes if node.target is operator.setitem)
    rows = Counter(tensor for tensor, index, _ in writes if isinstance(index, int))
    if max(rows.values(), default=0) > LONGEST_COMPILED_LOOP:
        return graph.forward
    return torch._inductor.compile(graph, inputs, options)
