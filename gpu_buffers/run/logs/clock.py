"""Where a run's wall time goes, summed over every process that worked on it."""

import contextlib
import time
from collections.abc import Iterator, Mapping

import torch


class Clock:
    """Training time is what remains after `startup` (imports, set-up, compilation) and `aside` (evaluation, export)."""

    def __init__(self, started: float, device: torch.device) -> None:
        self.started = started
        self.device = device
        self.spent = {"startup": 0.0, "aside": 0.0}
        self.earlier_training = 0.0

    def wall(self) -> float:
        return time.perf_counter() - self.started

    def training(self) -> float:
        return self.wall() - sum(self.spent.values())

    def charge_startup(self) -> None:
        """Count as start-up all the time that is not otherwise accounted for."""
        self.spent["startup"] += self.training() - self.earlier_training

    @contextlib.contextmanager
    def charging(self, account: str) -> Iterator[None]:
        self._wait_for_device()
        began = time.perf_counter()
        yield
        self._wait_for_device()
        self.spent[account] += time.perf_counter() - began

    def state_dict(self) -> dict[str, float]:
        return {"wall": self.wall(), **self.spent}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        """Add the time of earlier processes."""
        self.started -= state["wall"]
        self.spent = {account: state[account] for account in self.spent}
        self.earlier_training = state["wall"] - sum(self.spent.values())

    def _wait_for_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
