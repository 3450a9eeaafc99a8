"""Numbers on their way from the device to metrics.jsonl."""

import functools
import json
import math
import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...jit import is_recording
from ...jit.gathered import MOST_GATHERED, Gathered, starts_of
from ..messages.errors import Diverged, RunError
from ..store.folder import replacing

MAX_WAITING = 300
MOST_NAMES = 1024
CUT_EPISODES = "cut_episodes"


class PendingValues(NamedTuple):
    names: tuple[str, ...]
    steps: Sequence[int]
    logged: bool
    numbers: Tensor | list[float]
    """One for each name, step after step."""
    starts: np.ndarray | None = None
    """If there is one step and a name has several numbers: where each name's begin, and how many they are."""


class CallHistory:
    """The means of a closure's outputs in each of its last `calls` calls, which the closure itself writes down."""

    def __init__(self, calls: int, device: torch.device) -> None:
        self.names: tuple[str, ...] = ()
        self.table = torch.zeros(calls * MOST_NAMES, dtype=torch.float32, device=device)
        self.calls, self.position = calls, torch.zeros(1, dtype=torch.int64, device=device)

    def rows(self, width: int = 0) -> Tensor:
        return self.table[: self.calls * (width or len(self.names))].view(self.calls, -1)

    def note_names(self, values: Mapping[str, object]) -> None:
        self.names = self.names or tuple(values)
        if tuple(values) != self.names or not 0 < len(values) <= MOST_NAMES:
            raise RunError(f"A logged closure must return the same 1 to {MOST_NAMES:,} names, in the same order.")

    def keeping(self, function: Callable[[], Mapping[str, Tensor | float]]) -> Callable[[], dict[str, Tensor]]:
        @functools.wraps(function)
        def call_and_keep() -> dict[str, Tensor]:
            values = function()
            # In a replay the names cannot change, and noting them would be a change in Python.
            if not (torch.compiler.is_compiling() or is_recording()) or not 0 < len(values) <= MOST_NAMES:
                self.note_names(values)
            means = [
                x.detach().mean(dtype=torch.float32) if isinstance(x, Tensor) else self.table.new_full((), x)
                for x in values.values()
            ]
            self.rows(len(values)).index_copy_(0, self.position, torch.stack(means)[None])
            self.position.add_(1).remainder_(self.calls)
            return dict(zip(values, means, strict=True))  # so that each is held to eager on its own scale

        return call_and_keep


class PendingMetrics:
    """Numbers that wait on the device, in order, to be read in one transfer, checked and averaged."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.waiting: list[PendingValues] = []
        self.totals: dict[str, tuple[float, int]] = {}

    def add(self, values: Mapping[str, Tensor | float], step: int, logged: bool) -> None:
        if isinstance(values, Gathered) and values.is_as_cut():
            return self._wait(
                PendingValues(values.layout.names, [step], logged, values.whole.clone(), values.layout.starts)
            )
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        sizes = tuple(value.numel() for value in tensors.values())
        if sum(sizes) > MOST_GATHERED or not all(sizes):  # a sum keeps any NaN or infinity
            reduce, sizes = torch.mean if logged else torch.sum, (1,) * len(sizes)
            tensors = {name: reduce(x, dtype=torch.float32) if x.dim() else x for name, x in tensors.items()}
        if tensors:  # as a replay gathers them, so that every mode logs the same bits
            numbers = torch.cat([x.reshape(-1) for x in tensors.values()]).detach()
            self._wait(PendingValues(tuple(tensors), [step], logged, numbers, starts_of(sizes)))
        if len(tensors) < len(values):
            floats = {name: float(value) for name, value in values.items() if name not in tensors}
            self._wait(PendingValues(tuple(floats), [step], logged, list(floats.values())))

    def add_rollout(self, values: Mapping[str, Tensor], steps: Sequence[int]) -> None:
        """Values whose first axis is `steps`."""
        sums = [value.detach().reshape(len(steps), -1).sum(1, dtype=torch.float32) for value in values.values()]
        self._wait(PendingValues(tuple(values), steps, False, torch.stack(sums, dim=1).flatten()))

    def add_rows(self, names: tuple[str, ...], rows: Tensor, step: int) -> None:
        """Numbers to log, [calls, names]."""
        self._wait(PendingValues(names, [step] * len(rows), True, rows.clone().view(-1)))

    def _wait(self, entry: PendingValues) -> None:
        self.waiting.append(entry)
        if len(self.waiting) >= MAX_WAITING:
            self.read()

    @np.errstate(invalid="ignore")  # infinities of both signs make a NaN
    def read(self) -> None:
        waiting, self.waiting = self.waiting, []
        tensors = [entry.numbers.to(self.device) for entry in waiting if isinstance(entry.numbers, Tensor)]
        arrived, place = torch.cat(tensors).cpu().double().numpy() if tensors else np.zeros(0), 0
        for names, steps, logged, given, starts in waiting:
            numbers: Any = given
            if isinstance(given, Tensor):
                numbers = arrived[place : (place := place + given.shape[0])]
                numbers = (numbers if starts is None else means_of(numbers, starts)).tolist()
            if not all(map(math.isfinite, numbers)):
                first = [*map(math.isfinite, numbers)].index(False)
                raise Diverged(names[first % len(names)], steps[first // len(names)], numbers[first])
            for name, number in zip(names * len(steps), numbers, strict=True) if logged else ():
                total, count = self.totals.get(name, (0.0, 0))
                self.totals[name] = (total + number, count + 1)

    def pop_means(self) -> dict[str, float]:
        self.read()
        totals, self.totals = self.totals, {}
        return {name: total / count for name, (total, count) in totals.items()}


def means_of(numbers: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return np.add.reduceat(numbers, starts[0]) / starts[1]


def mean_of(summaries: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Over the summaries that are not empty. Whole numbers that all agree stay whole."""
    return weighted_mean_of(summaries, [1] * len(summaries))


def weighted_mean_of(summaries: Sequence[Mapping[str, float]], weights: Sequence[int]) -> dict[str, float]:
    """As if their episodes were pooled: a score is the mean over those that have it, and `NAME_share` their share."""
    pairs = [(summary, weight) for summary, weight in zip(summaries, weights, strict=True) if summary and weight]
    names = dict.fromkeys(name for summary, _ in pairs for name in summary)
    means = {}
    for name in names:
        if name == CUT_EPISODES:  # a summary leaves out a count of 0
            means[name] = average([(summary.get(name, 0), weight) for summary, weight in pairs])
        elif not (name.endswith("_share") and name.removesuffix("_share") in names):
            shares = [(summary.get(f"{name}_share", 1.0) * (name in summary), weight) for summary, weight in pairs]
            having = [(s[name], share * w) for (s, w), (share, _) in zip(pairs, shares, strict=True) if name in s]
            means[name] = average(having)
            if f"{name}_share" in names or len(having) < len(pairs):
                means[f"{name}_share"] = average(shares)
    return means


def average(weighted: Sequence[tuple[float, float]]) -> float:
    values, weights = zip(*weighted, strict=True)
    if len(set(weights)) == 1:
        return statistics.mean(values)
    return sum(value * weight for value, weight in weighted) / sum(weights)


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8-sig").splitlines() if line]


def write_rows(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    with replacing(path) as file:
        file.write("".join(json.dumps(row) + "\n" for row in rows).encode())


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

    def sync(self) -> int:
        os.fsync(self.file.fileno())
        return self.size

    def close(self) -> None:
        self.file.close()
