"""What can be learnt of a closure without a GPU: whether it is replayed, and whether it keeps to one device."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpu_buffers.jit import Problem, RecordedClosure
from gpu_buffers.run import RunError
from gpu_buffers.run.execution import name_of

aten = torch.ops.aten
INDEXING = (aten.index, aten.index_put, aten.index_put_)


class CaptureError(RunError):
    """Code that cannot be replayed, or that would fail on a GPU."""


class MixedDevices(Exception):
    pass


class MetaAsGpu(TorchDispatchMode):
    """CUDA takes a CPU's tensor only as a number, as indices or to copy. A read of `meta` gives 1, or zeros."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten._local_scalar_dense.default and args[0].is_meta:
            return torch.ones((), dtype=args[0].dtype).item()
        if func is aten.copy_.default:
            return args[0].zero_() if args[1].is_meta and not args[0].is_meta else func(*args, **kwargs)
        if func is aten._to_copy.default and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        operands = (args[0], args[2:]) if func.overloadpacket in INDEXING and args[0].is_meta else (args, kwargs)
        tensors = [leaf for leaf in tree_leaves(operands) if isinstance(leaf, Tensor)]
        written = tensors[:1] if func._schema.is_mutable else []
        on_cpu = [x for x in tensors if x.is_cpu and (x.dim() or any(x is each for each in written))]
        if on_cpu and any(x.is_meta for x in tensors):
            raise MixedDevices(func.overloadpacket.__name__)
        return func(*args, **kwargs)


@contextlib.contextmanager
def fusing_on_meta() -> Iterator[None]:
    """torch's optimisers refuse `fused=True` there, though it has the kernels."""
    names, name = vars(sys.modules["torch.optim.optimizer"]), "_get_fused_kernels_supported_devices"
    devices = names[name]
    names[name] = lambda: [*devices(), "meta"]
    try:
        yield
    finally:
        names[name] = devices


def call_on_meta(function: Callable[[], Any], name: str) -> Any:
    """Call a closure whose tensors are on `meta`, which stands in for a GPU."""
    try:
        with fusing_on_meta(), MetaAsGpu():
            return function()
    except MixedDevices as error:
        libraries = (Path(torch.__file__).parent, Path(__file__).parent)
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if not any(Path(f.filename).is_relative_to(folder) for folder in libraries)]
        place = f"\n  {own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else ""
        raise CaptureError(
            f"{name} would fail on a GPU, since it gives {error} a CPU tensor beside the device's.{place}\n"
            "Make that tensor with device=, such as device=obs.device."
        ) from error


def replayed(
    function: Callable[[], Any],
    calls: int = 1,
    capturable: bool = True,
    separate: Callable[[Problem], None] | None = None,
) -> RecordedClosure[Any]:
    """The closure in capture mode. Without `separate`, a simulator that must be called from Python is a fault too."""

    def give_up(problem: Problem) -> None:
        raise CaptureError(f"{name_of(function)} {problem}")

    return RecordedClosure(function, calls, None, give_up, not capturable, separate=separate or give_up)


def identical(a: Any, b: Any) -> bool:
    """Bit-for-bit equality of nested tensors and numbers. NaN equals NaN."""
    left, right = tree_leaves(a), tree_leaves(b)
    return len(left) == len(right) and all(
        x.shape == y.shape and bool(((x == y) | ((x != x) & (y != y))).all()) if isinstance(x, Tensor) else x == y
        for x, y in zip(left, right, strict=True)
    )
