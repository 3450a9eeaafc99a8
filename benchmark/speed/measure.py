"""Runs a suite's workers, one at a time, with their repeats interleaved."""

import contextlib
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from . import peers
from .process import Conditions, NotMeasured, WorkerProcess
from .suites.description import Case, Contender, Suite


@dataclass
class Measurement:
    """One contender on one case: the seconds of each repeat, or the reason why there are none."""

    seconds: list[float] = field(default_factory=list)
    startup_seconds: float | None = None
    versions: dict[str, str] = field(default_factory=dict)
    failure: str | None = None
    peak_bytes: int | None = None


Measurements = dict[str, dict[str, Measurement]]
"""By the case's label, then by the contender's name."""


def measure(name: str, suite: Suite, repeats: int, conditions: Conditions, peer_cache: Path) -> Measurements:
    """Measure every contender on every case. One that fails is recorded as such, and the others go on."""
    pythons: dict[str, Path] = {}
    uninstalled: dict[str, Measurement] = {}
    for contender in suite.contenders:
        try:
            pythons[contender.name] = (
                peers.install(contender.peer, peer_cache) if contender.peer else Path(sys.executable)
            )
        except NotMeasured as reason:
            uninstalled[contender.name] = Measurement(failure=str(reason))
    installed = [(each, pythons[each.name]) for each in suite.contenders if each.name in pythons]
    return {case.label: _measure_case(name, case, installed, repeats, conditions) | uninstalled for case in suite.cases}


def _measure_case(
    suite: str, case: Case, contenders: list[tuple[Contender, Path]], repeats: int, conditions: Conditions
) -> dict[str, Measurement]:
    results: dict[str, Measurement] = {}
    workers: dict[str, WorkerProcess] = {}

    @contextlib.contextmanager
    def recording_failure(name: str) -> Iterator[None]:
        try:
            yield
        except NotMeasured as reason:
            print(f"{suite}, {case.label}, {name}: {reason}", file=sys.stderr, flush=True)
            results[name] = Measurement(failure=str(reason))
            if name in workers:
                workers.pop(name).close()

    try:
        for contender, python in contenders:
            title = f"{suite}, {case.label}, {contender.name}"
            with recording_failure(contender.name):
                started = time.perf_counter()
                workers[contender.name] = WorkerProcess(python, re.sub(r"\W+", "-", title).strip("-"), conditions)
                print(title, file=sys.stderr, flush=True)
                ready = workers[contender.name].ask(_request(case, contender))
                startup_seconds = ready["startup_seconds"] or time.perf_counter() - started
                results[contender.name] = Measurement([], startup_seconds, ready["versions"], None, ready["peak_bytes"])
        for _ in range(repeats):
            for name in list(workers):
                with recording_failure(name):
                    results[name].seconds.append(workers[name].ask({})["seconds"])
    finally:
        for worker in workers.values():
            worker.close()
    return results


def _request(case: Case, contender: Contender) -> dict[str, object]:
    packages = contender.peer.packages() if contender.peer else ["gatherrl", "torch"]
    return {"worker": contender.worker, "arguments": case.arguments | contender.arguments, "packages": packages}
