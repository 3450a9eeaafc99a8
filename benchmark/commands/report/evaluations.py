"""What `gatherrl eval` has stored. Policies on the same episodes are methods on one task, however they trained."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gpu_buffers.run import RunError
from gpu_buffers.run.messages.redaction import redacted
from gpu_buffers.run.sources.inputs import disagreements, files_of, versions_among
from gpu_buffers.run.store import folder
from gpu_buffers.run.store.upgrade import unsafe_defaults
from gpu_envs.interface.reading import READING_OPTIONS

from ..evaluate.stored_scores import TASK
from . import statistics
from .groups import Groups, defaults_of, describe, environment_traits, grouped, telling_apart
from .runs import LeftOut, column_of, is_number
from .statistics import Estimate, estimate


@dataclass
class Evaluations:
    cells: dict[tuple[str, str, str], Estimate] = field(default_factory=dict)
    """By environment id, task and method."""
    seeds: dict[tuple[str, str, str], int] = field(default_factory=dict)
    cut: set[tuple[str, str, str]] = field(default_factory=set)
    order: dict[str, int] = field(default_factory=dict)
    """Of the trained methods, as in the other figures, so that each keeps its colour."""
    controllers: set[str] = field(default_factory=set)
    baselines: dict[str, dict[str, float]] = field(default_factory=dict)
    """Controllers' scores in the environments of training."""
    left_out: list[LeftOut] = field(default_factory=list)

    def labels(self, axis: int, env_id: str | None = None) -> list[str]:
        """0 for environment ids, 1 for tasks, 2 for methods, of which controllers come last."""
        found = dict.fromkeys(key[axis] for key in self.cells if env_id in (None, key[0]))
        return sorted(found, key=lambda label: self.order.get(label, np.inf) if axis == 2 else 0)


def traits_of(record: dict[str, Any]) -> dict[str, Any]:
    return {
        **defaults_of(record["env_id"]),
        **record["env_kwargs"],
        "simulator": (record["simulator_sha256"] or "")[:8],
        "reads": record.get("reads", ""),
    }


def task_of(record: dict[str, Any]) -> dict[str, Any]:
    return traits_of(record) | {"episodes": record["episodes"], "eval_seed": record["seed"]}


def read_evaluations(files: Sequence[Path], groups: Groups, score: str) -> Evaluations:
    found, records = Evaluations(), []
    runs = {
        Path(run.place).resolve(): (environment, method, run)
        for environment, methods in groups.items()
        for method, each in methods.items()
        for run in each
    }
    for file in files:
        try:
            record = folder.read_json(file, (*TASK, "scores"))
            record |= redacted({name: record[name] for name in ("env_id", "env_kwargs")})
            value, _ = record["scores"].get(column_of(score)), task_of(record)
            if "controller" in record:
                record["who"] = {"name": str(record["controller"]), "version": (record["controller_sha256"] or "")[:8]}
            elif owner := runs.get(file.parents[1].resolve()):
                environment, method, run = owner
                unsafe = unsafe_defaults(run.config).items()
                record["env_kwargs"] = {n: x for n, x in record["env_kwargs"].items() if (n, x) not in unsafe}
                record["who"] = {"name": method, "trained_on": environment, "checkpoint": record["checkpoint"]}
                if (record["run_id"], record["env_steps"]) != (run.config["run_id"], run.result["env_steps"]):
                    found.left_out.append(
                        LeftOut(str(file), "stale", "Its run has trained on since: evaluate it again.")
                    )
                    continue
            else:  # its run is left out, and listed
                continue
        except (RunError, OSError, KeyError, TypeError, AttributeError) as error:
            found.left_out.append(
                LeftOut(str(file), "damaged", str(error) if isinstance(error, RunError) else repr(error))
            )
            continue
        if is_number(value):
            records.append(record | {"value": value})
        elif "/" not in score or score.startswith("return/"):
            found.left_out.append(LeftOut(str(file), "no score", f"It has no {score}."))
    for same_task in grouped(records, lambda record: [record["env_id"], task_of(record)]).values():
        for record, version in zip(same_task, versions_among(list(map(files_of, same_task))), strict=True):
            record["reads"] = version
    for same_id in grouped(records, lambda record: record["env_id"]).values():
        add_environment(found, same_id, groups)
    return found


def in_order(value: Any) -> tuple[float, str]:
    return (value, "") if is_number(value) else (np.inf, json.dumps(value))


def add_environment(found: Evaluations, records: list[dict[str, Any]], groups: Groups) -> None:
    env_id, differing = records[0]["env_id"], telling_apart(list(map(task_of, records)))
    trained_on = {record["who"].get("trained_on") for record in records} - {None}
    versions = {
        name: len({record["who"].get("version") for record in each})
        for name, each in grouped(records, lambda x: x["who"]["name"]).items()
    }
    values: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for record in sorted(records, key=lambda record: [in_order(task_of(record).get(name)) for name in differing]):
        who, label = record["who"], record["who"]["name"]
        if "controller" in record:
            label += f" version={who['version']}" * (versions[json.dumps(label)] > 1)
            found.controllers.add(label)
            for environment, methods in groups.items():
                run = next(iter(methods.values()))[0]
                traits = {
                    name: x
                    for name, x in environment_traits(run).items()
                    if name not in (*READING_OPTIONS, "eval_opponent")
                }
                played = {name: x for name, x in traits_of(record).items() if name not in unsafe_defaults(run.config)}
                is_same = (run.config["args"]["env_id"], traits | {"reads": ""}) == (env_id, played | {"reads": ""})
                if is_same and not disagreements(files_of(run.config), files_of(record)):
                    found.baselines.setdefault(environment, {})[label] = record["value"]
        else:
            label += f", trained on {who['trained_on']}" * (
                len(trained_on) > 1 or not who["trained_on"].startswith(env_id)
            )
            label += f", checkpoint {who['checkpoint']}" * (who["checkpoint"] != "last")
            found.order[label] = [method for methods in groups.values() for method in methods].index(who["name"])
        key = env_id, " ".join(describe(task_of(record), differing)), label
        # A controller has no seeds, wherever else its score was stored.
        values[key] = [record["value"]] if "controller" in record else [*values[key], record["value"]]
        found.cut |= {key} if record["scores"].get("cut_episodes") else set()
    for key, each in values.items():
        found.cells[key], found.seeds[key] = estimate(statistics.mean, [np.array(each, float)]), len(each)
