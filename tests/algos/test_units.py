"""The units of rewards and of readings change nothing that a script learns."""

import pytest
import torch
from gymnasium import spaces
from support import SELF_CONTAINED, module_of, read_json, rows, train

import gpu_envs

pytestmark = pytest.mark.usefixtures("without_export")
EVERY_SCRIPT = [
    name if name in ("ppo_gpu", "sac_gpu", "maddpg_gpu") else pytest.param(name, marks=pytest.mark.slow)
    for name in SELF_CONTAINED
    if name != "selfplay_gpu"  # it has a test of its own
]


class Lever(gpu_envs.BatchedEnv):
    """For 5 steps, match the lamp. The best return is 5 × (`pay` + `wage`), and a reading is (x + `zero`) × `unit`."""

    def __init__(self, num_envs, device, box=True, team=False, images=False, pay=1.0, wage=0.0, unit=1.0, zero=0.0):
        self.shape, self.box, self.images = (2,) * team, box, images
        self.pay, self.wage, self.unit, self.zero = pay, wage, unit, zero
        discrete = spaces.MultiDiscrete([3, 3]) if team else spaces.Discrete(3)
        agents = gpu_envs.Agents(("x", "y"), ("a", "a"), (2, 2), (1 if box else 3,) * 2) if team else None
        seen = spaces.Box(0, 255, (1, 16, 16), "uint8") if images else spaces.Box(-1e12, 1e12, (*self.shape, 2))
        super().__init__(num_envs, device, seen, spaces.Box(-1, 1, (*self.shape, 1)) if box else discrete, 5, agents)

    def initial_state(self):
        return {"x": torch.randint(-8, 9, (self.num_envs, *self.shape, 2)) / 8}

    def transition(self, state, action):
        reward = 1 - ((action[..., 0] if self.box else action - 1) - state["x"][..., 0]).abs()
        return self.initial_state(), self.pay * reward + self.wage, torch.zeros(self.num_envs, dtype=torch.bool)

    def observe(self, state):
        if self.images:
            return (100 * (1 + state["x"][:, :1, None, None])).byte().repeat(1, 1, 16, 16)
        return (state["x"] + self.zero) * self.unit


def lever(script, units=""):
    supports = module_of(script).SUPPORTS
    form = f"box={spaces.Box in supports.actions} team={supports.agents != 'one agent'} images={supports.images}"
    return f"--env-id {__file__}:Lever --env-kwargs {form} {units}" + " --no-async" * (script == "impala_gpu")


@pytest.mark.parametrize("script", EVERY_SCRIPT)
def test_the_same_policy_is_learned_in_any_units(script):
    """Powers of two, so that no rounding sets the runs apart: about 1e±6 for rewards and 1e±9 for readings."""
    scores, losses = [], []
    for number, (pay, unit, zero) in enumerate([(1, 1, 0), (2**-20, 2**30, 64), (2**20, 2**-30, -64)]):
        flags = lever(script, f"pay={pay} unit={unit} zero={zero}")
        scores.append(train(script, f"{flags} --total-timesteps 320 --run-dir {number}")["eval_return"] / pay)
        last = rows(str(number))[-1]
        losses.append({name: x for name, x in last.items() if name.startswith("losses/") and "returns" not in name})
    for score, loss in zip(scores[1:], losses[1:], strict=True):
        assert score == pytest.approx(scores[0], abs=0.02) and loss == pytest.approx(losses[0], rel=0.05, abs=2e-3)


@pytest.mark.parametrize("script", ["sac_gpu", pytest.param("ppo_gpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("wage", [1000, pytest.param(-1000, marks=pytest.mark.slow)])
def test_a_wage_that_no_action_changes_does_no_harm(script, wage):
    """A lever left at 0 scores 2.35 more than the wages, and the best policy 5."""
    steps = "--total-timesteps 16000 --hidden-size 32" if script == "sac_gpu" else "--total-timesteps 200000"
    result = train(script, f"{lever(script, f'wage={wage}')} {steps} --run-dir run", quick=False)
    assert read_json("run/config.json")["args"]["reward_offset"] == pytest.approx(wage + 1, abs=0.1)
    assert result["eval_return"] - 5 * wage > 4.2
