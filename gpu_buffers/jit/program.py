"""A trace, ready to run: its memory laid out, its random draws gathered, and its steps bound to both."""

import bisect
import ctypes
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .c.compiler import HERE, Compiler
from .c.foreign import Foreign, foreign
from .c.fusion import fuse
from .c.operations import lower
from .c.source import Kernel, Writer, loaded, translation_unit
from .c.statements import Statement
from .calls import answer_storer, bind, filler, is_plain_draw, with_grad_mode
from .gathered import MOST_GATHERED, Gathered, Layout
from .heap import return_freed_memory
from .trace import CPU, Answer, Buffer, Operation, Problem, Trace, View, leaves, replace

ALIGNMENTS = {"cpu": 64, "cuda": 512}  # those of torch's allocators, by which libraries choose their kernels
# A larger arena is handed back after each call, so that closures and recordings take turns at the same memory.
KEPT_BYTES = 2**24
DRAWS_BYTES = 2**20
Step = Operation | list[Kernel | Foreign]


class Replayer(ABC):
    """Does what a recorded call did."""

    trace: Trace

    @abstractmethod
    def run(self, calls: int = 1, answers: Sequence[Answer] = ()) -> Any:
        """Returns copies of the last call's outputs. With `answers`, nothing is called on the host."""

    def warm_up(self, answers: Sequence[Answer]) -> None:  # noqa: B027
        """Once, before any run. It may do a call's work, which is then undone."""

    def trim(self) -> None:  # noqa: B027
        """Give back memory that a recording is about to need."""


class Program(Replayer):
    """Temporaries share one arena, each for as long as it is needed. Every other tensor stays where it is."""

    def __init__(self, trace: Trace, compiler: Compiler | None = None) -> None:
        self.trace, self.device, self.threads = trace, trace.device, torch.get_num_threads()
        self.outputs = {view.buffer for view in leaves(View, trace.outputs)}
        self.arena = torch.empty(0, device=self.device).untyped_storage()
        self.elsewhere = functools.cache(lambda x: torch.empty(x.nbytes, dtype=torch.uint8, device=x.device))
        self.draws: list[Operation] = []
        self.plan: list[Step] = list(trace.operations)
        if compiler and not compiler.failed:
            self.generate(compiler)
        self.starts, self.nbytes = self.lay_out()
        self.is_large = self.nbytes > KEPT_BYTES and self.device == CPU  # a graph holds its addresses
        self.arena.resize_(self.nbytes)
        self.tensor = functools.cache(self.make_tensor)
        self.tables: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self.steps = [self.kernel_step(step) if isinstance(step, list) else self.step(step) for step in self.plan]
        self.copy_outputs = self.output_copier()
        self.loops_in_c = len(self.plan) == 1 and isinstance(self.plan[0], list)
        self.prepare_draws()
        self.address, self.repeats = 0, 1
        self.answers: list[Answer] = []
        self.release()

    def run(self, calls: int = 1, answers: Sequence[Answer] = ()) -> Any:
        if self.is_large:
            self.arena.resize_(self.nbytes)
        if self.address != self.arena.data_ptr():
            self.address = self.arena.data_ptr()
            for pointers, offsets, in_arena in self.tables:
                pointers[:] = offsets + self.address * in_arena
        self.answers = list(answers)
        try:
            while calls:
                self.repeats = min(calls, self.most_repeats)
                calls -= self.repeats
                if self.draws:
                    self.draw(self.repeats)
                for step in self.steps:
                    step()
            return self.copy_outputs()
        finally:
            self.release()

    def output_copier(self) -> Callable[[], Any]:
        """The usual outputs, a dict of losses or readings, are copied in one gather."""
        outputs = self.trace.outputs
        views = list(outputs.values()) if type(outputs) is dict else []
        are_floats = all(isinstance(x, View) and x.dtype == torch.float32 and self.in_arena(x) for x in views)
        if views and are_floats and all(x.size for x in views) and sum(x.size for x in views) <= MOST_GATHERED:
            floats = torch.empty(0, dtype=torch.float32, device=self.device)
            floats.set_(self.arena, 0, (self.nbytes // 4,), (1,))
            each = [self.starts[x.buffer] // 4 + x.offset + offsets_in(x) for x in views]
            index, layout = torch.from_numpy(np.concatenate(each)).to(self.device), Layout.of(outputs)
            return lambda: Gathered.cut(floats.index_select(0, index), layout)
        places = replace(View, self.tensor, outputs)
        if views and all(isinstance(x, View) for x in views):
            return lambda: {name: place.clone() for name, place in places.items()}
        return functools.partial(replace, Tensor, Tensor.clone, places)

    def in_arena(self, view: View) -> bool:
        return view.buffer.tensor is None and view.buffer.device == self.device

    def release(self) -> None:
        if self.is_large:
            self.arena.resize_(0)

    def trim(self) -> None:
        """A large arena and a recorded call do not fit in each other's gaps, so the pages of those are given back."""
        if self.is_large:
            return_freed_memory()

    def generate(self, compiler: Compiler) -> None:
        """Replace each stretch of operations that have rows by kernels."""
        operations = self.trace.operations
        random = [op for op in operations if op.on_host or op.draws]
        draws = random if all(map(is_plain_draw, random)) else []
        needed, stretches = set(self.outputs), [[]]  # type: tuple[set[Buffer], list[Any]]
        for op in reversed([op for op in operations if not any(op is draw for draw in draws)]):
            if (statements := lower(op)) is None:
                needed.update(view.buffer for view in op.views())
                stretches += [op, []]
            for each in reversed(statements or ()):
                if each.failure or each.target.buffer in needed or each.target.buffer.tensor is not None:
                    needed.update(view.buffer for view in each.sources)
                    stretches[-1].append(each)
        steps = [fuse(each[::-1]) if isinstance(each, list) else each for each in reversed(stretches) if each]
        wanted = self.outputs | {buffer for buffer in self.trace.buffers if buffer.tensor is not None}
        for step in steps:
            wanted.update(*map(loaded, step) if isinstance(step, list) else [[view.buffer for view in step.views()]])
        plan = [
            [Writer(loop, wanted, self.threads).kernel() for loop in step] if isinstance(step, list) else step
            for step in steps
        ]
        bodies = list(dict.fromkeys(kernel.body for step in plan if isinstance(step, list) for kernel in step))
        header, count = (HERE / "maths.h").read_text(), min(compiler.cores, -(-len(bodies) // 12))
        bodies.sort(key=len)
        parts = [[(f"k{number}", body) for number, body in enumerate(bodies[part::count])] for part in range(count)]
        if libraries := compiler.build([translation_unit(header, part) for part in parts]):
            self.plan, self.draws, self.libraries = with_foreign_kernels(plan, self.threads), draws, libraries
            self.functions: dict[Any, Any] = {
                body: ctypes.cast(library[name], ctypes.c_void_p).value
                for library, part in zip(libraries[1:], parts, strict=True)
                for name, body in part
            }

    def lay_out(self) -> tuple[dict[Buffer, int], int]:
        """Where each temporary starts: in the lowest gap that is free for its life. The draws come first."""
        uses: list[Iterable[View]] = []
        for step in self.plan:
            uses += [kernel.pointers for kernel in step] if isinstance(step, list) else [step.views()]
        uses.append(leaves(View, self.trace.outputs))
        moments = [dict.fromkeys(view.buffer for view in views if self.in_arena(view)) for views in uses]
        last = {buffer: moment for moment, buffers in enumerate(moments) for buffer in buffers}
        starts, self.draw_bytes = {}, 0
        for op in self.draws:
            self.draw_bytes += -self.draw_bytes % op.results.dtype.itemsize
            starts[op.results.buffer] = self.draw_bytes
            self.draw_bytes += op.results.buffer.nbytes
        self.draw_bytes += -self.draw_bytes % max((op.results.dtype.itemsize for op in self.draws), default=1)
        taken, size = [(0, self.draw_bytes, len(uses))], self.draw_bytes
        for moment, buffers in enumerate(moments):
            taken = [each for each in taken if each[2] >= moment]
            for buffer in (buffer for buffer in buffers if buffer not in starts):
                start = 0
                for begins, ends, _ in taken:
                    if start + buffer.nbytes <= begins:
                        break
                    start = max(start, ends + -ends % ALIGNMENTS[self.device.type])
                bisect.insort(taken, (start, start + buffer.nbytes, last[buffer]))
                starts[buffer], size = start, max(size, start + buffer.nbytes)
        return starts, size

    def make_tensor(self, view: View) -> Tensor:
        if self.in_arena(view):
            return view.over(self.arena, self.starts[view.buffer])
        whole = self.elsewhere(view.buffer) if view.buffer.tensor is None else view.buffer.tensor
        return view.over(whole.untyped_storage())

    def prepare_draws(self) -> None:
        """torch makes the draws of several calls at once, in their order, and the runtime hands each call its own."""
        row_bytes = self.draw_bytes
        self.most_repeats = max(1, DRAWS_BYTES // max(row_bytes, 1)) if self.loops_in_c else 1
        self.row_bytes = row_bytes if self.most_repeats > 1 else 0
        self.pool = torch.UntypedStorage(self.most_repeats * row_bytes) if self.row_bytes else self.arena
        # Uniform floats take one number each from the generator, so one long draw equals many short ones.
        uniform = all(
            op.function._opname in ("rand", "rand_like") and op.results.dtype == torch.float32 for op in self.draws
        )

        @functools.cache
        def fills(repeat: int) -> list[Callable[[], object]]:
            places = (
                op.results.over(self.pool, repeat * row_bytes + self.starts[op.results.buffer]) for op in self.draws
            )
            return [filler(op, place) for op, place in zip(self.draws, places, strict=True)]

        @functools.cache
        def all_fills(repeats: int) -> list[Callable[[], object]]:
            if uniform:
                return [
                    torch.empty(0, dtype=torch.float32).set_(self.pool, 0, (repeats * row_bytes // 4,), (1,)).uniform_
                ]
            return [fill for repeat in range(repeats) for fill in fills(repeat)]

        self.all_fills = all_fills

    def draw(self, repeats: int) -> None:
        for fill in self.all_fills(repeats):
            fill()

    def kernel_step(self, kernels: Sequence[Kernel | Foreign]) -> Callable[[], object]:
        views = [view for kernel in kernels for view in kernel.pointers]
        in_arena = np.array([view.buffer.tensor is None for view in views], np.int64)
        offsets = np.array([self.start_of(view.buffer) + view.offset * view.dtype.itemsize for view in views], np.int64)
        self.tables.append((pointers := offsets.copy(), offsets, in_arena))
        firsts = pointers.ctypes.data + 8 * np.cumsum([0, *(len(kernel.pointers) for kernel in kernels[:-1])])
        addresses = [each.body if isinstance(each, Foreign) else self.functions[each.body] for each in kernels]
        rows = [[x, first, *each.numbers] for each, x, first in zip(kernels, addresses, firsts, strict=True)]
        calls, run = np.array(rows, np.int64), self.libraries[0]["run"]
        run.argtypes, run.restype = [ctypes.c_long] * 7, ctypes.c_long
        table = calls.ctypes.data

        def step(calls: np.ndarray = calls) -> None:
            pool = self.pool.data_ptr() if self.row_bytes else 0
            if failed := run(table, len(calls), self.repeats, self.address, pool, self.row_bytes, self.threads):
                if isinstance(kernel := kernels[failed - 1], Kernel):
                    raise failure_of(kernel.loop.statements)
                self.torch_step(kernel.op)()

        return step

    def start_of(self, buffer: Buffer) -> int:
        return self.starts[buffer] if buffer.tensor is None else buffer.tensor.untyped_storage().data_ptr()

    def step(self, op: Operation) -> Callable[[], object]:
        return self.host_step(op) if op.on_host else self.torch_step(op)

    def torch_step(self, op: Operation) -> Callable[[], object]:
        return bind(op, self.tensor)

    def host_step(self, op: Operation) -> Callable[[], object]:
        given = replace(View, self.tensor, (op.args, op.kwargs))
        store = answer_storer(op, replace(View, self.tensor, op.results))

        def step() -> None:
            if self.answers:
                answer, random_state = self.answers.pop(0)
                random_state.restore()
            else:
                args, kwargs = replace(Tensor, Tensor.clone, given)
                answer = with_grad_mode(op.grad_enabled, lambda: op.function(*args, **kwargs))
            store(answer)

        return step


def offsets_in(view: View) -> np.ndarray:
    """Of its elements, in their order."""
    return np.array(view.strides, np.int64) @ np.indices(view.shape).reshape(len(view.shape), view.size)


def with_foreign_kernels(plan: Sequence[Any], threads: int) -> list[Step]:
    """They join the kernels around them, so that no Python comes between."""
    steps: list[Any] = []
    for step in plan:
        step = [kernel] if isinstance(step, Operation) and (kernel := foreign(step, threads)) else step
        if steps and isinstance(step, list) and isinstance(steps[-1], list):
            step = steps.pop() + step
        steps.append(step)
    return steps


def failure_of(statements: Sequence[Statement]) -> Exception:
    checks = {Problem(each.failure.message, each.line): each.failure.kind for each in statements if each.failure}
    return next(iter(checks.values()))("\nOr: ".join(map(str, checks)))
