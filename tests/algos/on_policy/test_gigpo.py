from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import ROOT, closed_over, rows, set_up, train

from gpu_algos import gigpo_gpu
from gpu_algos.gigpo_gpu import Args, advantages_of, critic_data, label_states, relative, returns_to_go

pytestmark = pytest.mark.usefixtures("without_export")

SALT = torch.randint(2**62, (9,), generator=torch.Generator().manual_seed(0)) * 2 + 1


def advantages(**flags):
    """Two groups of two episodes, by column. States 1 and 3 recur within the first, and 1 in the second too."""
    obs = torch.tensor([[1.0, 1, 1, 1], [3, 2, 5, 6], [1, 3, 1, 1]])[..., None]
    reward = torch.tensor([[0.0, 0, 1, 1], [0, 0, 0, 0], [0, 4, 0, 0]])
    playing = torch.tensor([[True] * 4, [True, True, True, False], [True, True, False, False]])
    args = Args(num_envs=4, group_size=2, gamma=0.5, **flags)
    return advantages_of(obs, reward, playing, SALT[:2], args).T


def test_advantages_by_hand():
    """From state 1 the first group's returns are 0, 1 and 0, and from state 3 they are 0 and 4."""
    episode = torch.tensor([[-2.0] * 3, [2] * 3, [0] * 3, [0] * 3])
    step = torch.tensor([[-1 / 3, -2, -1 / 3], [2 / 3, 0, 2], [0] * 3, [0] * 3])
    torch.testing.assert_close(advantages(norm_adv=False, step_weight=0.5), episode + 0.5 * step)
    deviations = torch.tensor([[3**-0.5, 8**0.5, 3**-0.5], [3**-0.5, 1, 8**0.5], [1] * 3, [1] * 3])
    torch.testing.assert_close(advantages(), episode / 8**0.5 + step / deviations)
    torch.testing.assert_close(advantages(step_weight=0), episode / 8**0.5)


def test_returns_by_hand_leave_the_rewards_alone():
    reward = torch.tensor([[1.0, 0], [2, 0], [4, 8]])
    assert returns_to_go(reward, 0.5).tolist() == [[3, 2], [4, 4], [4, 8]] and reward[0].tolist() == [1, 0]
    assert returns_to_go(reward[:1], 0.5).tolist() == [[1, 0]]


def test_equal_returns_give_no_advantage():
    value = torch.full((7,), 123.456)
    assert relative(value, value.long() * 0, value > 0, normalise=True).abs().max() < 1e-6


@given(arrays(np.float32, (12, 3), elements=st.sampled_from([0.0, -0.0, 1.0, -1.0, 2.0**-20])))
def test_labels_are_equal_exactly_where_group_and_state_are(obs):
    obs, group = torch.tensor(obs), torch.arange(12) % 2
    labels = label_states(obs, group, SALT[:4])
    same = (obs[:, None] == obs).all(2) & (group[:, None] == group)
    assert torch.equal(labels[:, None] == labels, same) and labels.max() < 12


def test_steps_after_an_episodes_end_change_no_weight():
    def weights(garbage):
        parts = set_up("gigpo_gpu", "--num-steps 30 --num-minibatches 1")
        for _ in range(30):
            parts["collect"]()
        rollout = closed_over(parts["update"])["rollout"]
        assert not rollout["playing"].all() and not rollout["reward"][~rollout["playing"]].any()
        rollout["obs"][~rollout["playing"]] = rollout["log_prob"][~rollout["playing"]] = garbage
        closed_over(parts["prepare"].__wrapped__)["returns"].copy_(returns_to_go(rollout["reward"], 0.95))
        parts["prepare"](), parts["update"]()
        return list(parts["policy"].parameters())

    torch.testing.assert_close(weights(0.0), weights(-500.0), atol=0, rtol=0)


def test_training_compares_steps_by_the_returns_of_the_latest_rollout():
    agrees = []

    def both_ways(*given):
        agrees.append(torch.equal(advantages_of(*given), advantages_of(*given[:5])))
        return advantages_of(*given)

    with mock.patch.object(gigpo_gpu, "advantages_of", both_ways):
        train("gigpo_gpu", "--num-steps 30")
    assert agrees == [True] * 3


def test_an_outside_simulator_rests_once_all_have_ended_and_gets_no_masked_action():
    result = train("gigpo_gpu", f"--env-id {ROOT}/tests/simulators.py:Counter --total-timesteps 1 --run-dir run")
    assert result["env_steps"] <= 3 * 8 and 1 <= rows("run")[-1]["charts/episodic_length"] <= 3
    assert train("gigpo_gpu", "--env-id gym:Taxi-v4 --env-kwargs max_episode_steps=5")["eval_return"] == -5


def test_the_critic_sees_the_similar_states_of_the_groups_other_episodes_and_no_others():
    """States 0 and 0.1 are similar. The first episode is twice in them, and the second group has no step in common."""
    obs = torch.tensor([[0, 0.1, 0, 9], [0.1, 9, 5, 5]])[..., None]
    playing = torch.tensor([[True] * 4, [True, True, False, False]])
    returns, outcomes = torch.tensor([[3.0, 1, 1, 3], [1, 3, 99, 99]]), torch.tensor([[0.0, 2, 2, 0]] * 2)
    args = Args(num_envs=4, group_size=2, critic=True)
    inputs, target = critic_data(obs, torch.stack([returns, outcomes], 2), playing, SALT[:2], args)
    wanted = [[1.0, -1], [-1, 1], [-1, 1], [1, -1], [-1, -1], [1, 1]]
    torch.testing.assert_close(target[:6], torch.tensor(wanted), atol=1e-3, rtol=0)
    wanted = [[-1.0, 1, 1], [0, -1, 1], [0, 0, 0], [0, 0, 0], [-1, 1, 1], [0, 0, 0]]
    torch.testing.assert_close(inputs[:6, :3], torch.tensor(wanted), atol=1e-3, rtol=0)


def test_the_critics_outcome_is_success_where_there_is_such_a_score(probe):
    with mock.patch.object(gigpo_gpu, "critic_data", wraps=critic_data) as spy:
        train("gigpo_gpu", "--critic --num-steps 3 --total-timesteps 1")
        flags = "--critic --env-id probe --env-kwargs terminates=True --num-steps 3 --total-timesteps 1"
        with mock.patch("probe.Probe.scores", lambda self, state: {"success": 0.25 * state["started"]}):
            train("gigpo_gpu", flags)
    cartpole, scored = (call.args[1][:, 0].tolist() for call in spy.call_args_list)
    assert cartpole == [[1.75, 3], [1.5, 3], [1, 3]] and scored == [[1.5, 0.25], [1, 0.25], [0, 0.25]]


@pytest.mark.parametrize(("flag", "returns"), [("", [-1.5, -1]), ("--no-step-penalties", [0, 0])])
def test_penalties_can_be_left_out_of_the_steps_returns_alone(flag, returns):
    flags = f"--env-id MountainCar-v0 --gamma 0.5 --num-steps 2 --total-timesteps 1 {flag}"
    with mock.patch.object(gigpo_gpu, "advantages_of", wraps=advantages_of) as spy:
        train("gigpo_gpu", flags)
    assert spy.call_args.args[5][:, 0].tolist() == returns and spy.call_args.args[1][:, 0].tolist() == [-1, -1]


@pytest.mark.parametrize("method", ["--step-weight 0", "--step-weight 1", "--critic"])
def test_it_learns(method):
    flags = f"--env-kwargs max_episode_steps=100 --total-timesteps 96000 {method}"
    assert train("gigpo_gpu", flags, quick=False)["eval_return"] > 90
