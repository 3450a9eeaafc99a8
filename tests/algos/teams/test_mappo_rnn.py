from unittest import mock

import pytest
import torch
from support import ROOT, assert_remembers_as_a_gru, closed_over, set_up, train
from torch import distributions

from gpu_algos import mappo_rnn_gpu as mappo
from gpu_buffers.run import RunError

pytestmark = pytest.mark.usefixtures("without_export")
RELAY = f"--env-id {ROOT}/tests/simulators.py:Relay"


def gathered(flags):
    parts = set_up("mappo_rnn_gpu", f"--num-minibatches 1 --num-steps 8 --chunk-length 4 {flags}")
    for _ in range(2):  # so that the rollout starts from memories that are not zeros
        for _ in range(8):
            parts["collect"]()
        parts["prepare"]()
    return parts | closed_over(parts["update"])


def test_chunks_by_hand():
    assert mappo.chunks(torch.arange(8).view(4, 2), 2).T.tolist() == [[0, 2], [1, 3], [4, 6], [5, 7]]


def test_the_memory_is_torchs_gated_recurrent_unit():
    assert_remembers_as_a_gru(mappo.Recurrent(3, 6, 1, 1.0))


@pytest.mark.parametrize("env", [RELAY, "--env-id simple_speaker_listener --env-kwargs max_cycles=3"])
def test_an_update_equals_a_plain_loop_over_chunks_and_steps(env):
    parts = gathered(f"{env} --ent-coef 0.1 --max-grad-norm 0")
    rollout, policy, critic = parts["rollout"], parts["policy"], parts["critic"]
    with mock.patch.object(parts["optimizer"], "step"):
        assert parts["update"]()["losses/approx_kl"].abs() < 1e-6 and rollout["done"][:-1].any()
    rollout["log_prob"].add_(0.3 * torch.randn_like(rollout["log_prob"]))  # so that some ratios are clipped
    log_probs, entropies, values = [], [], []
    for t in range(8):
        if t % 4 == 0:
            memory, critic_memory = rollout["hidden"][t].unbind(1)
        obs = rollout["obs"][t]
        memory = policy.actor.remember(policy.actor.encode(obs), memory)
        world = rollout["state"][t] if "state" in rollout else obs.flatten(1)
        critic_memory = critic.remember(critic.encode(obs, world), critic_memory)
        mask = rollout["action_mask"][t] if "action_mask" in rollout else ~policy.actions.padding
        actions = distributions.Categorical(logits=policy.actor.last(memory).masked_fill(~mask, -torch.inf))
        log_probs.append(actions.log_prob(rollout["action"][t, ..., 0]))
        entropies.append(actions.entropy())
        values.append(critic.last(critic_memory)[..., 0])
        memory, critic_memory = (x * ~rollout["done"][t, :, None, None] for x in (memory, critic_memory))
    torch.testing.assert_close(torch.stack(values), rollout["value"], atol=1e-5, rtol=0)
    alive = rollout["alive"] if "alive" in rollout else slice(None)
    ratio, advantage = (torch.stack(log_probs) - rollout["log_prob"])[alive].exp(), parts["advantages"][alive]
    advantage = (advantage - advantage.mean()) / advantage.std(correction=0)
    objective = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) + 0.1 * torch.stack(entropies)[alive]
    error = (torch.stack(values) - parts["values"] - parts["advantages"]).square().mean()
    wanted = parts["optimizer"].gradients(0.25 * error - objective.mean())
    with mock.patch.object(parts["optimizer"], "step") as step:
        parts["update"]()
    torch.testing.assert_close(step.call_args.args[0], wanted, atol=1e-5, rtol=1e-3)


def test_the_dead_see_only_their_index():
    rollout = gathered(RELAY)["rollout"]
    dead, ids = ~rollout["alive"], torch.eye(2).expand(8, 8, 2, 2)
    assert dead.any() and not rollout["obs"][dead][:, :-2].any() and torch.equal(rollout["obs"][..., -2:], ids)


def test_it_learns_to_remember_within_its_masks():
    """Without memory the score is 0.5."""
    flags = f"{RELAY} --total-timesteps 8000 --learning-rate 0.01 --eval-episodes 50 --execution auto"
    assert train("mappo_rnn_gpu", flags)["eval_return"] == 1


def test_chunks_must_fill_the_rollout():
    with pytest.raises(RunError, match="--chunk-length 3 must divide --num-steps 5"):
        train("mappo_rnn_gpu", "--chunk-length 3")
