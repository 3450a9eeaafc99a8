"""On-policy scripts send a simulator only actions that it allows: in training, in evaluation and once exported."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import has_flag, module_of, rows, single_run, train

import gpu_envs
from gpu_buffers.run import RunError

SCRIPTS = ["daac_gpu", "gigpo_gpu", "impala_gpu", "ppg_gpu", "ppo_explore_gpu", "ppo_population_gpu", "ppo_rnn_gpu"]
LARGEST = np.finfo(np.float32).max
SPACES = {
    "from_minus_two": spaces.Discrete(3, start=-2),
    "uneven": spaces.MultiDiscrete([2, 4], start=[5, -1]),
    "grid": spaces.MultiDiscrete([[2, 3], [4, 2]]),
    "any_bounds": spaces.Box(
        np.float32([-np.inf, 3, -np.inf, -LARGEST, 0, -LARGEST]), np.float32([np.inf, np.inf, -3, LARGEST, LARGEST, -2])
    ),
}


class Strict(gymnasium.Env):
    """It fails at an action outside its space or its mask, which allows one random choice for each entry."""

    observation_space = spaces.Box(0, 1, (2,))

    def __init__(self, actions, mask="info"):
        self.action_space, self.discrete = SPACES[actions], not isinstance(SPACES[actions], spaces.Box)
        self.place = mask
        if mask == "method":
            self.action_masks = self.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe()

    def step(self, action):
        assert self.action_space.contains(action) and np.abs(action).max() < 1e3, action
        if self.discrete and (self.time or self.place != "late"):
            assert np.array_equal(np.ravel(action - self.action_space.start), self.allowed), "a masked action"
        self.time += 1
        obs, info = self.observe()
        return obs, 1.0, self.time == 3, False, info

    def observe(self):
        if self.discrete:
            self.counts = np.ravel(getattr(self.action_space, "nvec", 3))
            self.allowed = self.np_random.integers(self.counts)
        in_info = self.discrete and (self.place == "info" or (self.place == "late" and self.time))
        return np.float32(self.np_random.uniform(0, 1, 2)), {"action_mask": self.mask()} if in_info else {}

    def mask(self):
        return np.concatenate([np.arange(count) == one for count, one in zip(self.counts, self.allowed, strict=True)])


def flags_for(script, **kwargs):
    kwargs |= {"worker_processes": 0} if has_flag(script, "--no-async") else {}
    pairs = " ".join(f"{name}={value}" for name, value in kwargs.items())
    return f"--env-id {__file__}:Strict --env-kwargs {pairs} --total-timesteps 120 --run-dir run"


@pytest.mark.parametrize(
    ("actions", "mask"), [("from_minus_two", "late"), ("uneven", "method"), ("grid", "info"), ("any_bounds", "info")]
)
@pytest.mark.parametrize("script", SCRIPTS)
def test_training_and_evaluation_send_only_what_is_allowed(script, actions, mask, without_export):
    flags = flags_for(script, actions=actions, mask=mask)
    if type(SPACES[actions]) in module_of(script).SUPPORTS.actions:
        assert train(script, flags)["eval_return"] == rows("run")[-1]["charts/episodic_return"] == 3
    else:
        with pytest.raises(RunError, match="needs Discrete or MultiDiscrete actions"):
            train(script, flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "actions"),
    [
        pytest.param(script, actions, marks=[] if actions == "uneven" else [pytest.mark.exhaustive])
        for script in SCRIPTS
        for actions, space in SPACES.items()
        if type(space) in module_of(script).SUPPORTS.actions
    ],
)
def test_the_exported_policy_sends_only_what_is_allowed(script, actions):
    train(script, flags_for(script, actions=actions))
    policy = torch.export.load(single_run("run") / "policy.pt2").module()
    scores = gpu_envs.evaluate(policy, f"{__file__}:Strict", 7, env_kwargs={"actions": actions})
    assert scores.returns.tolist() == [3] * 7


def test_row_actions_are_one_choice():
    with pytest.raises(RunError, match="--row-actions needs Discrete actions"):
        train("gigpo_gpu", f"{flags_for('gigpo_gpu', actions='uneven')} --row-actions")
