"""PPO's return on CartPole against wall time, beside rejax and Stable-Baselines3, each alone on one core.

All have the settings of the `ppo` speed suite at 4 environments × 128 steps, and a constant learning rate.
The peers' own environments import this file, so it imports libraries only where it needs them.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from ..speed.workers import ppo

NUM_ENVS, NUM_STEPS, INTERVAL, POINTS, EPISODES, SEEDS = 4, 128, 4096, 15, 20, (1, 2, 3)
RESULTS = Path(__file__).parents[1] / "results" / "beside_peers.json"
Curve = Iterator[tuple[float, float]]
"""After each interval, the seconds of training that it took, and the return with the likeliest actions."""


def ours(seed: int) -> Curve:
    from gpu_algos import ppo_gpu
    from gpu_buffers.run import parse_args
    from gpu_buffers.run.logs.metrics import read_rows
    from gpu_buffers.run.startup.process import tune_process

    tune_process()
    flags = f"{ppo.script_flags(NUM_ENVS, NUM_STEPS)} --no-anneal-lr --seed {seed} --device cpu --no-progress"
    flags += f" --total-timesteps {INTERVAL * POINTS} --log-interval {INTERVAL} --eval-interval {INTERVAL}"
    with tempfile.TemporaryDirectory() as folder:
        words = [*flags.split(), f"--eval-episodes={EPISODES}", f"--run-dir={folder}"]
        ppo_gpu.main(parse_args(ppo_gpu.Args, ppo_gpu.PRESETS, words))
        rows = read_rows(Path(folder, "metrics.jsonl"))
    clock = pairwise([0, *(row["step"] / row["charts/SPS"] for row in rows)])
    return ((end - start, row["eval/episodic_return"]) for (start, end), row in zip(clock, rows, strict=True))


def rejax(seed: int) -> Curve:
    import jax
    from rejax.evaluate import evaluate

    algorithm, rollouts = ppo.rejax_ppo(NUM_ENVS, NUM_STEPS), INTERVAL // (NUM_ENVS * NUM_STEPS)
    advance = jax.jit(lambda state: jax.lax.fori_loop(0, rollouts, lambda _, s: algorithm.train_iteration(s), state))

    @jax.jit
    def score(state: Any) -> Any:
        def act(obs: Any, key: Any) -> Any:
            return algorithm.actor.apply(state.actor_ts.params, obs[None], method="_action_dist").mode()[0]

        return evaluate(act, jax.random.PRNGKey(0), algorithm.env, algorithm.env_params, EPISODES, 500)[1].mean()

    state = algorithm.init_state(jax.random.PRNGKey(seed))
    jax.block_until_ready(advance(advance(state)))  # compiles, twice if the first call changes a dtype
    for _ in range(POINTS):
        began = time.perf_counter()
        state = jax.block_until_ready(advance(state))
        yield time.perf_counter() - began, float(score(state))


def stable_baselines3(seed: int) -> Curve:
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    model, held_out = ppo.stable_baselines3_ppo(NUM_ENVS, NUM_STEPS, seed), make_vec_env("CartPole-v1", EPISODES, 0)
    for _ in range(POINTS):
        began = time.perf_counter()
        model.learn(INTERVAL, reset_num_timesteps=False)
        yield time.perf_counter() - began, float(evaluate_policy(model, held_out, EPISODES)[0])


SIDES = {"GatherRL": ours, "rejax (JAX)": rejax, "Stable-Baselines3": stable_baselines3}


def measure(cache: Path) -> dict[str, Any]:
    from ..speed import machine, peers

    pythons = [sys.executable, *(peers.install(peer, cache) for peer in (peers.REJAX, peers.SB3))]
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    curves: dict[str, list[Any]] = {name: [] for name in SIDES}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "gpu_benchmark").symlink_to(Path(__file__).parents[1])
        for seed in SEEDS:
            for name, python in zip(SIDES, pythons, strict=True):
                command = [str(python), "-m", "gpu_benchmark.studies.beside_peers", "--side", name, f"--seed={seed}"]
                variables = os.environ | {"OMP_NUM_THREADS": "1"}
                printed = subprocess.check_output(command, cwd=folder, env=variables, text=True)
                curves[name].append(json.loads(printed.splitlines()[-1]))
    return {"machine": f"{machine.describe('cpu')}, 1 thread; {time.strftime('%Y-%m-%d')}", "curves": curves}


def draw(curves: dict[str, Any], path: Path) -> None:
    import numpy as np
    from matplotlib.figure import Figure

    figure = Figure((7.2, 3.0), layout="constrained")
    axes = figure.subplots()
    for (name, seeds), colour in zip(curves.items(), ("#0072B2", "#E69F00", "#009E73"), strict=True):
        seconds, returns = np.moveaxis(seeds, 2, 0)
        clock = seconds.cumsum(1).mean(0)
        axes.plot(clock, returns.mean(0), color=colour, label=name)
        axes.fill_between(clock, returns.min(0), returns.max(0), color=colour, alpha=0.15, linewidth=0)
    axes.set(xscale="log", xlabel="Seconds of training on one CPU core, start-up apart", ylabel="Return", ylim=(0, 520))
    axes.set_title(f"PPO on CartPole: the same {INTERVAL * POINTS:,} steps and settings", loc="left", fontsize=11)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-cache", type=Path, default=Path("~/.cache/gatherrl/peers"))
    parser.add_argument("--side", choices=list(SIDES), help="only print one curve")
    parser.add_argument("--seed", type=int, default=1, help="of that curve")
    given = parser.parse_args()
    if given.side:
        print(json.dumps([(round(seconds, 5), round(score, 1)) for seconds, score in SIDES[given.side](given.seed)]))
    else:
        record = measure(given.peer_cache.expanduser().resolve())
        RESULTS.write_text(json.dumps(record) + "\n", encoding="utf-8")
        draw(record["curves"], Path("docs/beside-peers.png"))
