import copy
from unittest import mock

import pytest
import torch
from support import set_up_unscaled, train
from torch import nn

import gpu_envs
from gpu_algos import maddpg_gpu as maddpg
from gpu_buffers.run import RunError, parse_args
from gpu_buffers.run.networks import StackedLinear

pytestmark = pytest.mark.usefixtures("without_export")


def test_only_termination_stops_the_bootstrap():
    target = maddpg.td_target(torch.ones(1, 2), torch.full((1, 2), 10.0), torch.tensor([False, True]), discount=0.9)
    assert target.tolist() == [[10, 1]]


def test_losses_by_hand():
    value = torch.tensor([[1.0, 3.0], [0.0, -2.0]])
    assert maddpg.critic_loss(value, torch.tensor([[2.0, 0.0], [0.0, 0.0]])).tolist() == [5, 2]
    logits = torch.tensor([[[1.0, 1.0], [3.0, 3.0]], [[2.0, 99.0], [4.0, 99.0]]])
    real = torch.tensor([[[1.0, 1.0]], [[1.0, 0.0]]])
    assert maddpg.actor_loss(value, logits.mT, real.mT, 0.1).tolist() == pytest.approx([0.5 - 2, 1.0 + 1])


def test_clipping_by_hand():
    (clipped,) = maddpg.clip_per_agent([torch.tensor([[[3.0, 4.0]], [[0.03, 0.04]], [[0.0, 0.0]]])], 3, 0.5)
    torch.testing.assert_close(clipped, torch.tensor([[[0.3, 0.4]], [[0.03, 0.04]], [[0.0, 0.0]]]))


@pytest.mark.parametrize(
    ("shape", "slices"), [((3,), 3), ((3, 4), 3), ((3, 2, 4, 5), 3), ((), 1), ((6,), 1), ((12, 4), 1), ((2, 3, 4), 1)]
)
def test_clipping_takes_weights_of_any_shape(shape, slices):
    """Stacked ones by agent, and one that all agents share, such as an attention layer's, as a whole."""
    (clipped,) = maddpg.clip_per_agent([10 + torch.rand(shape)], 3, 0.5)
    assert clipped.shape == shape and clipped.view(slices, -1).norm(dim=1).tolist() == pytest.approx([0.5] * slices)


def plain_network(stacked_layers, agent, rows, outputs):
    """One agent's network as ordinary layers, without the padded inputs and outputs."""
    layers = []
    for depth, stacked in enumerate(stacked_layers):
        weight, bias = stacked.weight[agent].detach().T, stacked.bias[agent, :, 0].detach()
        weight = weight[rows] if depth == 0 else weight
        weight, bias = (weight[:, :outputs], bias[:outputs]) if depth == 2 else (weight, bias)
        linear = nn.Linear(*weight.shape)
        linear.weight.data, linear.bias.data = weight.T.clone(), bias.clone()
        layers += [linear, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def plain_agents(policy, critics, agents):
    def layers(module):
        return [layer for layer in module.modules() if isinstance(layer, StackedLinear)]

    def real(sizes):
        return (torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]).flatten()

    joint = torch.cat([real(agents.obs_sizes), real(agents.action_sizes)])
    return [
        (
            plain_network(layers(policy), i, slice(agents.obs_sizes[i]), agents.action_sizes[i]),
            plain_network(layers(critics), i, joint, 1),
        )
        for i in range(len(agents))
    ]


def with_gradients_as_weights(module, gradients):
    module = copy.deepcopy(module)
    for parameter, gradient in zip(module.parameters(), gradients, strict=True):
        parameter.data = gradient
    return module


@pytest.mark.parametrize("kind", ["softmax", "sigmoid", "discrete"])
@pytest.mark.parametrize("env", ["simple_speaker_listener", "simple_tag --env-kwargs num_good=3 num_adversaries=1"])
def test_an_update_equals_a_plain_loop_over_agents(env, kind):
    actions = "--env-kwargs continuous_actions=False" if kind == "discrete" else f"--squash {kind}"
    settings = "--batch-size 13 --hidden-size 7 --gamma 0.9 --tau 0.25 --learning-rate 0.01 --logit-penalty 0.1"
    settings += " --max-grad-norm 0.5 --exploration-noise 1 --norm-obs False"
    parts = set_up_unscaled("maddpg_gpu", f"--env-id {env} {actions} {settings}")
    agents = parts["env"].agents
    for _ in range(30):
        parts["collect"]()
    for weight in (*parts["target_policy"].parameters(), *parts["target_critics"].parameters()):
        weight += 0.1 * torch.randn_like(weight)
    batch = parts["replay"].sample(13)
    batch["terminated"][::3] = True
    learned = plain_agents(parts["policy"], parts["critics"], agents)
    targets = plain_agents(parts["target_policy"], parts["target_critics"], agents)

    draw = torch.randn if kind == "sigmoid" else torch.rand
    draws = [draw(len(agents), 5, 13) for _ in range(2)]
    actor_optimizer, critic_optimizer = parts["actor_optimizer"], parts["critic_optimizer"]
    with (
        mock.patch.object(parts["replay"], "sample", return_value=batch),
        mock.patch(f"torch.{draw.__name__}_like", side_effect=draws),
        mock.patch.object(actor_optimizer, "step", wraps=actor_optimizer.step) as actor_step,
        mock.patch.object(critic_optimizer, "step", wraps=critic_optimizer.step) as critic_step,
    ):
        parts["update"]()
    our_gradients = plain_agents(
        with_gradients_as_weights(parts["policy"], actor_step.call_args.args[0]),
        with_gradients_as_weights(parts["critics"], critic_step.call_args.args[0]),
        agents,
    )

    def unpadded(name, sizes):
        return [batch[name][:, i, :size] for i, size in enumerate(sizes)]

    def act(logits, random):
        random = random.T[:, : logits.shape[1]]
        if kind == "sigmoid":
            return (logits + random).sigmoid()
        soft = (logits - (-random.log()).log()).softmax(1)
        return (
            nn.functional.one_hot(soft.argmax(1), soft.shape[1]) + soft - soft.detach() if kind == "discrete" else soft
        )

    def compare(network, loss, ours):
        network.zero_grad()
        loss.backward()
        for parameter, our_gradient in zip(network.parameters(), ours.parameters(), strict=True):
            clipped.append(nn.utils.clip_grad_norm_(parameter, 0.5) > 0.5)
            torch.testing.assert_close(our_gradient, parameter.grad, atol=2e-5, rtol=1e-4)

    obs, next_obs = unpadded("obs", agents.obs_sizes), unpadded("next_obs", agents.obs_sizes)
    action, clipped = unpadded("action", agents.action_sizes), []
    next_action = [act(actor(next_obs[i]), draws[0][i]) for i, (actor, _) in enumerate(targets)]
    for i, (actor, critic) in enumerate(learned):
        next_value = targets[i][1](torch.cat(next_obs + next_action, 1))[:, 0].detach()
        target = batch["reward"][:, i] + 0.9 * next_value * ~batch["terminated"]
        compare(critic, nn.functional.mse_loss(critic(torch.cat(obs + action, 1))[:, 0], target), our_gradients[i][1])
        logits = actor(obs[i])
        joint_action = [*action[:i], act(logits, draws[1][i]), *action[i + 1 :]]
        loss = -critic(torch.cat(obs + joint_action, 1)).mean() + 0.1 * logits.square().mean()
        compare(actor, loss, our_gradients[i][0])
    assert any(clipped) and not all(clipped)

    def weights(networks):
        return torch.cat([p.flatten() for pair in networks for network in pair for p in network.parameters()])

    new_targets = weights(plain_agents(parts["target_policy"], parts["target_critics"], agents))
    new_weights = weights(plain_agents(parts["policy"], parts["critics"], agents))
    torch.testing.assert_close(new_targets, 0.75 * weights(targets) + 0.25 * new_weights)


def test_replay_gets_the_successor_from_before_the_reset():
    parts = set_up_unscaled("maddpg_gpu", "--env-kwargs max_cycles=2")
    for _ in range(40):  # the ring wraps
        parts["collect"]()
    batch = parts["replay"].sample(500)
    velocity, position = batch["obs"][..., :2], batch["obs"][..., 2:4]
    torch.testing.assert_close(batch["next_obs"][..., 2:4], position + 0.1 * velocity)
    assert not batch["terminated"].any()


@pytest.mark.parametrize(("continuous", "squash"), [(True, "sigmoid"), (True, "softmax"), (False, "sigmoid")])
def test_noise_differs_by_row_and_agent_and_never_reaches_padding(continuous, squash):
    env = gpu_envs.make("simple_speaker_listener", continuous_actions=continuous)
    policy = maddpg.Policy(env, maddpg.Args(squash=squash))
    logits = torch.zeros(2, 4000, 5)
    logits[0, :, 3:] = 50
    action = policy.sample(logits.mT, noise=1.0).mT
    assert not action[0, :, 3:].any()
    assert action[..., :3].std(1).min() > 0.1
    assert torch.corrcoef(action[..., 0])[0, 1].abs() < 0.06


def test_discrete_actions_follow_the_softmax_of_the_logits():
    policy = maddpg.Policy(gpu_envs.make("simple_spread", N=1), maddpg.Args())
    probabilities = torch.tensor([0.05, 0.1, 0.15, 0.3, 0.4])
    action = policy.sample(probabilities.log().expand(1, 50_000, 5).mT, noise=1.0).mT
    torch.testing.assert_close(action.mean((0, 1)), probabilities, atol=0.01, rtol=0)


def test_the_original_preset_has_the_settings_of_the_papers_code():
    args = parse_args(maddpg.Args, maddpg.PRESETS, ["--preset", "original"])
    assert (args.learning_rate, args.anneal_lr, args.gamma, args.tau) == (0.01, False, 0.95, 0.01)
    assert (args.batch_size, args.hidden_size, args.buffer_size) == (1024, 64, 10**6)
    assert (args.squash, args.exploration_noise, args.logit_penalty, args.max_grad_norm) == ("softmax", 1, 1e-3, 0.5)
    assert (args.learning_starts, args.steps_per_update, args.total_timesteps) == (25_600, 100, 1_500_000)


def test_three_agents_learn_to_spread():
    """Standing still scores −24, and random actions −25."""
    assert train("maddpg_gpu", "--total-timesteps 4e5 --eval-interval 0", quick=False)["eval_return"] > -18.5


def test_the_listener_learns_to_reach_its_landmark():
    """Standing still scores −33. The best that a listener can do without understanding the speaker is about −16."""
    assert (
        train("maddpg_gpu", "--env-id simple_speaker_listener --total-timesteps 5e5", quick=False)["eval_return"] > -13
    )


@pytest.mark.exhaustive
def test_the_listener_learns_discrete_words():
    """With two of the three goals sharing a word, the score is about −12."""
    flags = "--env-id simple_speaker_listener --env-kwargs continuous_actions=False"
    assert train("maddpg_gpu", flags, quick=False)["eval_return"] > -10


def test_only_discrete_talkers_get_the_bonus_and_standardised_inputs_unasked():
    talkers, discrete = "--env-id simple_speaker_listener", "--env-kwargs continuous_actions=False"
    for flags, weight in [(f"{talkers} {discrete}", 1), (talkers, 0), (discrete, 0), (f"{discrete} --signalling 2", 2)]:
        policy = set_up_unscaled("maddpg_gpu", flags)["policy"]
        assert (policy.signalling, bool(policy.obs_moments)) == (weight, bool(weight))
    with pytest.raises(RunError, match="--signalling is for discrete actions"):
        train("maddpg_gpu", f"{talkers} --signalling 1")


def test_the_signalling_bonus_by_hand():
    """Three speakers, for two inputs: one with a word for each, one that always says the same, one that says any."""
    logits = torch.tensor([[[50.0, 0], [0, 50], [99, 99]], [[50, 50], [0, 0], [0, 0]], [[0, 0], [0, 0], [0, 0]]])
    real = torch.tensor([[1.0, 1, 0], [1, 1, 1], [1, 1, 1]])[..., None]
    assert maddpg.signalling_bonus(logits, real).tolist() == pytest.approx([0.6931, 0, 0.9 * 1.0986], abs=1e-4)
