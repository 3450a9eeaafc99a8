from unittest import mock

import pytest
import torch
from support import ROOT, closed_over, set_up, train
from torch import distributions

import gpu_envs
from gpu_algos import mappo_gpu as mappo

pytestmark = pytest.mark.usefixtures("without_export")

SMALL_TAG = "--env-id tag_continuous --env-kwargs num_taggers=2 num_runners=3 side=1.5"


def gathered(flags):
    parts = set_up("mappo_gpu", f"{flags} --num-minibatches 1")
    for _ in range(5):
        parts["collect"]()
    parts["prepare"]()
    return parts | closed_over(parts["update"])


def gradients_of(parts):
    with mock.patch.object(parts["optimizer"], "step") as step:
        metrics = parts["update"]()
    return step.call_args.args[0], metrics


def test_advantages_by_hand():
    ones, ended = torch.ones(4, 1, 2), torch.tensor([False, True, False, False])[:, None, None]
    advantage = mappo.gae(ones, 0 * ones, 0 * ones, ended, ended, 0.9, 1.0)
    assert advantage[:, 0, 1].tolist() == pytest.approx([1.9, 1, 1.9, 1])
    for terminated, target in ((ended[:1], 10), (ended[1:2], 1)):
        advantage = mappo.gae(ones[:1], 2 * ones[:1], 10 * ones[:1], terminated, ended[1:2], 0.9, 0.95)
        assert (advantage + 2).flatten().tolist() == pytest.approx([target] * 2)


@pytest.mark.parametrize("env", ["--env-id tag_grid --env-kwargs side=3", SMALL_TAG, "--env-id simple_crypto"])
def test_an_update_equals_plain_ppo_for_each_team_on_its_living_agents(env):
    parts = gathered(f"{env} --ent-coef 0.1 --max-grad-norm 0.3")
    rollout, policy, advantages = parts["rollout"], parts["policy"], parts["advantages"]
    assert gradients_of(parts)[1]["losses/approx_kl"].abs().max() < 1e-6
    rollout["log_prob"].add_(0.3 * torch.randn_like(advantages))  # so that some ratios are clipped
    obs, wanted = rollout["obs"].flatten(0, 1), []
    for team, members in enumerate(policy.teams.T.bool()):
        alive = rollout["alive"][:, :, members] if "alive" in rollout else slice(None)
        output = policy.actors[team](rollout["obs"][:, :, members])
        if policy.actions.discrete:
            mask = rollout["action_mask"][:, :, members] if "action_mask" in rollout else torch.tensor(True)
            actions = distributions.Categorical(logits=output.masked_fill(~mask, -torch.inf))
        else:
            actions = distributions.Independent(distributions.Normal(output, policy.log_stds[team].exp()), 1)
        action = rollout["action"][:, :, members]
        log_prob = actions.log_prob(action[..., 0] if policy.actions.discrete else action)
        ratio = (log_prob - rollout["log_prob"][:, :, members])[alive].exp()
        advantage = advantages[:, :, members][alive]
        advantage = (advantage - advantage.mean()) / advantage.std(correction=0)
        objective = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) + 0.1 * actions.entropy()[alive]
        target = (parts["values"] + advantages).flatten(0, 1)[:, members]
        error = (parts["critics"][team](obs[:, members], obs)[..., 0] - target).square().mean()
        (0.25 * error - objective.mean()).backward()
        torch.nn.utils.clip_grad_norm_(parts["team_weights"][team], 0.3)
        wanted += [weight.grad for weight in parts["team_weights"][team]]
    torch.testing.assert_close(gradients_of(parts)[0], wanted, atol=1e-5, rtol=1e-3)


def test_what_the_dead_do_changes_no_gradient():
    parts = gathered(SMALL_TAG)
    dead, before = ~parts["rollout"]["alive"], gradients_of(parts)[0]
    assert dead.any() and not parts["rollout"]["obs"][dead].any()
    parts["rollout"]["action"][dead] = 30.0
    parts["rollout"]["log_prob"][dead] = -1000.0
    torch.testing.assert_close(gradients_of(parts)[0], before, atol=0, rtol=0)


def test_masked_and_padded_actions_are_never_taken():
    env = gpu_envs.make(f"{ROOT}/tests/simulators.py:Hunt")
    obs, info = env.reset()
    policy = mappo.Policy(env, mappo.Args())
    for actor in policy.actors:
        actor[-1].bias.data = torch.tensor([1.0, 0.0, 9.0, 0.5])
    mask = info["action_mask"].expand(500, -1, -1)
    action = policy.distribution(obs.float().expand(500, -1, -1), mask).sample()[..., 0]
    assert [set(own.tolist()) for own in action.T] == [{1}, {0, 1, 3}]
    assert policy(obs, info["action_mask"]).tolist() == [[1, 0]]


def test_each_team_gets_its_own_network_in_any_order_of_agents():
    env = gpu_envs.make("simple_spread", N=4)
    env.agents = gpu_envs.Agents(env.agents.names, ("a", "b", "b", "a"), env.agents.obs_sizes, env.agents.action_sizes)
    policy, obs = mappo.Policy(env, mappo.Args()), torch.randn(3, 4, 24)
    wanted = [policy.actors[team](obs[:, agent]) for agent, team in enumerate([0, 1, 1, 0])]
    torch.testing.assert_close(policy.distribution(obs).logits[:, :, 0], torch.stack(wanted, dim=1))


@pytest.mark.parametrize("central", [True, False])
def test_only_a_central_critic_sees_other_agents(central):
    value_of, obs = gathered(f"--central-critic {central}")["value_of"], torch.randn(1, 3, 18, requires_grad=True)
    (gradient,) = torch.autograd.grad(value_of({"obs": obs})[0, 0], obs)
    assert gradient[0].any(1).tolist() == [True, central, central]


def test_it_trains_with_a_state_masks_and_deaths_from_pettingzoo():
    assert train("mappo_gpu", f"--env-id {ROOT}/tests/simulators.py:Relay")["eval_length"] == 3
    flags = "--env-id pettingzoo:mpe2.simple_adversary_v3 --env-kwargs max_cycles=3 --total-timesteps 80"
    assert "state" in gathered(flags)["rollout"] and train("mappo_gpu", flags)["eval_length"] == 3


@pytest.mark.parametrize(
    "flags", ["", pytest.param("--no-central-critic --env-kwargs continuous_actions=True", marks=pytest.mark.slow)]
)
def test_it_learns(flags):
    """Standing still scores −24, and random actions −27, each ± 0.4 over these 500 episodes."""
    assert train("mappo_gpu", f"--total-timesteps 250000 {flags}", quick=False)["eval_return"] > -22
