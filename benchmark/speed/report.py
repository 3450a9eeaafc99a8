"""Ratios with their spread, and the Markdown tables that show them."""

from dataclasses import dataclass, replace
from statistics import median

from .measure import Measurement, Measurements
from .suites.description import Comparison, Suite

NOT_MEASURED = "not measured"
MOST_COLUMNS = 6


@dataclass(frozen=True)
class Ratio:
    """How many times as fast ours is: the ratio of the median times, and the extremes among the repeats."""

    middle: float
    low: float
    high: float


def ratio(ours: list[float], other: list[float]) -> Ratio:
    """Compare two contenders' seconds, pairing each repeat with the one that ran next to it."""
    paired = [theirs / mine for mine, theirs in zip(ours, other, strict=True)]
    return Ratio(median(other) / median(ours), min(paired), max(paired))


def figure(value: float) -> str:
    """Three significant digits, or all the digits of a larger whole number."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def tables(suite: Suite, measurements: Measurements, setting: str, verdicts: bool = True) -> str:
    """A suite's ratios, its times, the reason for every gap, and the `setting` and versions that produced them."""
    labels = [case.label for case in suite.cases]
    ratios = [
        [f"{each.ours} against {each.other}", *(_ratio_cell(each, label, measurements[label]) for label in labels)]
        for each in (each if verdicts else replace(each, targets={}) for each in suite.comparisons)
    ]
    times = [
        [each.name, *(_time_cell(measurements[label][each.name]) for label in labels)] for each in suite.contenders
    ]
    grids = [[["Times as fast (range of the repeats)", *labels], *ratios], [["", *labels], *times]]
    if len(labels) > MOST_COLUMNS:  # then one table, with a row for each case
        grids = [[[]], [list(row) for row in zip(*grids[1], *ratios, strict=True)]]
    blocks = [
        _table(*grids[0]),
        f"Milliseconds for {suite.unit}. Start-up is in brackets.",
        _table(*grids[1]),
        _failures(measurements),
        f"{setting} {_versions(suite, measurements)}".strip(),
    ]
    return "\n\n".join(block for block in blocks if block)


def _table(header: list[str], *rows: list[str]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join(lines) if rows else ""


def _ratio_cell(comparison: Comparison, label: str, results: dict[str, Measurement]) -> str:
    ours, other = results[comparison.ours], results[comparison.other]
    if ours.failure or other.failure:
        return NOT_MEASURED
    found = ratio(ours.seconds, other.seconds)
    cell = f"**{figure(found.middle)}**" + f" ({figure(found.low)}–{figure(found.high)})" * (len(ours.seconds) > 1)
    target = comparison.targets.get(label)
    return cell if target is None else f"{cell}, target {target:.3g}: {'met' if found.middle >= target else 'missed'}"


def _time_cell(result: Measurement) -> str:
    if result.failure:
        return NOT_MEASURED
    memory = f", {result.peak_bytes / 1e6:,.0f} MB" if result.peak_bytes else ""
    return f"{figure(1000 * median(result.seconds))} ({result.startup_seconds:.1f} s{memory})"


def _failures(measurements: Measurements) -> str:
    labels: dict[tuple[str, str], list[str]] = {}
    for label, results in measurements.items():
        for name, result in results.items():
            if result.failure:
                labels.setdefault((name, result.failure), []).append(label)
    return "\n".join(f"- {name} ({', '.join(where)}): {reason}" for (name, reason), where in labels.items())


def _versions(suite: Suite, measurements: Measurements) -> str:
    found = (results[each.name].versions for each in suite.contenders for results in measurements.values())
    releases = dict.fromkeys(f"{package} {release}" for versions in found for package, release in versions.items())
    return f"{', '.join(releases)}." if releases else ""
