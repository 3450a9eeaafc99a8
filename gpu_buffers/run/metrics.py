"""Numbers on their way from the device to metrics.jsonl."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .errors import RunError

MAX_WAITING = 1000


class Diverged(RunError):
    def __init__(self, name: str, step: int, value: float = math.nan) -> None:
        super().__init__(f"Training diverged: {name} was the first to be non-finite ({value}), near step {step:,}.")


class Readings:
    """Scalars that wait on the device, in order, to be read in one transfer, checked and averaged."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.waiting: list[tuple[str, int, bool, Tensor | float]] = []
        self.totals: dict[str, tuple[float, int]] = {}

    def add(self, values: Mapping[str, Tensor | float], step: int, logged: bool) -> None:
        for name, value in values.items():
            if isinstance(value, Tensor):
                # Reducing also copies, which the outputs of a graph replay need. A sum keeps any NaN or infinity.
                value = value.detach()
                value = value.mean(dtype=torch.float32) if logged and value.dim() else value.sum(dtype=torch.float32)
            self.waiting.append((name, step, logged, value))
        if len(self.waiting) >= MAX_WAITING:
            self.read()

    def read(self) -> None:
        waiting, self.waiting = self.waiting, []
        tensors = [value.to(self.device) for *_, value in waiting if isinstance(value, Tensor)]
        numbers = iter(torch.stack(tensors).tolist() if tensors else [])
        for name, step, logged, value in waiting:
            number = next(numbers) if isinstance(value, Tensor) else float(value)
            if not math.isfinite(number):
                raise Diverged(name, step, number)
            if logged:
                total, count = self.totals.get(name, (0.0, 0))
                self.totals[name] = (total + number, count + 1)

    def pop_means(self) -> dict[str, float]:
        self.read()
        totals, self.totals = self.totals, {}
        return {name: total / count for name, (total, count) in totals.items()}


class MetricsFile:
    def __init__(self, path: Path, keep_bytes: int) -> None:
        """Rows past `keep_bytes` came after the last checkpoint, and the resumed run writes them again."""
        if (path.stat().st_size if path.exists() else 0) < keep_bytes:
            raise RunError(f"{path} is damaged (shorter than when the checkpoint was written). It was left as it is.")
        self.path = path
        self.file = path.open("ab", buffering=0)
        self.file.truncate(keep_bytes)
        self.size = keep_bytes

    def write(self, row: Mapping[str, Any]) -> None:
        line = json.dumps(row).encode() + b"\n"
        try:
            written = 0
            while written < len(line):
                written += self.file.write(line[written:])
        except OSError as error:
            self.file.truncate(self.size)
            raise RunError(f"Could not write {self.path}: {error.strerror}.") from None
        self.size += len(line)

    def sync(self) -> None:
        os.fsync(self.file.fileno())

    def close(self) -> None:
        self.file.close()
