"""Lets a call of a closure run, and writes its trace."""

import contextlib
import functools
import gc
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .python.guards import modes
from .python.known import IMMUTABLE
from .python.sharing import Sharing
from .python.values import Guard
from .python.watcher import SEEDS, Watcher
from .trace import Answer, Buffer, Operation, Problem, RandomState, Trace, View, is_plain, leaves, replace
from .unseen import STATELESS, FunctionWatcher, reads_a_value, unrecordable

aten = torch.ops.aten
CATCHES = "has an `except` around torch's operations, whose errors a replay could not catch: test with torch.where"
_active = threading.local()
_one_at_a_time = threading.RLock()  # a recording changes the classes that it watches


def is_recording() -> bool:
    """Whether this thread is in a call that is being recorded."""
    return "recorder" in vars(_active)


def on_host(function: Callable[..., Any], stand_in: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """A function of tensors that a replay calls as it is, in Python. It returns tensors, and changes no argument.

    A recording calls `stand_in` in its place, if there is one, and the call is then made again in earnest.
    """

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if torch.compiler.is_compiling() or not is_recording():
            return function(*args)
        return _active.recorder.call_on_host(function, args, {}, stand_in)

    return call


def written_arguments(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    names = [each.name for each in function._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    changed = [each.name for each in function._schema.arguments if each.alias_info and each.alias_info.is_write]
    return [given.get(name) for name in changed]


class Abandoned(BaseException):
    """Ends a recording that has used a stand-in and cannot be finished, while all that it did can still be undone."""


class Recorder(TorchDispatchMode):
    """Lets a call run, and notes its operations. It holds no temporary, so a recording takes the memory of any call.

    `changes` is told of each lasting tensor when it is first seen, and of each write before it happens. With
    `stand_ins`, which are the `part_results` of an earlier recording, the closure's parts become calls on the host.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation imports torch's compiler, which takes seconds

    def __init__(self, function: Callable[[], Any], changes: Any, stand_ins: Sequence[Any] = ()) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.function, self.trace, self.changes, self.stand_ins = function, Trace(), changes, stand_ins
        self.watcher = Watcher(function, functools.partial(self.stop, may_pass=True))
        self.guards = self.watcher.reach.guards
        self.storages: dict[int, tuple[weakref.ref[torch.UntypedStorage], Buffer]] = {}
        self.part_results: list[Any] = []
        self.functions = FunctionWatcher(self.is_idle, self.refuse)
        self.changed_around: list[Guard] = []
        """What was not as before the call, at the time of a call on the host."""
        self.running = self.called_host = False
        self.may_pass = False
        """Whether the problem lies in Python, where it may be a first call's alone, such as a file to load."""

    def record(self) -> Any:
        """Returns the call's outputs."""
        trace, outputs = self.trace, None
        with contextlib.ExitStack() as stack:
            stack.enter_context(_one_at_a_time)
            stack.enter_context(without_collecting())  # or finalisers would count as the closure's Python
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))  # a GPU's backward has a thread
            stack.callback(vars(_active).clear)
            _active.recorder = self
            with contextlib.suppress(Abandoned), self.functions, self, self.watcher.watching():
                self.running = True
                outputs = self.function()
        self.running = False
        self.check_outputs(outputs)
        if trace.problem:
            return outputs
        trace.outputs = replace(Tensor, self.view, outputs)
        outputs = replace(Tensor, lambda x: x.detach().clone(), outputs)
        self.note_survivors()
        self.check_lasting()
        return outputs

    def check_outputs(self, outputs: Any) -> None:
        for leaf in tree_leaves(outputs):
            if not isinstance(leaf, Tensor | int | float | str | None):
                self.refuse(f"returns a {type(leaf).__name__}: return tensors, or a tuple or dict of them")
            elif isinstance(leaf, Tensor) and leaf.grad_fn and not self.functions.differentiated:
                self.refuse("returns a tensor that still needs its gradient: take that inside, or detach it")

    def note_survivors(self) -> None:
        if any(buffer.tensor is None and storage() is not None for storage, buffer in self.storages.values()):
            gc.collect()
        for reference, buffer in self.storages.values():
            if buffer.tensor is None and (storage := reference()) is not None:
                buffer.tensor = torch.empty(0, dtype=torch.uint8, device=buffer.device).set_(storage)

    def check_lasting(self) -> None:
        """All memory from before the call must be that of guarded tensors, and no call on the host may go past them."""
        trace, lasting = self.trace, [each for each in self.trace.buffers if each.address and each.nbytes]
        spans = sorted((str(each.device), each.address or 0, each.nbytes) for each in lasting)
        if any(a[0] == b[0] and a[1] + a[2] > b[1] for a, b in itertools.pairwise(spans)):
            self.refuse("uses tensors that share memory without being views of each other")
        guarded = {each.alias.untyped_storage().data_ptr() for each in self.guards.tensors}
        if unknown := {each for each in lasting if each.address not in guarded}:
            lines = (op.line for op in trace.operations if any(view.buffer in unknown for view in op.views()))
            self.stop(Problem("uses a tensor that is neither made in it nor found from it", next(lines, ())), True)
        for array in self.guards.arrays:
            start, end = array.span()
            if any(device == "cpu" and at < end and start < at + size for device, at, size in spans):
                self.stop(array.place.problem("uses {}, which shares its memory with a tensor: use only the tensor"))
        calls = [(op.function, op.args, op.kwargs) for op in trace.operations if op.on_host]
        if calls and (problem := Sharing(self.watcher.reach, calls).problem(self.changed_around)):
            self.stop(problem)
        self.guards.allow_new_gradients({each.address or 0 for each in lasting}, trace.survivors())
        self.guards.finish()

    def refuse(self, cause: str) -> None:
        self.stop(self.watcher.place().problem(cause))

    def stop(self, problem: Problem, may_pass: bool = False) -> None:
        """The rest of the call runs unwatched, unless a stand-in has made its results worthless."""
        if not self.trace.problem:
            self.trace.problem, self.may_pass = problem, may_pass
        if self.running:
            sys.settrace(None)
            self.watcher.reach.objects.clear()
            if self.trace.stood_in:
                raise Abandoned

    def is_idle(self) -> bool:
        if self.trace.problem and self.trace.stood_in and not self.watcher.paused:
            raise Abandoned  # again, since the closure may have caught it
        return self.watcher.paused or self.trace.problem is not None

    def view(self, tensor: Tensor, fresh: bool = False) -> View:
        storage = tensor.untyped_storage()
        known = self.storages.get(id(storage))
        if known is None or known[0]() is not storage:
            buffer = Buffer(storage.nbytes(), None if fresh else tensor, tensor.device)
            known = self.storages[id(storage)] = weakref.ref(storage), buffer
            self.trace.buffers.append(buffer)
            if not fresh:
                self.changes.note_tensor(tensor)
        known[1].nbytes = max(known[1].nbytes, storage.nbytes())
        return View(known[1], tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_idle() or func.namespace == "profiler":
            return func(*args, **kwargs)
        self.watcher.paused = True
        try:
            if cause := self.unrecordable(func, args, kwargs):
                self.refuse(cause)
                return func(*args, **kwargs)
            return (self.note if func.namespace in STATELESS else self.note_host_call)(func, args, kwargs)
        except Exception:  # which the closure may catch, and a replay would never meet
            self.stop(self.watcher.place().problem(CATCHES), may_pass=True)
            raise
        finally:
            self.watcher.paused = False

    def unrecordable(self, func: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
        if torch.Tag.nondeterministic_seeded in func.tags:
            generator: Any = next(leaves(torch.Generator, (args, kwargs)), None)
            if generator and generator._cdata not in self.watcher.generators:
                return SEEDS
        return CATCHES if not func.is_view and self.watcher.is_in_a_try() else unrecordable(func, args, kwargs)

    def note(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is aten.lift_fresh.default:  # torch.tensor(data): a constant, which the call may go on to change
            constant = func(*args)
            self.add(aten.clone.default, (constant.clone(),), {}, self.view(constant, fresh=True))
            return constant
        view_args, view_kwargs = replace(Tensor, self.view, (args, kwargs))
        targets = list(leaves(Tensor, written_arguments(func, args, kwargs))) if func._schema.is_mutable else []
        written = [self.view(target) for target in targets]
        lasting = [view for view in written if view.buffer.tensor is not None]
        self.changes.note_operation(func, args, kwargs, lasting)
        count = len(self.trace.buffers)
        result = func(*args, **kwargs)
        if not all(map(is_plain, leaves(Tensor, result))):
            self.refuse(f"gets from {func} something other than a plain dense tensor")
            return result
        results = replace(Tensor, lambda x: self.view(x, fresh=True), result)
        if (resized := [self.view(target) for target in targets]) != written:  # as by squeeze_(), or by `out=`
            if lasting:
                self.refuse(f"changes the shape or memory of a lasting tensor with {func}")
            written, view_kwargs = resized, replace(Tensor, self.view, kwargs)
        if torch.Tag.inplace_view in func.tags:
            return result
        if any(isinstance(leaf, int | float | complex) for leaf in leaves(int | float | complex | View, results)):
            self.refuse(reads_a_value())
        elif written or len(self.trace.buffers) > count or result is None:  # else it only made views
            self.add(func, view_args, view_kwargs, results, written=written)
        return result

    def add(self, function: Any, args: Any, kwargs: dict[str, Any], results: Any, **options: Any) -> None:
        line, grad = self.watcher.place().line, torch.is_grad_enabled()
        self.trace.operations.append(Operation(function, args, kwargs, results, line, grad_enabled=grad, **options))

    def call_part(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """A function of tensors that is recorded if it can be, and else can be called on the host."""
        watcher = self.watcher
        if watcher.paused or watcher.in_part:
            return function(*args, **kwargs)
        if (number := len(self.part_results)) < len(self.stand_ins):
            self.part_results.append(result := self.stand_ins[number])
            return self.call_on_host(function, args, kwargs, lambda *_, **__: result)
        watcher.in_part = True
        try:
            result = function(*args, **kwargs)
        finally:
            watcher.in_part = False
        with watcher.pausing():
            self.part_results.append(replace(Tensor, lambda x: x.detach().clone(), result))
        return result

    def call_on_host(self, function: Any, args: Any, kwargs: dict[str, Any], stand_in: Any = None) -> Any:
        self.called_host |= not self.watcher.paused
        if self.is_idle():
            return function(*args, **kwargs)
        with self.watcher.pausing():
            return self.note_host_call(function, args, kwargs, stand_in)

    def note_host_call(self, function: Any, args: Any, kwargs: dict[str, Any], stand_in: Any = None) -> Any:
        trace, name = self.trace, function.__name__
        # A call that is made in earnest cannot be taken back, so a recording has either those or stand-ins.
        stand_in = stand_in if trace.stood_in or not trace.answers else None
        if trace.stood_in and not stand_in:
            self.refuse(f"calls {name}() after an exchange between processes or another simulator")
        # Autograd has seen an operator's call already.
        differentiable = torch.is_grad_enabled() and not isinstance(function, torch._ops.OpOverload)
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, Tensor) and leaf.requires_grad and differentiable:
                self.refuse(f"gives {name}() a tensor that needs its gradient: detach it")
            elif not (isinstance(leaf, (Tensor, *IMMUTABLE)) or id(leaf) in self.watcher.reach.entered):
                self.refuse(f"gives {name}() a {type(leaf).__name__}: give it tensors")
        if modes()[1:] != self.guards.modes[1:] or self.watcher.is_in_a_try():
            self.refuse(f"calls {name}() under autocast, another default dtype or an `except`")
        if trace.problem:
            return function(*args, **kwargs)
        self.changed_around += self.guards.unlike_before()
        view_args, view_kwargs = replace(Tensor, self.view, (args, kwargs))
        args, kwargs = replace(Tensor, lambda x: x.detach().clone(), (args, kwargs))  # which it may keep
        trace.stood_in = stand_in is not None
        result = (stand_in or function)(*args, **kwargs)
        if not are_tensors(result):
            self.refuse(f"gets from {name}() something other than tensors")
            return result
        result = replace(Tensor, lambda x: x.detach().clone(), result)
        trace.answers.append(Answer(replace(Tensor, torch.clone, result), RandomState()))
        self.add(function, view_args, view_kwargs, replace(Tensor, lambda x: self.view(x, True), result), on_host=True)
        return result


def are_tensors(result: Any) -> bool:
    return all(leaf is None or (isinstance(leaf, Tensor) and is_plain(leaf)) for leaf in tree_leaves(result))


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
