"""A simulator's arrays on their way to the device."""

import itertools
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 16


def upload(arrays: Mapping[str, np.ndarray], device: torch.device) -> dict[str, Tensor]:
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return tensors if device.type == "cpu" else in_one_copy(tensors, device)


def in_one_copy(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Through pinned memory, which the host does not wait for. torch reuses that memory only once it is copied."""
    starts = [0, *itertools.accumulate(x.nbytes + -x.nbytes % ALIGNMENT for x in tensors.values())]

    def parts(block: Tensor) -> dict[str, Tensor]:
        pairs = zip(tensors.items(), starts, strict=False)
        return {name: block[at : at + x.nbytes].view(x.dtype).view(x.shape) for (name, x), at in pairs}

    staged = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=device.type == "cuda")
    for name, part in parts(staged).items():
        part.copy_(tensors[name])
    return parts(staged.to(device, non_blocking=True))
