"""Bounds of actions that are infinite, one-sided or the largest float."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import train

import gpu_envs
from gpu_buffers.run import RunError

DTYPES = [np.float16, np.float32, np.float64]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("infinite", [True, False])
def test_bounded_one_sided_and_free_entries_share_a_box(dtype, infinite):
    none = np.inf if infinite else np.finfo(dtype).max
    space = spaces.Box(dtype([0, -none, 0, -none, -60_000]), dtype([10, none, none, -2, 60_000]), dtype=dtype)
    actions = gpu_envs.ActionMap(space)
    assert actions(torch.tensor([[0.5, -7, 3, -1, 0.5]])).tolist() == [[7.5, -7, 3, -3, 30_000]]
    for action in actions(torch.tensor([-torch.inf, -3e38, -1e5, 1e5, 3e38, torch.inf])[:, None].expand(-1, 5)):
        assert action.isfinite().all() and space.contains(action.numpy())


@pytest.mark.parametrize(
    ("low", "high", "wanted"),
    [(-1e30, 1e30, 0.5), (-1e10, 1e10, 0.5), (-65_504, 65_504, 0.5), (0, 4e8, 3e8), (1e10, 5e10, 4e10)],
)
def test_large_bounds_are_spanned_unless_they_stand_for_none(low, high, wanted):
    assert gpu_envs.ActionMap(spaces.Box(low, high, (1,)))(torch.tensor([[0.5]])).item() == pytest.approx(wanted)


class FreeLevers(gpu_envs.BatchedEnv):
    """Two agents earn up to 1 in their one step, for a lever at 2."""

    def __init__(self, num_envs, device):
        agents, largest = gpu_envs.Agents(("x", "y"), ("a", "a"), (1, 1), (1, 1)), np.finfo(np.float32).max
        actions = spaces.Box(np.float32([[-largest], [0]]), largest)
        super().__init__(num_envs, device, spaces.Box(0, 1, (2, 1)), actions, 1, agents)

    def initial_state(self):
        return {"lamp": torch.ones(self.num_envs, 2, 1)}

    def transition(self, state, action):
        return state, 1 - (action[..., 0] - 2).abs(), torch.ones(self.num_envs, dtype=torch.bool)

    def observe(self, state):
        return state["lamp"]


@pytest.mark.usefixtures("without_export")
def test_mappo_learns_actions_without_bounds():
    flags = f"--env-id {__file__}:FreeLevers --num-envs 32 --total-timesteps 4800 --learning-rate 0.01"
    assert train("mappo_gpu", flags)["eval_return"] > 0.9


@pytest.mark.parametrize("script", ["maddpg_gpu", "maddpg_swarm_gpu"])
def test_maddpg_refuses_the_largest_float_as_a_bound(script):
    with pytest.raises(RunError, match=r"huge bound counts as none: give every action the bounds .* or use mappo_gpu"):
        train(script, f"--env-id {__file__}:FreeLevers")
