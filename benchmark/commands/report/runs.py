"""Every run under some folders, finished or not, as plain records."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gpu_buffers.run import RunError, folder
from gpu_buffers.run.metrics import read_rows

from ..sweep.plan import MANIFEST

RECORDED = Path(__file__).parents[2] / "results"
CURVE_POINTS = 100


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


@dataclass(frozen=True)
class LeftOut:
    place: str
    state: str
    reason: str


@dataclass
class Found:
    records: list[Record] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)


def find_runs(roots: Sequence[Path], superseded: bool = False) -> Found:
    """A sweep's runs come in the order of its file, so that the first script is the first in every figure."""
    found, places, settings, sweeps = Found(), {}, {}, set()
    for root in roots:
        if not root.is_dir():
            raise RunError(f"There is no folder {root}.")
        for manifest in sorted(root.rglob(MANIFEST)):
            try:
                for run in folder.read_json(manifest, ("runs",))["runs"]:
                    path = manifest.parent / run["folder"]
                    places[path.resolve()], settings[path.resolve()] = path, run["setting"]
                sweeps.add(manifest.parent.resolve())
            except (RunError, KeyError, TypeError):
                found.left_out.append(LeftOut(str(manifest), "damaged", "Its runs that never started are not listed."))
        files = (file for name in (folder.CONFIG, folder.METRICS) for file in root.rglob(name))
        for path in sorted({file.parent for file in files}):
            if (path / folder.SCRIPT).exists() or (path / folder.METRICS).exists() or (path / folder.RESULT).exists():
                places.setdefault(path.resolve(), path)

    for real, path in places.items():
        planned = next((settings[each] for each in (real, *real.parents[:2]) if each in settings), None)
        if planned is None and not superseded and sweeps.intersection(real.parents):
            reason = "Its sweep has since been run with other code or settings; --superseded includes it."
            found.left_out.append(LeftOut(str(path), "superseded", reason))
            continue
        try:
            outcome = read_run(path, planned or "")
        except (RunError, OSError, ValueError, LookupError, TypeError) as error:
            outcome = LeftOut(str(path), "damaged", str(error) if isinstance(error, RunError) else repr(error))
        if isinstance(outcome, LeftOut):
            found.left_out.append(outcome)
        elif outcome:
            found.records.append(outcome)
    return found


def read_run(path: Path, setting: str) -> Record | LeftOut | None:
    """None for a finished population, whose members are runs of their own."""
    config = folder.read_config(path) if (path / folder.METRICS).exists() or (path / folder.CONFIG).exists() else None
    result = folder.read_json(path / folder.RESULT, ("env_steps",)) if (path / folder.RESULT).exists() else None
    if config and result and result["env_steps"] >= config["args"]["total_timesteps"]:
        if "members" in config:
            missing = [name for name in config["members"] if not (path / name / folder.CONFIG).exists()]
            return LeftOut(str(path), "damaged", f"It lacks {', '.join(missing)}.") if missing else None
        rows = with_last_evaluation(read_rows(path / folder.METRICS), result)
        return Record(str(path), config, result, curves_of(rows), setting)
    if (failure := path.parent / f"{path.name}.failed").exists():
        return LeftOut(str(path), "failed", failure.read_text(encoding="utf-8"))
    if not config:
        return LeftOut(str(path), "not started", "")
    whole_lines = (path / folder.METRICS).read_bytes().split(b"\n")[:-1] if (path / folder.METRICS).exists() else []
    step = json.loads(whole_lines[-1])["step"] if whole_lines else 0
    return LeftOut(str(path), "unfinished", f"At step {step:,} of {config['args']['total_timesteps']:,}.")


def with_last_evaluation(rows: list[dict[str, Any]], result: Mapping[str, Any]) -> list[dict[str, Any]]:
    """It is in the metrics only if one was due at the last step."""
    scores = {name.removeprefix("eval_"): value for name, value in result.items() if name.startswith("eval_")}
    rows[-1] |= {f"eval/{column_of(name)}": value for name, value in scores.items() if name != "episodes"}
    return rows


def column_of(score: str) -> str:
    """Its name in metrics.jsonl, after charts/ or eval/."""
    return f"episodic_{score}" if score.partition("/")[0] in ("return", "length") else score


def curves_of(rows: Iterable[Mapping[str, float]]) -> dict[str, list[list[float]]]:
    points: dict[str, list[tuple[float, float, float]]] = {}
    for row in rows:
        for name, value in row.items():
            if name.startswith(("charts/", "eval/")) and name != "charts/SPS":
                points.setdefault(name, []).append((row["step"], row["wall_seconds"], value))
    return {name: thin(np.array(each).T, CURVE_POINTS) for name, each in points.items()}


def thin(curve: Any, most: int) -> list[list[float]]:
    """The means of at most `most` stretches of neighbouring points."""
    parts = np.array_split(np.asarray(curve, float), min(most, len(curve[0])), axis=1)
    return np.stack([part.mean(1) for part in parts], axis=1).tolist()


def recorded_runs(results: Path = RECORDED) -> list[Record]:
    """The runs behind the docs, which ship with the package."""
    records = []
    for path in sorted(results.glob("*_gpu.json")):
        for run in json.loads(path.read_text(encoding="utf-8")):
            place = f"{path.name}, {run['setting']}, seed {run['config']['args']['seed']}"
            records.append(Record(place, run["config"], run["result"], run["curves"], run["setting"], recorded=True))
    return records


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
