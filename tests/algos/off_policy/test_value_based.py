"""DQN, PQN and discrete SAC."""

import math
from unittest import mock

import pytest
import torch
from support import closed_over, set_up_unscaled, train

from gpu_algos import dqn_gpu as dqn
from gpu_algos import pqn_gpu as pqn
from gpu_algos import sac_discrete_gpu as sac
from gpu_buffers.run import RunError

pytestmark = pytest.mark.usefixtures("without_export")


def always(network, *outputs):
    """Make the network give these outputs, whatever it sees."""
    network[-1].weight.data.zero_()
    network[-1].bias.data = torch.tensor(outputs).view_as(network[-1].bias)


def transition(**fields):
    numbers = {"action": 0, "reward": 1.0, "terminated": False, "discount": 0.5, **fields}
    return {
        "obs": torch.zeros(1, 4),
        "next_obs": torch.zeros(1, 4),
        **{n: torch.tensor([v]) for n, v in numbers.items()},
    }


def test_duelling_values_by_hand():
    assert set_up_unscaled("dqn_gpu")["policy"].action_values(torch.tensor([[10.0, 1.0, 3.0]])).tolist() == [[9, 11]]


@pytest.mark.parametrize(
    ("flags", "terminated", "target"), [("", False, 1 + 0.5 * 6), ("--no-double", False, 1 + 0.5 * 10), ("", True, 1)]
)
def test_dqn_loss_and_target_update_by_hand(flags, terminated, target):
    found = set_up_unscaled("dqn_gpu", f"--no-dueling --learning-rate 0 --tau 0.25 {flags}")
    always(found["policy"].network, 2.0, 3.0)
    always(found["target_network"], 10.0, 6.0)
    with mock.patch.object(found["replay"], "sample_n_step", return_value=transition(terminated=terminated)):
        assert found["update"]()["losses/td_loss"] == pytest.approx((2 - target) ** 2)
    assert found["target_network"][-1].bias.tolist() == [8, 5.25]


def test_dqn_weighs_its_loss_and_hands_back_the_errors():
    found = set_up_unscaled("dqn_gpu", "--no-dueling --prioritized")
    always(found["policy"].network, 2.0, 3.0)
    always(found["target_network"], 10.0, 6.0)
    replay = found["replay"]
    replay.sample_n_step, replay.update_priorities = (
        mock.Mock(return_value=transition(weight=0.25, index=7)),
        mock.Mock(),
    )
    assert found["update"]()["losses/td_loss"] == pytest.approx(0.25 * 2**2)
    assert [value.item() for value in replay.update_priorities.call_args.args] == [7, -2]


@pytest.mark.parametrize("hold", [1, 10])
def test_held_random_actions_keep_epsilons_share(hold):
    found = set_up_unscaled(
        "dqn_gpu", f"--env-id MountainCar-v0 --num-envs 2000 --buffer-size 1e5 --exploration-hold {hold}"
    )
    closed_over(found["collect"].__wrapped__)["epsilon"].fill_(0.3)
    always(found["policy"].network, 0.0, 1.0, 0.0, 0.0)
    for _ in range(50):
        found["collect"]()
    before, after = found["replay"]._layout.unpack(found["replay"]._blocks)["action"].view(50, 2000)[-2:]
    assert (after.bincount() / 2000).tolist() == pytest.approx([0.8, 0.1, 0.1], abs=0.03)
    assert (after == before)[before > 0].float().mean() == pytest.approx(1 - 0.9 / hold, abs=0.05)


@pytest.mark.parametrize("script", ["dqn_gpu", "sac_discrete_gpu", "td3_gpu", "sac_gpu"])
def test_replay_holds_raw_observations_and_the_learner_sees_todays_moments(script):
    found = set_up_unscaled(script)
    found["obs"].fill_(10)
    found["collect"]()
    policy, seen = found["policy"], []
    policy.obs_moments.mean.fill_(6)
    policy.obs_moments.variance.fill_(4)
    (policy.network if script == "dqn_gpu" else policy.actor)[0].register_forward_pre_hook(lambda _, x: seen.extend(x))
    found.get("update", found.get("update_actor"))()
    assert seen[-1].unique().tolist() == [2] and policy.obs_moments.count == 8


@pytest.mark.parametrize(
    ("q_lambda", "done", "terminated", "expected"),
    [
        (0.0, False, False, [1 + 5, 2 + 10, 4 + 15]),
        (1.0, False, False, [1 + 1 + 1 + 30 / 8, 2 + 2 + 30 / 4, 19]),
        (0.5, False, False, [1 + 0.5 * (5 + 11.75 / 2), 2 + 0.5 * (10 + 19 / 2), 19]),
        (0.5, True, False, [1 + 0.5 * (5 + 6), 12, 19]),
        (0.5, True, True, [1 + 0.5 * (5 + 1), 2, 19]),
    ],
)
def test_lambda_returns_by_hand(q_lambda, done, terminated, expected):
    """γ is 0.5, and any end is after the second step."""
    columns = [1.0, 2.0, 4.0], [10.0, 20.0, 30.0], [False, terminated, False], [False, done, False]
    returns = pqn.lambda_returns(*(torch.tensor(column)[:, None] for column in columns), 0.5, q_lambda)
    assert returns.flatten().tolist() == pytest.approx(expected)


def test_n_step_targets_reach_dqn_as_a_discount():
    target = dqn.td_target(
        torch.tensor([3.0, 2, 2]), torch.full((3,), 16.0), torch.arange(3) == 2, 0.5 ** torch.tensor([3, 2, 2])
    )
    assert target.tolist() == [5, 6, 2]


def test_discrete_sac_losses_by_hand():
    log_probs, values = torch.tensor([[0.25], [0.75]]).log(), torch.tensor([[[4.0], [12.0]], [[6.0], [8.0]]])
    entropy = 0.5623
    assert sac.soft_value(log_probs, values, torch.tensor(2.0)).item() == pytest.approx(7 + 2 * entropy, abs=1e-3)

    found = set_up_unscaled("sac_discrete_gpu", "--alpha 2 --gamma 0.5 --target-entropy-scale 0.9")
    always(found["policy"].actor, 0.0, math.log(3))
    always(found["critics"], 1.0, 2.0, 3.0, 0.0)
    always(found["target_critics"], 4.0, 12.0, 6.0, 8.0)
    with mock.patch.object(found["replay"], "sample", return_value=transition()):
        logged = found["update"]()
    target = 1 + 0.5 * (7 + 2 * entropy)
    assert logged["losses/qf_loss"].tolist() == pytest.approx([(1 - target) ** 2, (3 - target) ** 2], abs=1e-3)
    assert logged["losses/actor_loss"] == pytest.approx(-0.25 - 2 * entropy, abs=1e-3)
    assert found["log_alpha"] > math.log(2)  # the entropy is under 0.9 log 2


@pytest.mark.parametrize("script", ["dqn_gpu", "pqn_gpu", "sac_discrete_gpu"])
def test_other_actions_are_refused(script):
    with pytest.raises(RunError, match="needs Discrete actions"):
        train(script, "--env-id Pendulum-v1")


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("dqn_gpu", "--total-timesteps 64_000 --prioritized"),
        ("pqn_gpu", "--total-timesteps 307_200"),
        ("sac_discrete_gpu", "--total-timesteps 32_000"),
    ],
)
def test_it_learns(script, flags):
    """A random policy lasts 22 steps."""
    assert train(script, f"{flags} --env-kwargs max_episode_steps=200", quick=False)["eval_return"] > 120
