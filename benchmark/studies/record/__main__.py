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
from ...commands.trained import is_language_run, language_policy, load_program
from . import baselines, pages

SWEEPS = RECORDED.with_name("sweeps")
POINTS = 40
KEPT = ("script", "args", "env_kwargs", "script_sha256", "simulator_sha256", "resolved", "member")
ORIGINALS = {
    **{name: f"gym:{name}" for name in ("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Pendulum-v1")},
    "gpu_benchmark.studies.slow_cartpole:SlowCartPole": "gym:CartPole-v1",
    **{f"envpool:{name}": f"gym:{name}" for name in ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")},
    **{f"simple_{name}": f"pettingzoo:mpe2.simple_{name}_v4" for name in ("spread", "tag", "speaker_listener")},
    "simple_reference": "pettingzoo:mpe2.simple_reference_v3",
    "simple_adversary": "pettingzoo:mpe2.simple_adversary_v3",
}
# mpe2 slows with the square of the agents.
SPREAD_EPISODES = {3: 500, 6: 100, 12: 50, 24: 20, 48: 10}


def further_scores(run: Record) -> dict[str, Any]:
    """The exported policy in the original simulator, and beside scripted or random agents."""
    args, kwargs = run.config["args"], run.config["env_kwargs"]
    if is_language_run(run.config):
        return {"base_success": base_success(run)} if args["seed"] == 1 and not args["max_staleness"] else {}
    policy = load_program(Path(run.place)).module()
    scores = baselines.against_baselines(policy, args["env_id"], kwargs, args["seed"], args["eval_episodes"])
    if args["env_id"].endswith(":SlowCartPole"):
        steps, _, returns = run.curves["charts/episodic_return"]
        reached = (steps[row] for row in range(3, len(steps)) if sum(returns[row - 3 : row + 1]) >= 4 * 475)
        scores["steps_to_475"] = next(reached, None)
    if args["env_id"] == "foraging":
        scores["food_in_original"] = food_in_lbforaging(policy, kwargs, 500)
    if (original := ORIGINALS.get(args["env_id"])) and not kwargs.get("pixels"):
        episodes = (
            SPREAD_EPISODES[kwargs["N"]] if args["env_id"] == "simple_spread" else min(100, args["eval_episodes"])
        )
        there = gpu_envs.evaluate(policy, original, episodes, "cpu", carried_kwargs(run.config, original))
        scores["return_in_original"] = there.summary()["episodic_return"]
    return scores


def base_success(run: Record) -> float:
    """Of the model before training, on the episodes of the run's own evaluation."""
    args, policy = run.config["args"], language_policy(run.place, False, "base")
    return gpu_envs.evaluate_text(policy, args["env_id"], args["eval_episodes"], args["env_kwargs"]).summary()[
        "success"
    ]


def food_in_lbforaging(policy: Any, kwargs: dict[str, Any], episodes: int) -> float:
    """The return summed over agents, under the version's own food levels."""
    own, side = {name: value for name, value in kwargs.items() if name != "version"}, kwargs["field_size"]
    own |= {"field_size": (side, side), "sight": kwargs["sight"] or side}
    first = "gpu_benchmark.studies.foraging:FirstVersion"
    original = first if kwargs["version"] == 1 else "lbforaging.foraging:ForagingEnv"
    return gpu_envs.evaluate(policy, original, episodes, "cpu", own).returns.sum(1).mean().item()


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
        "result": rounded(run.result),
        "further": rounded(further_scores(run)),
        "curves": rounded({name: thin(curve, POINTS) for name, curve in run.curves.items() if "length" not in name}),
    }


def main(
    scripts: tuple[str, ...] = (),
    /,
    runs: Path = Path("runs"),
    train: bool = True,
    results: Path = RECORDED,
    page: Path = Path("docs/results.md"),
) -> None:
    """From a checkout, with the test extra and gymnasium[mujoco].

    Args:
        scripts: the names of the sweep files to record anew; with none, only the docs are regenerated
        runs: holds a folder for each script's sweep
        train: finish each sweep first; without it, its runs must be finished already
        results: the folder of the recorded results
        page: its tables are rewritten, with those of the pages beside and below it; the figures go beside it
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
    pages.draw(results, page.parent)


if __name__ == "__main__":
    with refusals_as_messages():
        tyro.cli(main)
