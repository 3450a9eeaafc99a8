"""Readings and rewards far from 1: half-precision replay, and normalisers."""

from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium import spaces
from probe import probe_flags
from support import SCRIPTS, closed_over, has_flag, module_of, set_up, stop_at, train

import gpu_envs
from gpu_buffers import ReplayBuffer
from gpu_buffers.run import RunError, half_if_it_fits

pytestmark = pytest.mark.usefixtures("without_export")
MADDPG = ["maddpg_gpu", "maddpg_swarm_gpu"]
# Overflowing, flushed to zero, and rounded away.
READINGS = [(1e5, 1e5), (0.0, 1e-9), (300.0, 0.01)]


class Gauges(gpu_envs.BatchedEnv):
    """Two agents earn up to 1 for a lever at the bit that they read as offset + bit × change, from step `since` on."""

    def __init__(self, num_envs, device, offset=0.0, change=1.0, since=0, wage=0.0, prize=1.0, discrete=False):
        agents = gpu_envs.Agents(("x", "y"), ("a", "a"), (1, 1), (1 + discrete,) * 2)
        seen = spaces.Box(-np.inf, np.inf, (2, 1))
        actions = spaces.MultiDiscrete([2, 2]) if discrete else spaces.Box(0, 1, (2, 1))
        super().__init__(num_envs, device, seen, actions, 1000, agents)
        self.offset, self.change, self.since, self.wage, self.prize = offset, change, since, wage, prize

    def initial_state(self):
        return {"bit": self.bits(), "time": torch.zeros(self.num_envs, 1)}

    def bits(self):
        return (torch.rand(self.num_envs, 2) < 0.5).float()

    def transition(self, state, action):
        reward = self.wage + self.prize * (1 - (action.view(-1, 2) - state["bit"]).abs())
        return {"bit": self.bits(), "time": state["time"] + 1}, reward, (state["time"][:, 0] >= self.since)

    def observe(self, state):
        return ((self.offset + self.change * state["bit"]) * (state["time"] >= self.since))[..., None]


def gauges(**kwargs):
    return f"--env-id {__file__}:Gauges --env-kwargs " + " ".join(f"{name}={x}" for name, x in kwargs.items())


@pytest.mark.slow
def test_the_swarm_learns_as_well_from_readings_that_float16_cannot_hold(capsys):
    """Ignoring the reading scores 0.5."""
    flags = "--total-timesteps 1280 --eval-episodes 200 --num-envs 64 --hidden-size 64 --batch-size 64 --seed 2"
    flags += " --buffer-size 2000 --logit-penalty 0.01 --buffer-in-half"
    for offset, change in READINGS:
        assert train("maddpg_swarm_gpu", f"{gauges(offset=offset, change=change)} {flags}")["eval_return"] > 0.7
        assert "as float32 rather than float16" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("first", "low", "high", "fits"),
    [
        ([-3.0, 2.0], -np.inf, np.inf, True),
        ([0.0, 0.0], -3e38, 3e38, True),
        ([1.0, 1.0], 0, 1, False),
        ([0.0, 0.0], 0, 3e5, False),
        ([0.0, 0.0], 0, 1e-8, False),
        ([0.5, 0.5], 0.5, 0.501, False),
        ([293.0, 293.0], -np.inf, np.inf, False),
        ([1e-9, 1e-9], -np.inf, np.inf, False),
    ],
)
def test_first_observations_and_declared_bounds_choose_the_storage(first, low, high, fits, capsys):
    chosen = half_if_it_fits(torch.tensor(first)[:, None], spaces.Box(low, high, (1,)))
    assert chosen == ({"obs": torch.float16} if fits else {}) and bool(capsys.readouterr().err) != fits


def test_a_buffer_keeps_the_extremes_of_what_it_rounded():
    step = {"obs": torch.tensor([[1.0, -1e-9], [2.0, 0.0]]), "next_obs": torch.tensor([[1e5, 0.0], [3.0, 0.0]])}
    replay = ReplayBuffer(2, step, successors={"obs": "next_obs"}, storage_dtypes={"obs": torch.float16})
    replay.add(**step)
    replay.add(obs=torch.tensor([[2.0, 0.0]] * 2), next_obs=torch.tensor([[2.0, 0.0]] * 2))
    _, low, high = replay.rounded["obs"]
    assert torch.equal(low, torch.tensor([1, -1e-9])) and high.tolist() == [1e5, 0]


@pytest.mark.parametrize("script", MADDPG)
def test_a_later_overflow_stops_the_run_and_the_remedy_resumes_it(script, capsys):
    flags = f"{gauges(offset=1e5, since=10)} --run-dir run --total-timesteps 240"
    stop_at(script, 40, f"{flags} --buffer-in-half")
    with pytest.raises(RunError, match=r"'obs' as float16, and a reading of 1e\+05 .*: add --no-buffer-in-half"):
        train(script, f"{flags} --buffer-in-half")
    assert train(script, f"{flags} --no-buffer-in-half")["env_steps"] == 240
    assert capsys.readouterr().err.count("from step 40") == 2


def test_readings_that_later_vanish_stop_the_run():
    flags = "--total-timesteps 400 --steps-per-update 400 --buffer-in-half"
    assert train("maddpg_swarm_gpu", f"{gauges(change=0.01, since=3)} {flags}")
    with pytest.raises(RunError, match=r"cannot follow a reading .*: add --no-buffer-in-half"):
        train("maddpg_swarm_gpu", f"{gauges(change=1e-9, since=3)} {flags} --run-dir run")
    assert train("maddpg_swarm_gpu", f"{gauges(change=1e-9, since=3)} {flags} --run-dir run --no-buffer-in-half")


@pytest.mark.parametrize(("wage", "wanted"), [(1.0, 1), (-250.0, -1), (0.0, 0)])
def test_the_swarm_scales_a_constant_reward_to_one(wage, wanted):
    parts = set_up("maddpg_swarm_gpu", gauges(wage=wage, prize=0.0))
    parts["collect"]()
    assert parts["reward_moments"].scale(torch.tensor([wage])).item() == pytest.approx(wanted, abs=1e-3)


@pytest.mark.usefixtures("probe")
@pytest.mark.parametrize(
    "script",
    [
        script
        for script in SCRIPTS
        if "ppo" in script and script != "mappo_rnn_gpu" and has_flag(script, "--norm-reward")
    ],
)
def test_ppo_tells_apart_rewards_that_hardly_vary(script):
    """The probe always pays 1, so that the deviation is 0. Then one step pays 1% more."""
    parts = set_up(script, f"{probe_flags(script)} --gamma 0 --norm-reward")
    rollout = closed_over(parts["update"])["rollout"]
    for _ in range(rollout.num_steps):
        parts["collect"]()
    rollout["reward"][0] = 1.01
    with mock.patch.object(module_of(script), "gae", wraps=module_of(script).gae) as gae:
        parts["prepare"]()
    scaled = gae.call_args_list[0].args[0]
    assert scaled.unique().tolist() == pytest.approx([5 / 1.002, 5.05 / 1.002], rel=1e-4)


@pytest.mark.parametrize(
    ("script", "flags", "remedy"),
    [
        *((script, "--no-norm-obs", "add --norm-obs") for script in ("mappo_gpu", "maddpg_gpu", "qmix_gpu")),
        *((script, "", None) for script in ("mappo_gpu", "maddpg_gpu", "qmix_gpu")),
    ],
)
def test_a_script_that_takes_readings_raw_warns_of_extreme_ones(script, flags, remedy, capsys):
    for change, extreme in ((1e5, True), (1e-9, True), (255.0, False)):
        set_up(script, f"{gauges(change=change, discrete=True)} {flags}")
        said = capsys.readouterr().err
        assert f"networks need about 1: {remedy}" in said if extreme and remedy else "networks need" not in said
