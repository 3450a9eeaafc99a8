"""Two CPU ranks on loopback."""

import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
from on_two_ranks import UPDATES, gradients_of
from support import LOOPBACK, ROOT, closed_over, command, free_port, read_json, rows, set_up, shell, train

from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.capture import identical
from gpu_buffers import ReplayBuffer
from gpu_buffers.run import Ranks, RunError
from gpu_buffers.run.logs.metrics import weighted_mean_of


def judge_update(script, first, second):
    parts = set_up(script, UPDATES[script])
    for name, state in first["modules"].items():
        parts[name].load_state_dict(state)
    axis = 0 if script == "maddpg_gpu" else 1
    joined = {name: torch.cat([value, second["batch"][name]], axis) for name, value in first["batch"].items()}
    if script != "maddpg_gpu":
        for name, value in joined.items():
            closed_over(parts["update"])["rollout"][name].copy_(value)
        if script == "mappo_gpu":
            assert first["batch"]["alive"].sum() != second["batch"]["alive"].sum()
            parts["moments"].copy_(first["moments"] + second["moments"])
        else:
            moments, returns = first["modules"]["return_moments"], torch.cat([first["returns"], second["returns"]])
            torch.testing.assert_close(moments["mean"][0], returns.double().mean())
            torch.testing.assert_close(moments["variance"][0], returns.double().var(correction=0))
        parts["prepare"]()
    with mock.patch.object(ReplayBuffer, "sample", return_value=joined):
        torch.testing.assert_close(first["gradients"], gradients_of(parts["update"]), rtol=1e-4, atol=1e-6)
    assert identical(first["gradients"], second["gradients"])


@pytest.mark.slow
def test_torchrun(capsys):
    """One launch serves every check, as starting the ranks takes longer than all their work."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    done = shell([*launcher, "--master-port", free_port(), ROOT / "tests/on_two_ranks.py", "."], env=LOOPBACK)
    assert done.returncode == 0, done.stderr
    ranks = [torch.load(f"{rank}.pt") for rank in (0, 1)]

    for script in UPDATES:
        first, second = (rank[script] for rank in ranks)
        judge_update(script, first["update"], second["update"])
        assert identical(first["whole"]["modules"], second["whole"]["modules"])
        assert len(first["whole"]["obs"]) == 4 and not torch.equal(first["whole"]["obs"], second["whole"]["obs"])
        assert first["whole"]["result"] == second["whole"]["result"] == read_json(f"{script}/whole/result.json")
        assert first["whole"]["result"]["env_steps"] == 640

        assert first["stopped"]["exit"] == second["stopped"]["exit"] == 128 + signal.SIGTERM
        for rank in (first, second):
            assert identical(rank["resumed"]["modules"], rank["whole"]["modules"])
            assert torch.equal(rank["resumed"]["obs"], rank["whole"]["obs"])
            assert rank["again"]["result"] == rank["resumed"]["result"]
            assert identical(rank["graph resumed"]["modules"], first["graph"]["modules"])
            torch.testing.assert_close(rank["graph"]["modules"], rank["whole"]["modules"], rtol=1e-3, atol=1e-3)
        assert rows(f"{script}/resumed", timeless=True) == rows(f"{script}/whole", timeless=True)
        assert [path.name for path in Path(script, "whole").glob("rank*")] == ["rank-1.640.pt"]
        with pytest.raises(RunError, match="number of ranks: 2 then, 1 now"):
            train(script, f"--run-dir {script}/whole")

    assert identical(ranks[0]["traced"]["modules"], ranks[1]["traced"]["modules"])
    assert len(list(Path("runs").iterdir())) == 1
    assert done.stdout.count("eval_return") == 14 and done.stderr.count("policy and critic differ") == 1
    gatherrl(["eval", "ppo_gpu/whole"])
    assert f"return: {read_json('ppo_gpu/whole/result.json')['eval_return']:.2f}" in capsys.readouterr().out


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.slow
def test_a_dead_or_frozen_rank_ends_the_other(fate):
    """Without torchrun, which would end the survivor itself: as if the ranks were on two machines."""
    world = {**LOOPBACK, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    world["GATHERRL_RANK_TIMEOUT"] = "8" if fate == signal.SIGSTOP else "600"
    argv = command("ppo_gpu", "--total-timesteps 1e9 --checkpoint-seconds 0.1 --run-dir run")
    ranks = [subprocess.Popen(argv, env={**world, "RANK": rank}, stderr=subprocess.PIPE, text=True) for rank in "01"]
    try:
        while not Path("run/checkpoint.pt").exists():
            assert ranks[0].poll() is None, ranks[0].stderr.read()
            time.sleep(0.05)
        ranks[1].send_signal(fate)
        message = ranks[0].communicate(timeout=120)[1]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    assert ranks[0].returncode == 1 and "Rank 0 lost contact" in message and "Traceback" not in message
    assert Path(f"run/rank-1.{torch.load('run/checkpoint.pt')['step']}.pt").exists()


@pytest.mark.slow
def test_sigusr1_saves_under_the_launch_line_of_the_docs():
    """Sent to every process, as `scancel --full` does. Left to itself, torchrun dies of it."""
    assert "trap '' USR1; exec torchrun" in (ROOT / "docs" / "gpu.md").read_text()
    script = command("ppo_gpu", "--total-timesteps 1e9 --checkpoint-seconds 0 --run-dir run")[1:]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    line = ["bash", "-c", "trap '' USR1; exec \"$@\"", "-", *torchrun, f"--master-port={free_port()}", *script]
    with subprocess.Popen(line, env=LOOPBACK) as launcher:

        def wait_for(condition):
            while not condition():
                assert launcher.poll() is None
                time.sleep(0.05)

        try:
            wait_for(lambda: Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").stat().st_size)
            for process in (parent := psutil.Process(launcher.pid), *parent.children()):
                process.send_signal(signal.SIGUSR1)
            wait_for(Path("run/checkpoint.pt").exists)
            size = Path("run/metrics.jsonl").stat().st_size
            wait_for(lambda: Path("run/metrics.jsonl").stat().st_size > size)
        finally:
            launcher.terminate()


def test_what_cannot_be_shared_out_is_refused(monkeypatch):
    for name, value in {"WORLD_SIZE": "3", "RANK": "0", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RunError, match=r"dqn_gpu\.py is one process"):
        train("dqn_gpu")
    with pytest.raises(RunError, match="its own GPU"):
        train("ppo_gpu", "--device cuda:1")
    with pytest.raises(RunError, match="--num-envs is shared out among 3 ranks"):
        Ranks(SimpleNamespace(seed=1, num_envs=8)).share("num_envs")


def test_logged_returns_weigh_each_rank_by_its_episodes():
    assert weighted_mean_of([{"return": 1.0}, {}, {"return": 9.0}], [3, 0, 1]) == {"return": 3.0}
    assert weighted_mean_of([{}, {}], [0, 0]) == {}
    parts = set_up("mappo_gpu", "--env-kwargs max_cycles=2")
    env = parts["env"]
    env.reset()
    for _ in range(5):
        parts["collect"]()
    assert env.count_finished_episodes() == 16
