"""The `gatherrl report` command."""

import json
import math
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from gpu_buffers.run import RunError
from gpu_envs.errors import import_extra, suggest

from .groups import environment_traits, group_runs
from .output import publish
from .runs import LeftOut, Record, checked_rows, column_of, find_runs, is_number, recorded_runs


def report(
    folders: tuple[Path, ...],
    /,
    out: Path = Path("report"),
    baselines: bool = False,
    score: str = "return",
    curves: Literal["auto", "training", "evaluation"] = "auto",
    ranges: tuple[str, ...] = (),
    superseded: bool = False,
    lower_is_better: bool = False,
) -> None:
    """Draw learning curves and compare final scores, over seeds and environments. It runs no code from the folders.

    Args:
        folders: run folders, or folders with runs anywhere under them
        out: the folder for the figures and tables; only an earlier report's files in it are replaced
        baselines: add GatherRL's recorded runs on the same environments; all of them if no folder is given
        score: what follows eval_ in result.json, such as success, or a logged metric, such as losses/entropy
        curves: which episodes the curves show; auto is training's, for a score that has them
        ranges: the scores that count as 0 and 1 in an environment, as in CartPole-v1=0:500
        superseded: include a sweep's runs of earlier code or settings
        lower_is_better: for a score such as a loss or a time
    """
    for module in ("scipy", "matplotlib"):
        import_extra(module, "scipy matplotlib", "A report")
    from . import figures, tables
    from .analysis import analyse
    from .evaluations import read_evaluations
    from .tournaments import read_tournaments
    from .transcripts import transcripts_section

    if not folders and not baselines:
        raise RunError("Name a folder of runs, as in: gatherrl report runs")
    found = find_runs(folders, superseded, metric=score)
    records, left_out, notes = found.records, found.left_out, []
    if folders and not records:
        states = f"\n{tables.as_typed(tables.left_out_table(left_out))}" if left_out else ""
        raise RunError(f"There is no finished run under {', '.join(map(str, folders))}.{states}")
    if baselines:
        tasks = set(map(task_of, records))
        ours = [run for run in recorded_runs() if not folders or task_of(run) in tasks]
        records += ours
        notes += [
            "Recorded runs' times are from another machine." if ours else "No recorded run has these environments."
        ]

    logged = any(score in run.curves for run in records) and not any(f"eval_{score}" in run.result for run in records)
    key = score if logged else f"eval_{score}"
    if not any(key in run.result for run in records):
        if any(f"{key}_share" in run.result for run in records):
            raise RunError(f"The score {score!r} is undefined in every episode of these runs' final evaluations.")
        known = {name.removeprefix("eval_") for run in records for name in run.result if name.startswith("eval_")}
        known |= {
            name for run in records[:1] if not run.recorded for row in checked_rows(Path(run.place)) for name in row
        }
        raise RunError(f"No run has the score {score!r}. {suggest(score, known - {'episodes'})}")
    for run in records:
        if run.result.get(f"{key}_share") == 0:
            left_out.append(LeftOut(run.place, "undefined", f"No episode of its final evaluation has {score}."))
        elif not is_number(run.result.get(key)):
            left_out.append(LeftOut(run.place, "no score", f"It has no {key}."))
    groups, repeats = group_runs(scored := [run for run in records if is_number(run.result.get(key))])
    if not groups:
        raise RunError(f"No run's {key} is a finite number.")
    in_training = column_of(score) != score or all(f"charts/{score}" in run.curves for run in scored)
    columns = {"training": f"charts/{column_of(score)}", "evaluation": f"eval/{column_of(score)}"}
    columns["auto"] = columns["training" if in_training else "evaluation"]
    columns = dict.fromkeys(columns, score) if logged else columns
    ends = parse_ranges(ranges, groups, lower_is_better)
    analysis = analyse(groups, key, columns[curves], ends, columns["auto"], lower_is_better)
    notes += [f"A run's score is the last {score} that it logged."] * logged + [
        "Lower scores are better."
    ] * lower_is_better
    analysis.notes += notes
    analysis.evaluations = read_evaluations(list(found.evaluations.values()), groups, score)
    analysis.tournaments, damaged = read_tournaments(list(found.tournaments.values()))
    left_out += analysis.evaluations.left_out + damaged

    text = tables.markdown(analysis, left_out + repeats)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            drawn = figures.save_figures(analysis, made := Path(scratch))
            tables.write_csv_files(analysis, left_out + repeats, made)
            pictures = "".join(f"\n![{name}]({name}.png)\n" for name in drawn)
            (made / "report.md").write_text(
                text + pictures + transcripts_section(groups), encoding="utf-8", errors="backslashreplace"
            )
            publish(made, out)
    except OSError as error:
        raise RunError(f"Cannot write the report in {out}: {error.strerror}. Use another --out.") from None
    print(f"{tables.as_typed(text)}\nThe figures and tables are in {out}.")


def task_of(run: Record) -> str:
    return json.dumps([run.config["args"]["env_id"], environment_traits(run)], sort_keys=True)


def parse_ranges(
    words: Sequence[str], environments: Iterable[str], lower_is_better: bool = False
) -> dict[str, tuple[float, float]]:
    ranges = {}
    for word in words:
        name, _, ends = word.rpartition("=")
        try:
            low, high = map(float, ends.split(":"))
        except ValueError:
            low = high = math.nan
        if not (math.isfinite(low - high) and (low > high if lower_is_better else low < high)):
            first = "higher" if lower_is_better else "lower"
            raise RunError(
                f"--ranges takes words such as CartPole-v1=0:500, with the {first} score first, not {word!r}."
            )
        if name not in environments:
            raise RunError(f"--ranges names {name!r}, which no run has. {suggest(name, environments)}")
        ranges[name] = low, high
    return ranges
