from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, closed_over, module_of, rows, set_up, train
from torch import distributions, nn

import gpu_envs
from gpu_algos import ppo_gpu as ppo
from gpu_buffers.run import RunError, parse_args

pytestmark = pytest.mark.usefixtures("without_export")


def column(*values):
    return torch.tensor(values)[:, None]


@pytest.mark.parametrize(("terminated", "target"), [(False, 10), (True, 1)])
def test_only_termination_stops_the_bootstrap(terminated, target):
    advantage = ppo.gae(column(1.0), column(2.0), column(10.0), column(terminated), column(True), 0.9, 0.95)
    assert advantage.item() + 2 == pytest.approx(target)


def test_advantages_stop_at_an_episodes_end():
    zeros, done = torch.zeros(4, 1), column(False, True, False, False)
    advantage = ppo.gae(zeros + 1, zeros, zeros, zeros.bool(), done, 0.9, 1.0)
    assert advantage[:, 0].tolist() == pytest.approx([1.9, 1, 1.9, 1])


@given(steps=st.integers(1, 20), gamma=st.floats(0, 1), gae_lambda=st.floats(0, 1))
def test_advantages_are_the_papers_sum_of_errors(steps, gamma, gae_lambda):
    reward, value, next_value = torch.randn(3, steps, 5)
    terminated, truncated = torch.rand(2, steps, 5) < 0.05
    done, errors = terminated | truncated, reward + gamma * next_value * ~terminated - value
    wanted = [
        sum((gamma * gae_lambda) ** (u - t) * errors[u] * ~done[t:u].any(0) for u in range(t, steps))
        for t in range(steps)
    ]
    advantage = ppo.gae(reward, value, next_value, terminated, done, gamma, gae_lambda)
    torch.testing.assert_close(advantage, torch.stack(wanted), atol=1e-4, rtol=1e-4)


def test_losses_by_hand():
    ratio = torch.tensor([1.5, 1.5, 0.5, 0.5], requires_grad=True)
    loss = ppo.policy_loss(ratio, torch.tensor([2.0, -2.0, 2.0, -2.0]), 0.2)
    assert loss.item() == pytest.approx(-(2.4 - 3 + 1 - 1.6) / 4)
    assert torch.autograd.grad(loss, ratio)[0].tolist() == [0, 0.5, -0.5, 0]
    value, old, target = torch.tensor([[1.0, -1.0], [0.0, 0.0], [2.0, 2.0]])
    assert ppo.value_loss(value, old, target, None).item() == pytest.approx((1 + 9) / 4)
    assert ppo.value_loss(value, old, target, 0.5).item() == pytest.approx((2.25 + 9) / 4)


def test_running_moments_are_those_of_all_rows_even_far_from_zero():
    moments, rows = ppo.RunningMoments(3), 1e6 + torch.randn(50, 3, dtype=torch.float64)
    for part in rows.split([1, 20, 29]):
        moments.update(part)
    torch.testing.assert_close((moments.mean, moments.variance), (rows.mean(0), rows.var(0, correction=0)))


def gathered(flags, steps=5):
    """A script's parts after one rollout, with the buffer and advantages that only its closures hold."""
    parts = set_up("ppo_gpu", flags)
    for _ in range(steps):
        parts["collect"]()
    parts["prepare"]()
    return parts | closed_over(parts["update"])


def test_a_rollout_bootstraps_from_the_observation_before_the_reset():
    flags = f"--env-id {ROOT}/tests/simulators.py:Counter --env-kwargs truncates=True end=2 --gamma 0.9 --gae-lambda 0"
    with mock.patch.object(ppo.Categorical, "sample", lambda self: torch.zeros(8, 1, dtype=torch.int64)):
        parts = gathered(f"{flags} --no-norm-obs --no-norm-reward")
    assert parts["rollout"]["obs"][:, 0, 0].tolist() == [0, 1, 0, 1, 0]
    value = parts["critic"](torch.arange(3.0)[:, None])[:, 0].detach()
    torch.testing.assert_close((parts["values"] + parts["advantages"])[:, 0], 1 + 0.9 * value[[1, 2, 1, 2, 1]])


def test_rewards_are_scaled_by_the_deviation_of_returns_that_restart():
    parts = gathered("--env-kwargs max_episode_steps=3 --no-stagger --gamma 0.5 --gae-lambda 0")
    deviation = np.std([1, 1.5, 1.75, 1, 1.5])
    reward = parts["values"] + parts["advantages"] - 0.5 * parts["critic"](parts["rollout"]["next_obs"])[..., 0]
    torch.testing.assert_close(reward, torch.full((5, 8), 1 / deviation))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_ratios_start_at_1_although_the_normaliser_moves(env_id):
    metrics = gathered(f"--env-id {env_id}")["update"]()
    assert metrics["losses/approx_kl"].abs() < 1e-7 and metrics["losses/clipfrac"] == 0


def test_the_a2c_preset_takes_the_plain_policy_gradient():
    args = parse_args(ppo.Args, ppo.PRESETS, ["--preset", "a2c"])
    assert (args.num_minibatches, args.update_epochs, args.gae_lambda, args.norm_adv) == (1, 1, 1, False)
    parts = gathered("--preset a2c --num-minibatches 1 --max-grad-norm 0 --ent-coef 0.1")
    rollout, optimizer = parts["rollout"], parts["optimizer"]
    policy = distributions.Categorical(logits=parts["policy"].actor(rollout["obs"]))
    loss = -(policy.log_prob(rollout["action"][..., 0]) * parts["advantages"] + 0.1 * policy.entropy()).mean()
    error = nn.functional.mse_loss(parts["critic"](rollout["obs"])[..., 0], parts["values"] + parts["advantages"])
    wanted = optimizer.gradients(loss + 0.25 * error)
    with mock.patch.object(optimizer, "step") as step:
        parts["update"]()
    torch.testing.assert_close(step.call_args.args[0], wanted)


def test_evaluation_leaves_the_normaliser_alone():
    policy = gathered("")["policy"]
    before = {name: value.clone() for name, value in policy.state_dict().items()}
    gpu_envs.evaluate(policy, "CartPole-v1", 3)
    assert before["obs_moments.count"] == 40
    torch.testing.assert_close(dict(policy.state_dict()), before, atol=0, rtol=0)


def test_refusals():
    with pytest.raises(RunError, match="trains one agent"):
        train("ppo_gpu", "--env-id simple_spread")
    with pytest.raises(RunError, match="minibatches of 2 or more"):
        module_of("ppo_gpu").Args(num_envs=1, num_steps=4, num_minibatches=4)


@pytest.mark.parametrize(
    ("flags", "least"),
    [("", 475), ("--preset a2c", 200), ("--preset pendulum --total-timesteps 4e5", -400)],
)
def test_it_learns(flags, least):
    """Random actions score 22 on CartPole and −1,200 on Pendulum."""
    assert train("ppo_gpu", flags, quick=False)["eval_return"] >= least


def test_the_learning_rate_follows_the_divergence_by_hand():
    kl, adapted = torch.tensor([0.021, 0.019, 0.006, 0.004, 0.0]), module_of("ppo_gpu").adapted_rate
    assert adapted(torch.tensor(3e-3), kl, 0.01).tolist() == pytest.approx([2e-3, 3e-3, 3e-3, 4.5e-3, 3e-3])
    assert adapted(torch.tensor([1.2e-5, 9e-3]), kl[[0, 3]], 0.01).tolist() == pytest.approx([1e-5, 1e-2])


@pytest.mark.parametrize("start", [1e-5, 1e-2])
def test_a_desired_kl_is_kept_from_any_learning_rate(start, without_export):
    flags = f"--env-id Pendulum-v1 --num-envs 64 --total-timesteps 12800 --learning-rate {start} --desired-kl 1e-3"
    train("ppo_gpu", f"{flags} --log-interval 6400 --run-dir run")
    last = rows("run")[-1]
    assert 3e-4 < last["losses/approx_kl"] < 3e-3 and 1e-5 < last["charts/learning_rate"] < 1e-2


def test_layers_by_flag_and_another_activation_is_no_starting_point(without_export):
    flags = "--preset locomotion --env-id quadrotor --hidden-sizes 9 8 7"
    parts = set_up("ppo_gpu", flags)
    for network, ends in ((parts["policy"].actor, (17, 4)), (parts["critic"], (26, 1))):
        assert [layer.weight.shape for layer in network[::2]] == [(9, ends[0]), (8, 9), (7, 8), (ends[1], 7)]
        assert [type(layer) for layer in network[1::2]] == [torch.nn.ELU] * 3
    train("ppo_gpu", f"{flags} --total-timesteps 40 --run-dir run")
    with pytest.raises(RunError, match="was trained with --activation elu"):
        train("ppo_gpu", f"{flags} --activation tanh --init-from run")
