"""A program as CUDA graphs. Neither the closure's Python nor autograd runs while they are captured."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .program import Program
from .recorder import without_collecting
from .trace import CPU, Answer, Buffer, Operation, Problem, Trace, View, leaves, replace

T = TypeVar("T")
aten = torch.ops.aten
# These read a result on the host, to raise an error or to size their work.
WAITING = set(
    "_linalg_check_errors _linalg_eigh _linalg_svd linalg_eig linalg_lstsq linalg_matrix_exp linalg_pinv histc "
    "cholesky cholesky_inverse cholesky_solve _ctc_loss".split()
)
NORMALS = (aten.normal.Tensor_Tensor, aten.normal.float_Tensor)


class CudaProgram(Program):
    """One graph for each stretch of operations that can be captured. The others are called between the graphs.

    If a capture fails, `slower` is told, and that stretch is called operation by operation too.
    """

    def __init__(self, trace: Trace, slower: Callable[[Problem], None]) -> None:
        super().__init__(dataclasses.replace(trace, operations=with_constants_folded(trace)))
        self.slower, self.inside = slower, [is_capturable(op, self.device) for op in self.trace.operations]
        self.is_one_graph = all(self.inside)

    def warm_up(self, answers: Sequence[Answer]) -> None:
        stream = side_stream(lambda: self.run(answers=answers))
        rows, self.steps = zip(self.inside, self.trace.operations, self.steps, strict=True), []
        for inside, stretch in itertools.groupby(rows, lambda row: row[0]):
            _, operations, steps = zip(*stretch, strict=True)
            self.steps += self.as_graph(operations, steps, stream) if inside else steps

    def as_graph(self, operations: Sequence[Operation], steps: Sequence[Any], stream: Any) -> Sequence[Any]:
        done: list[object] = []
        try:
            graph, _ = capture(lambda: done.extend(step() for step in steps), stream, operations)
        except RuntimeError as error:
            line = operations[len(done)].line if len(done) < len(operations) else ()
            self.slower(Problem(f"runs without a CUDA graph, since the capture failed ({first_line(error)})", line))
            return steps
        return [graph.replay]

    def torch_step(self, op: Operation) -> Callable[[], object]:
        if op.function in NORMALS and op.results.buffer.device == self.device:
            mean, deviation = replace(View, self.tensor, op.args)
            return functools.partial(normal, self.tensor(op.results), mean, deviation, op.kwargs.get("generator"))
        return super().torch_step(op)


def normal(out: Tensor, mean: Tensor | float, deviation: Tensor, generator: torch.Generator | None) -> None:
    """torch's own steps and numbers, but it would wait for the device to check the deviation."""
    torch._assert_async((deviation >= 0).all(), "normal expects all elements of std >= 0.0")
    out.normal_(generator=generator).mul_(deviation).add_(mean)


def filler_of(op: Operation) -> Any:
    """The value, if it fills through a mask or an index. Of a tensor, torch reads that value on the host."""
    name = op.function._opname.rstrip("_")
    if name == "index_put" and any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in op.args[1]):
        return op.args[2]
    return op.args[-1] if name in ("masked_fill", "index_fill") else None


def is_capturable(op: Operation, device: torch.device) -> bool:
    """A graph would freeze a CPU's values, and cannot wait for the device."""
    if op.on_host or op.function._opname in WAITING or any(view.buffer.device != device for view in op.views()):
        return False
    if (value := filler_of(op)) is not None and op.function._opname.startswith("index_put"):
        one_mask = sum(x is not None for x in op.args[1]) == 1 and not any(op.args[3:])
        return one_mask and isinstance(value, Tensor) and value.is_cpu  # torch makes just that a masked_fill
    return not isinstance(value, View)


def with_constants_folded(trace: Trace) -> list[Operation]:
    """Work out once what the CPU makes from constants alone, such as a list of indices, and put it on the device."""
    varying = {view.buffer for view in leaves(View, trace.outputs)}
    for op in trace.operations:
        varying.update(view.buffer for view in (op.views() if op.on_host else op.written))
    known: dict[Buffer, torch.UntypedStorage] = {}

    def value(view: View) -> Any:
        return view.over(known[view.buffer]) if view.buffer in known else view

    operations = []
    for op in trace.operations:
        args, kwargs = replace(View, value, (op.args, op.kwargs))
        results = list(leaves(View, op.results))
        fixed = all(x.buffer.device == CPU and x.buffer.tensor is None and x.buffer not in varying for x in results)
        if results and fixed and not (op.on_host or op.draws or [*leaves(View, (args, kwargs))]):
            for view, result in zip(results, leaves(Tensor, op.function(*args, **kwargs)), strict=True):
                known[view.buffer] = torch.empty(view.buffer.nbytes, dtype=torch.uint8).untyped_storage()
                value(view).copy_(result)
        else:
            operations.append(on_device(dataclasses.replace(op, args=args, kwargs=kwargs), trace.device))
    return operations


def on_device(op: Operation, device: torch.device) -> Operation:
    """With its constants moved there, if that is where it runs."""
    if op.on_host or any(view.buffer.device != device for view in op.views()):
        return op
    value = filler_of(op)
    args, kwargs = replace(Tensor, lambda x: x if x is value and x.numel() == 1 else x.to(device), (op.args, op.kwargs))
    return dataclasses.replace(op, args=args, kwargs=kwargs)


def side_stream(warm_up: Callable[[], object]) -> Any:
    """Libraries set up their workspaces per stream, so work runs once on the one that will capture it."""
    stream, current = torch.cuda.Stream(), torch.cuda.current_stream()
    stream.wait_stream(current)
    with torch.cuda.stream(stream):
        warm_up()
    current.wait_stream(stream)
    return stream


def capture(work: Callable[[], T], stream: Any, operations: Sequence[Operation] = ()) -> tuple[Any, T]:
    """The graph, and what `work` returned, which each replay overwrites. After a failure the device is fit for use."""
    pool = torch.cuda.graph_pool_handle()
    try:
        with capturing(pool, stream, operations) as graph:
            return graph, work()
    except RuntimeError as error:
        # In torch 2.11 the allocator stays set for the failed capture (pytorch/pytorch#180395), and so do the
        # generators until another one ends.
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        scratch = torch.zeros(1, device="cuda")
        with contextlib.suppress(RuntimeError), capturing(torch.cuda.graph_pool_handle(), stream, operations):
            scratch.zero_()
        raise RuntimeError(first_line(error.__context__ or error)) from None


@contextlib.contextmanager
def capturing(pool: Any, stream: Any, operations: Sequence[Operation]) -> Iterator[Any]:
    graph = torch.cuda.CUDAGraph()
    for generator in leaves(torch.Generator, [(op.args, op.kwargs) for op in operations]):
        graph.register_generator_state(generator)
    with (
        without_collecting(),  # a dead graph that is freed now would ruin this one (pytorch/pytorch#161037)
        torch.cuda.stream(torch.cuda.current_stream()),  # a failed capture does not put the stream back
        # Other threads, such as NCCL's watchdog, may go on using the GPU.
        torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"),
    ):
        yield graph


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
