"""Evaluations as data, searches, and the study in the manual."""

import csv
import json
import os
import re
import shlex
import signal
from pathlib import Path

import pytest
from support import ROOT, read_json, shell, train
from test_sweep import MOCK_SLURM, jobs_of, write

import gpu_envs
from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.evaluate.command import carried_kwargs
from gpu_benchmark.commands.report import figures
from gpu_benchmark.commands.report.runs import find_runs
from gpu_benchmark.commands.sweep import plan
from gpu_benchmark.loading import load_policy
from gpu_buffers.run import RunError

CONTROLLERS = """
import numpy as np, torch
def in_numpy(obs): return 9 * np.sign(obs[:, 2]).astype(np.float64)
def in_torch(obs): return 2 * torch.sign(obs[:, 2:])
def two_values(obs): return [1.0, 1.0]
def first_allowed(obs, action_mask): return action_mask.argmax(1)
"""
# Its score is highest at a gamma of 0.7. A trial far from that is slow, so that only pruning ends it soon.
FAKE = """
if __name__ != "__main__":
    from gpu_algos.ppo_gpu import PRESETS, Args, main
else:
    import json, os, pathlib, signal, sys, time

    flags = dict(word[2:].split("=", 1) for word in sys.argv[1:])
    run, score = pathlib.Path(flags["run-dir"]), -abs(float(flags["gamma"]) - 0.7)
    run.mkdir(exist_ok=True)
    done = len(list(pathlib.Path().glob("runs/study/search/**/result.json")))
    if done == 3 and os.path.exists("STOP"):
        os.remove("STOP"), os.kill(os.getppid(), signal.SIGTERM), time.sleep(60)
    keys = dict.fromkeys("env_kwargs spaces script_sha256 simulator_sha256 resolved run_id".split())
    (run / "config.json").write_text(json.dumps({"format": 1, "args": {"total_timesteps": 10}, **keys}))
    rows = [json.dumps({"step": step, "charts/episodic_return": score}) + "\\n" for step in range(1, 11)]
    (run / "metrics.jsonl").write_text("".join(rows[:5]))
    time.sleep(20 * (done >= 5 and score < -0.55))
    (run / "metrics.jsonl").write_text("".join(rows))
    (run / "result.json").write_text(json.dumps({"eval_return": score, "flags": flags}))
"""


def evaluated(capsys, words):
    capsys.readouterr()
    gatherrl(["eval", *shlex.split(words), "--json"])
    return json.loads(capsys.readouterr().out)


def stored():
    with Path("report/evaluations.csv").open() as file:
        return {(row["task"], row["method"]): (int(row["seeds"]), float(row["mean"])) for row in csv.DictReader(file)}


def test_runs_that_trained_differently_are_methods_on_each_held_out_task(capsys, monkeypatch):
    monkeypatch.setattr(figures, "save_figures", lambda analysis, out: [])
    write(CONTROLLERS, "hand.py")
    flags = "--env-id Pendulum-v1 --total-timesteps 40 --env-kwargs max_episode_steps=9"
    for run, more in {"a": "--seed 1", "b": "--seed 2", "c": "g=8,12"}.items():
        train("ppo_gpu", f"{flags} {more} --run-dir runs/{run}")
    records = evaluated(capsys, "runs hand.py:in_numpy random --grid g=10,9")
    scores = {(x.get("run") or x["controller"], x["env_kwargs"]["g"]): x["scores"]["episodic_return"] for x in records}
    assert len(records) == len(scores) == 10 and scores["runs/a", 10] == pytest.approx(
        read_json("runs/a/result.json")["eval_return"]
    )
    alone = gpu_envs.evaluate(load_policy("runs/c"), "Pendulum-v1", 4, env_kwargs={"g": 9, "max_episode_steps": 9})
    assert scores["runs/c", 9] == alone.returns.mean()
    assert carried_kwargs(read_json("runs/c/config.json"), "gym:Pendulum-v1") == {"max_episode_steps": 9}
    gatherrl(["report", "runs"])
    fixed, drawn = (f"ppo_gpu, trained on Pendulum-v1 g={g} max_episode_steps=9" for g in ("10.0", "[8, 12]"))
    assert len(found := stored()) == 8 and found["g=9", drawn] == (1, scores["runs/c", 9])
    assert found["g=9", fixed] == (2, pytest.approx((scores["runs/a", 9] + scores["runs/b", 9]) / 2))
    assert found["g=10", "random"] == (1, scores["random", 10]) and "| g=9 |" in capsys.readouterr().out

    train("ppo_gpu", f"{flags} --seed 2 --run-dir runs/b --total-timesteps 80")
    gatherrl(["report", "runs"])
    assert capsys.readouterr().out.count("| stale |") == 2 and stored()["g=9", fixed][0] == 1


def test_controllers_in_numpy_and_torch_play_the_same_starts(capsys):
    write(CONTROLLERS, "hand.py")
    first, second = evaluated(capsys, "hand.py:in_numpy hand.py:in_torch --env-id Pendulum-v1 --episodes 5")
    by_hand = gpu_envs.evaluate(lambda obs: 2 * obs[:, 2:].sign(), "Pendulum-v1", 5).summary()
    assert first["scores"] == second["scores"] == by_hand and len(os.listdir("runs/evaluations")) == 2
    masked = evaluated(
        capsys, "hand.py:first_allowed random --env-id gym:Taxi-v4 --episodes 3 --env-kwargs max_episode_steps=9"
    )
    assert [each["scores"]["episodic_return"] for each in masked] == [-9, -9]  # a masked action costs 10


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("hand.py:two_values --env-id Pendulum-v1", r"must return actions of shape \(100, 1\), not \(2,\)"),
        ("hand.py:in_numpy --env-id CartPole-v1", "not in Discrete"),
        ("random", "its --env-id"),
        ("random --env-id Pendulum-v1 --grid g=1,2 --env-kwargs g=3", "both set g"),
        ("random --env-id Pendulum-v1 --grid g=1,2 --video a.gif", "one policy in one environment"),
        ("random --env-id Pendulum-v1 --grid gg=1,2", "Did you mean g"),
    ],
)
def test_eval_refuses(words, message):
    write(CONTROLLERS, "hand.py")
    with pytest.raises(SystemExit, match=message):
        gatherrl(["eval", *words.split()])


@pytest.mark.slow
def test_a_search_prunes_resumes_and_ends_on_fresh_seeds(capsys):
    write(FAKE, "fake.py"), write("", "STOP")
    text = "scripts = 'fake.py'\nseeds = 2\nsearch.trials = 16\nranges.gamma = {low = 0, high = 1}"
    with pytest.raises(SystemExit) as stopped:
        gatherrl(["sweep", str(write(text)), "--workers", "1"])
    assert stopped.value.code == 128 + signal.SIGTERM
    gatherrl(["sweep", "study.toml", "--workers", "1"])
    assert re.search(r"Best of 16 trials \([1-9]\d* pruned, 0 failed", capsys.readouterr().out)
    trials = [read_json(path) for path in Path("runs/study/search").rglob("result.json")]
    finals = [read_json(path)["flags"] for path in sorted(Path("runs/study/fake").rglob("result.json"))]
    best = max(trials, key=lambda result: result["eval_return"])["flags"]["gamma"]
    assert [(each["seed"], each["gamma"]) for each in finals] == [("1", best), ("2", best)]
    assert abs(float(best) - 0.7) < 0.05 and {each["flags"]["seed"] for each in trials} == {"1000001"}
    gatherrl(["sweep", "study.toml"])
    assert "2 runs in" in (output := capsys.readouterr().out) and "2 finished" in output and "[1/" not in output
    assert len(find_runs([Path("runs")]).left_out) == 2  # the two that this fake leaves incomplete, and no trial


@pytest.mark.slow
def test_a_search_on_slurm_is_one_job(monkeypatch, tmp_path, capsys):
    write(FAKE, "fake.py")
    write(
        "scripts = 'fake.py'\nsearch = {trials = 3, lower-is-better = true}\nranges.gamma = [0.6, 0.1]\nslurm.cpus = 2"
    )
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:/usr/bin:/bin")
    monkeypatch.setenv("MOCK", str(tmp_path))
    for name, code in (MOCK_SLURM | {"squeue": "echo 7"}).items():
        write(f"#!/bin/sh\n{code}\n", f"bin/{name}").chmod(0o755)
    for _ in range(2):
        gatherrl(["sweep", "study.toml", "--slurm"])
    assert capsys.readouterr().out.count("Submitted") == 1
    assert shell(["bash", "batch.sh"], env={**os.environ, "SLURM_JOB_ID": "7"}).returncode == 0
    assert [read_json(path)["flags"]["gamma"] for path in Path("runs/study/fake").rglob("result.json")] == ["0.1"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ranges.gamma = {low = 0.5, high = 2}", "--gamma must be from 0 to 1"),
        ("ranges.gama = [0.5]", "Did you mean --gamma"),
        ("ranges.gamma = {low = 0, high = 1, log = true}", "above 0 for log"),
        ("ranges.gamma = 0.5", "must be a list of choices"),
        ("ranges.env-id = ['a']", "changes the task"),
        ("ranges.gamma = [0.5]\ngrid.gamma = [0.1]", "keep one"),
        ("ranges.gamma = [0.5]\nsearch.trails = 3", "Did you mean trials"),
        ("ranges.gamma = [0.5]\nsearch.trials = 0", "must be such as 20"),
        ("search.trials = 3", "nothing to search"),
    ],
)
def test_a_wrong_search_is_refused_before_anything_starts(text, message):
    with pytest.raises(RunError, match=message):
        jobs_of(f"scripts = 'ppo_gpu'\n{text}")


def test_a_comment_in_a_script_is_no_edit():
    source = (ROOT / "algos" / "ppo_gpu.py").read_text()
    write(source, "mine.py")
    (first := plan.make_plan(write("scripts = 'mine.py'"), Path("runs/study"))).write()
    write(f"# mine\n{source}".replace("discount factor", "γ"), "mine.py")
    assert [(job.folder, job.script) for job in jobs_of("scripts = 'mine.py'")] == [
        (x.folder, x.script) for x in first.jobs
    ]
    write(f"{source}\nEDITED = True", "mine.py")
    assert jobs_of("scripts = 'mine.py'")[0].folder != first.jobs[0].folder


@pytest.mark.slow
def test_the_study_of_the_docs(capsys):
    short = 'preset = "pendulum"\ntotal-timesteps = 512\nnum-envs = 8\nnum-steps = 16\nexecution = "eager"'
    page = (ROOT / "docs" / "sweeps.md").read_text().partition("## A whole study")[2]
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "bash":
            for line in code.splitlines():
                gatherrl(shlex.split(line)[1:])
        elif language == "diff":
            before, after = ("".join(x[1:] for x in code.splitlines(True) if x[0] in kept) for kept in (" ", " +"))
            source = Path("gentle.py").read_text()
            assert source.count(before) == 1
            write(source.replace(before, after), "gentle.py")
        else:
            code = re.sub(r"(seeds|trials) = \d+", r"\1 = 2", code).replace('preset = "pendulum"', short)
            write(code, code.split()[1])
    tuned = re.search(r"Best of 2 trials .*: effort_coef=(\S+)", capsys.readouterr().out)[1]
    seeds = {"ppo_gpu": 2, "gentle": 2, "swing.py:act": 1}
    assert {key: count for key, (count, _) in stored().items()} == {
        (f"g={g}", m): n for g in (8, 10, 12) for m, n in seeds.items()
    }
    assert stored()["g=10", "swing.py:act"][1] > -400 > stored()["g=10", "gentle"][1]
    assert "| Task | ppo_gpu | gentle | swing.py:act |" in Path("report/report.md").read_text()
    assert Path("report/evaluations.pdf").stat().st_size > 5000 and f",{tuned}" in Path("report/runs.csv").read_text()
