"""A run's identity includes the user's modules and the data that its simulator reads."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from support import read_json, train

from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.sweep.plan import make_plan
from gpu_benchmark.loading import load_runs
from gpu_buffers.run import RunError
from gpu_buffers.run.sources.inputs import versions_among
from gpu_envs import EnvError, sources

pytestmark = pytest.mark.usefixtures("without_export")
SHOP = """
from pathlib import Path
import gymnasium, numpy as np
import shop_rates

class Shop(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self):
        self.price, self.steps = float(Path("price.csv").read_text()), 0
        self.days = [float(path.read_text()) for path in sorted(Path("days").glob("*.csv"))]
        with open("shop.log", "a") as log:
            log.write("opened")
        Path("shop.log").read_text()

    def reset(self, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        bonus = float(Path("late.csv").read_text()) if self.steps > 5 else 0
        return np.zeros(1, np.float32), self.price * shop_rates.RATE + bonus, True, False, {}
"""
FLAGS = "--env-id shop.py:Shop --total-timesteps 80"
EDITS = {"price.csv": "50", "late.csv": "1", "rate.txt": "2", "shop_rates.py": "RATE = 3", "days/2.csv": "1"}


@pytest.fixture(autouse=True)
def shop(monkeypatch):
    files = {"shop.py": SHOP, "shop_rates.py": "RATE = float(open('rate.txt').read())", "rate.txt": "1"}
    Path("days").mkdir()
    for name, text in (files | {"price.csv": "10", "late.csv": "0", "days/1.csv": "1"}).items():
        Path(name).write_text(text)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    forget_imports()


def forget_imports():
    sources.IMPORTED.clear()
    sys.modules.pop("shop_rates", None)


def environments(*folders):
    return [row["environment"] for row in load_runs(*folders).runs]


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_stops_a_resume_and_keeps_runs_apart(name):
    for seed in (1, 2):
        train("ppo_gpu", f"{FLAGS} --seed {seed} --run-dir runs/{seed}")
    Path(name).write_text(EDITS[name])
    forget_imports()
    train("ppo_gpu", f"{FLAGS} --seed 3 --run-dir runs/3")
    first, second, third = environments("runs")
    assert first == second != third

    longer = f"{FLAGS} --total-timesteps 160 --run-dir runs/1"
    with pytest.raises(RunError, match=rf"{Path(name).parts[0]}.* changed since the run in.*--allow-changed-code"):
        train("ppo_gpu", longer)
    assert train("ppo_gpu", f"{longer} --allow-changed-code")["env_steps"] == 160
    assert len(read_json(Path("runs/1/config.json"))["history"]) == 2
    assert train("ppo_gpu", f"{longer} --total-timesteps 240")["env_steps"] == 240


def test_what_a_simulator_writes_and_where_the_project_lies_are_no_part_of_it(monkeypatch, tmp_path_factory):
    train("ppo_gpu", f"{FLAGS} --run-dir run")
    monkeypatch.chdir(shutil.copytree(".", tmp_path_factory.mktemp("moved") / "project"))
    forget_imports()
    assert train("ppo_gpu", f"{FLAGS} --total-timesteps 160 --run-dir run")["env_steps"] == 160
    assert read_json(Path("run/config.json"))["inputs"]["shop.log"]["sha256"] is None


@pytest.mark.slow
def test_workers_report_what_they_open():
    train("ppo_gpu", f"{FLAGS} --env-kwargs worker_processes=1 --run-dir run")
    inputs = read_json(Path("run/config.json"))["inputs"]
    assert {name for name, entry in inputs.items() if entry["sha256"]} == {*EDITS, "days/1.csv", "days/*.csv"} - {
        "days/2.csv"
    }


def test_a_sweep_starts_new_runs_after_its_data_is_edited_and_returns_to_the_old():
    Path("study.toml").write_text('scripts = ["ppo_gpu"]\nenv-ids = ["shop.py:Shop"]')

    def place():
        return make_plan(Path("study.toml"), Path("out")).jobs[0].folder

    train("ppo_gpu", f"{FLAGS} --run-dir {(first := place())}")
    assert place() == first
    Path("late.csv").write_text("5")
    assert place() != first
    Path("late.csv").write_text("0")
    assert place() == first


def test_stored_scores_name_the_data_that_they_were_played_on():
    gatherrl(["eval", "random", "--env-id", "shop.py:Shop", "--episodes", "2"])
    (file,) = Path("runs/evaluations").iterdir()
    assert {"price.csv", "shop_rates.py", "rate.txt"} <= read_json(file)["inputs"].keys()


def test_a_run_that_recorded_text_defaults_resumes_and_pools():
    for seed in (1, 2):
        train("ppo_gpu", f"{FLAGS} --seed {seed} --run-dir runs/{seed}")
    config = read_json(path := Path("runs/1/config.json"))
    del config["inputs"]
    path.write_text(json.dumps(config | {"env_kwargs": config["env_kwargs"] | {"mode": "fast"}}))
    assert len(set(environments("runs"))) == 1
    assert train("ppo_gpu", f"{FLAGS} --total-timesteps 160 --run-dir runs/1")["env_steps"] == 160


def test_seeds_may_open_different_files_in_their_episodes_but_not_at_the_start():
    def files(at_start, **hashes):
        return {name: {"sha256": x, "owner": "simulator", "at_start": at_start} for name, x in hashes.items()}

    assert versions_among([files(False, a="1"), files(False, b="2"), {}]) == ["", "", ""]
    assert len(set(versions_among([files(True, a="1"), files(True, b="2")]))) == 2
    assert versions_among([files(True, a="1"), files(True, moved="1")]) == ["", ""]
    assert versions_among([files(False, a="1"), files(False, a="2"), {}])[2] == "unknown"


def test_a_sweep_file_is_utf_8():
    text = '# Łódź\nscripts = ["ppo_gpu"]'
    for encoding in ("utf-16", "utf-16-le", "cp1250"):
        Path("study.toml").write_text(text, encoding)
        with pytest.raises(EnvError, match=r"not UTF-8 text\. Save it"):
            make_plan(Path("study.toml"), Path("out"))
    for encoding in ("utf-8", "utf-8-sig"):
        Path("study.toml").write_text(text, encoding)
        assert len(make_plan(Path("study.toml"), Path("out")).jobs) == 1
