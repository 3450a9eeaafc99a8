"""Privileged readings reach the critics of TD3 and SAC, and no actor or Q-network."""

import pytest
import torch
from gymnasium import spaces
from support import ROOT, module_of, rows, set_up, stop_at, those_it_has, train

from gpu_benchmark.commands.capture import identical
from gpu_envs.player import extra_inputs

pytestmark = pytest.mark.usefixtures("without_export")
WITH_CRITICS = pytest.mark.parametrize("script", ["td3_gpu", "sac_gpu", "sac_discrete_gpu"])


def tank(script, kwargs=""):
    discrete = module_of(script).SUPPORTS.actions == (spaces.Discrete,)
    return f"--env-id {ROOT}/tests/hidden_tank.py:Tank --env-kwargs discrete={discrete} {kwargs}"


def saved_state(folder):
    return torch.load(f"{folder}/checkpoint.pt", weights_only=True)["state"]


@WITH_CRITICS
def test_critics_see_the_state_and_bootstrap_from_the_final_one(script):
    """At γ = 0.5 a full tank is worth 2 and an empty one 1. Any successor but the final state gives a mean of 1."""
    flags = those_it_has(script, "--tau 0.3 --alpha 1e-4 --no-autotune --learning-rate 0.01 --batch-size 64")
    train(
        script,
        f"{tank(script)} --gamma 0.5 {flags} --total-timesteps 1000 --log-interval 200 --no-norm-reward --run-dir run",
    )
    last = rows("run")[-1]
    assert last["losses/qf_values"] == pytest.approx(1.5, abs=0.1)
    assert 1 - last["losses/qf_loss"] / 0.25 > 0.9  # the explained variance


def test_an_n_step_transition_ends_with_its_last_final_state():
    found = set_up("td3_gpu", f"{tank('td3_gpu', 'max_episode_steps=2')} --n-step 2 --num-envs 64")
    found["collect"](), found["collect"]()
    batch = found["replay"].sample_n_step(200, 2, 0.5)
    assert batch["state"].unique().tolist() == [1000, 1500] and batch["final_state"].unique().tolist() == [1500]


@pytest.mark.parametrize("script", ["dqn_gpu", "pqn_gpu"])
def test_q_networks_learn_the_same_whatever_the_state(script):
    for sign in (1, -1):
        train(script, f"{tank(script, f'sign={sign}')} --total-timesteps 80 --run-dir run{sign}")
    assert identical(saved_state("run1"), saved_state("run-1"))


@WITH_CRITICS
def test_only_the_critics_are_wider_for_a_state(script):
    wide, narrow = (set_up(script, tank(script, kwargs)) for kwargs in ("", "privileged_keys=None"))
    assert wide["critics"][0].weight.shape[-1] == narrow["critics"][0].weight.shape[-1] + 1
    assert wide["policy"].actor[0].in_features == 2 and not extra_inputs(wide["policy"])
    assert "state_moments" not in narrow and "state" not in narrow["replay"]._given.fields


@pytest.mark.slow
@WITH_CRITICS
def test_a_run_with_a_state_resumes_bit_for_bit(script):
    flags = f"{tank(script, 'max_episode_steps=3')} --total-timesteps 160"
    train(script, f"{flags} --run-dir whole")
    stop_at(script, 72, f"{flags} --run-dir parts")
    train(script, f"{flags} --run-dir parts")
    assert identical(saved_state("whole"), saved_state("parts"))


@pytest.mark.exhaustive
@WITH_CRITICS
def test_graph_mode_trains_the_same_critics(script, capsys):
    for execution in ("eager", "graph"):
        train(script, f"{tank(script)} --execution {execution} --run-dir {execution}")
    assert "slower" not in capsys.readouterr().err
    torch.testing.assert_close(saved_state("graph")["critics"], saved_state("eager")["critics"], rtol=1e-3, atol=1e-3)
