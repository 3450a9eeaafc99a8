from unittest import mock

import pytest
import torch
from support import ROOT, assert_remembers_as_a_gru, closed_over, set_up_unscaled, train
from torch import nn

import gpu_envs
from gpu_algos import qmix_gpu as qmix
from gpu_buffers.run import RunError

pytestmark = pytest.mark.usefixtures("without_export")

RELAY = f"--env-id {ROOT}/tests/simulators.py:Relay"


def test_targets_masks_and_the_dead_by_hand():
    target = qmix.td_target(torch.ones(2), torch.full((2,), 10.0), torch.tensor([False, True]), discount=0.9)
    assert target.tolist() == [10, 1]
    policy, values = qmix.Policy(gpu_envs.make("two_step"), qmix.Args()), torch.tensor([[1.0, 9.0], [2.0, 5.0]])
    action = policy.best(values, torch.tensor([[True, False], [True, True]]))
    assert qmix.chosen_if_alive(values, action, None).tolist() == [1, 5]
    assert qmix.chosen_if_alive(values, action, torch.tensor([True, False])).tolist() == [1, 0]


def test_the_mixer_by_hand_and_that_it_never_falls():
    mixer = qmix.Mixer(agents=2, state_size=3, hidden=1)
    values = torch.randn(500, 2, requires_grad=True)
    assert torch.autograd.grad(mixer(values, torch.randn(500, 3)).sum(), values)[0].min() >= 0
    mixer.hypernetwork[-1].weight.data.zero_()
    mixer.hypernetwork[-1].bias.data = torch.tensor([-2.0, 3.0, -1.0, -0.5, -4.0])
    assert mixer(torch.tensor([1.0, 2.0]), torch.zeros(3)).item() == pytest.approx((2 + 6 - 1) * 0.5 - 4)


def test_the_memory_is_torchs_gated_recurrent_unit():
    assert_remembers_as_a_gru(qmix.Policy(gpu_envs.make("two_step"), qmix.Args(hidden_size=6)))


@pytest.mark.parametrize("env", [RELAY, "--env-id simple_speaker_listener --env-kwargs max_cycles=3"])
def test_an_update_equals_a_plain_loop_over_steps(env):
    parts = set_up_unscaled(
        "qmix_gpu", f"{env} --gamma 0.9 --sequence-length 5 --learning-starts 48 --max-grad-norm 0 --batch-size 6"
    )
    closed_over(parts["collect"].__wrapped__)["epsilon"].fill_(0.5)
    for _ in range(30):
        parts["collect"]()
    policy, target_policy, batch = parts["policy"], parts["target_policy"], parts["replay"].sample_sequences(6, 5)
    for weight in (*target_policy.parameters(), *parts["target_mixer"].parameters()):
        weight += 0.1 * torch.randn_like(weight)
    assert batch["done"][:-1].any()

    errors = []
    for column in range(6):
        hidden = target_hidden = batch["hidden"][0, column]
        for t in range(5):
            step = {name: value[t, column] for name, value in batch.items()}
            torch.testing.assert_close(hidden, step["hidden"], atol=1e-3, rtol=0)  # as it was when the agents acted
            hidden, target_hidden = policy(step["obs"], hidden)[1], target_policy(step["obs"], target_hidden)[1]
            next_action = policy(step["final_obs"], hidden, step.get("final_action_mask"))[0]
            next_values = target_policy.last(target_policy(step["final_obs"], target_hidden)[1])
            next_own = next_values[[0, 1], next_action] * step.get("final_alive", 1)
            next_value = 0 if step["terminated"] else parts["target_mixer"](next_own, step["final_obs"].flatten())
            own = policy.last(hidden)[[0, 1], step["action"]] * step.get("alive", 1)
            errors.append(parts["mixer"](own, step["obs"].flatten()) - step["reward"] - 0.9 * next_value)
            if step["done"]:
                hidden = target_hidden = torch.zeros_like(hidden)
    wanted = parts["optimizer"].gradients(torch.stack(errors).square().mean())
    with (
        mock.patch.object(parts["replay"], "sample_sequences", return_value=batch),
        mock.patch.object(parts["optimizer"], "step") as step,
    ):
        parts["update"]()
    torch.testing.assert_close(step.call_args.args[0], wanted, atol=1e-5, rtol=1e-3)


def test_lambda_returns_by_hand():
    """γ = λ = 0.5, rewards of 1, next values of 4, and an episode that ends at the second step."""
    one_step, done = torch.full((4, 1), 3.0), torch.tensor([[False], [True], [False], [False]])
    assert qmix.lambda_return(one_step, torch.full((4, 1), 4.0), done, 0.25).T.tolist() == [[2.75, 3, 2.75, 3]]


@pytest.mark.parametrize("norm", ["", "--norm-obs"])
def test_whole_episodes_replay_what_the_agents_saw_with_their_last_actions(norm):
    flags = "--env-id simple_speaker_listener --env-kwargs max_cycles=4 --whole-episodes --last-action"
    parts = set_up_unscaled("qmix_gpu", f"{flags} {norm} --learning-starts 64 --gamma 0 --reward-scale 3")
    closed_over(parts["collect"].__wrapped__)["epsilon"].fill_(0.5)
    for _ in range(14):
        parts["collect"]()
    policy, batch = parts["policy"], parts["replay"].sample_episodes(16, 4)
    told, taken = batch["obs"][..., -5:], nn.functional.one_hot(batch["action"], 5).float()
    assert not told[0].any() and torch.equal(told[1:], taken[:-1]) and batch["done"][-1].all()
    assert torch.equal(batch["final_obs"][..., -5:], taken)

    hidden, errors = torch.zeros(16, 2, 21), []
    for t in range(4):  # through the exported policy's own call, whose hidden state ends with its action
        action, hidden = policy(batch["obs"][t, ..., :-5], hidden)
        assert torch.equal(hidden[..., -5:].argmax(2), action)
        own = qmix.chosen_if_alive(policy.last(hidden[..., :-5]), batch["action"][t], None)
        state = qmix.standardised(batch["obs"][t], policy.obs_moments).flatten(1)
        errors.append(parts["mixer"](own, state) - 3 * batch["reward"][t])
        hidden = torch.cat([hidden[..., :-5], taken[t]], 2)
    with mock.patch.object(parts["replay"], "sample_episodes", return_value=batch):
        torch.testing.assert_close(parts["update"]()["losses/td_loss"], torch.stack(errors).square().mean().detach())


@pytest.mark.parametrize("ids", [True, False])
def test_agents_that_see_the_same_differ_only_with_ids(ids):
    policy = qmix.Policy(gpu_envs.make("simple_spread"), qmix.Args(agent_ids=ids))
    hidden = policy(torch.ones(1, 3, 18), torch.zeros(1, 3, 64))[1]
    assert torch.allclose(hidden[0, 0], hidden[0, 1]) != ids


def test_both_target_networks_follow():
    parts = set_up_unscaled("qmix_gpu", "--learning-rate 0 --tau 0.25")
    for _ in range(4):
        parts["collect"]()
    for name in ("target_policy", "target_mixer"):
        for weight in parts[name].parameters():
            weight.zero_()
    parts["update"]()
    for name in ("policy", "mixer"):
        wanted = [0.25 * weight for weight in parts[name].parameters()]
        torch.testing.assert_close(list(parts[f"target_{name}"].parameters()), wanted)


@pytest.mark.parametrize(("mixer", "score"), [("qmix", 8), ("vdn", 7)])
@pytest.mark.parametrize("seed", [1, 2])
def test_the_two_step_game_under_the_papers_full_exploration(mixer, score, seed):
    flags = f"--env-id two_step --mixer {mixer} --end-e 1 --gamma 0.99 --total-timesteps 4000 --learning-rate 0.01"
    assert train("qmix_gpu", f"{flags} --seed {seed} --execution auto")["eval_return"] == score


@pytest.mark.parametrize("paper", ["", "--whole-episodes --last-action --env-kwargs max_episode_steps=3"])
def test_it_learns_to_remember_within_its_masks(paper):
    """Without memory the score is 0.5."""
    flags = f"{RELAY} {paper} --learning-starts 48 --total-timesteps 4000 --learning-rate 0.01 --eval-episodes 50"
    assert train("qmix_gpu", f"{flags} --execution auto")["eval_return"] == 1


def test_refusals():
    for flags, message in [
        ("--env-id simple_tag", "in 2 teams, and this script trains one team: use mappo_gpu"),
        ("--env-kwargs continuous_actions=True", "needs discrete actions: add --env-kwargs continuous_actions=False"),
        ("--whole-episodes", "Whole episodes of 25 steps need --learning-starts of at least 400"),
        (f"{RELAY} --whole-episodes", "needs the time limit"),
        ("--env-id CartPole-v1", "has one agent, and this script trains one team"),
    ]:
        with pytest.raises(RunError, match=message):
            train("qmix_gpu", flags)
    with pytest.raises(RunError, match="at least 32"):
        train("qmix_gpu", "--learning-starts 8")


def test_a_mixer_that_has_learned_nothing_gives_the_mean_of_positive_values():
    mixer = qmix.Mixer(agents=3, state_size=4, hidden=8, near_mean=True)
    for weights in mixer.hypernetwork[2].parameters():
        weights.data.zero_()
    assert mixer(torch.tensor([1.0, 2, 6]), torch.randn(4)).item() == pytest.approx(3)
