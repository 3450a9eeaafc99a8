import math

import pytest
import torch
from support import closed_over, set_up, train

import gpu_envs
from gpu_algos.mbpo_gpu import Args, Ensemble, model_loss, outcome_of


def test_the_models_loss_by_hand():
    """Errors of 2 and 1 deviations, which are 1 and 2, and a termination that has the probability 1/4."""
    gaussian = torch.tensor([[1.0, 0]]), torch.tensor([[0, math.log(2)]])
    given = *gaussian, torch.tensor([-math.log(3)]), torch.tensor([[3.0, -2]])
    assert model_loss(*given, torch.tensor([True])) == pytest.approx(2 + 0.5 + math.log(2) + math.log(4))
    assert model_loss(*given, torch.tensor([False])) == pytest.approx(2 + 0.5 + math.log(2) + math.log(4 / 3))
    assert outcome_of(torch.tensor([[1.0, 2]]), torch.tensor([7.0]), torch.tensor([[4.0, 1]])).tolist() == [[3, -1, 7]]


@torch.no_grad()
def test_a_step_is_one_members_whole_outcome_in_real_units():
    ensemble = Ensemble(1, 1, Args(ensemble_size=2))
    ensemble.outcome_moments.update(torch.tensor([[-1.0, 8], [3, 12]]))  # means 1 and 10, deviations 2
    ensemble.members[-1].weight.zero_()
    ensemble.members[-1].bias[..., 0] = torch.tensor([[1.0, 2, -99, -99, 99], [-1, 0, -99, -99, -99]])
    state, reward, terminated = ensemble.step(torch.full((1000, 1), 100.0), torch.zeros(1000, 1))
    assert 0.4 < terminated.float().mean() < 0.6
    torch.testing.assert_close(state[:, 0], torch.where(terminated, 103.0, 99.0), atol=0.1, rtol=0)
    torch.testing.assert_close(reward, torch.where(terminated, 14.0, 10.0), atol=0.1, rtol=0)
    assert ensemble.reward_size() == pytest.approx(104**0.5)


@pytest.mark.parametrize("terminates", [False, True])
def test_a_rollout_follows_its_own_steps_unless_it_has_terminated(terminates):
    parts = set_up("mbpo_gpu", "--horizon 2 --num-rollouts 4")
    parts["ensemble"].members[-1].bias.data[:, -1] = 99 if terminates else -99
    parts["collect"](), parts["imagine"]()
    imagined, real = (closed_over(parts["update"])[name] for name in ("imagined", "replay"))
    rows, starts = imagined._gather(torch.arange(8)), real._gather(torch.arange(8))["state"]
    is_real = (rows["state"][:, None] == starts).all(2).any(1)
    assert len(imagined) == len(real) == 8 and is_real.tolist() == [True] * 4 + [terminates] * 4
    assert torch.equal(rows["state"][4:], rows["next_state"][:4]) != terminates


def test_privileged_readings_reach_the_ensemble_and_the_critics_but_not_the_actor():
    parts = set_up("mbpo_gpu", "--env-id quadrotor")
    whole = parts["policy"].obs_size + gpu_envs.state_size(parts["env"])
    assert parts["ensemble"].size - 1 == whole == parts["critics"][0].weight.shape[2] - 4
    assert parts["policy"].actor[0].in_features < whole


@pytest.mark.slow
def test_it_learns_from_few_real_steps(without_export):
    result = train("mbpo_gpu", "--preset short", quick=False)
    assert result["eval_return"] > -250 and result["env_steps"] == 1200
