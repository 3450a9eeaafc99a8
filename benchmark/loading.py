"""Runs as tables, and their policies, for a notebook."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpu_buffers.run.logs.metrics import read_rows
from gpu_buffers.run.store import folder
from gpu_buffers.run.store.checkpoint import load_checkpoint
from gpu_buffers.run.store.kept_policies import find_checkpoint
from gpu_buffers.run.store.upgrade import stored_env_kwargs
from gpu_envs.interface.reading import Reading

from .commands.hub import local_run
from .commands.report.groups import group_runs
from .commands.report.runs import find_runs
from .commands.trained import is_language_run, language_policy, load_program
from .loaded_policy import LoadedPolicy

Table = list[dict[str, Any]]


@dataclass(frozen=True)
class Tables:
    """Each is a list of rows, as `pandas.DataFrame` takes it, and has the column `run`."""

    runs: Table
    """Every run's `state`, and the `reason` for one that a report leaves out, or else its labels and result.json."""
    settings: Table
    """The finished runs' flags, and their environments' arguments as `env_kwargs.NAME`."""
    curves: Table
    """Every row of their metrics.jsonl."""


def load_runs(*folders: str | os.PathLike[str], superseded: bool = False) -> Tables:
    """The runs under these folders, grouped as in `gatherrl report`. None of their code is run."""
    found, tables = find_runs(list(map(Path, folders)), superseded), Tables([], [], [])
    groups, repeats = group_runs(found.records)
    for environment, methods in groups.items():
        for method, run in ((method, run) for method, runs in methods.items() for run in runs):
            labels = {
                "run": run.place,
                "environment": environment,
                "method": method,
                "seed": run.config["args"]["seed"],
            }
            tables.runs.append({**labels, "state": "finished", **run.result})
            tables.settings.append({**labels, **run.settings()})
            tables.curves.extend({**labels, **row} for row in read_rows(Path(run.place, folder.METRICS)))
    tables.runs.extend({"run": x.place, "state": x.state, "reason": x.reason} for x in found.left_out + repeats)
    return tables


def load_policy(run: str | os.PathLike[str], checkpoint: str | int = "last", trust: bool = False) -> Any:
    """A run's policy as it is exported, on the CPU. `checkpoint` is `last`, `best` or a step.

    It takes one observation or a batch, as NumPy or torch, in the simulator's own form, and returns what `step` takes.
    A recurrent one keeps its memory until `reset()`. Someone else's run needs `trust`, since its code is run.
    """
    path = local_run(os.fspath(run), trust, str(checkpoint), simulator=False)
    folder.require_one_policy(path, config := folder.read_config(path))
    if is_language_run(config):
        return language_policy(os.fspath(run), trust, str(checkpoint))

    def interface() -> dict[str, Any]:
        file = find_checkpoint(path, str(checkpoint))
        return load_checkpoint(file)["interface"] if file.exists() else {}

    program = load_program(path, checkpoint=str(checkpoint)).module()
    return LoadedPolicy(program, interface, Reading.of(stored_env_kwargs(config)))
