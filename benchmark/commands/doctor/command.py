"""The `gatherrl doctor` command."""

import contextlib
import dataclasses
import math
import os
import re
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gpu_buffers.run import RunError
from gpu_buffers.run.store import folder
from gpu_envs.cores import usable_cores
from gpu_envs.errors import suggest

from ..scripts import find_script, self_contained_scripts
from .checks import KINDS, MACHINE, SCRIPT_KINDS, Check, plan
from .scheduler import Limits, run_checks
from .table import MARKS, report

FILE, FORMAT = "doctor.json", 1
MARGIN_SECONDS = 10  # for importing torch before, and ending the checks after


def doctor(
    device: str = "auto",
    minutes: float = 8,
    out: Path = Path("runs/doctor"),
    only: tuple[str, ...] = (),
    scripts: tuple[str, ...] = (),
    timeout: float = 300,
) -> None:
    """Prove on this machine that every script's fast modes match eager and learn, and time them.

    Args:
        device: auto, cpu, cuda or cuda:N
        minutes: the command ends within this time; run it again for what it did not reach
        out: the folder for doctor.json, which a later call adds to
        only: kinds of check, of capture, continuous, outside, learns, speed, graph, compiled, scaling, agents, gather
            and rejax; by default all
        scripts: shipped scripts or your own files, for the first six kinds; by default all that are shipped
        timeout: seconds without a sign of life, after which a check has hung
    """
    limits = Limits(usable_cores(), math.inf, time.monotonic() + 60 * minutes - MARGIN_SECONDS, timeout)
    check_flags(device, minutes, only, timeout)
    paths = {name: find_script(name).resolve() for name in scripts} or self_contained_scripts()
    checks = plan(paths, only or (SCRIPT_KINDS if scripts else KINDS))
    with holding(out):
        record = read_record(out / FILE)
        machine = examine(device, limits)
        if "machine" in record and (was := title(record["machine"])) != title(machine):
            raise RunError(f"{out / FILE} is of {was}, and this is {title(machine)}: use another --out.")
        record = {"format": FORMAT, "machine": machine, "checks": record.get("checks", {})}
        folder.write_json(out / FILE, record)
        print(title(machine), flush=True)
        limits = dataclasses.replace(limits, gigabytes=0.9 * machine["free_gigabytes"])
        try:
            for check, result in results_of(still_to_do(checks, record["checks"], minutes), machine["device"], limits):
                if result["status"] in MARKS or not ended(check, record["checks"]):  # being cut off hides no failure
                    record["checks"][check.name] = result | {"date": time.strftime("%Y-%m-%d")}
                    folder.write_json(out / FILE, record)
                print(f"{check.name}: {result['status']}", file=sys.stderr, flush=True)
        finally:
            results = {check.name: record["checks"][check.name] for check in checks if ended(check, record["checks"])}
            print(f"\n{report(checks, results)}\n")
    statuses = [result["status"] for result in results.values()]
    left = len(checks) - len(statuses)
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in MARKS)
    print(f"{counts}, {left} not reached. {out / FILE} has the details." + " Run this again to go on." * bool(left))
    if "failed" in statuses or not statuses:
        raise SystemExit(1)


def check_flags(device: str, minutes: float, only: tuple[str, ...], timeout: float) -> None:
    if os.name != "posix":
        raise RunError("The doctor needs Linux or macOS. On Windows, run it under WSL.")
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise RunError(f"--device must be auto, cpu, cuda or cuda:N, not {device!r}.")
    if not (60 * minutes > MARGIN_SECONDS and timeout > 0):
        raise RunError(f"--minutes must allow over {MARGIN_SECONDS} seconds, and --timeout must be above 0.")
    for kind in only:
        if kind not in KINDS:
            raise RunError(f"There is no check {kind!r}. {suggest(kind, KINDS)}")


@contextlib.contextmanager
def holding(out: Path) -> Iterator[None]:
    """The folder, against a second doctor. SIGTERM then ends the checks' processes too, as Ctrl-C does."""
    lock = folder.claim(out, "--out")
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
        lock.release()


def read_record(path: Path) -> dict[str, Any]:
    record = folder.read_json(path, ("format", "machine", "checks")) if path.exists() else {}
    if record.get("format", FORMAT) != FORMAT:
        raise RunError(f"{path} has format {record['format']}, not {FORMAT}: upgrade GatherRL, or use another --out.")
    return record


def examine(device: str, limits: Limits) -> dict[str, Any]:
    """In a process of its own too, so that this one never holds the GPU."""
    (result,) = [result for _, result in run_checks([MACHINE], device, limits)] or [{"status": "cut off"}]
    if result["status"] != "passed":
        raise RunError(result.get("reason", "The time was up before the device answered: raise --minutes."))
    return {name: value for name, value in result.items() if name not in ("status", "code", "seconds", "threads")}


def title(machine: Mapping[str, Any]) -> str:
    return f"{machine['gpu'] or machine['cpu']} with torch {machine['versions']['torch']}"


def ended(check: Check, results: Mapping[str, Any]) -> bool:
    result = results.get(check.name, {})
    return result.get("code") == check.code and result["status"] in MARKS


def still_to_do(checks: list[Check], results: Mapping[str, Any], minutes: float) -> list[Check]:
    """All that has not passed. What was cut off after a long time goes last, so that it holds nothing up again."""

    def is_slow(check: Check) -> bool:
        result = results.get(check.name, {})
        return result.get("status") == "cut off" and result["seconds"] > 60 * minutes / 3

    return sorted((c for c in checks if not (ended(c, results) and results[c.name]["status"] == "passed")), key=is_slow)


def results_of(checks: list[Check], device: str, limits: Limits) -> Iterator[tuple[Check, dict[str, Any]]]:
    too_large = [check for check in checks if check.timed and check.gigabytes > limits.gigabytes]
    for check in too_large:
        yield check, {"status": "skipped", "reason": "It may need more memory than is free.", "code": check.code}
    yield from run_checks([check for check in checks if check not in too_large], device, limits)
