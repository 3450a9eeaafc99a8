"""A closure that has been shown safe to replay, with its kernels made by torch.compile."""

import operator
import os
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor

from .cuda import capture, side_stream
from .program import Replayer
from .trace import Answer, Trace, replace

T = TypeVar("T")
LONGEST_COMPILED_LOOP = 24


class CompiledClosure(Replayer):
    """On CUDA it is captured as one graph. Its Python may run for that, since it changes nothing."""

    def __init__(self, function: Callable[[], Any], trace: Trace) -> None:
        self.trace, self.call = trace, compile_whole(function, trace.device)

    def warm_up(self, answers: Sequence[Answer]) -> None:
        if self.trace.device.type == "cuda":
            graph, outputs = capture(self.call, side_stream(self.call), self.trace.operations)
            self.call = lambda: (graph.replay(), outputs)[1]

    def run(self, calls: int = 1, answers: Sequence[Answer] = ()) -> Any:
        for _ in range(calls):
            outputs = self.call()
        return replace(Tensor, lambda x: x.detach().clone(), outputs)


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
