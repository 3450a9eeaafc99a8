"""The doctor's results as text."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from .checks import Check

PROOFS = ("capture", "continuous", "outside", "graph", "learns", "compiled")
FIGURES = ("auto", "steps/s", "start-up", "memory", "launches", "loose", "syncs")
TITLES = {"scaling": "PPO", "agents": "MADDPG", "rejax": "rejax"}
MARKS = {"passed": "ok", "failed": "FAILED", "skipped": "skipped"}


def report(checks: Sequence[Check], results: Mapping[str, Mapping[str, Any]]) -> str:
    """`results` has only the checks that came to an end."""
    rows: dict[str, dict[str, str]] = defaultdict(dict)
    notes: list[str] = []
    skipped, missing = defaultdict(list), defaultdict(list)
    for check in checks:
        if not (result := results.get(check.name)):
            missing[check.kind].append(check.subject)
            continue
        status = result["status"]
        if status == "failed":
            notes.append(f"FAILED {check.name}: {result['reason']}")
        elif status == "skipped":
            skipped[check.kind, result["reason"]].append(check.subject)
        if check.kind in PROOFS:
            rows[check.subject][check.kind] = MARKS[status]
        elif status == "passed" and check.kind == "gather":
            gather, copy = (result[f"{name}_gigabytes_per_second"] for name in ("gather", "copy"))
            notes.append(f"Gather, {check.subject}: {gather:,.1f} GB/s, {gather / copy:.2f} times a plain copy.")
        elif status != "skipped":
            title = f"{TITLES[check.kind]}, {check.subject}" if check.kind in TITLES else check.subject
            rows[title] |= figures(result) if status == "passed" else {"steps/s": MARKS[status]}
    notes += [f"Skipped {kind} ({'; '.join(subjects)}): {reason}" for (kind, reason), subjects in skipped.items()]
    notes += [f"Not reached, {kind}: {'; '.join(subjects)}" for kind, subjects in missing.items()]
    return "\n\n".join(filter(None, (aligned(rows), "\n".join(notes))))


def figures(result: Mapping[str, Any]) -> dict[str, str]:
    cells = {"steps/s": f"{result['steps_per_second']:,.0f}", "start-up": f"{result['startup_seconds']:.1f} s"}
    if memory := result.get("peak_gpu_bytes") or result.get("peak_bytes"):
        cells["memory"] = f"{memory / 1e9:.2f} GB"
    counts = {"launches": "launches", "loose": "loose_operations", "syncs": "host_syncs"}
    cells |= {title: f"{round(result[name], 2):,g}" for title, name in counts.items() if name in result}
    return cells | {"auto": result.get("execution", "")}


def aligned(rows: Mapping[str, Mapping[str, str]]) -> str:
    titles = [title for title in (*PROOFS, *FIGURES) if any(title in row for row in rows.values())]
    lines = [["", *titles], *([name, *(row.get(title, "") for title in titles)] for name, row in rows.items())]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    texts = ("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in lines)
    return "\n".join(texts) if rows else ""
