import contextlib
import math
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import ROOT, module_of, read_json, rows, stop_at, train

import gpu_envs
from gpu_algos import impala_gpu
from gpu_algos.impala_gpu import vtrace
from gpu_buffers import RolloutBuffer
from gpu_buffers.run import AsyncCollector, Run, RunError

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


def test_the_trust_weight_by_hand_changes_the_actors_advantages_only():
    """Log ratios of 0, 0.5 and −1 are 0, 1 and 2 widths from the policy. A ratio of 0 has no weight."""
    ratio, ends, zeros = column(0, 0.5, -1, -math.inf).exp(), column(*[True] * 4), torch.zeros(4, 1)
    target, advantage = vtrace(ratio, zeros + 2, zeros, zeros, ends, ends, 0.5, trust_sigma=0.5)
    assert advantage[:, 0].tolist() == pytest.approx([2, 2, 2 * math.exp(-3), 0])
    assert torch.equal(target, vtrace(ratio, zeros + 2, zeros, zeros, ends, ends, 0.5)[0])


def test_extra_lag_acts_with_the_weights_of_that_many_updates_ago():
    """With no lag the policy that learns has acted, but for the normaliser's update."""
    for lag in (0, 5):
        train("impala_gpu", f"--batch-size 8 --learning-rate 0.05 --extra-lag {lag} --run-dir {lag}")
    fresh, late = (rows(name)[-2] for name in "05")
    assert (fresh["charts/policy_lag"], late["charts/policy_lag"]) == (0, 5)
    assert late["losses/approx_kl"] > 10 * fresh["losses/approx_kl"]


@pytest.mark.parametrize(
    ("terminated", "done", "wanted"), [(False, False, [5, 8, 12]), (False, True, [6, 10, 12]), (True, True, [2, 2, 12])]
)
def test_on_policy_vtrace_is_the_n_step_return(terminated, done, wanted):
    ends, value = (column(False, terminated, False), column(False, done, False)), column(16.0, 16, 16)
    target, advantage = vtrace(column(1.0, 1, 1), column(1.0, 2, 4), value, value, *ends, 0.5)
    assert target[:, 0].tolist() == wanted and torch.equal(advantage, target - value)


def test_vtrace_is_the_papers_sum():
    """Its equation 1, term by term, with episodes that end on the way."""
    ratio, (reward, value, next_value) = torch.randn(9, 5).exp(), torch.randn(3, 9, 5)
    done = torch.rand(9, 5) < 0.3
    terminated = done & (torch.rand(9, 5) < 0.5)
    delta = ratio.clamp(max=1.5) * (reward + 0.9 * next_value * ~terminated - value)
    trace = 0.9 * ratio.clamp(max=0.8) * ~done
    wanted = torch.stack([value[s] + sum(trace[s:t].prod(0) * delta[t] for t in range(s, 9)) for s in range(9)])
    torch.testing.assert_close(vtrace(ratio, reward, value, next_value, terminated, done, 0.9, 1.5, 0.8)[0], wanted)


@pytest.mark.slow
def test_it_learns_asynchronously_within_the_lag_bound():
    flags = "--env-kwargs worker_processes=2 max_episode_steps=100 --total-timesteps 16384 --max-staleness 3"
    threads, lags = threading.active_count(), []

    class Stamping(AsyncCollector):
        """Stores with each step the version that chose it."""

        def __init__(self, env, inputs, act, batch, **limits):
            def stamped(obs):
                action, stored = act(obs)
                return action, stored | {"version": self.version.repeat(len(obs))}

            example = {name: batch[name][0] for name in batch} | {"version": batch["action"][0, :, 0]}
            self.learners, self.stamped = batch, RolloutBuffer(batch.num_steps, example)
            super().__init__(env, inputs, stamped, self.stamped, **limits)

        def fill(self):
            used = super().fill()
            lags.append(int(self.version - self.stamped["version"].min()))
            for name in self.learners:
                self.learners[name].copy_(self.stamped[name])
            return used

    with mock.patch.object(impala_gpu, "AsyncCollector", Stamping):
        result = train("impala_gpu", f"{flags} --run-dir run", quick=False)
    # Random actions score 22. How much of its best the policy still has at the end depends on the threads' timing.
    assert max(row.get("charts/episodic_return", 0) for row in rows("run")) > 70 and result["eval_return"] > 35
    assert 2 <= max(lags) <= 3 and threading.active_count() <= threads + 1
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
    assert not [thread for thread in threading.enumerate() if "_serve" in thread.name]
    assert train("impala_gpu", flags)["env_steps"] >= 640 and read_json("run/result.json")["eval_episodes"] == 4
    assert torch.load("run/checkpoint.pt")["state"]["version"] == 16


def test_the_behaviour_policy_is_the_learners_after_every_update_and_after_a_resume():
    """With one update for each lockstep rollout nothing lags, so every ratio is 1."""
    flags = "--env-id Pendulum-v1 --no-async --learning-rate 0.1 --log-interval 1 --run-dir run"
    with mock.patch.object(impala_gpu.RunningMoments, "update"):
        stop_at("impala_gpu", 320, flags)
        train("impala_gpu", flags)
    assert len(rows("run")) >= 16 and max(row.get("losses/approx_kl", 0) for row in rows("run")) < 1e-6


@pytest.mark.parametrize("script", ["impala_gpu", "gigpo_gpu"])
def test_precision_holds_for_the_hidden_layers_of_every_network_in_acting_and_learning(script):
    seen = set()

    def note(module, inputs, output):
        if isinstance(module, torch.nn.Sequential):
            seen.add(("last", output.dtype))
        elif isinstance(module, torch.nn.Tanh):
            seen.add(("hidden", output.dtype))

    hooks = contextlib.ExitStack()

    class Watched(Run):
        def __enter__(self):
            hooks.enter_context(torch.nn.modules.module.register_module_forward_hook(note))
            return super().__enter__()

        def finish(self, evaluate=None):
            hooks.close()
            return super().finish(evaluate)

    with hooks, mock.patch.object(module_of(script), "Run", Watched):
        train(script, "--precision bf16")
    assert seen == {("hidden", torch.bfloat16), ("last", torch.float32)}


def test_a_failure_in_the_inference_thread_ends_the_run():
    class Troubled(AsyncCollector):
        def start(self, max_batch, max_wait):
            for number in range(4):
                Path(f"TROUBLE.{number}").touch()
            super().start(max_batch, max_wait)

    flags = f"--env-id {SIM}:Unreliable --env-kwargs worker_processes=1 --max-failures 2"
    with (
        mock.patch.object(impala_gpu, "AsyncCollector", Troubled),
        pytest.raises(gpu_envs.EnvError, match="solver failed"),
    ):
        train("impala_gpu", flags)
    with pytest.raises(RunError, match="Lockstep lags by 7"):
        train("impala_gpu", "--batch-size 1 --max-staleness 2")
