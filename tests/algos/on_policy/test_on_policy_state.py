"""Privileged readings reach the critic of every single-agent on-policy script, and nothing else."""

import hidden_tank
import pytest
import torch
from support import read_json, rows, single_run, stop_at, those_it_has, train

import gpu_envs
from gpu_algos import ppo_rnn_gpu
from gpu_benchmark.commands.capture import identical
from gpu_envs import registry
from gpu_envs.player import extra_inputs

SCRIPTS = ["daac_gpu", "impala_gpu", "ppg_gpu", "ppo_explore_gpu", "ppo_population_gpu", "ppo_rnn_gpu"]
pytestmark = pytest.mark.parametrize("script", SCRIPTS)


class Tank(hidden_tank.Tank):
    def __init__(self, num_envs, device, max_episode_steps=1):
        super().__init__(num_envs, device, max_episode_steps=max_episode_steps, bound=9)


class Lever(Tank):
    """The reward is the action, so returns show any change in what the actor does."""

    def __init__(self, num_envs, device, sign=1):
        super().__init__(num_envs, device, max_episode_steps=3)
        self.sign = sign

    def initial_state(self):
        return {"readings": torch.randn(self.num_envs, 5)}

    def transition(self, state, action):
        return self.initial_state(), action[:, 0], state["readings"][:, 0] > 1

    def observe(self, state):
        return state["readings"][:, :2]

    def info(self, state):
        return {"state": self.sign * state["readings"][:, 2:]}


@pytest.fixture(autouse=True)
def simulators(monkeypatch):
    monkeypatch.setitem(registry.BUILT_IN, "tank", Tank)
    monkeypatch.setitem(registry.BUILT_IN, "lever", Lever)


def saved_state(folder):
    return torch.load(f"{folder}/checkpoint.pt", weights_only=True)["state"]


@pytest.mark.parametrize(("gamma", "mean_value"), [pytest.param(0, 0.5, marks=pytest.mark.slow), (0.5, 1.5)])
def test_the_critic_sees_the_state_and_bootstraps_from_the_final_one(
    script, gamma, mean_value, monkeypatch, without_export
):
    """At γ = 0.5 a full tank is worth 2 and an empty one 1. Any successor but the final state gives a mean of 1."""
    # Training never meets the memory of a second step, so the critic could make anything of it.
    remember = ppo_rnn_gpu.Policy.remember
    monkeypatch.setattr(ppo_rnn_gpu.Policy, "remember", lambda *inputs: 0 * remember(*inputs))
    flags = "--env-id tank --num-envs 64 --num-steps 2 --total-timesteps 7680 --learning-rate 0.01 --no-norm-reward"
    flags += " --batch-size 32 --num-minibatches 1 --log-interval 1536 --run-dir run"
    train(script, f"--gamma {gamma} {those_it_has(script, flags)}")
    last = rows("run")[-1]
    assert last["losses/values"] == pytest.approx(mean_value, abs=0.1)
    assert 1 - 2 * last["losses/value_loss"] / 0.25 > 0.9  # the explained variance


def test_another_state_changes_the_values_and_no_action_or_bonus(script, without_export):
    for sign in (1, -1):
        flags = f"--env-id lever --env-kwargs sign={sign} --learning-rate 0 --total-timesteps 120 --bonus icm"
        train(script, f"{those_it_has(script, flags)} --run-dir run{sign}")
    one, other = rows("run1")[-1], rows("run-1")[-1]
    assert one["losses/values"] != other["losses/values"]
    for name in ["charts/episodic_return", *["charts/bonus", "losses/bonus_loss"] * (script == "ppo_explore_gpu")]:
        assert one[name] == other[name]


def test_without_privileged_keys_the_critic_takes_no_state(script, without_export):
    for folder, kwargs in (("with", ""), ("without", "--env-kwargs privileged_keys=None")):
        train(script, f"--env-id lever {kwargs} --total-timesteps 40 --run-dir {folder}")
    wide, narrow = (next(iter(saved_state(folder)["critic"].values())) for folder in ("with", "without"))
    assert wide.shape[-1] == narrow.shape[-1] + 3 and "state_moments" not in saved_state("without")


@pytest.mark.slow
def test_a_run_with_a_state_resumes_bit_for_bit(script, without_export):
    train(script, "--env-id lever --total-timesteps 240 --run-dir whole")
    stop_at(script, 120, "--env-id lever --total-timesteps 240 --run-dir parts")
    train(script, "--env-id lever --total-timesteps 240 --run-dir parts")
    assert identical(saved_state("whole"), saved_state("parts"))


@pytest.mark.exhaustive
def test_graph_mode_trains_the_same_critic_and_the_exported_policy_takes_no_state(script, capsys):
    for execution in ("eager", "graph"):
        train(script, f"--env-id lever --execution {execution} --run-dir {execution}")
    assert "slower" not in capsys.readouterr().err
    torch.testing.assert_close(saved_state("graph")["critic"], saved_state("eager")["critic"], rtol=1e-3, atol=1e-3)
    policy = torch.export.load(single_run("graph") / "policy.pt2").module()
    assert extra_inputs(policy).keys() <= {"hidden"}
    score = gpu_envs.evaluate(policy, "lever", 4, env_kwargs={"sign": torch.nan}).summary()["episodic_return"]
    assert score == pytest.approx(read_json(single_run("graph") / "result.json")["eval_return"], abs=1e-4)
