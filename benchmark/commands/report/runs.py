"""Every run under some folders, finished or not, as plain records."""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gpu_buffers.run import RunError
from gpu_buffers.run.logs.metrics import read_rows
from gpu_buffers.run.messages.redaction import redacted
from gpu_buffers.run.store import folder
from gpu_buffers.run.store.history import Event
from gpu_buffers.run.store.settings import without_secrets
from gpu_buffers.run.store.upgrade import history_of, unsafe_defaults

from ..cross_play.ratings import CROSS_PLAY
from ..evaluate.stored_scores import EVALUATIONS
from ..files import whole_rows
from ..sweep.plan import MANIFEST, SEARCH

RECORDED = Path(__file__).parents[2] / "results"
RECORDED_SWEEPS = ("defaults", "teams", "presets")
"""The recorded sweeps that are named after their tasks, and not after a script."""
CURVE_POINTS = 100
NEEDED: dict[str, dict[str, Any]] = {
    folder.CONFIG: {
        **dict.fromkeys(["script", "script_sha256", "args/env_id", "resolved/precision"], str),
        **dict.fromkeys(["env_kwargs", "args/env_kwargs"], dict),
        **dict.fromkeys(["args/seed", "args/total_timesteps"], int | float),
        "simulator_sha256": str | None,
    },
    folder.RESULT: dict.fromkeys(["env_steps", "wall_seconds"], int | float),
    folder.METRICS: dict.fromkeys(["step", "wall_seconds"], int | float),
}


@dataclass
class Record:
    """One finished run."""

    place: str
    config: dict[str, Any]
    result: dict[str, Any]
    curves: dict[str, list[list[float]]]
    """For each column of metrics.jsonl under charts/ or eval/: steps, seconds and values."""
    setting: str = ""
    recorded: bool = False
    history: list[Event] = field(default_factory=list)
    inputs: dict[str, str] = field(default_factory=dict)
    """For the script and the simulator, the version of their modules and data, if another run had other ones."""

    def settings(self) -> dict[str, Any]:
        flags = {name: value for name, value in self.config["args"].items() if name != "env_kwargs"}
        unsafe = unsafe_defaults(self.config)
        return {
            "script": self.config["script"],
            **flags,
            **{f"env_kwargs.{n}": x for n, x in self.config["env_kwargs"].items() if n not in unsafe},
        }


@dataclass(frozen=True)
class LeftOut:
    place: str
    state: str
    reason: str


@dataclass
class Found:
    records: list[Record] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    evaluations: dict[Path, Path] = field(default_factory=dict)
    """The files that `gatherrl eval` stored, by their real paths."""
    tournaments: dict[Path, Path] = field(default_factory=dict)
    """The same for `gatherrl cross-play`."""


def find_runs(roots: Sequence[Path], superseded: bool = False, metric: str = "") -> Found:
    """A sweep's runs come in the order of its file, so that the first script is the first in every figure.

    If runs have logged the column `metric`, it is among their curves, and its last value is in their results.
    """
    found, places, settings, sweeps = Found(), {}, {}, set()
    for root in roots:
        if not root.is_dir():
            raise RunError(f"There is no folder {root}.")
        unreadable: list[OSError] = []
        listing = {Path(place): set(names) for place, _, names in os.walk(root, onerror=unreadable.append)}
        found.left_out += [LeftOut(str(each.filename), "unreadable", f"{each.strerror}.") for each in unreadable]
        for manifest in sorted(place / MANIFEST for place, names in listing.items() if MANIFEST in names):
            try:
                for run in folder.read_json(manifest, ("runs",))["runs"]:
                    path = manifest.parent / run["folder"]
                    places[path.resolve()], settings[path.resolve()] = path, redacted(run["setting"])
                sweeps.add(manifest.parent.resolve())
            except (RunError, OSError, KeyError, TypeError):
                found.left_out.append(LeftOut(str(manifest), "damaged", "Its runs that never started are not listed."))
        searches = {place / SEARCH for place, names in listing.items() if MANIFEST in names}
        for path, names in sorted(listing.items()):
            if searches.intersection(path.parents):  # trials are no evidence: the settings were chosen on them
                continue
            if path.name in (EVALUATIONS, CROSS_PLAY):
                stored = found.evaluations if path.name == EVALUATIONS else found.tournaments
                stored |= {(path / name).resolve(): path / name for name in sorted(names) if name.endswith(".json")}
            if folder.METRICS in names or (folder.CONFIG in names and names & {folder.SCRIPT, folder.RESULT}):
                places.setdefault(path.resolve(), path)

    for real, path in places.items():
        planned = next((settings[each] for each in (real, *real.parents[:2]) if each in settings), None)
        if planned is None and not superseded and sweeps.intersection(real.parents):
            reason = "Its sweep has since been run with other code or settings; --superseded includes it."
            found.left_out.append(LeftOut(str(path), "superseded", reason))
            continue
        try:
            outcome = read_run(path, planned or "", metric)
        except OSError as error:
            outcome = LeftOut(str(path), "damaged", f"{Path(error.filename or path).name}: {error.strerror}.")
        except (RunError, ValueError, LookupError, TypeError) as error:
            outcome = LeftOut(str(path), "damaged", str(error) if isinstance(error, RunError) else repr(error))
        if isinstance(outcome, LeftOut):
            found.left_out.append(outcome)
        elif outcome:
            found.records.append(outcome)
    return found


def read_run(path: Path, setting: str, metric: str = "") -> Record | LeftOut | None:
    """None for a finished population, whose members are runs of their own."""
    config = folder.read_config(path) if (path / folder.METRICS).exists() or (path / folder.CONFIG).exists() else None
    result = folder.read_json(path / folder.RESULT, ("env_steps",)) if (path / folder.RESULT).exists() else None
    if config:
        require_fields(folder.CONFIG, config)
        config = without_secrets(config)
    if config and result and folder.is_final(result, config["args"]):
        if "members" in config:
            missing = [name for name in config["members"] if not (path / name / folder.CONFIG).exists()]
            return LeftOut(str(path), "damaged", f"It lacks {', '.join(missing)}.") if missing else None
        require_fields(folder.RESULT, result)
        if config["args"]["env_id"].startswith("data:") and "eval_return" not in result:
            return LeftOut(str(path), "unscored", "It learned from a log, with no simulator.")
        rows = with_last_evaluation(checked_rows(path), result)
        events = history_of(path, config, [row["step"] for row in rows])
        history = [{name: event[name] for name in ("changed", "was", "step")} for event in events]
        if values := [row[metric] for row in rows if metric in row]:
            result[metric] = values[-1]
        return Record(str(path), config, result, curves_of(rows, metric), setting, history=history)
    if folder.is_live(path):
        return LeftOut(str(path), "running", "It is still running.")
    if (failure := path.parent / f"{path.name}.failed").exists():
        return LeftOut(str(path), "failed", redacted(failure.read_text(encoding="utf-8", errors="replace")))
    if not config:
        return LeftOut(str(path), "not started", "")
    step = rows[-1]["step"] if (rows := whole_rows(path / folder.METRICS)) else 0
    return LeftOut(str(path), "unfinished", f"At step {step:,} of {config['args']['total_timesteps']:,}.")


def require_fields(file: str, content: Any) -> None:
    for name, kind in NEEDED[file].items():
        value = content
        for key in name.split("/"):
            value = value.get(key, ...) if isinstance(value, dict) else ...
        if not isinstance(value, kind):
            raise RunError(f"{file} has no {name}." if value is ... else f"{file} has {value!r} as its {name}.")


def checked_rows(path: Path) -> list[dict[str, Any]]:
    try:
        rows = read_rows(path / folder.METRICS)
    except ValueError:
        raise RunError(f"{folder.METRICS} has a line that is no JSON.") from None
    for row in rows:
        require_fields(folder.METRICS, row)
    if not rows:
        raise RunError(f"{folder.METRICS} is empty.")
    return rows


def with_last_evaluation(rows: list[dict[str, Any]], result: Mapping[str, Any]) -> list[dict[str, Any]]:
    """It is in the metrics only if one was due at the last step."""
    scores = {name.removeprefix("eval_"): value for name, value in result.items() if name.startswith("eval_")}
    rows[-1] |= {f"eval/{column_of(name)}": value for name, value in scores.items() if name != "episodes"}
    return rows


def column_of(score: str) -> str:
    """Its name in metrics.jsonl, after charts/ or eval/."""
    return f"episodic_{score}" if score.partition("/")[0] in ("return", "length") else score


def curves_of(rows: Iterable[Mapping[str, float]], metric: str = "") -> dict[str, list[list[float]]]:
    points: dict[str, list[tuple[float, float, float]]] = {}
    for row in rows:
        for name, value in row.items():
            is_curve = name == metric or (name.startswith(("charts/", "eval/")) and name != "charts/SPS")
            if is_curve and is_number(value):
                points.setdefault(name, []).append((row["step"], row["wall_seconds"], value))
    return {name: thin(np.array(each).T, CURVE_POINTS) for name, each in points.items()}


def thin(curve: Any, most: int) -> list[list[float]]:
    """The means of at most `most` stretches of neighbouring points."""
    parts = np.array_split(np.asarray(curve, float), min(most, len(curve[0])), axis=1)
    return np.stack([part.mean(1) for part in parts], axis=1).tolist()


def recorded_runs(results: Path = RECORDED) -> list[Record]:
    """The runs behind the docs, which ship with the package."""
    records = []
    for path in (results / f"{name}.json" for name in RECORDED_SWEEPS):
        for run in json.loads(path.read_text(encoding="utf-8")):
            place = f"{path.name}, {run['setting']}, seed {run['config']['args']['seed']}"
            records.append(Record(place, run["config"], run["result"], run["curves"], run["setting"], recorded=True))
    return records


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
