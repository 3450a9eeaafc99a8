"""Run the shipped sweeps, keep their scores and thinned curves, and regenerate the docs from those."""

import json
import shlex
import time
from pathlib import Path
from typing import Any

import tyro

import gpu_envs
from gpu_buffers.run.startup.process import refusals_as_messages

from ...commands.evaluate.command import carried_kwargs
from ...commands.report.runs import RECORDED, Record, find_runs, thin
from ...commands.sweep.command import sweep
from ...commands.sweep.plan import make_plan
from ...commands.trained import load_program
from . import pages
from .epidemic_rules import best_rules
from .scripted import nearest_landmark_return

SWEEPS = RECORDED.with_name("sweeps")
POINTS, CURVES = 40, ("episodic_return", "success")
KEPT = ("script", "args", "env_kwargs", "script_sha256", "simulator_sha256", "resolved", "by_task", "roles")
ORIGINALS = {
    **{name: f"gym:{name}" for name in ("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Pendulum-v1")},
    "simple_spread": "pettingzoo:mpe2.simple_spread_v4",
}
# mpe2 slows with the square of the agents.
SPREAD_EPISODES = {3: 100, 12: 20, 48: 5}


def further_scores(run: Record) -> dict[str, float]:
    """The exported policy's return in the original simulator, and that of a scripted controller."""
    args, kwargs, scores = run.config["args"], run.config["env_kwargs"], {}
    if original := ORIGINALS.get(env_id := args["env_id"]):
        policy, episodes = load_program(Path(run.place)).module(), SPREAD_EPISODES.get(kwargs.get("N"), 100)
        there = gpu_envs.evaluate(policy, original, episodes, "cpu", carried_kwargs(run.config, original))
        scores["return_in_original"] = there.summary()["episodic_return"]
    if env_id == "simple_spread":
        scores["scripted"] = nearest_landmark_return(kwargs, args["eval_episodes"])
    if env_id == "epidemic_economy":
        scores["scripted"] = max(score for score, _ in best_rules(kwargs, args["eval_episodes"]).values())
    return scores


def rounded(value: Any) -> Any:
    return json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.6g}"))


def entry(run: Record, flags: tuple[str, ...]) -> dict[str, Any]:
    hardware, day = run.config["hardware"], time.gmtime(Path(run.place, "result.json").stat().st_mtime)
    threads = f"{hardware['threads']} thread{'s' * (hardware['threads'] > 1)}"
    machine = [f"{hardware['gpu'] or hardware['cpu']}, {threads}", f"torch {run.config['versions']['torch']}"]
    config = run.config | {"args": run.config["args"] | {"run_dir": None}}
    return {
        "setting": run.setting,
        "flags": shlex.join(flag for flag in flags if flag != "--progress=False"),
        "version": run.config["versions"]["gatherrl"],
        "machine": "; ".join([*machine, time.strftime("%Y-%m-%d", day)]),
        "config": {name: config[name] for name in KEPT if name in config},
        "result": rounded({name: x for name, x in run.result.items() if name != "next_step"}),  # it has a path
        "further": rounded(further_scores(run)),
        "curves": rounded({name: thin(curve, POINTS) for name, curve in run.curves.items() if name.endswith(CURVES)}),
    }


def main(
    scripts: tuple[str, ...] = (),
    /,
    runs: Path = Path("runs"),
    train: bool = True,
    results: Path = RECORDED,
    page: Path = Path("docs/results.md"),
) -> None:
    """From a checkout, with the test extra.

    Args:
        scripts: the names of the sweep files to record anew; with none, only the docs are regenerated
        runs: holds a folder for each script's sweep
        train: finish each sweep first; without it, its runs must be finished already
        results: the folder of the recorded results
        page: its tables are rewritten, with those of the pages beside and below it
    """
    for script in scripts:
        file = SWEEPS / f"{script}.toml"
        if train:
            sweep(file, out=runs / script, threads=1)
        jobs = make_plan(file, runs / script).jobs
        if waiting := [job.title for job in jobs if not job.finished]:
            raise SystemExit(f"{len(waiting)} runs of {file} are not finished, among them {waiting[0]}.")
        entries = []
        for job in jobs:
            for run in find_runs([job.folder]).records:
                run.setting = job.setting
                entries.append(json.dumps(entry(run, job.flags), separators=(",", ":")))
        (results / f"{script}.json").write_text("[\n" + ",\n".join(entries) + "\n]\n", encoding="utf-8")
    for each in (page, *page.parent.rglob("*.md")):
        if (new := pages.with_tables(old := each.read_text(encoding="utf-8"), results)) != old:
            each.write_text(new, encoding="utf-8")


if __name__ == "__main__":
    with refusals_as_messages():
        tyro.cli(main)
