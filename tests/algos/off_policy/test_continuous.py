"""TD3 and SAC, and the goals that hindsight needs."""

import copy
import math
from unittest import mock

import pytest
import torch
from support import ROOT, closed_over, module_of, set_up, set_up_unscaled, train
from torch import nn

import gpu_envs
from gpu_algos import sac_gpu as sac
from gpu_algos import td3_gpu as td3
from gpu_buffers.run import RunError

pytestmark = pytest.mark.usefixtures("without_export")

SLIDER = f"{ROOT}/tests/simulators.py:Slider"


def always(network, *outputs):
    network[-1].weight.data.zero_()
    network[-1].bias.data = torch.tensor(outputs).view_as(network[-1].bias)


def transition(terminated):
    rows = {"obs": torch.zeros(1, 3), "next_obs": torch.zeros(1, 3), "action": torch.zeros(1, 1)}
    return {**rows, "reward": torch.ones(1), "terminated": torch.tensor([terminated]), "discount": torch.tensor([0.5])}


@pytest.mark.parametrize("module", [td3, sac])
def test_stacked_critics_have_the_values_and_gradients_of_separate_ones(module):
    stacked, x = module.stacked_critics(2, 3, 1, module.Args(hidden_size=5, norm_layers=False)), torch.randn(7, 3)
    values = stacked(x.T.expand(2, -1, -1)).squeeze(1)
    gradients = torch.autograd.grad(values.square().sum(), list(stacked.parameters()))
    for critic in range(2):
        plain = module.relu_mlp(3, 5, 1)
        nn.utils.vector_to_parameters(
            torch.cat([w[critic].flatten() for w in stacked.parameters()]), plain.parameters()
        )
        own = torch.autograd.grad(plain(x).square().sum(), list(plain.parameters()))
        torch.testing.assert_close(values[critic], plain(x).squeeze(1))
        torch.testing.assert_close([g[critic].flatten() for g in gradients], [g.flatten() for g in own])


@pytest.mark.parametrize(("terminated", "target"), [(False, 1 + 0.5 * 6), (True, 1)])
def test_td3_losses_and_delayed_targets_by_hand(terminated, target):
    found = set_up_unscaled("td3_gpu", "--learning-rate 0 --tau 0.25")
    always(found["critics"], 3.0, 2.0)
    always(found["target_critics"], 11.0, 6.0)
    with mock.patch.object(found["replay"], "sample_n_step", return_value=transition(terminated)):
        assert found["update_critics"]()["losses/qf_loss"].tolist() == [(3 - target) ** 2, (2 - target) ** 2]
        assert found["target_critics"][-1].bias.flatten().tolist() == [11, 6]
        assert found["update_actor"]()["losses/actor_loss"] == -3  # the first critic's, and not the least
    assert found["target_critics"][-1].bias.flatten().tolist() == [9, 5]


def test_td3_by_default_scales_rewards_normalises_layers_and_penalises_large_outputs():
    found = set_up("td3_gpu", "--learning-rate 0 --logit-penalty 0.5")
    hidden = found["critics"][:1](torch.randn(2, 4, 9))
    torch.testing.assert_close(found["critics"][1](hidden), found["critics"][1](1000 * hidden), atol=1e-3, rtol=0)
    always(found["critics"], 3.0, 2.0)
    always(found["policy"].actor, 4.0)
    found["reward_scale"].variance.fill_(1 / 25)
    with mock.patch.object(found["replay"], "sample_n_step", return_value=transition(terminated=True)):
        assert found["update_critics"]()["losses/qf_loss"].tolist() == pytest.approx([(3 - 5) ** 2, (2 - 5) ** 2])
        assert found["update_actor"]()["losses/actor_loss"] == -3 + 0.5 * 4**2


def test_noise_is_clipped_and_differs_everywhere():
    noisy = td3.add_noise(torch.tensor([0.0, 0.9]).expand(2000, 2), deviation=0.4, limit=0.5)
    assert noisy.amin(0).tolist() == pytest.approx([-0.5, 0.4]) and noisy.amax(0).tolist() == pytest.approx([0.5, 1])
    assert len(noisy[:, 0].unique()) > 1500 and abs(noisy.T.corrcoef()[0, 1]) < 0.1


@pytest.mark.parametrize(("flags", "critics", "actor_steps"), [("", 2, 39), ("--preset ddpg", 1, 77)])
def test_the_update_ratio_does_not_depend_on_the_number_of_environments(flags, critics, actor_steps):
    for envs in (2, 8):
        train("td3_gpu", f"{flags} --num-envs {envs} --run-dir {envs}")
        state = torch.load(f"{envs}/checkpoint.pt")["state"]
        assert state["actor_optimizer"]["steps"] == actor_steps and len(state["critics"]["0.weight"]) == critics
        assert state["critic_optimizer"]["steps"] == critics * actor_steps


def test_a_fraction_of_a_step_for_each_update():
    train("sac_gpu", "--total-timesteps 40 --learning-starts 0 --steps-per-update 0.5 --run-dir run")
    assert torch.load("run/checkpoint.pt")["state"]["critic_optimizer"]["steps"] == 80


def test_squashed_log_probabilities_match_torchs_and_survive_saturation():
    output, noise = torch.randn(50, 6).double().clamp(-1, 0.5), torch.randn(50, 3).double()
    action, log_prob = sac.squashed_gaussian(output, noise)
    normal = torch.distributions.Normal(output[:, :3], output[:, 3:].exp())
    squashed = torch.distributions.TransformedDistribution(normal, torch.distributions.TanhTransform())
    torch.testing.assert_close(log_prob, squashed.log_prob(action).sum(1))
    narrow = sac.squashed_gaussian(torch.tensor([[1.0, -20.0]]), torch.full((1, 1), 2.0))[1]  # the draw rounds to 1
    assert narrow.item() == pytest.approx(20 - 2 - 0.5 * math.log(2 * math.pi) - math.log(1 - math.tanh(1) ** 2))
    for mean in (20.0, -20.0):
        output = torch.tensor([[mean, 0.0]], requires_grad=True)
        log_prob = sac.squashed_gaussian(output, torch.zeros(1, 1))[1]
        assert log_prob.item() == pytest.approx(38.614 - 0.5 * math.log(2 * math.pi), abs=1e-3)
        assert torch.autograd.grad(log_prob, output)[0].tolist() == [pytest.approx([mean / 10, -1])]


@pytest.mark.parametrize(("flags", "alpha_moves"), [("", -1), ("--no-autotune", 0)])
def test_sac_losses_and_temperature_by_hand(flags, alpha_moves):
    found = set_up_unscaled("sac_gpu", f"--alpha 2 --gamma 0.5 {flags}")
    always(found["policy"].actor, 0.0, 0.0)
    always(found["critics"], 3.0, 2.0)
    always(found["target_critics"], 11.0, 6.0)
    found["critic_optimizer"].learning_rate.zero_()
    found["replay"].sample, before = mock.Mock(return_value=transition(False)), copy.deepcopy(found["log_alpha"])
    with mock.patch.object(torch, "randn_like", torch.zeros_like):
        logged = found["update"]()
    entropy = 0.5 * math.log(2 * math.pi)  # above the target of −1
    target = 1 + 0.5 * (6 + 2 * entropy)
    assert logged["losses/qf_loss"].tolist() == pytest.approx([(3 - target) ** 2, (2 - target) ** 2])
    assert logged["losses/actor_loss"] == pytest.approx(-2 - 2 * entropy)
    assert (found["log_alpha"] - before).sign() == alpha_moves


def fixed_sac(flags):
    """Its critics say 0. With no noise, its target critics' soft value is 6 plus twice that entropy."""
    found = set_up_unscaled("sac_gpu", f"--alpha 2 --gamma 0.5 --learning-rate 0 {flags}")
    actions = found["policy"].actions.size
    always(found["policy"].actor, *[0.0] * 2 * actions)
    always(found["critics"], 0.0, 0.0)
    always(found["target_critics"], 11.0, 6.0)
    return found, 6 + 2 * actions * 0.5 * math.log(2 * math.pi)


def first_targets(found):
    """The root of the mean squared target, when every draw is replay's first transition."""
    with (
        mock.patch.object(found["replay"], "_draw", return_value=torch.zeros(16, dtype=torch.int64)),
        mock.patch.object(torch, "randn_like", torch.zeros_like),
    ):
        return found["update"]()["losses/qf_loss"].sqrt().tolist()


@pytest.mark.parametrize(
    ("end", "rewards", "discount"),
    [(None, 1 + 2 / 2 + 8 / 4, 1 / 8), ("truncated", 1 + 2 / 2, 1 / 4), ("terminated", 1 + 2 / 2, 0)],
)
def test_sac_n_step_targets_by_hand(end, rewards, discount):
    """Any end is after the second step. Only the step that is bootstrapped from adds its entropy."""
    found, soft_value = fixed_sac("--n-step 3 --num-envs 1")
    obs = found["obs"].clone()
    for step, reward in enumerate([1.0, 2.0, 8.0, 100.0]):
        ends = (torch.tensor([step == 1 and end == kind]) for kind in ("terminated", "truncated"))
        outcome = obs, torch.tensor([reward]), *ends, {"final_obs": obs}
        with mock.patch.object(found["env"], "step", return_value=outcome):
            found["collect"]()
    assert first_targets(found) == pytest.approx([rewards + discount * soft_value] * 2)


@pytest.mark.parametrize("share", [0, 1])
def test_sac_hindsight_targets_by_hand(share):
    """The only step so far missed its goal. Relabelled, it reached it, which pays 0 and ends the episode."""
    found, soft_value = fixed_sac(f"--env-id reach --her --her-share {share} --num-envs 1")
    found["collect"]()
    assert first_targets(found) == pytest.approx([0 if share else -1 + 0.5 * soft_value] * 2)


@pytest.mark.parametrize("script", ["td3_gpu", "sac_gpu"])
def test_actions_span_their_bounds_and_differ_by_environment(script):
    found = set_up_unscaled(script, f"--env-id {SLIDER} --num-envs 50")
    assert found["policy"].to_env(torch.tensor([[-1.0], [0.0], [1.0]])).flatten().tolist() == [-1, 1, 3]
    for random in (True, False):
        found["obs"].zero_()
        closed_over(found["collect"].__wrapped__)["acts_randomly"].fill_(random)
        assert len(found["collect"]()["action"].unique()) > 40
    with pytest.raises(RunError, match="needs bounded Box actions"):
        train(script, "--env-id CartPole-v1")


@pytest.mark.parametrize("env_id", ["reach", SLIDER])
def test_an_environments_goals_explain_its_rewards_and_ends(env_id):
    env = gpu_envs.make(env_id, 20)
    obs, goals, ends = env.reset(seed=1)[0], env.goals, 0
    for _ in range(40):
        obs, reward, terminated, _, info = env.step((obs[:, goals.desired] - obs[:, goals.achieved]).clamp(-1, 1))
        judged = goals.judge(info["final_obs"][:, goals.achieved], info["final_obs"][:, goals.desired])
        assert torch.equal(judged[0], reward) and torch.equal(judged[1], terminated)
        ends += terminated.sum()
    assert ends > 0


def test_reach_by_hand_and_its_success_is_that_of_each_first_episode():
    env = gpu_envs.make("reach", dimensions=2)
    env.reset()
    for name, row in {"position": [0.0, 0.99], "velocity": [0.04, 0.04], "goal": [0.16, 1.0]}.items():
        env.state[name].copy_(torch.tensor(row))
    _, reward, terminated, _, info = env.step(torch.tensor([[5.0, 0.0]]))
    assert info["final_obs"][0].tolist() == pytest.approx([0.07, 1, 0.07 / 0.16, 0.01 / 0.16, 0.16, 1], abs=1e-6)
    assert reward == 0 and terminated and info["score_success"]

    def half_steer(obs):
        return (4 * (obs[:, 8:] - obs[:, :4]) - obs[:, 4:8]) * (torch.arange(len(obs)) % 2)[:, None]

    assert gpu_envs.evaluate(half_steer, "reach", 20).summary()["success"] == 0.5


@pytest.mark.parametrize("script", ["td3_gpu", "sac_gpu"])
def test_replay_must_hold_n_steps(script):
    with pytest.raises(RunError, match="--buffer-size of at least 208"):
        train(script, "--n-step 26")


@pytest.mark.parametrize("script", ["td3_gpu", "sac_gpu"])
def test_hindsight_needs_goals_and_takes_a_gymnasium_simulators(script):
    for flags, message in [("", "declares its goals"), ("--env-id reach --n-step 2", "single steps")]:
        with pytest.raises(RunError, match=message):
            train(script, f"--her {flags}")
    assert train(script, f"--her --env-id {SLIDER} --run-dir run")["env_steps"] == 640


@pytest.mark.parametrize(("script", "flags"), [("td3_gpu", ""), ("sac_gpu", ""), ("sac_gpu", "--n-step 3")])
def test_it_learns(script, flags):
    """A random policy gets −1,200."""
    assert train(script, f"--total-timesteps 20_000 --num-envs 16 {flags}", quick=False)["eval_return"] > -400


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "flags"), [("td3_gpu", "--preset reach"), ("sac_gpu", "--env-id reach --steps-per-update 16")]
)
def test_hindsight_learns_a_sparse_reward(script, flags):
    assert train(script, f"{flags} --her --total-timesteps 48_000", quick=False)["eval_success"] > 0.6


@pytest.mark.parametrize("script", ["td3_gpu", "sac_gpu"])
def test_random_actions_are_uniform_and_held_by_their_law(script):
    torch.manual_seed(0)
    action, steps_left = torch.zeros(20_000, 2), torch.zeros(20_000, 1)
    actions = torch.stack([module_of(script).held_random(action, steps_left, 4).clone() for _ in range(5)])
    held_for = (actions == actions[0]).all(2).sum(0)
    assert held_for.bincount().div(20_000).tolist() == pytest.approx([0, 1 / 2, 1 / 6, 1 / 12, 1 / 4], abs=0.01)
    assert actions[-1].flatten().histc(4, -1, 1).tolist() == pytest.approx([10_000] * 4, rel=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("script", ["td3_gpu", "sac_gpu"])
def test_the_warm_up_finds_a_reward_that_needs_a_long_push(script):
    """Standing still scores 0."""
    assert train(script, "--env-id MountainCarContinuous-v0 --seed 3", quick=False)["eval_return"] > 90
