"""What updates do to whole lists of tensors."""

import torch
from torch import Tensor, nn


def clip_gradients(gradients: list[Tensor], max_norm: float) -> tuple[list[Tensor], Tensor]:
    """The gradients, scaled down together if their joint norm is over `max_norm` (0 is no limit), and that norm."""
    norm = torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()
    scale = max_norm / norm.clamp(min=max_norm) if max_norm else 1.0
    return [gradient * scale for gradient in gradients], norm


@torch.no_grad()
def soft_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Move each of the target's parameters the share `tau` of the way to the source's."""
    if weights := [*target.parameters()]:
        torch._foreach_lerp_([*weights], [*source.parameters()], tau)
