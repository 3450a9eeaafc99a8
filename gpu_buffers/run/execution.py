"""One closure, three ways to run it: eager, compiled, or compiled and replayed as a CUDA graph."""

import os
import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any, Generic, TypeVar

import torch

from .errors import RunError
from .hardware import missing_compiler

T = TypeVar("T")
WARM_UP_CALLS = 3
MAX_UNROLLED = 8


def accelerate(
    function: Callable[[], T], execution: str, device: torch.device, calls: int = 1, unroll: bool = False
) -> Callable[[], T]:
    """Wrap a closure that keeps everything that changes in tensors, and updates them in place.

    The result calls it `calls` times, and returns the last outputs. `unroll` compiles several of those calls as one,
    for closures so small that a call costs more than its work.
    """
    if execution not in ("eager", "compile", "graph"):
        raise ValueError(f"execution must be eager, compile or graph, not {execution!r}.")
    missing = execution != "eager" and missing_compiler(device)
    if missing and execution == "compile":
        raise RunError(f"Found no {missing}, so nothing can be compiled.")
    if execution != "eager" and not missing:
        together = max(count for count in range(1, MAX_UNROLLED + 1) if calls % count == 0) if unroll else 1
        function, calls = compile_whole(repeated(function, together), device, together > 1), calls // together
    function = repeated(function, calls)
    return CudaGraph(function) if execution == "graph" else function


def repeated(function: Callable[[], T], calls: int) -> Callable[[], T]:
    def call_repeatedly() -> T:
        for _ in range(calls - 1):
            function()
        return function()

    return function if calls == 1 else call_repeatedly


def compile_whole(function: Callable[[], T], device: torch.device, many_kernels: bool) -> Callable[[], T]:
    import torch._dynamo  # takes seconds, which an eager run need not pay

    from .product_fusion import FuseProducts

    # torch's compiler warns about its own use of this, which nobody who trains can act on.
    warnings.filterwarnings("ignore", "`torch._prims_common.check` is deprecated")
    # Forward pass, gradient and optimiser step then form one graph.
    torch._dynamo.config.trace_autograd_ops = True
    # The pass that lets Python floats vary takes each float64 CPU tensor with no axes for one. It then traces the
    # closure again, and deletes the in-place updates of that tensor whose result goes unused.
    os.environ["TENSORIFY_PYTHON_SCALARS"] = "0"
    torch._dynamo.config.specialize_float = True
    options: dict[str, Any] = {"size_asserts": False}
    if device.type == "cpu":
        options["post_grad_custom_post_pass"] = FuseProducts()
        options["fallback_random"] = True  # the generated generator is scalar, and four times slower than torch's own
        options["cpp.enable_loop_tail_vec"] = False  # on short axes, masked vector loads are slower than scalar ones
        options["cpp_wrapper"] = many_kernels  # calls them from C++, at the price of a longer compilation

    def entry() -> T:
        return function()

    # torch counts compilations by the outermost code object, and after eight it runs that code eagerly. So each closure
    # enters through a copy of its own.
    own_entry = FunctionType(entry.__code__.replace(), globals(), closure=entry.__closure__)
    return torch.compile(own_entry, dynamic=False, options=options)


class CudaGraph(Generic[T]):
    """Runs a few real calls, captures the next, and replays it from then on. Each replay overwrites the outputs."""

    def __init__(self, function: Callable[[], T]) -> None:
        self.function = function
        self.calls = 0
        self.stream = torch.cuda.Stream()
        self.graph = torch.cuda.CUDAGraph()

    def __call__(self) -> T:
        self.calls += 1
        if self.calls <= WARM_UP_CALLS:
            # Libraries set up their workspaces per stream, so warm up on the one that will capture.
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                outputs = self.function()
            torch.cuda.current_stream().wait_stream(self.stream)
            return outputs
        if self.calls == WARM_UP_CALLS + 1:
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.outputs = self.function()
        self.graph.replay()  # capturing only records, so that call is replayed too
        return self.outputs
