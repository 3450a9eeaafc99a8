"""What a minute on one core gives: `ppo_gpu` with no flag, beside Stable-Baselines3's PPO with the Zoo's settings.

The tasks are all those for one agent that the defaults were not tuned on, in Gymnasium's own simulators. The clock
starts with the process, and our cache is empty. Our minute includes the last evaluation, and theirs does not.
The peer's own environment imports this file, so it imports libraries only where it needs them.
Needs: pip install "gymnasium[mujoco,box2d]" matplotlib
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import distribution, version
from pathlib import Path
from typing import Any

TASKS = ("Acrobot-v1", "MountainCar-v0", "LunarLanderContinuous-v3", "HalfCheetah-v4", "Walker2d-v4", "Swimmer-v4")
SECONDS, EPISODES, SEEDS, POINTS = 60, 20, (2, 3, 4), 30
OURS, THEIRS = "GatherRL, no flag", "Stable-Baselines3, tuned for each task"
RESULTS = Path(__file__).parents[1] / "results" / "beside_zoo.json"
Result = dict[str, Any]
"""`curve` has pairs of seconds and training returns. `score` is of the likeliest actions, after `steps`."""


def ours(task: str, seed: int, folder: Path) -> Result:
    from gpu_buffers.run.logs.metrics import read_rows

    flags = f"--env-id gym:{task} --seed {seed} --max-minutes {SECONDS / 60} --run-dir run --no-progress"
    cold = os.environ | {"XDG_CACHE_HOME": str(folder)}
    subprocess.run([sys.executable, "-m", "gpu_algos.ppo_gpu", *flags.split()], cwd=folder, env=cold, check=True)
    rows, result = read_rows(folder / "run/metrics.jsonl"), json.loads((folder / "run/result.json").read_bytes())
    curve = [(row["wall_seconds"], row["charts/episodic_return"]) for row in rows if "charts/episodic_return" in row]
    return {"curve": curve, "score": result["eval_return"], "steps": result["env_steps"], "end": result["wall_seconds"]}


def theirs(task: str, seed: int, began: float) -> Result:
    import yaml
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize
    from torch import nn

    tuned = yaml.safe_load(distribution("rl_zoo3").locate_file("rl_zoo3/hyperparams/ppo.yml").read_text())[task]
    envs, held_out = make_vec_env(task, tuned.pop("n_envs", 1), seed), make_vec_env(task, 1, 2**30)
    if tuned.pop("normalize", False):
        envs, held_out = VecNormalize(envs, gamma=tuned.get("gamma", 0.99)), VecNormalize(held_out, training=False)
        held_out.obs_rms = envs.obs_rms
    layers = eval(tuned.pop("policy_kwargs", "{}"), {"nn": nn})  # as the Zoo reads it
    steps, curve = tuned.pop("n_timesteps"), list[tuple[float, float]]()
    model = PPO(env=envs, seed=seed, policy_kwargs=layers | {"optimizer_kwargs": {"fused": True, "eps": 1e-5}}, **tuned)

    def goes_on(variables: dict[str, Any], _: Any) -> bool:
        curve.extend((time.time() - began, info["episode"]["r"]) for info in variables["infos"] if "episode" in info)
        return time.time() - began < SECONDS

    model.learn(int(steps), goes_on)
    end, score = time.time() - began, float(evaluate_policy(model, held_out, EPISODES)[0])
    return {"curve": curve, "score": score, "steps": model.num_timesteps, "end": end}


def thinned(result: Result) -> Result:
    """The mean of each stretch of time in which an episode ended."""
    stretches: dict[int, list[Any]] = {}
    for point in result["curve"]:
        stretches.setdefault(int(point[0] * POINTS / SECONDS), []).append(point)
    curve = [[round(sum(x) / len(x), 1) for x in zip(*points, strict=True)] for points in stretches.values()]
    return result | {"curve": curve, "score": round(result["score"], 1), "end": round(result["end"], 1)}


def measure(task: str, cache: Path) -> dict[str, Any]:
    from ..speed import machine, peers

    simulators = [f"{name}=={version(name)}" for name in ("gymnasium", "mujoco", "box2d", "imageio", "pygame-ce")]
    zoo = peers.Peer("zoo", (*peers.SB3.requirements, *simulators, "pyyaml"), True, ("rl_zoo3==2.9.2",))
    python, runs = peers.install(zoo, cache), {OURS: list[Result](), THEIRS: list[Result]()}
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    os.environ["OMP_NUM_THREADS"] = "1"
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as folder:
            runs[OURS].append(thinned(ours(task, seed, Path(folder))))
        command = [str(python), "-P", __file__, task, "--their-seed", str(seed), "--began", str(time.time())]
        runs[THEIRS].append(thinned(json.loads(subprocess.check_output(command, text=True).splitlines()[-1])))
    return {"machine": f"{machine.describe('cpu')}, 1 thread; {time.strftime('%Y-%m-%d')}", "runs": runs}


def draw(record: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 4.8), layout="constrained")
    for axes, task in zip(figure.subplots(2, 3, sharex=True).flat, TASKS, strict=True):
        for (name, runs), colour in zip(record[task]["runs"].items(), ("#0072B2", "#E69F00"), strict=True):
            for run in runs:
                axes.plot(*zip(*run["curve"], strict=True), color=colour, linewidth=1.2, label=name)
                axes.plot(run["end"], run["score"], "o", color=colour, markersize=4)
        axes.set_title(task, loc="left", fontsize=10)
        axes.set_xlim(0, SECONDS + 4)
        axes.spines[["top", "right"]].set_visible(False)
    lines = {name: line for line, name in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=2, frameon=False)
    figure.supxlabel("Seconds from the start of the process, on one CPU core", fontsize=10)
    figure.supylabel("Training return; a dot is the final policy", fontsize=10)
    figure.savefig(path, dpi=110)


def table_of(record: dict[str, Any]) -> str:
    from ..commands.report.tables import table

    def cell(runs: list[Result]) -> str:
        return ", ".join(f"{run['score']:.0f}" for run in runs) + f" ({max(run['end'] for run in runs):.0f} s)"

    rows = [[task, *map(cell, record[task]["runs"].values())] for task in TASKS]
    machines = " ".join(dict.fromkeys(f"{record[task]['machine']}." for task in TASKS))
    return f"{table(['Final return of each seed (longest run)', OURS, THEIRS], rows)}\n\n{machines}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS, help="to measure again; by default all")
    parser.add_argument("--draw-only", action="store_true", help="rewrite the figure and the table from the record")
    parser.add_argument("--record", type=Path, default=RESULTS)
    parser.add_argument("--peer-cache", type=Path, default=Path("~/.cache/gatherrl/peers"))
    parser.add_argument("--their-seed", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--began", type=float, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.their_seed:
        return print(json.dumps(theirs(given.tasks[0], given.their_seed, given.began), default=float))
    from ..speed import docs

    for task in () if given.draw_only else given.tasks:
        measured = {task: measure(task, given.peer_cache.expanduser().resolve())}
        given.record.write_text(json.dumps(docs.read_record(given.record) | measured) + "\n", encoding="utf-8")
    if (record := docs.read_record(given.record)).keys() >= set(TASKS):
        draw(record, Path("docs/beside-zoo.png"))
        docs.update_page(Path("docs/results.md"), "zoo", table_of(record))


if __name__ == "__main__":
    main()
