"""Only files that a run made are replaced, and only the user's own code is run."""

import hashlib
import json
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from support import ROOT, read_json, train

from gpu_algos.parts import Teacher
from gpu_algos.stored import trust
from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.hub import local_run
from gpu_benchmark.loading import load_policy
from gpu_buffers.run import LanguageModel, RunError

MARK = "\nopen('ran', 'w').close()\n"
SIMULATOR = "from gpu_envs.builtin.classic import CartPole as Sim\n"


@pytest.fixture(autouse=True)
def new_account(monkeypatch, tmp_path_factory):
    def switch():
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))

    switch()
    return switch


@pytest.fixture
def sent():
    zipfile.ZipFile(ROOT / "tests" / "stored_runs" / "format1_ppo_gpu.zip").extractall("inbox/run")
    return Path("inbox/run")


def configure(run, env_id, env_kwargs=None, file=None, **args):
    config = read_json(run / "config.json")
    config["args"] |= {"env_id": env_id, **args}
    digest = file and hashlib.sha256(Path(file).read_bytes()).hexdigest()
    (run / "config.json").write_text(json.dumps(config | {"env_kwargs": env_kwargs or {}, "simulator_sha256": digest}))


@pytest.mark.usefixtures("without_export")
@pytest.mark.parametrize("name", ["best.pt", "policies/1000.pt", "adapter/notes.txt", ".lock"])
def test_a_folder_with_the_users_files_is_refused(name):
    (path := Path("mine", name)).parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(RunError, match="use another --run-dir"):
        train("ppo_gpu", "--total-timesteps 80 --run-dir mine")
    assert path.read_text() == "mine"


@pytest.mark.usefixtures("without_export")
def test_a_file_that_the_user_has_put_in_a_run_is_not_deleted():
    train("ppo_gpu", "--total-timesteps 80 --run-dir run")
    Path("run/policies").mkdir()
    torch.save({"weights": torch.ones(1)}, "run/policies/1000.pt")
    with pytest.raises(RunError, match="move it away"):
        train("ppo_gpu", "--total-timesteps 160 --run-dir run")
    Path("run/policies/1000.pt").rename("mine.pt")
    assert train("ppo_gpu", "--total-timesteps 160 --run-dir run")["env_steps"] == 160


@pytest.mark.slow
def test_an_export_replaces_only_an_export(sent):
    Path("mine.pt2").write_text("mine")
    with pytest.raises(SystemExit, match="give --to another name"):
        gatherrl(["export", str(sent), "--to", "mine.pt2"])
    for _ in range(2):
        gatherrl(["export", str(sent), "--to", "other.pt2"])
    assert Path("mine.pt2").read_text() == "mine"


def test_a_sweep_leaves_another_sweep_json_alone():
    Path("study.toml").write_text('scripts = ["ppo_gpu"]')
    Path("sweep.json").write_text("{}")
    with pytest.raises(SystemExit, match="Move it away"):
        gatherrl(["sweep", "study.toml", "--out", "."])
    assert Path("sweep.json").read_text() == "{}"


def test_someone_elses_script_runs_only_once_it_is_trusted(sent):
    (sent / "script.py").write_text((sent / "script.py").read_text("utf-8") + MARK, "utf-8")
    for command in ("export", "eval"):
        with pytest.raises(SystemExit, match=r"its script\.py.*gatherrl eval inbox/run --trust"):
            gatherrl([command, str(sent)])
    for call in (load_policy, Teacher):
        with pytest.raises(RunError, match="--trust"):
            call(sent)
    assert not Path("ran").exists()
    gatherrl(["eval", str(sent), "--trust", "--episodes", "2"])
    Teacher(sent)
    assert Path("ran").exists()


def test_a_policy_from_elsewhere_is_rebuilt_and_never_unpickled(sent, monkeypatch):
    monkeypatch.setattr(torch.export, "load", lambda file: pytest.fail("it was unpickled"))
    assert (sent / "policy.pt2").exists() and callable(load_policy(sent))
    (sent / "checkpoint.pt").unlink()
    with pytest.raises(RunError, match=r"its policy\.pt2"):
        load_policy(sent)


@pytest.mark.parametrize(
    ("env_id", "more"),
    [
        ("inbox/run/sim.py:Sim", {}),
        ("inbox/sim.py:Sim", {}),
        ("inbox.sim:Sim", {}),
        ("gym:inbox.sim:Sim-v0", {}),
        ("pettingzoo:inbox.sim", {}),
        ("os:getcwd", {}),
        ("torch:load", {}),
        ("mixture", {"env_kwargs": {"tasks": [["inbox/sim.py:Sim", {}]]}}),
        ("prompts.jsonl", {"env_kwargs": {"reward": ["inbox/sim.py:Sim"]}}),
        ("prompts.jsonl", {"env_kwargs": {"tools": "inbox/sim.py:a,b"}}),
        ("CartPole-v1", {"encoder": "inbox/sim.py:Sim"}),
        ("CartPole-v1", {"trust_remote_code": True}),
    ],
)
def test_code_that_a_folder_names_needs_trust_too(sent, env_id, more, monkeypatch):
    monkeypatch.setattr(trust, "ARRIVAL_SECONDS", 0)
    for path in (sent / "sim.py", Path("inbox/sim.py")):
        path.write_text(SIMULATOR + MARK)
    configure(sent, env_id, file="inbox/sim.py", **more)
    with pytest.raises(RunError, match="--trust"):
        local_run(str(sent), trust=False)
    assert not Path("ran").exists()
    local_run(str(sent), trust=True)
    assert local_run(str(sent), trust=False) == sent


@pytest.mark.slow
def test_a_model_whose_code_the_user_has_run_needs_no_trust(sent):
    zipfile.ZipFile(ROOT / "tests" / "stored_runs" / "format1_grpo_lm_gpu.zip").extractall()
    configure(sent, "CartPole-v1", model="model", trust_remote_code=True)
    LanguageModel("model")
    with pytest.raises(RunError, match="the code of the model model"):
        local_run(str(sent), trust=False)
    LanguageModel("model", trust_remote_code=True)
    assert local_run(str(sent), trust=False) == sent


def test_code_in_the_working_folder_is_the_users_unless_it_came_with_the_run(sent, monkeypatch):
    Path("sim.py").write_text(SIMULATOR)
    (sent / "script.py").write_bytes((sent / "script.py").read_bytes() + b"# edited\n")
    shutil.copy(sent / "script.py", "my_ppo.py")
    configure(sent, "sim.py:Sim", file="sim.py")
    with pytest.raises(RunError, match=r"its script\.py; sim\.py"):
        local_run(str(sent), trust=False)
    monkeypatch.setattr(trust, "ARRIVAL_SECONDS", 0)
    assert local_run(str(sent), trust=False) == sent


@pytest.mark.usefixtures("without_export")
def test_the_users_own_run_is_quiet_after_a_move_and_an_edit(new_account):
    Path("sim.py").write_text(SIMULATOR)
    train("ppo_gpu", "--env-id sim.py:Sim --total-timesteps 80 --run-dir run")
    Path("sim.py").write_text(SIMULATOR + "# edited\n")
    assert local_run(str(Path("run").rename("moved")), trust=False)
    new_account()
    with pytest.raises(RunError, match="--trust"):
        local_run("moved", trust=False)
