"""Take a recorded call back, run its program in its place, and compare the two."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .program import Program, Replayer
from .trace import Operation, Problem, RandomState, Trace, View, leaves, replace

WHOLE_BYTES = 2**20
COMPARED_AT_ONCE = 2**16
TOLERANCE = 1e-5
JITTER, JITTERED_RUNS, MARGIN = 1e-5, 16, 4
# These round nothing.
MOVES = set(
    "where masked_fill clone copy _to_copy cat stack repeat constant_pad_nd index index_select gather embedding "
    "index_copy index_put scatter fill zeros_like ones_like full_like empty_like rand_like randn_like new_zeros "
    "new_ones new_full new_empty index_fill".split()
)


class Region(NamedTuple):
    read: Callable[[], Tensor]
    """It may give the live tensor, since a large copy takes longer than the work on it."""
    write: Callable[[Tensor], object]
    before: Tensor
    address: int


class Changes:
    """Enough of the memory from before a call to undo it: small tensors whole, and of large ones what gets written."""

    def __init__(self, only_indexed: bool = False) -> None:
        self.only_indexed = only_indexed
        self.regions: list[Region] = []
        self.generators: dict[torch.Generator, Tensor] = {}

    def note_tensor(self, tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage()).nbytes() <= WHOLE_BYTES:
            whole = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage)
            self.keep(whole, whole.detach, whole.copy_)

    def note_operation(self, func: Any, args: Any, kwargs: dict[str, Any], written: Sequence[View]) -> None:
        if torch.Tag.nondeterministic_seeded in func.tags:
            own = list(leaves(torch.Generator, (args, kwargs)))
            on_gpu = [torch.cuda.default_generators[torch.cuda.current_device()]] if torch.cuda.is_initialized() else []
            for generator in own or [torch.default_generator, *on_gpu]:
                if not any(each._cdata == generator._cdata for each in self.generators):  # type: ignore[attr-defined]
                    self.generators[generator] = generator.get_state()
        for view in (view for view in written if view.buffer.nbytes > WHOLE_BYTES):
            assert view.buffer.tensor is not None
            x, name, bind = view.over(view.buffer.tensor.untyped_storage()), func._opname, functools.partial
            if name in ("index_copy_", "index_add_", "index_fill_"):
                place = args[1], args[2].long() % x.shape[args[1]]  # index_fill_ counts from the end too
                self.keep(x, bind(x.index_select, *place), bind(x.index_copy_, *place))
            elif name in ("scatter_", "scatter_add_", "scatter_reduce_"):
                place = args[1], args[2].clone()
                self.keep(x, bind(x.gather, *place), bind(x.scatter_, *place))
            elif name == "index_put_":
                indices = replace(Tensor, torch.clone, args[1])
                self.keep(x, bind(torch.ops.aten.index, x, indices), bind(torch.ops.aten.index_put_, x, indices))
            elif not self.only_indexed:
                self.keep(x, x.detach, x.copy_)

    def keep(self, tensor: Tensor, read: Callable[[], Tensor], write: Callable[[Tensor], object]) -> None:
        with _disable_current_modes():  # or whatever watches the closure takes this read for one of its own
            self.regions.append(Region(read, write, read().clone(), tensor.untyped_storage().data_ptr()))

    def read(self) -> Iterator[Tensor]:
        yield from (region.read() for region in self.regions)
        yield from (each.get_state() for each in self.generators)

    def write(self, values: Sequence[Tensor]) -> None:
        for region, value in reversed(list(zip(self.regions, values, strict=False))):
            # A small one may have been only read, and may be read-only.
            if value.nbytes > WHOLE_BYTES or not torch.equal(as_bytes(region.read()), as_bytes(value)):
                region.write(value)
        for generator, state in zip(self.generators, values[len(self.regions) :], strict=False):
            generator.set_state(state)

    def before(self) -> list[Tensor]:
        return [region.before for region in self.regions] + list(self.generators.values())


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def excess(value: Tensor, wanted: Tensor, before: Tensor | None = None) -> float:
    """The largest difference beyond rounding. A NaN or an infinity where the other has none is infinitely far."""
    if torch.equal(as_bytes(value), as_bytes(wanted)):
        return 0.0
    if not (value.is_floating_point() or value.is_complex()):
        return max(1.0, (value.double() - wanted.double()).abs().max().item())
    gap = largest = 0.0
    tensors = (value, wanted) if before is None else (value, wanted, before)
    for new, right, *old in zip(*(x.reshape(-1).split(COMPARED_AT_ONCE) for x in tensors), strict=True):
        gaps, sizes = (new - right).abs(), right.abs().nan_to_num_(0, 0, 0)
        if not gaps.max().isfinite():
            same = (new == right) | (new.isnan() & right.isnan())
            gaps = gaps.masked_fill_(same, 0).nan_to_num_(torch.inf, torch.inf)
        if old:  # what neither has written may be uninitialised
            sizes *= ((right - old[0]).abs() + gaps).nan_to_num_(1).sign_()
        gap, largest = max(gap, gaps.max().item()), max(largest, sizes.max().item())
    return max(0.0, gap - TOLERANCE * largest)


class Jittered(Program):
    """The recorded operations through torch, with the inputs of those that round moved in their fifth digit.

    Some calls magnify rounding: a near tie picks another index, and Adam divides noise by noise. How far such a run
    lands from the recorded one shows how much of a program's difference that explains.
    """

    def __init__(self, trace: Trace) -> None:
        self.generator, self.changes = torch.Generator().manual_seed(0), Changes(only_indexed=True)
        self.is_still = False
        super().__init__(trace)

    def jitter(self, view: View) -> Tensor:
        if self.is_still or not view.dtype.is_floating_point:
            return self.tensor(view)
        x, size = self.tensor(view), 4 * max(JITTER, torch.finfo(view.dtype).eps)
        x = x.clone() if view.buffer.tensor is not None or 0 in view.strides else x
        shapes = [x.shape]
        if x.nbytes > WHOLE_BYTES:  # noise along each axis in turn takes next to no memory
            shapes = [torch.Size([n] + [1] * later) for later, n in enumerate(reversed(x.shape))]
        for shape in shapes:
            x.mul_(torch.rand(shape, generator=self.generator, dtype=x.dtype).sub_(0.5).mul_(size).add_(1).to(x.device))
        return x

    def torch_step(self, op: Operation) -> Callable[[], object]:
        def step() -> None:
            rounds = op.function._opname.rstrip("_") not in MOVES and any(
                view.dtype.is_floating_point for view in leaves(View, (op.results, op.written))
            )
            args, kwargs = replace(
                View,
                lambda x: self.jitter(x) if rounds and x not in op.written else self.tensor(x),
                (op.args, op.kwargs),
            )
            self.changes.note_operation(op.function, args, kwargs, [x for x in op.written if x.buffer.address])
            results = leaves(Tensor, op.function(*args, **kwargs))
            for view, result in zip(leaves(View, op.results), results, strict=True):
                self.tensor(view).copy_(result)

        return step


def check(program: Replayer, trace: Trace, changes: Changes, outputs: Any) -> tuple[Any, Problem | None]:
    """Returns outputs and leaves the state that goes with them: the program's, if it agrees with the recorded call.

    Else they are the recorded call's, as also after a call on the host, which has acted on the recorded values.
    """
    survivors = [each for each in trace.buffers if each.tensor is not None and each.address is None]
    dtypes = {view.buffer: view.dtype for op in trace.operations for view in op.views()} if survivors else {}
    for buffer in survivors:
        assert buffer.tensor is not None
        whole = buffer.tensor.view(dtypes.get(buffer, torch.uint8))
        changes.regions.append(Region(whole.detach, whole.copy_, torch.zeros_like(whole), whole.data_ptr()))
    before, recorded, random_state = changes.before(), [x.clone() for x in changes.read()], RandomState()
    wanted = [*recorded, *leaves(Tensor, outputs)]

    program.trim()

    def attempt(candidate: Replayer) -> tuple[Any, list[float]]:
        changes.write(before)
        results = candidate.run(answers=trace.answers)
        candidate.trim()
        pairs = zip(itertools.chain(changes.read(), leaves(Tensor, results)), wanted, strict=True)
        return results, [excess(*pair, *before[index : index + 1]) for index, pair in enumerate(pairs)]

    try:
        changes.write(before)
        program.warm_up(trace.answers)
        results, errors = attempt(program)
        if any(errors):
            jittered = Jittered(trace)

            def distances(is_still: bool) -> list[float]:
                jittered.is_still, jittered.changes = is_still, Changes(only_indexed=True)
                found = attempt(jittered)[1]
                jittered.changes.write(jittered.changes.before())
                return found

            own = distances(is_still=True)  # a trace that is itself wrong is that far off with any jitter
            for _ in range(JITTERED_RUNS):
                spreads = [max(0.0, far - near) for far, near in zip(distances(is_still=False), own, strict=True)]
                errors = [error * (error > MARGIN * spread) for error, spread in zip(errors, spreads, strict=True)]
                errors = [error if error == error else 0.0 for error in errors]  # inf * False
                if not any(errors):
                    break
            changes.write(before)
            results = program.run(answers=trace.answers)  # again, which saves keeping a third copy of its state
        problem = blame(trace, changes, errors) if any(errors) else None
    except Exception as error:  # the call itself has just succeeded
        problem = Problem(f"fails when it is replayed ({str(error).strip().partition(chr(10))[0]})")
    if problem or trace.answers:
        changes.write(recorded)
        if trace.answers:
            random_state.restore()
        return outputs, problem
    return results, None


def blame(trace: Trace, changes: Changes, errors: Sequence[float]) -> Problem:
    """Names the last line that wrote the first tensor that differs."""
    index, buffer = next(index for index, error in enumerate(errors) if error), None
    if index < len(changes.regions):
        lasting = (each for each in trace.buffers if each.tensor is not None)
        buffer = next(b for b in lasting if b.tensor.untyped_storage().data_ptr() == changes.regions[index].address)  # type: ignore[union-attr]
    elif (number := index - len(changes.regions) - len(changes.generators)) >= 0:
        buffer = list(leaves(View, trace.outputs))[number].buffer
    lines = [
        op.line for op in trace.operations if any(x.buffer is buffer for x in leaves(View, (op.results, op.written)))
    ]
    cause = f"gives other results when it is replayed, by {errors[index]:.2g} beyond rounding"
    return Problem(cause, lines[-1] if lines else ())
