"""Relabelled steps of a Gymnasium simulator pay and end as real ones do."""

import pytest
import torch
from support import ROOT, set_up, train

from gpu_envs import EnvError

FILE = ROOT / "tests" / "habits.py"
SCRIPTS = ["td3_gpu", "sac_gpu"]


def relabelled(script, name):
    parts = set_up(script, f"--env-id {FILE}:{name} --her --buffer-size 1000")
    for _ in range(100):
        parts["collect"]()
    batch = parts["replay"].sample_relabelled(2000)
    arrived = (batch["next_obs"][:, 0] - batch["next_obs"][:, 1]).abs() < 0.07
    assert 0.2 < arrived.float().mean() < 0.9
    return batch, arrived


@pytest.mark.parametrize("ends", [True, False])
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_relabelled_step_pays_its_own_toll_and_ends_as_a_real_one_would(script, ends):
    batch, arrived = relabelled(script, f"Slider --env-kwargs ends={ends} toll=0.1")
    assert torch.allclose(batch["reward"], 2 * arrived - 0.1 * batch["action"][:, 0].abs(), atol=1e-6)
    assert torch.equal(batch["terminated"], arrived & ends)


def test_a_wrapper_that_changes_rewards_needs_a_compute_reward_of_its_own():
    with pytest.raises(EnvError, match="gives 2 for a step that paid 6"):
        relabelled("td3_gpu", "Tripled")
    batch, arrived = relabelled("td3_gpu", "Tripled --env-kwargs mended=True")
    assert torch.equal(batch["reward"], 6.0 * arrived)


def test_a_goal_that_was_rounded_across_the_edge_is_no_disagreement():
    review = set_up("td3_gpu", f"--env-id {FILE}:Tripled --her")["env"].goals.review
    paid, ended, mark = torch.tensor([2.0]), torch.tensor([True]), torch.zeros(1, 1)
    assert review(paid, ended, mark + 0.070001, mark).shape == (1,)
    with pytest.raises(EnvError, match="disagrees"):
        review(paid, ended, mark + 0.071, mark)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_td3_reaches_every_mark(seed, without_export):
    flags = f"--env-id {FILE}:Slider --preset short --her --num-envs 8 --total-timesteps 12000 --seed {seed}"
    assert train("td3_gpu", flags, quick=False)["eval_return"] == 2
