"""TF32 for some layers and their gradients, although torch's switches are for the whole process."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

PRODUCTS = (torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.mm, Tensor.bmm, Tensor.__matmul__)
CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
CUDNN: Any = torch.backends.cudnn
SWITCH = threading.Lock()  # two threads that each put back what they found could leave it on


@contextlib.contextmanager
def switched_on(switch: Any, setting: Any) -> Iterator[None]:
    """Writing `allow_tf32` keeps torch's older and newer switches in step, but reading it raises if they are not."""
    with SWITCH:
        before, switch.allow_tf32 = setting.fp32_precision == "tf32", True
        try:
            yield
        finally:
            switch.allow_tf32 = before


# Operators of their own, so that a replay and torch.compile keep the switch around the work.
@torch.library.custom_op("gatherrl::tf32_product", mutates_args=())
def product(a: Tensor, b: Tensor) -> Tensor:
    with switched_on(torch.backends.cuda.matmul, torch.backends.cuda.matmul):
        return (a @ b).contiguous()


def convolve(
    x: Tensor, weight: Tensor, stride: list[int], padding: list[int], dilation: list[int], groups: int
) -> Tensor:
    return torch.convolution(x, weight, None, stride, padding, dilation, False, [0] * len(stride), groups).contiguous()


@torch.library.custom_op("gatherrl::tf32_convolution", mutates_args=())
def convolution(
    x: Tensor, weight: Tensor, stride: list[int], padding: list[int], dilation: list[int], groups: int
) -> Tensor:
    with switched_on(CUDNN, CUDNN.conv):
        return convolve(x, weight, stride, padding, dilation, groups)


@torch.library.custom_op("gatherrl::tf32_convolution_gradient", mutates_args=())
def convolution_gradient(
    outer: Tensor,
    x: Tensor,
    weight: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    of: int,
) -> Tensor:
    """`of` is 0 for that of `x`, and 1 for that of the weight."""
    shape = (stride, padding, dilation, False, [0] * len(stride), groups)
    with switched_on(CUDNN, CUDNN.conv):
        wanted = [of == 0, of == 1, False]
        return torch.ops.aten.convolution_backward(outer, x, weight, None, *shape, wanted)[of].contiguous()


def keep_for_convolution(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.shape = inputs[2:]


def convolution_gradients(context: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
    given, needed = (outer, *context.saved_tensors, *context.shape), context.needs_input_grad
    return *(convolution_gradient(*given, of) if needed[of] else None for of in (0, 1)), None, None, None, None


def gradients(context: Any, outer: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (a, b), (for_a, for_b) = context.saved_tensors, context.needs_input_grad
    return (
        product(outer, b.mT).sum_to_size(a.shape) if for_a else None,
        product(a.mT, outer).sum_to_size(b.shape) if for_b else None,
    )


product.register_fake(lambda a, b: (a @ b).contiguous())
product.register_autograd(gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
convolution.register_fake(convolve)
convolution.register_autograd(convolution_gradients, setup_context=keep_for_convolution)
convolution_gradient.register_fake(lambda *given: given[1 + given[-1]].new_empty(given[1 + given[-1]].shape))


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
        if func in CONVOLUTIONS and len(args) == 7 and all(isinstance(each, tuple) for each in args[3:6]):
            x, weight, bias, *shape = args
            if x.dim() == weight.dim() and x.dtype == torch.float32 and torch.is_autocast_enabled(x.device.type):
                y = convolution(x, weight, *shape)
                return y if bias is None else y + bias.view(-1, *[1] * (x.dim() - 2))
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def tf32_products() -> Iterator[None]:
    """Autocast to float32 rounds nothing. It is on so that a last layer can leave, as it does from bfloat16."""
    with torch.autocast("cuda", torch.float32, cache_enabled=False), Products():
        yield
