"""A program as CUDA graphs. Neither the closure's Python nor autograd runs while they are captured."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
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
        self.slower, self.operations = slower, with_constants_folded(trace)
        super().__init__(dataclasses.replace(trace, operations=self.operations))
        self.inside = [is_capturable(op, self.device) for op in self.operations]
        self.is_one_graph = all(self.inside)

    def warm_up(self, answers: Sequence[Answer]) -> None:
        stream = side_stream(lambda: self.run(answers=answers))
        rows, self.steps = zip(self.inside, self.operations, self.steps, strict=True), []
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


def reads_a_number(op: Operation) -> bool:
    """Whether it fills through a mask or an index with a tensor's one value, which torch reads on the host."""
    name = op.function._opname.rstrip("_")
    return name in ("masked_fill", "index_fill") or (name == "index_put" and bool(masks_of(op)))


def masks_of(op: Operation) -> list[Any]:
    return [x for x in op.args[1] if x is not None and x.dtype in (torch.bool, torch.uint8)]


def is_capturable(op: Operation, device: torch.device) -> bool:
    """A graph would freeze a CPU's values, and cannot wait for the device."""
    if op.on_host or op.function._opname in WAITING or any(view.buffer.device != device for view in op.views()):
        return False
    if not reads_a_number(op):
        return True
    if op.function._opname.startswith("index_put"):  # only one constant through one mask becomes masked_fill
        indices, value, accumulates = [x for x in op.args[1] if x is not None], op.args[2], any(op.args[3:])
        return len(indices) == 1 and isinstance(value, Tensor) and value.is_cpu and not accumulates
    return not isinstance(op.args[-1], View)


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
            continue
        op = dataclasses.replace(op, args=args, kwargs=kwargs)
        if not op.on_host and all(view.buffer.device == trace.device for view in op.views()):
            moved = replace(Tensor, lambda x: x.to(trace.device), (args, kwargs))
            if reads_a_number(op) and isinstance(args[2 if "put" in op.function._opname else -1], Tensor):
                at = 2 if "put" in op.function._opname else len(args) - 1
                moved = (*moved[0][:at], args[at] if args[at].numel() == 1 else moved[0][at], *args[at + 1 :]), moved[1]
            op = dataclasses.replace(op, args=moved[0], kwargs=moved[1])
        operations.append(op)
    return operations


def side_stream(warm_up: Callable[[], object]) -> Any:
    """Libraries set up their workspaces per stream, so work runs once on the one that will capture it."""
    stream, current = torch.cuda.Stream(), torch.cuda.current_stream()
    stream.wait_stream(current)
    with torch.cuda.stream(stream):
        warm_up()
    current.wait_stream(stream)
    return stream


def capture(work: Callable[[], T], stream: Any, operations: Iterable[Operation] = ()) -> tuple[Any, T]:
    """The graph, and what `work` returned, which each replay overwrites. After a failure the device is fit for use."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    for generator in leaves(torch.Generator, [(op.args, op.kwargs) for op in operations]):
        graph.register_generator_state(generator)
    try:
        # A dead graph that is freed during a capture ruins that capture (pytorch/pytorch#161037). A failed one does not
        # put the stream back. Other threads, such as NCCL's watchdog, may go on using the GPU.
        with without_collecting(), torch.cuda.stream(torch.cuda.current_stream()):  # noqa: SIM117
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                return graph, work()
    except RuntimeError as error:
        recover(pool, stream, operations)
        raise RuntimeError(first_line(error.__context__ or error)) from None


def recover(pool: Any, stream: Any, operations: Iterable[Operation]) -> None:
    """In torch 2.11 the allocator and the generators stay set for a capture that failed (pytorch/pytorch#180395)."""
    with contextlib.suppress(RuntimeError):  # from a torch that has done this itself
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    graph, scratch = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    for generator in leaves(torch.Generator, [(op.args, op.kwargs) for op in operations]):
        graph.register_generator_state(generator)
    with contextlib.suppress(RuntimeError), torch.cuda.stream(torch.cuda.current_stream()):  # noqa: SIM117
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            scratch.zero_()  # a capture that ends releases the generators


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
