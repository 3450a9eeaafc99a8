"""Linear layers that are stacked for speed, or that keep float32 under `--precision`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class StackedLinear(nn.Module):
    """`count` separate linear layers in one product: [count, inputs, batch] to [count, outputs, batch].

    Each starts as an `nn.Linear` does. Given inputs for fewer than `count`, it applies the first few.
    """

    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(count, outputs, inputs))
        self.bias = nn.Parameter(torch.empty(count, outputs, 1))
        for weights in (self.weight, self.bias):  # only now, so that a layer too large is refused before it is filled
            nn.init.uniform_(weights, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        if len(x) < len(self.weight):
            return torch.baddbmm(self.bias[: len(x)], self.weight[: len(x)], x)
        return torch.baddbmm(self.bias, self.weight, x)


class OutputLinear(nn.Linear):
    """A last layer, in float32 at any `--precision`: rounding would drown small ratios and advantages."""

    def forward(self, x: Tensor) -> Tensor:
        return without_autocast(super().forward, x.to(self.weight.dtype))


class StackedOutputLinear(StackedLinear):
    """Stacked last layers, in float32 at any `--precision`."""

    def forward(self, x: Tensor) -> Tensor:
        return without_autocast(super().forward, x.to(self.weight.dtype))


class RMSNorm(nn.Module):
    """Gives axis 1 a mean square of 1. It holds the features both of [batch, features] and of stacked layers."""

    def forward(self, x: Tensor) -> Tensor:
        return x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt()


def join(*columns: Tensor | None) -> Tensor:
    """Those that are not None, side by side. One that is alone is not copied."""
    present = [each for each in columns if each is not None]
    return present[0] if len(present) == 1 else torch.cat(present, dim=1)


def without_autocast(layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return layer(x)
    with torch.autocast(x.device.type, enabled=False):
        return layer(x)
