"""Two stand-ins for CUDA graph capture that need no GPU."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpu_buffers.run import RunError
from gpu_buffers.run.errors import first_line
from gpu_buffers.run.execution import name_of
from gpu_buffers.run.recording import Problem, RecordedClosure

aten = torch.ops.aten


class CaptureError(RunError):
    """Code that a CUDA graph would refuse, or would replay wrongly."""


class DeviceOnly(TorchDispatchMode):
    """Rejects CPU operands, which the `meta` device lets through and a captured graph would freeze."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(leaf, Tensor) and not leaf.is_meta for leaf in tree_leaves((args, kwargs))):
            raise RuntimeError(f"{func} has an operand on the CPU")
        if func is aten._local_scalar_dense.default:
            raise RuntimeError("a tensor's value is needed in Python")
        if func in (aten.index.Tensor, aten.index_put_.default, aten.index_put.default):
            masked = any(index is not None and index.dtype == torch.bool for index in args[1])
            if masked:
                raise RuntimeError("indexing with a boolean mask reads the mask on the host")
        return func(*args, **(kwargs or {}))


class NoHostData(torch.overrides.TorchFunctionMode):
    """Rejects `torch.tensor(data, device=...)`: a copy from the host, which `meta` skips before any dispatch."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.tensor, torch.as_tensor) and args and not isinstance(args[0], Tensor):
            raise RuntimeError(f"torch.{func.__name__} copies from the host")
        return func(*args, **(kwargs or {}))


def call_on_meta(function: Callable[[], Any], name: str) -> Any:
    """Call a closure whose tensors are on `meta`, where any read by the host raises."""
    try:
        with NoHostData(), DeviceOnly():
            return function()
    except (RuntimeError, NotImplementedError, TypeError) as error:
        libraries = (Path(torch.__file__).parent, Path(__file__).parent)
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if not any(Path(f.filename).is_relative_to(folder) for folder in libraries)]
        place = f"\n  {own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else ""
        raise CaptureError(
            f"{name} reads from the device or uses a CPU tensor ({first_line(error)}).{place}\n"
            "Replace .item(), `if tensor` and boolean indexing by torch.where, and create tensors on the device: "
            "constants once, during set-up."
        ) from error


def replayed(function: Callable[[], Any], calls: int = 1, capturable: bool = True) -> RecordedClosure[Any]:
    """The closure in capture mode. As under a CUDA graph, its operations run again and its Python does not."""

    def give_up(problem: Problem) -> None:
        raise CaptureError(f"{name_of(function)} {problem}")

    return RecordedClosure(function, calls, None, give_up, needs_host_call=not capturable)


def identical(a: Any, b: Any) -> bool:
    """Bit-for-bit equality of nested tensors and numbers. NaN equals NaN."""
    left, right = tree_leaves(a), tree_leaves(b)
    return len(left) == len(right) and all(
        x.shape == y.shape and bool(((x == y) | ((x != x) & (y != y))).all()) if isinstance(x, Tensor) else x == y
        for x, y in zip(left, right, strict=True)
    )
