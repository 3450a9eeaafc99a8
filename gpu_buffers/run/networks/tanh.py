"""tanh, without the slow CPU kernel that torch has for it."""

from torch import Tensor, nn


class FastTanh(nn.Module):
    """`nn.Tanh` to within 2e-7 in float32. On CPU that module costs more than the matrix product before it."""

    def forward(self, x: Tensor) -> Tensor:
        # In float32 even under autocast: bfloat16 would round the sigmoid's small changes around 0.5 away.
        return x.tanh() if x.is_cuda else (2 * (2 * x.float()).sigmoid() - 1).to(x.dtype)
