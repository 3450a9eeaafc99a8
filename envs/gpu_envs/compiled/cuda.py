"""The same `work` as a CUDA kernel, with a thread for each copy, in float32."""

import ast
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import cuda
from torch import Tensor

from .fields import Layout
from .kernels import BY_SOURCE, KERNELS, explaining
from .lowering import Lowered, Lowering
from .simulator import IDLE, work
from .source import expression, parsed
from .trial import Trial

THREADS = 128
ADVICE = "A GPU's kernel makes no arrays and has little of NumPy: loop over the entries, or use --device cpu."
OPERATORS: dict[type, Any] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Pow: operator.pow},
    **{ast.Mod: operator.mod, ast.FloorDiv: operator.floordiv, ast.Eq: operator.eq, ast.NotEq: operator.ne},
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
}


def alike(a: Any, b: Any) -> tuple[Any, Any]:
    """If either is a float, both as float32. Numba would make float64 of a whole number and a float32."""
    is_real = isinstance(a, float | np.floating) or isinstance(b, float | np.floating)
    return (np.float32(a), np.float32(b)) if is_real else (a, b)


def fill(target, value):  # type: ignore[no-untyped-def]
    """Numba's own assignment copies first, in case the two overlap. Whole arrays of one shape do so harmlessly."""
    target[:] = value


if not cuda.config.ENABLE_CUDASIM:
    from numba.cuda import extending, types

    @extending.overload(alike, target="cuda")
    def typed(a, b):  # type: ignore[no-untyped-def]  # Numba wants the same signature as the lambdas'
        numbers = all(isinstance(each, types.Number | types.Boolean) for each in (a, b))
        if numbers and any(isinstance(each, types.Float) for each in (a, b)):
            return lambda a, b: (np.float32(a), np.float32(b))
        return lambda a, b: (a, b)

    @extending.overload(fill, target="cuda")
    def typed_fill(target, value):  # type: ignore[no-untyped-def]
        def by_entries(target, value):  # type: ignore[no-untyped-def]
            for index in np.ndindex(target.shape):
                target[index] = value[index]

        is_alike = all(isinstance(each, types.NestedArray) for each in (target, value)) and target.shape == value.shape
        return by_entries if is_alike else fill


class Narrowing(ast.NodeTransformer):
    """Most cards are many times slower in float64, which is what Python's numbers are to Numba."""

    def __init__(self, lowering: Lowering) -> None:
        self.lowering, self.real, self.alike = lowering, lowering.named(np.float32), lowering.named(alike)

    def paired(self, function: Any, a: Any, b: Any) -> Any:
        return expression("function(*alike(a, b))", function=self.lowering.named(function), alike=self.alike, a=a, b=b)

    def visit_Constant(self, node: ast.Constant) -> Any:
        if isinstance(node.value, tuple):
            return ast.Tuple([self.visit(ast.Constant(each)) for each in node.value], ast.Load())
        return expression("real(x)", real=self.real, x=node) if isinstance(node.value, float) else node

    def visit_BinOp(self, node: Any) -> Any:
        self.generic_visit(node)
        if isinstance(node.op, ast.Div):
            return expression("real(a) / real(b)", real=self.real, a=node.left, b=node.right)
        return self.paired(function, node.left, node.right) if (function := OPERATORS.get(type(node.op))) else node

    def visit_Assign(self, node: Any) -> Any:
        target, *others = self.generic_visit(node).targets  # type: ignore[attr-defined]
        if others or not (isinstance(target, ast.Subscript) and ast.unparse(target.slice) == ":"):
            return node
        call = parsed("fill(array, value)", fill=self.lowering.named(fill), array=target.value, value=node.value)
        return ast.copy_location(call[0], node)

    def visit_AugAssign(self, node: Any) -> Any:
        if not isinstance(node.target, ast.Name):
            return self.generic_visit(node)
        value = ast.BinOp(ast.Name(node.target.id, ast.Load()), node.op, node.value)
        return ast.copy_location(ast.Assign([node.target], self.visit(value)), node)

    def visit_Compare(self, node: Any) -> Any:
        self.generic_visit(node)
        function = len(node.ops) == 1 and OPERATORS.get(type(node.ops[0]))
        return self.paired(function, node.left, node.comparators[0]) if function else node

    def visit_Call(self, node: Any) -> Any:
        self.generic_visit(node)
        called = self.lowering.value_of(node.func)
        if called is float or called is np.float64:
            node.func = self.real
        return (
            self.paired(called, *node.args)
            if any(called is x for x in (min, max, np.minimum, np.maximum)) and len(node.args) == 2
            else node
        )


class CudaKernel:
    """It checks no index and reports no error. Under Numba's simulator, the tensors are on the CPU."""

    grain = 1

    def __init__(self, trial: Trial, observed: Any, device: torch.device) -> None:
        self.layout, self.device = Layout(trial.fields, np.float32, observed), device
        self.program = Lowered(trial.twin, self.layout, cuda.jit(device=True), self.table, Narrowing)
        function = self.program.function(work)

        def kernel(reals: Any, wholes: Any, flags: Any, observations: Any) -> None:
            row = cuda.grid(1)
            if row < len(wholes) and wholes[row]._gpu_task != IDLE:
                function((reals[row], wholes[row], flags[row], observations[row]))

        self.function, self.number, self.records = kernel, id(self), self.layout.records()
        self.kernel: Any = None

    @classmethod
    def of(cls, trial: Trial, observed: Any, device: torch.device) -> "CudaKernel":
        new = cls(trial, observed, device)
        new.program.hash.update(repr((new.records, device)).encode())
        kernel = BY_SOURCE.setdefault(new.program.hash.digest(), new)
        return KERNELS.setdefault(kernel.number, kernel)

    def table(self, array: np.ndarray) -> Any:
        """In the device's memory: an array of the host would go to its 64 kB for constants."""
        return self.as_array(
            torch.from_numpy(array.astype(np.float32) if array.dtype.kind == "f" else array).to(self.device)
        )

    def as_array(self, tensor: Tensor) -> Any:
        return cuda.as_cuda_array(tensor, sync=False) if tensor.is_cuda else tensor.numpy()

    def run(self, blocks: Sequence[Tensor]) -> None:
        """On torch's stream, so that a CUDA graph captures it."""
        on_gpu = self.device.type == "cuda"
        with cuda.gpus[blocks[0].device.index or 0], explaining(self.program, ADVICE):
            arrays = [self.as_array(x.view(-1)).view(record) for x, record in zip(blocks, self.records, strict=True)]
            stream = cuda.external_stream(torch.cuda.current_stream(self.device).cuda_stream) if on_gpu else 0
            self.kernel = self.kernel or cuda.jit(self.function)
            self.kernel[-(-len(blocks[0]) // THREADS), THREADS, stream](*arrays)
