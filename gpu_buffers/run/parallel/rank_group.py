"""How the ranks of a run find each other, agree on what comes next, and notice a disconnect."""

import atexit
import contextlib
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from ..messages.errors import RunError, notify
from .ranks import Ranks

T = TypeVar("T")
TIMEOUT_VARIABLE, TIMEOUT_SECONDS = "GATHERRL_RANK_TIMEOUT", 600


class RankGroup:
    """What `Run` exchanges between ranks, outside the closures."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.alone = ranks, ranks.count == 1
        self.local_count = 1 if self.alone else int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        """The ranks on this machine."""

    def notify(self, message: str) -> None:
        """Once, and not by every rank."""
        if self.ranks.first:
            notify(message)

    def local_device(self, flag: str) -> str:
        """The --device of this rank: on CUDA, the GPU with its number on this machine."""
        if self.alone or not (flag.startswith("cuda") or (flag == "auto" and torch.cuda.is_available())):
            return flag
        if ":" in flag:
            raise RunError(f"Each rank takes its own GPU, so use --device cuda, not {flag}, with CUDA_VISIBLE_DEVICES.")
        return f"cuda:{os.environ.get('LOCAL_RANK', 0)}"

    def connect(self, device: torch.device) -> None:
        if self.alone or dist.is_initialized():
            return
        seconds = os.environ.get(TIMEOUT_VARIABLE, str(TIMEOUT_SECONDS))
        if not seconds.isdecimal() or not int(seconds):
            raise RunError(f"{TIMEOUT_VARIABLE} must be a whole number of seconds, not {seconds!r}.")
        with self.explaining_disconnects():
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=timedelta(seconds=int(seconds)))

    def close_at_exit(self) -> None:
        """Only after a clean end: closing may wait for a rank that is gone."""
        if not self.alone:
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())

    @contextlib.contextmanager
    def explaining_disconnects(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if self.is_disconnect(error):
                raise self.disconnect_error(error) from None
            raise

    def is_disconnect(self, error: BaseException | None) -> bool:
        """gloo reports a lost rank as a plain RuntimeError."""
        if self.alone or not isinstance(error, RuntimeError) or isinstance(error, RunError):
            return False
        return isinstance(error, dist.DistError) or bool(re.search("gloo|NCCL", str(error)))

    def disconnect_error(self, error: BaseException) -> RunError:
        cause = re.sub(r"^\[.*?\] *", "", str(error).partition("\n")[0]).partition(". ")[0]
        return RunError(
            f"Rank {self.ranks.rank} lost contact with another rank ({cause}). The same command with the same "
            f"--run-dir goes on from the last checkpoint. If a rank was only slow, raise {TIMEOUT_VARIABLE}."
        )

    def gather(self, value: T) -> list[T]:
        """Every rank's value, once all have arrived."""
        values = [value] * self.ranks.count
        if not self.alone:
            with self.explaining_disconnects():
                dist.all_gather_object(values, value)
        return values

    def on_first_rank(self, work: Callable[[], T]) -> T:
        """Only the first rank does it. The others get its result, or end in silence if it refuses."""
        try:
            outcome = [work()] if self.ranks.first else []
        except RunError:
            self.gather([])
            raise
        if not (outcome := self.gather(outcome)[0]):
            raise SystemExit(1)
        return outcome[0]

    def maximum(self, numbers: Sequence[int]) -> Sequence[int]:
        if self.alone:
            return numbers
        return self.ranks.join(torch.tensor([numbers])).amax(0).tolist()

    def broadcast_modules(self, modules: dict[str, torch.nn.Module]) -> None:
        with self.explaining_disconnects():
            for module in () if self.alone else modules.values():
                for tensor in module.state_dict().values():
                    dist.broadcast(whole := tensor.contiguous(), src=0)
                    tensor.copy_(whole)

    def drifted_modules(self, modules: dict[str, torch.nn.Module]) -> list[str]:
        """The modules that have drifted apart by more than the rounding of unlike processors."""
        if self.alone:
            return []
        sizes = {
            name: sum(p.double().abs().sum().item() for p in module.parameters()) for name, module in modules.items()
        }
        first, *others = self.gather(sizes)
        return [n for n in sizes if not all(math.isclose(first[n], other[n], rel_tol=1e-5) for other in others)]
