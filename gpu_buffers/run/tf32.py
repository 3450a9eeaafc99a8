"""TF32 for the matrix products of some layers, and for their gradients. torch has one switch for the whole process."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

PRODUCTS = (torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.mm, Tensor.bmm, Tensor.__matmul__)
SWITCH = threading.Lock()  # two threads that each put back what they found could leave it on


# An operator of its own, so that torch.compile keeps the switch around the product.
@torch.library.custom_op("gatherrl::tf32_product", mutates_args=())
def product(a: Tensor, b: Tensor) -> Tensor:
    with SWITCH:
        before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, True
        try:
            return (a @ b).contiguous()
        finally:
            torch.backends.cuda.matmul.allow_tf32 = before


def gradients(context: Any, outer: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (a, b), (for_a, for_b) = context.saved_tensors, context.needs_input_grad
    return (
        product(outer, b.mT).sum_to_size(a.shape) if for_a else None,
        product(a.mT, outer).sum_to_size(b.shape) if for_b else None,
    )


product.register_fake(lambda a, b: (a @ b).contiguous())
product.register_autograd(gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))


class Products(TorchFunctionMode):
    """Takes over the usual ways to write a layer, where autocast is on. Any other product stays exact."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs and func in (*PRODUCTS, torch.nn.functional.linear, torch.addmm, torch.baddbmm):
            adds = func in (torch.addmm, torch.baddbmm)
            a, b = args[1:3] if adds else args[:2]
            if min(a.dim(), b.dim()) >= 2 and a.dtype == torch.float32 and torch.is_autocast_enabled(a.device.type):
                if func is not torch.nn.functional.linear:
                    return args[0] + product(a, b) if adds else product(a, b)
                y = product(a.flatten(0, -2), b.mT).view(*a.shape[:-1], b.shape[0])
                return y if len(args) < 3 or args[2] is None else y + args[2]
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def tf32_products() -> Iterator[None]:
    """Autocast to float32 rounds nothing. It is on so that a last layer can leave, as it does from bfloat16."""
    with torch.autocast("cuda", torch.float32, cache_enabled=False), Products():
        yield
