import sys
from unittest import mock

import pytest
import swarm_on_two_ranks
import torch
from on_two_ranks import gradients_of
from support import LOOPBACK, free_port, module_of, read_json, rows, set_up, shell, train

import gpu_envs
from gpu_algos import maddpg_swarm_gpu as swarm
from gpu_benchmark.commands.capture import identical
from gpu_buffers import ReplayBuffer

pytestmark = pytest.mark.usefixtures("without_export")

KINDS = torch.eye(2)[[0, 0, 1, 0, 1]]


def test_targets_and_the_actors_loss_by_hand():
    target = swarm.td_target(torch.ones(2, 1), torch.full((2, 1), 10.0), torch.tensor([[False], [True]]), 0.9)
    assert target.tolist() == [[10], [1]]
    logits, real = torch.tensor([[[1.0, 2.0], [4.0, 99.0]]]), torch.tensor([[1.0, 1.0], [1.0, 0.0]])
    assert swarm.shared_actor_loss(torch.tensor([[1.0, 3.0]]), logits, real, 0.1).item() == pytest.approx(0.7 - 2)


def test_agents_of_one_kind_can_swap_places_and_others_cannot():
    critic, obs, action = swarm.PooledCritic(KINDS, 7, 3, 16), torch.randn(4, 5, 7), torch.rand(4, 5, 3)
    alike, unlike = [3, 0, 4, 1, 2], [0, 1, 3, 2, 4]
    torch.testing.assert_close(critic(obs[:, alike], action[:, alike]), critic(obs, action)[:, alike])
    assert not torch.allclose(critic(obs[:, unlike], action[:, unlike]), critic(obs, action)[:, unlike])


def test_own_actions_give_the_values_and_gradients_of_a_loop_over_agents():
    critic, obs, replayed = swarm.PooledCritic(KINDS, 7, 3, 16), torch.randn(4, 5, 7), torch.rand(4, 5, 3)
    action = torch.rand(4, 5, 3, requires_grad=True)
    ours = critic.with_own_action(obs, action, critic.embed(obs, replayed).detach())
    alone = [torch.where(torch.arange(5)[:, None] == i, action, replayed) for i in range(5)]
    plain = torch.stack([critic(obs, joint)[:, i] for i, joint in enumerate(alone)], dim=1)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(value.sum(), action) for value in (ours, plain)))


def test_geometry_by_hand():
    """Neighbours at (0.3, 0.4) and (−2, 0), and an empty slot. The first is nearer to the second of three landmarks."""
    obs = torch.tensor([[[0.0, -3, 1, 1, 0, 0, 0.3, 0.4, -2, 0, 0, 0]]])
    found = swarm.geometry(obs, gpu_envs.Surroundings((6, 12), (0, 6), 1.0), torch.tensor([1.0, 3.0]))
    assert found.flatten().tolist() == pytest.approx([0.3, 1.5 - 1, 0.4, 2, 0.5, 2, 0, 0, -1])


def test_spread_says_where_its_surroundings_are():
    env = gpu_envs.make("simple_spread", N=3)
    obs, where = env.reset()[0][0, 0], env.surroundings
    position = env.state["position"][0]
    torch.testing.assert_close(obs[slice(*where.neighbors)], (position[1:] - position[0]).flatten())
    torch.testing.assert_close(obs[slice(*where.landmarks)], (env.state["landmarks"][0] - position[0]).flatten())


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
    parts = set_up("maddpg_swarm_gpu", "--gamma 0 --no-geometry --n-step 1")
    parts["collect"]()
    batch = parts["replay"].sample(16) | {"obs": torch.full((16, 3, 34), 10.0), "reward": torch.full((16, 3), 10.0)}
    for moments in (parts["policy"].obs_moments, parts["reward_moments"]):
        moments.count.zero_()
        for value in (4.0, 8.0):  # mean 6, deviation 2
            moments.update(torch.full((1, *moments.mean.shape), value))
    wanted = (parts["critic"](torch.full((16, 3, 34), 2.0), batch["action"]) - 5).square().mean()
    with mock.patch.object(parts["replay"], "sample", return_value=batch):
        torch.testing.assert_close(parts["update"]()["losses/qf_loss"], wanted)


def test_a_target_spans_three_steps_and_stops_at_a_time_limit():
    parts = set_up("maddpg_swarm_gpu", "--gamma 0.5 --no-norm-reward --train-on own --env-kwargs max_cycles=4")
    for _ in range(12):
        parts["collect"]()
    batch = parts["replay"].sample_n_step(200, 3, 0.5)
    assert set(batch["discount"].tolist()) == {0.5, 0.25, 0.125} and batch["done"][batch["discount"] > 0.125].all()
    parts["target_critic"].head[-1].weight.zero_()
    parts["target_critic"].head[-1].bias.fill_(16)
    value = parts["critic"](parts["policy"].features(batch["obs"]), batch["action"])
    wanted = (value - batch["reward"] - 16 * batch["discount"][:, None]).square().mean()
    with mock.patch.object(parts["replay"], "sample_n_step", return_value=batch) as sample:
        torch.testing.assert_close(parts["update"]()["losses/qf_loss"], wanted)
    sample.assert_called_once_with(16, 3, 0.5)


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


def test_clipping_is_off_by_default_and_limits_each_network_alone():
    def update(flags):
        parts = set_up("maddpg_swarm_gpu", flags)
        parts["collect"]()
        with (
            mock.patch.object(parts["critic_optimizer"], "step") as critic_step,
            mock.patch.object(parts["actor_optimizer"], "step") as actor_step,
        ):
            logged = parts["update"]()
        gradients = [torch.cat([g.flatten() for g in step.call_args.args[0]]) for step in (critic_step, actor_step)]
        return gradients, [logged["losses/qf_grad_norm"], logged["losses/actor_grad_norm"]]

    (critic, actor), norms = update("")
    torch.testing.assert_close(norms, [critic.norm(), actor.norm()])
    assert critic.norm() > 0.5 > actor.norm() > 1e-4
    torch.testing.assert_close(update("--max-grad-norm 0.5"), ([0.5 * critic / critic.norm(), actor], norms))
    torch.testing.assert_close(update("--max-grad-norm 1e-4")[0][1] / 1e-4, actor / actor.norm())


@pytest.mark.parametrize("script", ["maddpg_gpu", "maddpg_swarm_gpu"])
@pytest.mark.parametrize(("flags", "storage"), [("", None), ("--buffer-on-cpu", "cpu")])
def test_replay_on_the_cpu_is_asked_for_and_never_captured(script, flags, storage):
    module, may_capture = module_of(script), {}

    def accelerate(self, function, capturable=True, calls=1):
        may_capture[function.__name__] = capturable
        return function

    with (
        mock.patch("gpu_buffers.run.stream.ReplayBuffer", wraps=ReplayBuffer) as made,
        mock.patch.object(module.Run, "accelerate", accelerate),
    ):
        train(script, f"{flags} --total-timesteps 64")
    assert made.call_args.args[3] == storage and may_capture["collect"] == may_capture["update"] == (not storage)


@pytest.mark.cuda
def test_a_gpu_learns_from_replay_on_the_cpu():
    parts = set_up("maddpg_swarm_gpu", "--device cuda --buffer-on-cpu")
    parts["collect"]()
    assert parts["replay"].storage_device.type == "cpu" and parts["update"]()["losses/qf_loss"].is_cuda


@pytest.mark.slow
def test_two_ranks_are_one_process_on_the_joined_data():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    done = shell([*launcher, "--master-port", free_port(), swarm_on_two_ranks.__file__], env=LOOPBACK)
    assert done.returncode == 0, done.stderr
    first, second = (torch.load(f"{rank}.pt") for rank in (0, 1))

    parts = set_up("maddpg_swarm_gpu", swarm_on_two_ranks.UPDATE)
    for name, state in first["modules"].items():
        parts[name].load_state_dict(state)
    joined = {name: torch.cat([value, second["batch"][name]]) for name, value in first["batch"].items()}
    with mock.patch.object(ReplayBuffer, "sample", return_value=joined):
        torch.testing.assert_close(first["gradients"], gradients_of(parts["update"]), rtol=1e-4, atol=1e-6)

    for name in ("whole", "graph"):
        assert identical(first[name]["modules"], second[name]["modules"])
        assert len(first[name]["obs"]) == 4 and not torch.equal(first[name]["obs"], second[name]["obs"])
        assert first[name]["result"]["env_steps"] == 640
    assert identical(first["resumed"]["modules"], first["whole"]["modules"]) and first["stopped"]["exit"]

    # After one step, the moments are those of both ranks' first observations and rewards.
    modules = first["one step"]["modules"]
    for name, mean, variance in [
        ("obs", modules["policy"]["obs_moments.mean"], modules["policy"]["obs_moments.variance"]),
        ("reward", modules["reward_moments"]["mean"], modules["reward_moments"]["variance"]),
    ]:
        seen = torch.cat([rank["first step"][name] for rank in (first, second)])
        seen = (parts["policy"].describe(seen) if name == "obs" else seen).reshape(-1, len(mean))
        torch.testing.assert_close([mean.float(), variance.float()], [seen.mean(0), seen.var(0, correction=0)])


def test_it_learns():
    """With 6 agents, standing still scores −35 ± 0.6 over these 200 episodes."""
    assert train("maddpg_swarm_gpu", "--env-kwargs N=6 --total-timesteps 64000", quick=False)["eval_return"] > -30
