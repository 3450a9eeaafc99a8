"""Lets a call of a closure run, and writes its trace."""

import contextlib
import functools
import gc
import itertools
import random
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .trace import Buffer, Line, Operation, Problem, Trace, View, is_library, leaves, line_naming, replace

aten = torch.ops.aten
# These take a tensor's values or address without passing the dispatcher.
HOST_READS = {"tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__", "data_ptr", "apply_", "map_"}
FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
REMEDIES = {
    "distributions": "give the distribution validate_args=False",
    "optim": "give the optimiser fused=True, if it takes that",
}
_active = threading.local()


def on_host(function: Callable[..., Any], stand_in: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """A function of tensors that a replay calls as it is, in Python. It returns tensors, and changes no argument.

    A recording calls `stand_in` in its place, if there is one, and the call is then made again in earnest.
    """

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        recording = not torch.compiler.is_compiling() and has_torch_function(args)
        return handle_torch_function(call, args, *args) if recording else function(*args)

    vars(call).update(runs_on_host=True, stand_in=stand_in)
    return call


def note_host_value(name: str) -> None:
    """Say that a changing Python value is being read. It matters only if a closure is being recorded."""
    if (recorder := getattr(_active, "recorder", None)) and not recorder.paused:
        recorder.refuse(f"reads {name}, which changes in Python: copy it into a tensor in the loop")


def host_random_state() -> tuple[Any, ...]:
    _, key, *rest = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), *rest


def written_arguments(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    names = [each.name for each in function._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    changed = [each.name for each in function._schema.arguments if each.alias_info and each.alias_info.is_write]
    return [given.get(name) for name in changed]


class Abandoned(BaseException):
    """Ends a recording that has used a stand-in and cannot be finished, while all its writes can still be undone."""


class Recorder(TorchDispatchMode):
    """Lets a call run, and notes its operations. It holds no temporary, so a recording takes the memory of any call.

    `changes` is told of each lasting tensor when it is first seen, and of each write before it happens.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation imports torch's compiler, which takes seconds

    def __init__(self, file: str, changes: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace, self.file, self.changes = Trace(), file, changes
        self.storages: dict[int, tuple[weakref.ref[torch.UntypedStorage], Buffer]] = {}
        self.paused = self.differentiated = False
        self.random_state = host_random_state()

    def record(self, function: Callable[[], Any]) -> Any:
        """Returns the call's outputs."""
        trace, earlier = self.trace, sys.gettrace()

        def note_code(frame: FrameType, event: Any, arg: Any) -> Any:
            if not self.paused:
                trace.codes[frame.f_code] = frame.f_globals
            return earlier(frame, event, arg) if earlier else None

        _active.recorder, collects, outputs = self, gc.isenabled(), None
        gc.disable()  # or the collector's callbacks and finalisers would count as the closure's Python
        sys.settrace(note_code)
        try:
            with contextlib.suppress(Abandoned), PythonWatcher(self), self:
                outputs = function()
        finally:
            sys.settrace(earlier)
            if collects:
                gc.enable()
            _active.recorder = None
        self.check_random_state()
        self.check_outputs(outputs)
        if trace.problem:
            return outputs
        trace.outputs = replace(Tensor, self.view, outputs)
        outputs = replace(Tensor, lambda x: x.detach().clone(), outputs)
        self.note_survivors()
        return outputs

    def check_outputs(self, outputs: Any) -> None:
        for leaf in tree_leaves(outputs):
            if not isinstance(leaf, Tensor | int | float | str | None):
                self.refuse(f"returns a {type(leaf).__name__}: return tensors, or a tuple or dict of them")
            elif isinstance(leaf, Tensor) and leaf.grad_fn and not self.differentiated:
                self.refuse("returns a tensor that still needs its gradient: take that inside, or detach it")

    def note_survivors(self) -> None:
        if any(buffer.tensor is None and storage() is not None for storage, buffer in self.storages.values()):
            gc.collect()
        for reference, buffer in self.storages.values():
            if buffer.tensor is None and (storage := reference()) is not None:
                buffer.tensor = torch.empty(0, dtype=torch.uint8).set_(storage)
        spans = sorted((each.address, each.nbytes) for each in self.trace.buffers if each.address and each.nbytes)
        if any(start + size > later for (start, size), (later, _) in itertools.pairwise(spans)):
            self.refuse("uses tensors that share memory without being views of each other")

    def line(self) -> Line:
        frame: FrameType | None = sys._getframe(1)
        inner: Line = ()
        while frame and frame.f_code.co_filename != self.file:
            if not inner and not is_library(frame.f_code.co_filename):
                inner = ((frame.f_code.co_filename, frame.f_lineno),)
            frame = frame.f_back
        return (*inner, (self.file, frame.f_lineno)) if frame else ()

    def refuse(self, cause: str) -> None:
        self.trace.problem = self.trace.problem or Problem(cause, self.line())

    def check_random_state(self) -> None:
        if host_random_state() != self.random_state:
            cause = "draws from Python's or NumPy's random numbers: draw with torch"
            self.trace.problem = self.trace.problem or Problem(
                cause, line_naming("random", self.trace.codes, self.file)
            )

    def view(self, tensor: Tensor, fresh: bool = False) -> View:
        storage = tensor.untyped_storage()
        known = self.storages.get(id(storage))
        if known is None or known[0]() is not storage:
            known = self.storages[id(storage)] = (
                weakref.ref(storage),
                Buffer(storage.nbytes(), None if fresh else tensor),
            )
            self.trace.buffers.append(known[1])
            if not fresh:
                self.changes.note_tensor(tensor)
        known[1].nbytes = max(known[1].nbytes, storage.nbytes())
        return View(known[1], tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.trace.problem and self.trace.stood_in and not self.paused:
            raise Abandoned
        if self.paused or self.trace.problem or func.namespace == "profiler":
            return func(*args, **(kwargs or {}))
        self.paused = True
        try:
            return self.note(func, args, kwargs or {})
        finally:
            self.paused = False

    def note(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if cause := unrecordable(func, args, kwargs):
            self.refuse(cause)
            if self.trace.stood_in:
                raise Abandoned
            return func(*args, **kwargs)
        if func is aten.lift_fresh.default:  # torch.tensor(data): a constant, which the call may go on to change
            constant = Operation(aten.clone.default, (args[0].clone(),), {}, self.view(args[0], True), self.line())
            self.trace.operations.append(constant)
            return args[0]
        view_args, view_kwargs = replace(Tensor, self.view, (args, kwargs))
        targets = list(leaves(Tensor, written_arguments(func, args, kwargs))) if func._schema.is_mutable else []
        written = [self.view(target) for target in targets]
        lasting = [view for view in written if view.buffer.tensor is not None]
        self.changes.note_operation(func, args, kwargs, lasting)
        count = len(self.trace.buffers)
        result = func(*args, **kwargs)
        if not all(map(is_plain, leaves(Tensor, result))):
            self.refuse(f"gets from {func} something other than a dense tensor on the CPU")
            return result
        results = replace(Tensor, lambda x: self.view(x, fresh=True), result)
        if (resized := [self.view(target) for target in targets]) != written:  # as by squeeze_(), or by `out=`
            if lasting:
                self.refuse(f"changes the shape or memory of a lasting tensor with {func}")
            written, view_kwargs = resized, replace(Tensor, self.view, kwargs)
        if torch.Tag.inplace_view in func.tags:
            return result
        if any(isinstance(leaf, int | float) for leaf in leaves(int | float | View, results)):
            self.refuse(f"reads a tensor's value in Python: {remedy_for_read()}")
        elif written or len(self.trace.buffers) > count or result is None:  # else it only made views
            self.trace.operations.append(Operation(func, view_args, view_kwargs, results, self.line(), written))
        return result

    def call_on_host(self, func: Any, args: Any) -> Any:
        trace = self.trace
        self.check_random_state()
        # A call that is made in earnest cannot be taken back, so a recording has either those or stand-ins.
        stand_in = getattr(func, "stand_in", None) if trace.stood_in or not trace.answers else None
        if trace.stood_in and not stand_in:
            self.refuse("calls a simulator after an exchange between processes")
            raise Abandoned
        self.paused = True
        try:
            view_args = replace(Tensor, self.view, args)
            trace.stood_in = stand_in is not None
            result = replace(Tensor, torch.clone, (stand_in or func.__wrapped__)(*args))
            if not all(isinstance(leaf, Tensor) and is_plain(leaf) for leaf in tree_leaves(result)):
                self.refuse(f"gets from {func.__name__}() something other than tensors on the CPU")
                return result
            trace.answers.append((replace(Tensor, torch.clone, result), torch.get_rng_state()))
            results = replace(Tensor, lambda x: self.view(x, fresh=True), result)
            trace.operations.append(Operation(func, view_args, {}, results, self.line()))
            self.random_state = host_random_state()
            return result
        finally:
            self.paused = False


def remedy_for_read() -> str:
    files = {Path(frame.f_code.co_filename).parent for frame, _ in traceback.walk_stack(None)}
    found = (remedy for name, remedy in REMEDIES.items() if Path(torch.__file__).with_name(name) in files)
    return next(found, "use torch.where in place of .item() and `if tensor`")


def is_plain(tensor: Tensor) -> bool:
    ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided
    return ordinary and not (tensor.is_conj() or tensor.is_neg() or tensor.is_quantized or tensor._is_zerotensor())


def unrecordable(func: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    if not all(map(is_plain, leaves(Tensor, (args, kwargs)))):
        return f"gives {func} something other than a dense tensor on the CPU"
    if func is aten.lift_fresh.default and not args[0].untyped_storage().resizable():
        return "takes values from a NumPy array: keep them in a tensor"
    if func.namespace == "c10d":
        return "exchanges tensors between processes by itself"
    by_numbers = func is aten.index.Tensor and all(x.dtype.itemsize > 1 for x in leaves(Tensor, args[1]))
    if torch.Tag.dynamic_output_shape in func.tags and kwargs.get("output_size") is None and not by_numbers:
        return "makes a tensor whose shape depends on values, as a boolean index does: use torch.where"
    return None


class PythonWatcher(TorchFunctionMode):
    """Sees what the dispatcher does not."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, name = self.recorder, getattr(func, "__name__", "")
        if recorder.trace.problem and recorder.trace.stood_in and not recorder.paused:
            raise Abandoned
        if not (recorder.paused or recorder.trace.problem):
            if hasattr(func, "runs_on_host"):
                return recorder.call_on_host(func, args)
            listed = name in FROM_DATA and any(isinstance(x, list | tuple) and [*leaves(Tensor, x)] for x in args)
            if name in HOST_READS or listed:
                recorder.refuse(f"reads a tensor's values in Python, with {name}()")
            recorder.differentiated |= name in ("backward", "grad")
        return func(*args, **(kwargs or {}))
