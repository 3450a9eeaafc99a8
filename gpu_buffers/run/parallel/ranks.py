"""The processes of a run that torchrun started. Alone, each method hands back what it is given."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...jit import on_host
from ..messages.errors import RunError
from ..startup.flag import spell
from ..startup.randomness import derive_seed

# Between CPUs, sending to everyone at once takes a quarter of the time of all_reduce, but grows with the ranks.
FEW_RANKS = 4


class Ranks:
    """Flags describe the whole run, and each rank takes an equal share of its environments and batches."""

    def __init__(self, args: Any) -> None:
        launched = "RANK" in os.environ and "MASTER_ADDR" in os.environ
        self.count = int(os.environ.get("WORLD_SIZE", 1)) if launched else 1
        self.rank = int(os.environ["RANK"]) if self.count > 1 else 0
        self.first = self.rank == 0
        self.seed: int = args.seed if self.first else derive_seed(f"rank {self.rank} of {args.seed}") >> 1
        """This rank's. It is no neighbour of the run's, which another run of a sweep would have."""
        self._args = args

    def share(self, flag: str, in_groups_of: int = 1) -> int:
        """This rank's part of the flag's value, counted in whole groups."""
        if (whole := getattr(self._args, flag)) % (self.count * in_groups_of):
            among = f"{self.count} ranks" + f" in groups of {in_groups_of}" * (in_groups_of > 1)
            raise RunError(f"{spell(flag)} is shared out among {among}, so {whole:,} must be a multiple.")
        return whole // (self.count * in_groups_of)

    def average(self, tensors: list[Tensor]) -> list[Tensor]:
        """Each tensor's mean over the ranks, in one exchange. They have one dtype."""
        if self.count == 1:
            return tensors
        flat = torch.cat([tensor.flatten() for tensor in tensors]) / self.count
        flat = self.join(flat[None]).sum(0) if flat.is_cpu and self.count <= FEW_RANKS else add_over_ranks(flat)
        parts = flat.split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]

    def join(self, rows: Tensor) -> Tensor:
        """The rows of every rank, in their order. No gradient passes."""
        if self.count == 1:
            return rows
        return trade(torch.cat([rows.detach()] * self.count))

    def merge_moments(self, *normalisers: Any) -> None:
        """Give each the `mean` and `variance` of all ranks' rows, of which they saw equally many. None is skipped."""
        for moments in filter(None, normalisers) if self.count > 1 else ():
            means, variances = self.join(torch.stack([moments.mean, moments.variance])[None]).unbind(1)
            moments.mean.copy_(means.mean(0))
            moments.variance.copy_((variances + (means - moments.mean).square()).mean(0))
            if hasattr(moments, "largest"):
                moments.largest.copy_(self.join(moments.largest[None]).amax(0))


def _add_over_ranks(flat: Tensor) -> Tensor:
    dist.all_reduce(flat)
    return flat


def _trade(copies: Tensor) -> Tensor:
    dist.all_to_all_single(joined := torch.empty_like(copies), copies)
    return joined


# A recording exchanges nothing, so the ranks stay in step even if only one of them records.
add_over_ranks, trade = (on_host(exchange, stand_in=torch.clone) for exchange in (_add_over_ranks, _trade))
