"""Capture closures as CUDA graphs, and replay them."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch

T = TypeVar("T")
Starting = Callable[[], contextlib.AbstractContextManager[Any]]
WARM_UP_CALLS = 3


class CudaGraph(Generic[T]):
    """Runs a few real calls, captures the next, and replays it from then on. Each replay overwrites the outputs.

    The first call and the capture are made in the context `starting()`.
    """

    def __init__(self, function: Callable[[], T], starting: Starting = contextlib.nullcontext) -> None:
        self.function, self.starting = function, starting
        self.stream = torch.cuda.Stream()
        self.release()

    def release(self) -> None:
        """Free the graph and its memory. Further calls would warm up and capture again."""
        self.calls = 0
        self.graph: Any = None
        self.outputs: Any = None

    def __call__(self) -> T:
        self.calls += 1
        if self.calls <= WARM_UP_CALLS:
            with self.starting() if self.calls == 1 else contextlib.nullcontext():
                return self.warm_up()
        if self.graph is None:
            with self.starting():
                self.capture()
        self.graph.replay()  # capturing only records, so that call is replayed too
        return self.outputs

    def warm_up(self) -> T:
        """Libraries set up their workspaces per stream, so this runs on the one that will capture."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            outputs = self.function()
        torch.cuda.current_stream().wait_stream(self.stream)
        return outputs

    def capture(self) -> None:
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as IMPALA's inference and NCCL's watchdog, may go on using the GPU.
        with without_collecting(), torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
            self.outputs = self.function()
        self.graph = graph


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """A dead graph that the garbage collector frees during a capture ruins that capture (pytorch/pytorch#161037)."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
