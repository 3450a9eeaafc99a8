"""One closure, four ways to run it: as written, recorded and replayed, the same after compiling, or torch.compile."""

import os
import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any, NoReturn, TypeVar

import torch

from .census import Census
from .cuda_graphs import CudaGraph, Starting, after_a_trial
from .errors import RunError, notify
from .hardware import missing_compiler
from .recording import Compiler, Problem, RecordedClosure
from .threads import stop_idle_spinning

T = TypeVar("T")
RECORDED = ("capture", "graph")


def accelerate(
    function: Callable[[], T], execution: str, device: torch.device, calls: int = 1, unroll: bool = False
) -> Callable[[], T]:
    """Wrap a closure that keeps everything that changes in tensors, and updates them in place.

    The result calls it `calls` times, and returns the last outputs. `unroll` has no effect.
    """
    if execution not in ("eager", "compile", *RECORDED):
        raise ValueError(f"execution must be eager, capture, graph or compile, not {execution!r}.")
    if execution in RECORDED and device.type == "cpu":
        compiler = Compiler(tell_of_capture) if execution == "graph" else None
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


def tell_of_capture(cause: str) -> None:
    notify(f"{cause}, so this goes on in capture mode, which is slower.")


def refuse(function: Callable[[], Any], execution: str, problem: Problem) -> NoReturn:
    remedy = "With --execution auto, such a closure runs eagerly."
    raise RunError(f"{execution} mode cannot replay {name_of(function)}, which {problem}\n{remedy}")


class CpuClosures:
    """A run's closures in capture or graph mode on a CPU. Unless `strict`, one that cannot be replayed runs eagerly."""

    def __init__(
        self, execution: str, strict: bool, on_capture: Callable[[], None], tell: Callable[[str], None]
    ) -> None:
        def without_compiler(cause: str) -> None:
            tell_of_capture(cause)
            on_capture()

        stop_idle_spinning()
        self.execution, self.strict, self.tell = execution, strict, tell
        self.compiler = Compiler(without_compiler) if execution == "graph" else None
        self.count = 0
        self.eager: dict[int, str] = {}
        """Why, by the closure's number. A checkpoint keeps this, so that a resumed run rounds as it did before."""

    def wrap(self, function: Callable[[], T], capturable: bool, calls: int, starting: Starting) -> Callable[[], T]:
        number, self.count = self.count, self.count + 1

        def give_up(problem: Problem) -> None:
            if self.strict:
                refuse(function, self.execution, problem)
            self.eager[number] = f"{name_of(function)} runs eagerly, which is slower, because it {problem}"
            self.tell(self.eager[number])

        if number in self.eager and not self.strict:
            self.tell(self.eager[number])
            return repeated(function, calls)
        return RecordedClosure(function, calls, self.compiler, give_up, not capturable, starting)

    def wrap_evaluation(self, function: Callable[[], T], calls: int, long: bool) -> Callable[[], T]:
        """Compiled only if it is `long` enough to repay that. A problem here never stops the run."""

        def give_up(problem: Problem) -> None:
            self.tell(f"Evaluation runs eagerly, which is slower, because it {problem}")

        return RecordedClosure(function, calls, self.compiler if long else None, give_up)


class CudaClosures:
    """A run's closures in capture or graph mode on CUDA."""

    def __init__(self, device: torch.device, tell: Callable[[str], None]) -> None:
        self.device, self.tell = device, tell
        self.training: list[CudaGraph[Any]] = []
        self.evaluation: list[CudaGraph[Any]] = []

    def wrap(
        self, function: Callable[[], T], calls: int, starting: Starting, compiled: bool, with_exchanges: bool
    ) -> Callable[[], T]:
        """Capturing exchanges between GPUs works only with some versions of NCCL, so it must be asked for."""
        fast = repeated(compile_whole(function, self.device) if compiled else function, calls)
        self.training.append(graph := CudaGraph(fast, starting))
        if with_exchanges:
            return graph
        uncaptured = starting_once(fast, starting)
        return after_a_trial(repeated(function, calls), self.device, lambda did: uncaptured if did.exchanges else graph)

    def wrap_evaluation(self, function: Callable[[], T], calls: int) -> Callable[[], T]:
        function = repeated(function, calls)

        def choose(did: Census) -> Callable[[], T]:
            if did.waits:
                self.tell("Evaluation runs eagerly, which is slower, because the policy or its step waits for the GPU.")
                return function
            self.evaluation.append(graph := CudaGraph(function))
            return graph

        return after_a_trial(function, self.device, choose)

    def end_evaluation(self) -> None:
        """The next one captures anew, and so sees whatever Python has changed by then."""
        for graph in self.evaluation:
            graph.release()

    def release(self) -> None:
        for graph in self.training:
            graph.release()


def starting_once(function: Callable[[], T], starting: Starting) -> Callable[[], T]:
    """The first call, which compiles, is made in the context `starting()`."""
    started = False

    def call() -> T:
        nonlocal started
        if started:
            return function()
        started = True
        with starting():
            return function()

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
    return torch.compile(own_entry, dynamic=False, options=options)
