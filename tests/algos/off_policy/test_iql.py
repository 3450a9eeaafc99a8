"""IQL: its maths, a run with no simulator, and going on from it."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from support import read_json, resumes_with_the_same_bits, rows, train

from gpu_algos import iql_gpu as iql
from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.loading import load_policy, load_runs
from gpu_buffers.run import RunError

PENDULUM = "--env-id Pendulum-v1 --demonstrations random --demonstration-episodes 2"


def two_step_log(end):
    """From place 0, action 1 costs 1 and leads to place 1, which pays 4. Action 0, the usual one, pays 0.5."""
    usual, rare = "0,0,0.5,1,0,0\n", f"0,1,-1,0,0,1\n1,0,4,{end},1\n"
    Path("log.csv").write_text("obs,action,reward,terminated,truncated,next_obs\n" + (3 * usual + rare) * 20)


def test_the_losses_by_hand():
    assert iql.expectile_loss(torch.tensor([2.0, -1.0]), 0.7) == pytest.approx((0.7 * 4 + 0.3 * 1) / 2)
    weights = iql.advantage_weights(torch.tensor([3e-6, -1e-6, 0, 0]), beta=0.5, most=4)
    assert weights.tolist() == pytest.approx([4, math.exp(-0.5), 1, 1])
    assert iql.advantage_weights(torch.zeros(2), 3, 100).tolist() == [1, 1]


@pytest.mark.parametrize(("end", "last"), [("1,0", 4), ("0,1", 8)])
def test_values_are_the_logs_expectiles_and_a_time_limit_bootstraps(end, last, without_export):
    two_step_log(end)
    flags = "--gamma 0.5 --no-norm-reward --total-timesteps 1500 --learning-rate 3e-3 --batch-size 128 --execution auto"
    train("iql_gpu", f"--demonstrations log.csv {flags} --run-dir run")
    rare = -1 + 0.5 * last
    assert rows("run")[-1]["losses/qf_values"] == pytest.approx((3 * 0.5 + rare + last) / 5, rel=0.05)
    value = (0.7 * rare + 0.3 * 3 * 0.5) / (0.7 + 0.3 * 3)
    loss = (0.7 * (rare - value) ** 2 + 3 * 0.3 * (value - 0.5) ** 2) / 5
    assert rows("run")[-1]["losses/expectile_loss"] == pytest.approx(loss, rel=0.1)


@pytest.mark.parametrize("kind", ["choices=2", "low=0 high=1"])
def test_with_no_simulator_it_takes_the_rare_good_action_where_cloning_takes_the_usual(kind, capsys):
    two_step_log("1,0")
    for name, flags in (("iql", ""), ("cloning", "--preset cloning")):
        flags += f" --demonstrations log.csv --env-kwargs {kind} --total-timesteps 1000 --batch-size 64"
        result = train("iql_gpu", f"{flags} --gamma 0.9 --execution auto --run-dir runs/{name}")
        assert not [key for key in result if key.startswith("eval")] and result["updates"] == 1000
    assert load_policy("runs/iql")(np.zeros(1)) > 0.9 and load_policy("runs/cloning")(np.zeros(1)) < 0.3
    assert "No simulator has scored" in capsys.readouterr().out
    assert {run["state"] for run in load_runs("runs").runs} == {"unscored"}
    with pytest.raises(SystemExit, match="Name a simulator with --env-id"):
        gatherrl(["eval", "runs/iql"])


@pytest.mark.parametrize("flags", [PENDULUM, "--demonstrations log.csv"])
def test_it_resumes_bit_for_bit(flags, without_export):
    two_step_log("1,0")
    assert resumes_with_the_same_bits("iql_gpu", 200, f"{flags} --execution auto")


@pytest.mark.parametrize(("env_id", "script"), [("Pendulum-v1", "sac_gpu"), ("CartPole-v1", "sac_discrete_gpu")])
def test_sac_goes_on_from_its_policy_and_its_critics(env_id, script):
    offline = train("iql_gpu", f"{PENDULUM} --env-id {env_id} --total-timesteps 100 --run-dir offline")
    flags = f"--env-id {env_id} --init-from offline --total-timesteps 8 --run-dir online"
    assert train(script, flags)["eval_return"] == pytest.approx(offline["eval_return"], rel=0.1)
    assert {"policy", "critics", "target_critics", "reward_scale"} == set(
        read_json("online/config.json")["origin"]["loaded"]
    )


@pytest.mark.slow
def test_its_closure_is_safe_to_capture(capsys):
    gatherrl(["check", "iql_gpu", *PENDULUM.split()])
    output = capsys.readouterr().out
    assert "No host reads" in output and "exactly the eager results" in output


def test_refusals():
    two_step_log("1,0")
    for script, flags, message in [
        ("iql_gpu", "", "Give --demonstrations"),
        ("iql_gpu", "--demonstrations log.csv random", "random needs a simulator"),
        ("iql_gpu", "--demonstrations random", "random needs a simulator"),
        ("dqn_gpu", "--env-id data:log.csv", "this script needs a simulator"),
    ]:
        with pytest.raises(RunError, match=message):
            train(script, flags)
