"""What wandb and TensorBoard get."""

import json
import os
import re
import shutil
import sys
import time
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch
import wandb
import yaml
from gymnasium.envs.classic_control import CartPoleEnv
from PIL import Image
from support import ROOT, command, read_json, rows, shell, stop_at, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto import wandb_internal_pb2
from wandb.wandb_agent import Agent

import gpu_envs
from gpu_benchmark.loading import load_runs
from gpu_buffers.run import RunError
from gpu_buffers.run.logs import trackers
from gpu_buffers.run.logs.curves import explained_variance
from gpu_envs.evaluation.video import write_video


def wandb_records(path):
    """The records of a .wandb file: LevelDB's log format, after a header of 7 bytes."""
    data, at, whole = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) < 7:
            at += left
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or the last part of one
            yield wandb_internal_pb2.Record.FromString(whole)
            whole = b""


def items(entries):
    return {entry.key or "/".join(entry.nested_key): json.loads(entry.value_json) for entry in entries}


@pytest.mark.parametrize("script", ["ppo_gpu"])
@pytest.mark.slow
def test_trackers_get_the_same_metrics_and_a_resumed_run_keeps_its_id(script):
    flags = "--track --tensorboard --wandb-project-name tests --run-dir run"
    for total in (320, 640):
        done = shell(command(script, f"{flags} --total-timesteps {total}"))
        assert done.returncode == 0 and "failed" not in done.stderr, done.stderr
    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    runs = [record.run for record in records if record.HasField("run")]
    assert len(files) == 2 and {(run.run_id, run.project) for run in runs} == {
        (read_json("run/config.json")["run_id"], "tests")
    }
    assert items(runs[0].config.update)["num_envs"] == 8
    assert any(r.metric.glob_name == "*" and r.metric.step_metric == "global_step" for r in records)
    assert (files[0].parent / "files" / "script.py").read_bytes() == Path("run/script.py").read_bytes()
    history = [items(record.history.item) for record in records if record.HasField("history")]
    for row, logged in zip(rows("run"), history, strict=True):
        assert logged["global_step"] == row.pop("step") and row.items() <= logged.items()

    events = EventAccumulator("run/tensorboard").Reload()
    assert set(events.Tags()["scalars"]) == set().union(*rows("run")) - {"step"}
    for name in events.Tags()["scalars"]:
        wanted = [(row["step"], pytest.approx(row[name], rel=1e-5)) for row in rows("run") if name in row]
        assert [(event.step, event.value) for event in events.Scalars(name)] == wanted

    train(script, "--run-dir untracked --total-timesteps 320")
    assert rows("untracked", timeless=True) == rows("run", timeless=True)[: len(rows("untracked"))]


@pytest.mark.slow
def test_offline_parts_of_a_run_resume_each_other_and_never_reuse_a_step(without_export):
    """The second process is as if killed: the third starts from the same checkpoint, and writes its rows again."""
    stop_at("ppo_gpu", 200, "--track --run-dir run")
    checkpoint = Path("run/checkpoint.pt").read_bytes()
    time.sleep(1)  # wandb names a part's folder by the second
    stop_at("ppo_gpu", 400, "--track --run-dir run")
    Path("run/checkpoint.pt").write_bytes(checkpoint)
    time.sleep(1)
    train("ppo_gpu", "--track --run-dir run")
    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    assert len(files) == 3 and all(record.run.resume for record in records if record.HasField("run"))
    history = [record.history for record in records if record.HasField("history")]
    assert [items(each.item)["global_step"] for each in history] == [120, 200, 320, 400, 320, 400, 520, 600, 640]
    assert [each.step.num for each in history] == list(range(9))


@pytest.mark.slow
def test_wandb_is_told_that_a_terminated_run_was_preempted():
    stop_at("ppo_gpu", 200, "--track --run-dir run")
    (file,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    ends = [record for record in wandb_records(file) if record.HasField("preempting") or record.HasField("exit")]
    assert ends[0].HasField("preempting") and ends[1].exit.exit_code != 0  # with 0, wandb would call it finished


@pytest.mark.parametrize(("logged_in", "reason"), [(False, "no login"), (True, "no route")])
def test_without_a_login_or_a_network_wandb_logs_offline(logged_in, reason, capsys):
    real_init, online = wandb.init, []

    def init(**options):
        if options.get("mode") != "offline":
            online.append(options)
            raise wandb.errors.CommError("no route")
        return real_init(**options)

    settings = mock.Mock(**{"settings.mode": "online"})
    with mock.patch.multiple(wandb, init=init, setup=lambda: settings, login=lambda **_: logged_in):
        train("ppo_gpu", "--track --run-dir run")
    wandb.teardown()
    assert re.search(f"wandb logs offline .*{reason}", capsys.readouterr().err)
    assert [options["resume"] for options in online] == ["allow"] * logged_in
    (file,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert sum(record.HasField("history") for record in wandb_records(file)) == len(rows("run"))


def test_a_failing_tracker_stops_no_run_and_a_missing_one_is_refused(capsys, monkeypatch):
    with mock.patch.object(trackers.TensorBoard, "write", side_effect=OSError("quota")):
        train("ppo_gpu", "--tensorboard --run-dir run")
    assert capsys.readouterr().err.count("TensorBoard failed (quota)") == 1 and rows("run")[-1]["step"] == 640
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(RunError, match="pip install tensorboard"):
        train("ppo_gpu", "--tensorboard")


def test_explained_variance_by_hand():
    """The targets 0 and 4 have a variance of 4, and the errors 0 and 2 one of 1. A constant target has none."""
    value, error = torch.tensor([[[0.0, 5], [2, 5]]]), torch.tensor([[[0.0, 0], [2, 0]]])
    assert explained_variance(value, error, 1)["losses/explained_variance"].tolist() == [0.75]
    two = explained_variance(torch.cat([value, 0 * value], 1), torch.cat([error, error], 1), 2)
    assert two["losses/explained_variance"].tolist() == [0.75, 0] and not explained_variance(value, 5 - value, 1)


def test_each_member_logs_its_own_learning_rate(without_export):
    train("ppo_population_gpu", "--num-seeds 2 --learning-rates 0.25 0.5 --no-anneal-lr --run-dir run")
    assert [rows(f"run/members/{n}")[-1]["charts/learning_rate"] for n in (0, 1)] == [0.25, 0.5]


def test_an_experiments_name_is_in_its_folder_and_its_label(without_export):
    for name in ("../a b", "c"):
        train("ppo_gpu", f"--exp-name '{name}' --total-timesteps 80")
    assert sorted(path.name.rpartition("__1__")[0] for path in Path("runs").iterdir()) == [
        "CartPole-v1_____a_b",
        "CartPole-v1__c",
    ]
    assert {run["method"] for run in load_runs("runs").runs} == {"ppo_gpu ../a b", "ppo_gpu c"}


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("ppo_gpu", "--env-id gym:CartPole-v1"),
        ("selfplay_gpu", "--env-id tic_tac_toe"),
        pytest.param("ppo_gpu", "--env-id tic_tac_toe --opponent random", marks=pytest.mark.slow),
        pytest.param("qmix_gpu", "", marks=pytest.mark.slow),
        pytest.param("impala_gpu", "", marks=pytest.mark.slow),
        pytest.param("ppo_population_gpu", "", marks=pytest.mark.slow),
    ],
)
def test_videos_change_nothing_of_a_run(script, flags, without_export, capsys):
    for name, more in {"plain": "", "drawn": "--capture-video"}.items():
        train(script, f"{flags} --eval-interval 320 {more} --run-dir {name}")
    assert rows("plain", timeless=True) == rows("drawn", timeless=True) and "no video" not in capsys.readouterr().err
    videos = sorted(Path("drawn/videos").iterdir())
    assert [path.name for path in videos] == ["320.gif", "640.gif"] and Image.open(videos[0]).n_frames > 1


def test_a_simulator_that_cannot_be_drawn_is_refused_before_training(probe):
    with pytest.raises(gpu_envs.EnvError, match="cannot be drawn"):
        train("ppo_gpu", "--env-id probe --capture-video")
    assert not Path("runs").exists()


def test_a_video_has_its_simulators_pace_and_needs_its_render(monkeypatch):
    def draw():
        with open("video.gif", "wb") as file:
            write_video(file, lambda obs: torch.zeros(len(obs), dtype=torch.int64), "gym:CartPole-v1", {})

    shades = iter(range(256))
    monkeypatch.setattr(CartPoleEnv, "render", lambda self: np.full((4, 4, 3), next(shades), np.uint8))
    monkeypatch.setitem(CartPoleEnv.metadata, "render_fps", 5)
    draw()
    assert Image.open("video.gif").info["duration"] == 200
    monkeypatch.setattr(CartPoleEnv, "render", gymnasium.Env.render)
    with pytest.raises(gpu_envs.EnvError, match="no render"):
        draw()


@pytest.mark.slow
def test_wandbs_agent_runs_the_shipped_sweep_as_openrlbenchmark_reads_it(monkeypatch):
    """Its own code builds and starts the command. Only the server, which chooses the values, is left out."""
    sweep = yaml.safe_load((ROOT / "benchmark/sweeps/wandb_ppo.yaml").read_text())
    given = {name: x.get("value", x.get("min", x.get("values", [0])[-1])) for name, x in sweep["parameters"].items()}
    given |= {"total_timesteps": 8192, "capture_video": True, "eval_episodes": 2, "execution": "eager"}
    shutil.copy(ROOT / "algos" / sweep["program"], ".")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with mock.patch.dict(os.environ, WANDB_SWEEP_ID="search", PATH=path):
        agent = Agent(api=None, queue=None)
        agent._sweep_command = sweep["command"]
        values = {name: {"value": value} for name, value in given.items()}
        agent._command_run({"run_id": "chosen", "program": sweep["program"], "args": values})
        assert agent._run_processes["chosen"].wait() == 0
    (folder,) = Path("runs").iterdir()
    assert (given | {"env_kwargs": {"g": 9.81}}).items() <= read_json(folder / "config.json")["args"].items()
    records = list(wandb_records(next(folder.glob("wandb/offline-run-*/*.wandb"))))
    run = next(each.run for each in records if each.HasField("run"))
    config, logged = items(run.config.update), [items(x.history.item) for x in records if x.HasField("history")]
    assert (run.run_id, run.sweep_id, config["exp_name"], config["env_id"]) == (
        "chosen",
        "search",
        "ppo_gpu",
        "Pendulum-v1",
    )
    assert {"global_step", "_runtime", "charts/learning_rate"} <= logged[0].keys()
    assert logged[-1]["videos/_type"] == "video-file"
    assert any(sweep["metric"]["name"] in items(each.summary.update) for each in records)
    (artifact,) = (each.artifact for each in records if each.artifact.type == "model")
    assert {each.path for each in artifact.manifest.contents} == {"config.json", "script.py", "policy.pt2"}
