"""A report's Markdown page and CSV files."""

import csv
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from .analysis import Analysis
from .evaluations import Evaluations
from .runs import LeftOut
from .statistics import AGGREGATES, Estimate


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    cells = ([" ".join(str(cell).split()).replace("|", "\\|") for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *cells))


def escaped(text: Any) -> str:
    """Markdown shows it as it is. An underscore inside a word means nothing there."""
    return re.sub(r"[\\`*\[\]<>&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(text).split()))


def as_typed(page: str) -> str:
    """For a terminal."""
    return re.sub(r"\\(.)", r"\1", page)


def text_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return table(list(map(escaped, header)), (list(map(escaped, row)) for row in rows))


def with_interval(found: Estimate, digits: int | None = None) -> str:
    if digits is None:
        size = max(abs(found.value), 0 if math.isnan(found.low) else found.high - found.low)
        digits = max(0, 3 - math.floor(math.log10(size or 1)))
    value, low, high = (f"{number:z.{digits}f}" for number in found)
    return value if math.isnan(found.low) else f"{value} ({low} to {high})"


def left_out_table(left_out: Sequence[LeftOut]) -> str:
    return text_table(["Run", "State", "Reason"], ((run.place, run.state, run.reason) for run in left_out))


def evaluation_table(found: Evaluations, env_id: str) -> str:
    def cell(key: tuple[str, str, str]) -> str:
        if key not in found.cells:
            return ""
        seeds = f", {found.seeds[key]} seed{'s' * (found.seeds[key] > 1)}" * (key[2] not in found.controllers)
        return with_interval(found.cells[key]) + seeds + ", episodes cut short" * (key in found.cut)

    methods = found.labels(2, env_id)
    rows = ([task or env_id, *(cell((env_id, task, method)) for method in methods)] for task in found.labels(1, env_id))
    return text_table(["Task", *methods], rows)


def markdown(analysis: Analysis, left_out: Sequence[LeftOut]) -> str:
    used = sum(len(runs) for methods in analysis.groups.values() for runs in methods.values())
    finals = [
        (*key, len(analysis.scores(*key)), ", ".join([with_interval(found), *analysis.caveats(*key)]))
        for key, found in analysis.finals.items()
    ]
    blocks = [
        "# Report",
        f"Runs used: {used}. Left out: {len(left_out)}. Brackets and bands are 95% bootstrap intervals over seeds.",
        text_table(["Environment", "Method", "Seeds", f"Mean {analysis.score}"], finals),
    ]
    if verdicts := [(*key, *found) for key in analysis.finals if (found := analysis.verdicts(*key))]:
        blocks += ["## Verdicts", text_table(["Environment", "Method", "Random policy", "Runs"], verdicts)]
    if analysis.aggregates:
        rows = [(name, *(with_interval(e, 3) for e in each.values())) for name, each in analysis.aggregates.items()]
        ranges = [(name, f"{low:.6g}", f"{high:.6g}") for name, (low, high) in analysis.ranges.items()]
        blocks += ["## Normalised scores", text_table(["Method", *AGGREGATES], rows)]
        blocks += [text_table(["Environment", "Counts as 0", "Counts as 1"], ranges)]
    if analysis.improvements:
        pairs = [(*pair, with_interval(found, 2)) for pair, found in analysis.improvements.items()]
        blocks += ["## Probability of improvement", text_table(["X", "Y", "A run of X beats a run of Y"], pairs)]
    for env_id in analysis.evaluations.labels(0):
        blocks += [f"## Evaluations in {escaped(env_id)}", evaluation_table(analysis.evaluations, env_id)]
    for number, each in enumerate(analysis.tournaments, start=1):
        blocks += [f"## Cross-play {number}: {escaped(each.env_id)}", text_table(*each.table()), " ".join(each.notes())]
    if left_out:
        blocks += ["## Left out", left_out_table(left_out)]
        for state, cause in (("failed", "failed"), ("undefined", "have no score")):
            warning = f"If runs {cause} because they were going badly, the scores above flatter their method."
            blocks += [warning] * any(run.state == state for run in left_out)
    if analysis.notes:
        blocks += ["## Notes", "\n".join(f"- {escaped(note)}" for note in analysis.notes)]
    return "\n\n".join(blocks) + "\n"


def as_cell(value: Any) -> Any:
    """A spreadsheet would take some text for a formula, unless an apostrophe comes first."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return "" if isinstance(value, float) and math.isnan(value) else value


def write_csv(path: Path, header: str, rows: Iterable[Sequence[Any]], more_columns: Sequence[str] = ()) -> None:
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        csv.writer(file).writerows([[*header.split(), *more_columns], *(map(as_cell, row) for row in rows)])


def write_csv_files(analysis: Analysis, left_out: Sequence[LeftOut], out: Path) -> None:
    runs: list[Sequence[Any]] = []
    used = [run.settings() for methods in analysis.groups.values() for each in methods.values() for run in each]
    names = [name for name in dict.fromkeys(name for each in used for name in each) if name not in ("seed", "run_dir")]
    differing = [name for name in names if len({repr(each.get(name)) for each in used}) > 1]
    for environment, method in analysis.finals:
        low, high = analysis.ranges.get(environment, (math.nan, math.nan))
        for run in analysis.groups[environment][method]:
            score, steps, seconds = (run.result[name] for name in (analysis.score, "env_steps", "wall_seconds"))
            seed = run.config["args"]["seed"], run.config.get("member")
            scores = score, (score - low) / (high - low)
            share, cut = run.result.get(f"{analysis.score}_share", 1), run.result.get("eval_cut_episodes", 0)
            caveats: tuple[Any, ...] = share, cut, run.result.get("updates"), run.result.get("verdict")
            caveats += tuple(map(run.settings().get, differing))
            runs.append((run.place, "finished", environment, method, *seed, *scores, steps, seconds, "", *caveats))
    runs += [(run.place, run.state, *[""] * 8, run.reason, *[""] * (4 + len(differing))) for run in left_out]
    columns = "run state environment method seed member score normalised steps seconds reason"
    write_csv(
        out / "runs.csv",
        f"{columns} share cut_episodes updates verdict",
        runs,
        [f"setting.{name}" for name in differing],
    )

    if cells := analysis.evaluations.cells:
        scored = ((*key, analysis.evaluations.seeds[key], *found) for key, found in cells.items())
        write_csv(out / "evaluations.csv", "environment task method seeds mean low high", scored)

    for number, each in enumerate(analysis.tournaments, start=1):
        played = (
            (x["team"], each.names[x["policy"]], each.names[x["opponent"]], x["return"], x["error"])
            for x in each.matches
        )
        write_csv(out / f"cross_play_{number}.csv", "side policy opponent return standard_error", played)

    curves = ((*key, *point) for key, (x, y) in analysis.curves.items() for point in zip(x, *y, strict=True))
    write_csv(out / "curves.csv", "axis environment method x mean low high", curves)

    rows: list[Sequence[Any]] = [
        ("final mean", method, name, *found) for (name, method), found in analysis.finals.items()
    ]
    rows += [(name.lower(), m, "", *found) for m, each in analysis.aggregates.items() for name, found in each.items()]
    rows += [("probability of improvement", *pair, *found) for pair, found in analysis.improvements.items()]
    rows += [("profile", m, *point) for m, (x, y) in analysis.profiles.items() for point in zip(x, *y, strict=True)]
    write_csv(out / "statistics.csv", "statistic method of value low high", rows)
