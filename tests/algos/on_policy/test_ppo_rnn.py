import pytest
import torch
from support import ROOT, closed_over, set_up, train
from torch import nn

import gpu_envs
from gpu_algos import ppo_rnn_gpu as ppo

pytestmark = pytest.mark.usefixtures("without_export")

CUE = f"--env-id {ROOT}/tests/simulators.py:Cue"


def test_the_memory_is_torchs_gru():
    policy, cell = set_up("ppo_rnn_gpu")["policy"], nn.GRUCell(16, 16)
    cell.weight_ih, cell.bias_ih = policy.encode[-1].parameters()
    cell.weight_hh, cell.bias_hh = policy.recall.parameters()
    x, hidden = torch.randn(5, 2), torch.randn(5, 16)
    torch.testing.assert_close(policy.remember(policy.encode(x), hidden), cell(policy.encode[:2](x), hidden))


@pytest.mark.parametrize("flags", [CUE, "--env-id Pendulum-v1 --env-kwargs max_episode_steps=3"])
def test_ratios_are_1_before_any_update_across_episode_ends(flags, monkeypatch):
    found, ratios = set_up("ppo_rnn_gpu", f"{flags} --learning-rate 0"), []
    nn.init.normal_(found["policy"].actor[-1].weight)
    monkeypatch.setattr(ppo, "policy_loss", lambda ratio, *_: ratios.append(ratio.detach()) or ratio.mean())
    for _ in range(10):
        found["collect"]()
    rollout = closed_over(found["update"])["rollout"]
    assert rollout["done"][:-1].any() and rollout["hidden"][0].any()
    assert not rollout["hidden"][1:][rollout["done"][:-1]].any()
    found["prepare"]()
    found["update"]()
    assert (ratios[0] - 1).abs().max() < 1e-5


def test_the_successors_value_is_the_next_steps_value():
    found = set_up("ppo_rnn_gpu", "--no-norm-obs --no-norm-reward --env-kwargs max_episode_steps=None")
    for _ in range(5):
        found["collect"]()
    rollout = closed_over(found["update"])["rollout"]
    torch.testing.assert_close(rollout["next_value"][:-1], rollout["value"][1:])


def test_advantages_and_the_clipped_loss_by_hand():
    ones, done = torch.ones(4, 1), torch.tensor([[False], [True], [False], [False]])
    advantage = ppo.gae(ones, 0 * ones, 0 * ones, done & False, done, 0.9, 1.0)
    assert advantage.flatten().tolist() == pytest.approx([1.9, 1, 1.9, 1])
    assert ppo.policy_loss(torch.tensor([1.5, 1.5]), torch.tensor([2.0, -2.0]), 0.2) == pytest.approx(-(2.4 - 3) / 2)


def test_cartpole_without_velocities_shows_position_and_angle_of_the_same_physics():
    seen = []
    for env_id in ("CartPole-v1", "cartpole_no_velocity"):
        env = gpu_envs.make(env_id, 4)
        env.reset(seed=1)
        seen.append(torch.stack([env.step(torch.ones(4, dtype=torch.int64))[0] for _ in range(20)]))
    assert torch.equal(seen[0][..., [0, 2]], seen[1]) and env.single_observation_space.shape == (2,)


def test_it_learns_to_remember_under_masks():
    """Without memory half of the episodes are lost."""
    assert train("ppo_rnn_gpu", f"{CUE} --total-timesteps 12000 --num-envs 16 --eval-episodes 50")["eval_return"] == 1


def test_it_learns_to_balance_without_velocities():
    flags = "--total-timesteps 61_440 --env-kwargs max_episode_steps=200"
    assert train("ppo_rnn_gpu", flags, quick=False)["eval_return"] > 120
