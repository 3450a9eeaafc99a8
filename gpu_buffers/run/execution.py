"""One closure, three ways to run it: eager, compiled, or compiled and replayed as a CUDA graph."""

import warnings
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from .hardware import missing_compiler

T = TypeVar("T")
WARM_UP_CALLS = 3


def accelerate(function: Callable[[], T], execution: str, device: torch.device) -> Callable[[], T]:
    """Wrap a closure that keeps everything that changes in tensors, and updates them in place."""
    if execution not in ("eager", "compile", "graph"):
        raise ValueError(f"execution must be eager, compile or graph, not {execution!r}.")
    if execution == "compile" or (execution == "graph" and not missing_compiler(device)):
        function = compile_whole(function, device)
    return CudaGraph(function) if execution == "graph" else function


def compile_whole(function: Callable[[], T], device: torch.device) -> Callable[[], T]:
    import torch._dynamo  # takes seconds, which an eager run need not pay

    # torch's compiler warns about its own use of this, which nobody who trains can act on.
    warnings.filterwarnings("ignore", "`torch._prims_common.check` is deprecated")
    # Forward pass, gradient and optimiser step then form one graph.
    torch._dynamo.config.trace_autograd_ops = True
    options: dict[str, Any] = {"size_asserts": False}
    return torch.compile(function, dynamic=False, options=options)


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
