import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import ROOT, read_json, rows, stop_at, train

import gpu_envs
from gpu_algos import impala_gpu
from gpu_algos.impala_gpu import Args, Inference, Policy, vtrace
from gpu_buffers.run import RunError

pytestmark = pytest.mark.usefixtures("without_export")

SIM = f"{ROOT}/tests/simulators.py"


def column(*values):
    return torch.tensor(values)[:, None]


def test_vtrace_by_hand():
    """Errors are 1, 1.5 and 3; ρ is 0.5, 2, 1 and c is 0.5, 1, 1."""
    never = column(False, False, False)
    values = column(1.0, 2, 3), column(2.0, 3, 4)
    target, advantage = vtrace(column(0.5, 4, 1), column(1.0, 2, 4), *values, never, never, 0.5, rho_clip=2, c_clip=1)
    assert target[:, 0].tolist() == [1 + 0.5 + 0.25 * 4.5, 2 + 3 + 0.5 * 3, 3 + 3]
    assert advantage[:, 0].tolist() == [0.5 * (1 + 0.5 * 6.5 - 1), 2 * (2 + 0.5 * 6 - 2), 3]


@pytest.mark.parametrize(
    ("terminated", "done", "wanted"), [(False, False, [5, 8, 12]), (False, True, [6, 10, 12]), (True, True, [2, 2, 12])]
)
def test_on_policy_vtrace_is_the_n_step_return(terminated, done, wanted):
    ends, value = (column(False, terminated, False), column(False, done, False)), column(16.0, 16, 16)
    target, advantage = vtrace(column(1.0, 1, 1), column(1.0, 2, 4), value, value, *ends, 0.5)
    assert target[:, 0].tolist() == wanted and torch.equal(advantage, target - value)


@pytest.fixture
def inference():
    args = Args(num_envs=2, batch_size=1, num_steps=2, queue_size=3, max_staleness=1)
    env = gpu_envs.make_async(f"{SIM}:Unreliable", 2, end=1000)
    obs = env.reset(seed=1)[0]
    inference = Inference(env, {"obs": obs}, Policy(env, args), args)
    yield inference
    inference.stop()
    env.close()


def one_batch(inference):
    batch = {name: value[:, :1].clone() for name, value in inference.slots.items()}
    return inference.take(batch), batch


def test_a_crash_drops_the_partial_trajectory(inference):
    Path("TROUBLE.exit").touch()
    inference.lockstep()
    for _ in range(2):
        batch = one_batch(inference)[1]
        assert [batch[name].flatten().tolist() for name in ("obs", "next_obs", "reward")] == [[0, 1], [1, 2], [1, 1]]
    assert not Path("TROUBLE.exit").exists() and inference.full.empty()


def test_queues_are_bounded_and_stale_trajectories_are_dropped(inference):
    inference.thread.start()
    while inference.full.qsize() < 5:
        time.sleep(0.01)
    time.sleep(0.05)
    assert inference.full.qsize() == 5 and inference.totals["requests"] == 10
    inference.version += 1
    assert one_batch(inference)[0] == 1
    while inference.full.qsize() < 5:
        time.sleep(0.01)
    inference.version += 1
    used, batch = one_batch(inference)
    assert used == 5 and batch["version"].flatten().tolist() == [1, 1]


def test_it_learns_asynchronously_within_the_lag_bound():
    flags = "--env-kwargs worker_processes=2 max_episode_steps=100 --total-timesteps 16384 --max-staleness 3"
    threads, lags, real_take = threading.active_count(), [], Inference.take

    def take(self, batch):
        used = real_take(self, batch)
        lags.append(int(self.version - batch["version"].min()))
        return used

    with mock.patch.object(Inference, "take", take):
        result = train("impala_gpu", f"{flags} --run-dir run", quick=False)
    assert result["eval_return"] > 70 and 2 <= max(lags) <= 3 and threading.active_count() <= threads + 1
    last = rows("run")[-2]
    assert 1 <= last["charts/inference_batch"] <= 4 and 0 < last["charts/policy_lag"] <= 3
    assert all(0 < last[f"idle/{stage}"] < 1 for stage in ("simulation", "inference", "learning"))


def test_lockstep_repeats_exactly_whatever_the_timing():
    flags = "--env-id gpu_benchmark.studies.slow_cartpole:SlowCartPole --env-kwargs median_ms=0.2 --no-async"
    for folder in "ab":
        train("impala_gpu", f"{flags} --num-envs 4 --batch-size 2 --total-timesteps 200 --run-dir {folder}")
    assert rows("a", timeless=True) == rows("b", timeless=True)
    assert rows("a")[-1]["charts/policy_lag"] == 0.5 and rows("a")[-1]["charts/inference_batch"] == 4


@pytest.mark.parametrize("env_id", [f"{SIM}:Cue --env-kwargs worker_processes=2", "envpool:Pendulum-v1"])
def test_an_asynchronous_run_stops_and_resumes(env_id):
    """Cue fails at a masked action, and one failure would end the run."""
    flags = f"--env-id {env_id} --max-failures 1 --run-dir run"
    stop_at("impala_gpu", 320, flags)
    assert train("impala_gpu", flags)["env_steps"] >= 640 and read_json("run/result.json")["eval_episodes"] == 4


def test_a_failure_in_the_inference_thread_ends_the_run():
    real_serve = Inference.serve

    def serve(self):
        for number in range(4):
            Path(f"TROUBLE.{number}").touch()
        real_serve(self)

    flags = f"--env-id {SIM}:Unreliable --env-kwargs worker_processes=1 --max-failures 2"
    with (
        mock.patch.object(impala_gpu.Inference, "serve", serve),
        pytest.raises(gpu_envs.EnvError, match="solver failed"),
    ):
        train("impala_gpu", flags)
    with pytest.raises(RunError, match="Even in lockstep the lag reaches 7"):
        train("impala_gpu", "--batch-size 1 --max-staleness 2")
