"""The pieces that scripts share, beside torch's own."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions, nn

from gpu_buffers.run import FastTanh
from gpu_buffers.run.networks import (
    Categorical,
    Normal,
    OutputLinear,
    StackedLinear,
    StackedOutputLinear,
    clip_gradients,
    soft_update,
)
from gpu_envs import ActionMap, EnvError


def test_choices_match_torchs_distribution_and_never_reach_padding():
    actions = ActionMap(spaces.MultiDiscrete([2, 4], start=[10, -1]))
    output = torch.tensor([0.3, -0.2, 50, 50, 0.0, 1.0, -1.0, 0.5]).expand(40_000, -1)
    ours = Categorical(actions.logits(output))
    theirs = [distributions.Categorical(logits=output[:, :2]), distributions.Categorical(logits=output[:, 4:])]
    action = ours.sample()
    for entry, each in enumerate(theirs):
        torch.testing.assert_close(ours.log_prob(action)[:, entry], each.log_prob(action[:, entry]))
        torch.testing.assert_close(ours.entropy()[:, entry], each.entropy())
    joint = torch.bincount(4 * action[:, 0] + action[:, 1]) / len(action)
    torch.testing.assert_close(joint, torch.outer(theirs[0].probs[0], theirs[1].probs[0]).flatten(), atol=0.01, rtol=0)
    assert actions(ours.mode[:1]).tolist() == [[10, 0]] and not actions.state_dict()


def test_a_masked_action_has_no_probability_entropy_or_gradient():
    output = torch.tensor([[0.0, math.log(3), 9.0]], requires_grad=True)
    logits = ActionMap(spaces.Discrete(3)).logits(output, torch.tensor([[True, True, False]]))
    log_prob, entropy = Categorical(logits).log_prob(torch.tensor([[0]])), Categorical(logits).entropy()
    assert (log_prob.item(), entropy.item()) == pytest.approx((math.log(0.25), 0.5623), abs=1e-4)
    assert torch.autograd.grad(log_prob + entropy, output)[0][0, 2] == 0
    shares = Categorical(logits.expand(10_000, -1, -1)).sample().flatten().bincount(minlength=3) / 10_000
    assert shares.tolist() == pytest.approx([0.25, 0.75, 0], abs=0.02) and shares[2] == 0


def test_continuous_actions_match_torchs_distribution():
    mean, deviation = torch.tensor([0.5, -7.0, 1.0]).expand(20_000, -1), torch.full((3,), 0.5)
    ours, theirs = Normal(mean, deviation), distributions.Normal(mean, deviation)
    action = ours.sample()
    torch.testing.assert_close((ours.log_prob(action), ours.entropy()), (theirs.log_prob(action), theirs.entropy()))
    torch.testing.assert_close(action.T.cov(), 0.25 * torch.eye(3), atol=0.01, rtol=0)


def test_divergences_match_torchs():
    a, b = torch.randn(2, 5, 3)
    wanted = distributions.kl_divergence(distributions.Categorical(logits=a), distributions.Categorical(logits=b))
    torch.testing.assert_close(Categorical(a).kl_divergence(Categorical(b)), wanted)
    wanted = distributions.kl_divergence(distributions.Normal(a, b.exp()), distributions.Normal(b, a.exp()))
    torch.testing.assert_close(Normal(a, b.exp()).kl_divergence(Normal(b, a.exp())), wanted)


def test_numbers_span_their_bounds_or_keep_their_scale():
    largest = np.finfo(np.float32).max
    actions = ActionMap(spaces.Box(np.float32([0, -np.inf, 5, -largest]), np.float32([10, np.inf, np.inf, largest])))
    assert actions(torch.tensor([[0.5, -7, 1, 2], [3, 3, -3, -4]])).tolist() == [[7.5, -7, 6, 2], [10, 3, 5, -4]]
    with pytest.raises(EnvError, match="MultiBinary"):
        ActionMap(spaces.MultiBinary(2))


@pytest.mark.parametrize(("limit", "wanted"), [(0.5, [0.3, 0.4]), (9, [3, 4]), (0, [3, 4])])
def test_clipping_by_hand(limit, wanted):
    clipped, norm = clip_gradients([torch.tensor([3.0]), torch.tensor([4.0])], limit)
    assert torch.cat(clipped).tolist() == pytest.approx(wanted) and norm == 5


def test_a_soft_update_by_hand():
    target, source = nn.Linear(1, 1), nn.Linear(1, 1)
    nn.utils.vector_to_parameters(torch.tensor([0.0, 8.0]), target.parameters())
    nn.utils.vector_to_parameters(torch.tensor([4.0, 0.0]), source.parameters())
    soft_update(target, source, 0.25)
    assert [weight.item() for weight in (*target.parameters(), *source.parameters())] == [1, 6, 4, 0]


@pytest.mark.parametrize("used", [3, 1])
def test_stacked_layers_are_separate_layers(used):
    layer, x = StackedLinear(3, 4, 2), torch.randn(used, 4, 5)
    wanted = [nn.functional.linear(x[i].T, layer.weight[i], layer.bias[i, :, 0]).T for i in range(used)]
    torch.testing.assert_close(layer(x), torch.stack(wanted))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_last_layers_are_exact_under_autocast(dtype):
    x = torch.randn(2, 4, 4).to(dtype)
    for layer in (OutputLinear(4, 2), StackedOutputLinear(2, 4, 2)):
        with torch.autocast("cpu", torch.bfloat16):
            output = layer(x)
        assert torch.equal(output, layer(x.float()))


def test_fast_tanh():
    x = torch.cat([torch.linspace(-12, 12, 100_001), torch.tensor([-1e30, 1e30])]).requires_grad_()
    y = FastTanh()(x)
    torch.testing.assert_close(y.double(), x.double().tanh(), atol=2e-7, rtol=0)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 1 - x.tanh() ** 2, atol=1e-6, rtol=0)
