from unittest import mock

import pytest
import torch
from support import read_json, rows, set_up, train

import gpu_envs
from gpu_algos import maddpg_swarm_gpu as swarm

pytestmark = pytest.mark.usefixtures("without_export")

KINDS = torch.eye(2)[[0, 0, 1, 0, 1]]


def test_targets_and_the_actors_loss_by_hand():
    target = swarm.td_target(torch.ones(2, 1), torch.full((2, 1), 10.0), torch.tensor([False, True]), gamma=0.9)
    assert target.tolist() == [[10], [1]]
    logits, real = torch.tensor([[[1.0, 2.0], [4.0, 99.0]]]), torch.tensor([[1.0, 1.0], [1.0, 0.0]])
    assert swarm.actor_loss(torch.tensor([[1.0, 3.0]]), logits, real, 0.1).item() == pytest.approx(0.7 - 2)


def test_agents_of_one_kind_can_swap_places_and_others_cannot():
    critic, obs, action = swarm.Critic(KINDS, 7, 3, 16), torch.randn(4, 5, 7), torch.rand(4, 5, 3)
    alike, unlike = [3, 0, 4, 1, 2], [0, 1, 3, 2, 4]
    torch.testing.assert_close(critic(obs[:, alike], action[:, alike]), critic(obs, action)[:, alike])
    assert not torch.allclose(critic(obs[:, unlike], action[:, unlike]), critic(obs, action)[:, unlike])


def test_own_actions_give_the_values_and_gradients_of_a_loop_over_agents():
    critic, obs, replayed = swarm.Critic(KINDS, 7, 3, 16), torch.randn(4, 5, 7), torch.rand(4, 5, 3)
    action = torch.rand(4, 5, 3, requires_grad=True)
    ours = critic.with_own_action(obs, action, critic.embed(obs, replayed).detach())
    alone = [torch.where(torch.arange(5)[:, None] == i, action, replayed) for i in range(5)]
    plain = torch.stack([critic(obs, joint)[:, i] for i, joint in enumerate(alone)], dim=1)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(value.sum(), action) for value in (ours, plain)))


def test_the_weights_do_not_grow_with_the_agents():
    parts = [set_up("maddpg_swarm_gpu", f"--env-kwargs N={count}") for count in (6, 48)]
    shapes = [[p.shape for name in ("policy", "critic") for p in each[name].parameters()] for each in parts]
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize(("continuous", "padding"), [(True, 0.0), (False, 50.0)])
def test_noise_differs_by_row_and_agent_and_never_reaches_padding(continuous, padding):
    policy = swarm.Policy(gpu_envs.make("simple_speaker_listener", continuous_actions=continuous), swarm.Args())
    logits = torch.zeros(4000, 2, 5)
    logits[:, 0, 3:] = padding
    action = policy.sample(logits, noise=1.0)
    assert not action[:, 0, 3:].any() and action[..., :3].std(0).min() > 0.1
    assert torch.corrcoef(action[..., 0].T)[0, 1].abs() < 0.06


def test_replayed_rows_are_scaled_by_the_latest_moments():
    parts = set_up("maddpg_swarm_gpu", "--gamma 0")
    parts["collect"]()
    batch = parts["replay"].sample(16) | {"obs": torch.full((16, 3, 34), 10.0), "reward": torch.full((16, 3), 10.0)}
    for moments in (parts["policy"].obs_moments, parts["reward_moments"]):
        moments.count.zero_()
        for value in (4.0, 8.0):  # mean 6, deviation 2
            moments.update(torch.full((1, *moments.mean.shape), value))
    wanted = (parts["critic"](torch.full((16, 3, 34), 2.0), batch["action"]) - 5).square().mean()
    with mock.patch.object(parts["replay"], "sample", return_value=batch):
        torch.testing.assert_close(parts["update"]()["losses/qf_loss"], wanted)


def test_the_shaped_reward_trains_but_is_never_reported():
    untrained = "--learning-starts 10000 --env-kwargs N=8"
    for folder, reward in enumerate(("own", "difference", "shaped")):
        train("maddpg_swarm_gpu", f"{untrained} --train-on {reward} --run-dir {folder}")
    assert rows("0", timeless=True) == rows("1", timeless=True) == rows("2", timeless=True)
    assert rows("1")[-2]["charts/episodic_return"] < -20
    assert read_json("1/config.json")["env_kwargs"]["num_agent_neighbors"] == 5
    blocks = [
        torch.load(f"{folder}/checkpoint.pt")["state"]["replay"]["blocks"]["torch.float32"] for folder in range(3)
    ]
    own, difference, shaped = (block[:, -8:] for block in blocks)  # rewards are a row's last floats
    assert own.max() < 0 < difference.mean() and (shaped < difference).all()


def test_it_learns():
    """With 6 agents, standing still scores −35 ± 0.6 over these 200 episodes."""
    assert train("maddpg_swarm_gpu", "--env-kwargs N=6 --total-timesteps 64000", quick=False)["eval_return"] > -30
