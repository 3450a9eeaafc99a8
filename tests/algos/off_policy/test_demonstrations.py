"""Starting from a controller, a run or a log: in SAC, TD3 and DQN, and by distillation."""

from pathlib import Path

import pytest
import torch
from support import closed_over, resumes_with_the_same_bits, set_up, stop_at, train

from gpu_algos.dqn_gpu import margin_loss
from gpu_benchmark.cli import main as gatherrl
from gpu_buffers.run import RunError
from gpu_buffers.run.networks import RewardScale

CONTROLLERS = """
import numpy as np

def pump(obs):
    return np.where(obs[:, 1] < 0, -1.0, 1.0)

def balance(obs):
    return (obs @ [0.05, 0.1, 1, 0.3] > 0).astype(int)

def full(obs):
    return np.full(len(obs), 2.0)
"""
SHORT = "--env-kwargs max_episode_steps=7 --demonstration-episodes 3"
TASKS = {"sac_gpu": "mine.py:full", "td3_gpu": "mine.py:full", "dqn_gpu": "mine.py:balance"}


@pytest.fixture(autouse=True)
def controllers():
    Path("mine.py").write_text(CONTROLLERS)


@pytest.mark.parametrize("script", ["sac_gpu", "td3_gpu"])
def test_half_of_a_batch_is_demonstrated_and_a_time_limit_bootstraps(script):
    found = set_up(script, f"--demonstrations mine.py:full {SHORT} --batch-size 2001 --gamma 0.5")
    for _ in range(10):
        found["collect"]()
    sample = closed_over(found.get("update") or found["update_critics"])["sample"]
    batch, steps = sample(*[3] * (script == "td3_gpu")), found["demonstrations"].steps
    assert (batch["action"][:, 0] == 1).tolist() == [False] * 1000 + [True] * 1001 and not batch["terminated"].any()
    assert steps["done"].nonzero()[:, 0].tolist() == [6, 13, 20] and found["policy"].obs_moments.count == 21 + 80
    row = (batch["obs"][1000:] == steps["obs"][5]).all(1).nonzero()[0, 0] + 1000
    assert batch["reward"][row] == steps["reward"][5] + 0.5 * steps["reward"][6] and batch["discount"][row] == 0.25
    assert batch["next_obs"][row].equal(steps["next_obs"][6])


def test_the_margin_loss_by_hand():
    values = torch.tensor([[1.0, 0.0, -torch.inf], [1.0, 0.75, 0.0], [0.0, 2.0, 0.0]])
    assert margin_loss(values, torch.zeros(3, dtype=torch.long), 0.5) == pytest.approx((0 + 0.25 + 2.5) / 3)


def test_whole_episodes_give_the_scale_that_their_steps_do():
    reward, done = torch.randn(100), torch.rand(100) < 0.1
    done[-1] = True
    at_once, by_steps = (RewardScale(reward[:1], 0.9) for _ in range(2))
    at_once.observe_episodes(reward, done)
    for step in range(100):
        by_steps.observe(reward[step, None], done[step, None])
    torch.testing.assert_close(at_once.state_dict(), by_steps.state_dict(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("script", [pytest.param("sac_gpu", marks=pytest.mark.slow), "td3_gpu", "dqn_gpu"])
def test_a_run_is_compiled_and_resumes_bit_for_bit(script, without_export, capsys):
    assert resumes_with_the_same_bits(script, 200, f"--demonstrations {TASKS[script]} random {SHORT} --execution auto")
    assert "slower" not in capsys.readouterr().err


def test_a_run_and_its_dataset_are_sources_too(capsys):
    train("ppo_gpu", "--env-id probe:Probe --env-kwargs masks=True --total-timesteps 40 --run-dir teacher")
    gatherrl("eval teacher --dataset kept --episodes 3".split())
    found = set_up(
        "dqn_gpu",
        "--env-id probe:Probe --env-kwargs masks=True --demonstrations teacher kept --demonstration-episodes 3",
    )
    steps = found["demonstrations"].steps
    assert steps["done"].sum() == 6 and steps["action_mask"].gather(1, steps["action"][:, None]).all()
    assert not steps["final_action_mask"].all()
    with pytest.raises(RunError, match="teacher was trained for observations"):
        train("dqn_gpu", "--demonstrations teacher")


def test_an_edited_log_stops_a_resume():
    log = "obs_0,obs_1,obs_2,action,reward\n" + "1,0,0,1,-1\n" * 3
    Path("log.csv").write_text(log)
    stop_at("td3_gpu", 80, "--demonstrations log.csv --run-dir run")
    Path("log.csv").write_text(log.replace("-1", "-2"))
    with pytest.raises(RunError, match=r"log\.csv changed since"):
        train("td3_gpu", "--demonstrations log.csv --run-dir run")


@pytest.mark.parametrize(
    ("script", "flag"), [("sac_gpu", "--bonus rnd"), ("td3_gpu", "--her"), ("dqn_gpu", "--prioritized")]
)
def test_flags_that_would_ignore_them_are_refused(script, flag):
    with pytest.raises(RunError, match="--demonstrations"):
        train(script, f"--demonstrations random {flag}")


@pytest.mark.parametrize("script", [pytest.param("sac_gpu", marks=pytest.mark.slow), "td3_gpu"])
def test_it_drives_up_the_hill_as_soon_as_it_has_been_shown(script):
    """Standing still scores 0, as a run this short does by itself."""
    flags = "--env-id MountainCarContinuous-v0 --total-timesteps 8000 --demonstrations mine.py:pump --no-verdict"
    assert train(script, flags, quick=False)["eval_return"] > 80


def test_dqn_balances_as_soon_as_it_has_been_shown():
    assert (
        train("dqn_gpu", "--total-timesteps 12000 --demonstrations mine.py:balance --no-verdict", quick=False)[
            "eval_return"
        ]
        > 400
    )


@pytest.mark.parametrize(
    ("task", "least"),
    [("CartPole-v1 --teachers mine.py:balance", 480), ("MountainCarContinuous-v0 --teachers mine.py:pump", 85)],
)
def test_distillation_clones_a_function(task, least):
    assert (
        train("distill_gpu", f"--env-id {task} --total-timesteps 150_000 --no-verdict", quick=False)["eval_return"]
        > least
    )


def test_a_controller_needs_a_task():
    with pytest.raises(RunError, match="name one with --env-id"):
        train("distill_gpu", "--teachers mine.py:pump")
