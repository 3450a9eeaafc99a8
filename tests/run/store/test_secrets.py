"""No password, key or token is written or printed."""

import json
import os
import pickle
import sys
from pathlib import Path
from unittest import mock

import pytest
from support import read_json, shell, train

from gpu_algos.ppo_gpu import Args
from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.sweep.plan import make_plan
from gpu_benchmark.loading import load_runs
from gpu_buffers.run import RunError, launch
from gpu_buffers.run.messages.redaction import redacted
from gpu_buffers.run.startup import process
from gpu_buffers.run.store.folder import new_folder_name
from gpu_buffers.run.store.settings import with_secrets

PLANT = """
import gymnasium, numpy as np

class Plant(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, db_password="", source=None, fails=False):
        assert db_password == "hunter22", "wrong password"
        if fails:
            raise ValueError(f"cannot log in with {db_password}")

    def reset(self, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 1.0, True, False, {}
"""
FLAGS = "--env-id plant.py:Plant --total-timesteps 80 --env-kwargs db_password=hunter22"


@pytest.fixture(autouse=True)
def plant():
    Path("plant.py").write_text(PLANT)
    with mock.patch.dict(os.environ):
        yield


def leaks(*folders):
    paths = [path for folder in folders for path in Path(folder).rglob("*")]
    return [path for path in paths if "hunter" in path.name or (path.is_file() and b"hunter" in path.read_bytes())]


@pytest.mark.parametrize(
    "kwargs",
    [
        *({name: "hunter22"} for name in "key token apiKey DB_PASSWORD hf_token client_secret plant_key pwd".split()),
        {"db": {"replicas": [{"password": "hunter22"}]}},
        {"auth": ("me", "hunter22")},
        {"headers": {"Authorization": "Basic hunter22", "X-Api-Key": "hunter22"}},
        {"url": "postgres://me:hunter22@db.invalid/plant"},
        {"url": "postgres://me:a@hunter22@db.invalid/plant"},
        {"url": "postgres://me:a/hunter22@db.invalid/plant"},
        {"url": "https://hunter22@db.invalid/"},
        {"url": "https://db.invalid/v1?site=3&api_key=hunter22"},
        {"connection": "Server=db;Password=hunter22;Uid=me"},
    ],
)
def test_a_secret_is_left_out_and_asked_for_by_name(kwargs):
    stored, (name,) = redacted(kwargs), kwargs
    assert "hunter" not in repr(stored) and redacted(stored) == stored
    with pytest.raises(RunError, match=f"needs {name}. Set GATHERRL_{name.upper()}"):
        with_secrets(stored)
    os.environ[f"GATHERRL_{name.upper()}"] = str(kwargs[name])
    assert with_secrets(stored) == kwargs


def test_what_chooses_the_task_is_kept_or_told_apart():
    kwargs = {"privileged_keys": ["a"], "reward_key": "cost", "has_key": True, "key": 3, "max_new_tokens": 4096}
    kwargs |= {"url": "http://localhost:80/a@b?n=1", "password_file": "p.txt", "pad_token": "<pad>", "monkey": "a"}
    assert redacted(kwargs) == kwargs
    assert redacted({"level_key": "easy"}) != redacted({"level_key": "hard"})
    assert "hunter" not in str(new_folder_name("ppo_gpu", "web:https://me:hunter22@db.invalid", 1))


@pytest.mark.slow
def test_a_run_is_resumed_scored_and_reported_without_its_secret_being_written(capsys):
    train("ppo_gpu", f"{FLAGS} --run-dir runs/a")
    assert train("ppo_gpu", f"{FLAGS} --run-dir runs/a --total-timesteps 160")["env_steps"] == 160
    with pytest.raises(SystemExit, match="needs db_password"):
        gatherrl(["eval", "runs/a"])
    gatherrl(["eval", "runs/a", "--json", "--env-kwargs", "db_password=hunter22"])
    gatherrl(["report", "runs"])
    assert not leaks("runs", "report") and "hunter" not in str(capsys.readouterr())

    with pytest.raises(RunError, match="needs db_password"):
        train("distill_gpu", "--teachers runs/a --total-timesteps 80")
    train("distill_gpu", "--teachers runs/a --total-timesteps 80 --env-kwargs db_password=hunter22")
    assert not leaks("runs")


@pytest.mark.usefixtures("without_export")
def test_a_secret_that_a_release_stored_goes_no_further():
    train("ppo_gpu", f"{FLAGS} --run-dir run")
    config = read_json(path := Path("run/config.json"))
    config["env_kwargs"] |= {"db_password": "hunter22", "api_key": "hunter33"}
    config["args"]["env_kwargs"]["db_password"] = "hunter22"
    path.write_text(json.dumps(config))
    assert "hunter" not in repr(load_runs("run"))
    train("ppo_gpu", f"{FLAGS} --run-dir run --total-timesteps 160")
    assert not leaks("run")


@pytest.mark.slow
def test_wandb_gets_no_secret():
    flags = f"{FLAGS} --track --execution eager --eval-episodes 2 --num-envs 2 --num-steps 40 --run-dir run"
    assert shell([sys.executable, "-m", "gpu_algos.ppo_gpu", *flags.split()]).returncode == 0
    assert list(Path("run/wandb").rglob("*.wandb")) and not leaks("run")


@pytest.mark.slow
def test_what_a_worker_prints_holds_no_secret():
    said = 'print("out", db_password); logging.warning("err %s", db_password)\n        if fails:'
    Path("plant.py").write_text("import logging" + PLANT.replace("if fails:", said))
    flags = f"{FLAGS} worker_processes=2 --execution eager --eval-episodes 2 --num-envs 2 --num-steps 40"
    done = shell([sys.executable, "-m", "gpu_algos.ppo_gpu", *flags.split()])
    assert "out <secret>" in done.stdout and "err <secret>" in done.stderr
    assert done.returncode == 0 and "hunter" not in done.stdout + done.stderr


@pytest.mark.slow
def test_a_sweep_hands_its_runs_a_secret_that_is_in_none_of_its_files(capsys):
    Path("study.toml").write_text(
        'scripts = ["ppo_gpu"]\nenv-ids = ["plant.py:Plant"]\n'
        'flags.env-kwargs = { db_password = "hunter22", fails = true }'
    )
    assert b"hunter" not in pickle.dumps(make_plan(Path("study.toml"), Path("runs/study")).jobs)
    with pytest.raises(SystemExit, match="1 of 1 runs failed"):
        gatherrl(["sweep", "study.toml"])
    assert "cannot log in with <secret>" in (said := capsys.readouterr().out)
    assert not leaks("runs") and "hunter" not in said


def test_a_secret_that_a_script_spells_out_is_not_in_a_sweeps_copy():
    gatherrl(["copy", "ppo_gpu", "--to", "mine.py"])
    source = Path("mine.py").read_text()
    Path("mine.py").write_text(source.replace("    gamma: ", '    api_key: str = "hunter22"\n    gamma: ', 1))
    Path("study.toml").write_text('scripts = ["mine.py"]')
    (plan := make_plan(Path("study.toml"), Path("out"))).write()
    assert not leaks("out") and "--api-key=hunter22" in plan.jobs[0].true_argv


def test_a_listed_command_asks_for_its_secret(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["ppo_gpu.py", "--env-kwargs", "db_password=<secret>"])
    monkeypatch.setattr(process, "_started", None)
    monkeypatch.setattr(process, "tune_process", lambda: None)
    monkeypatch.setattr(process, "prepare_signals", lambda: None)
    with pytest.raises(SystemExit, match="Set GATHERRL_DB_PASSWORD"):
        launch(print, Args)
    os.environ["GATHERRL_DB_PASSWORD"], given = "hunter22", []
    launch(given.append, Args)
    assert given[0].env_kwargs == {"db_password": "hunter22"}
