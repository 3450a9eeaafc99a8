"""A `CompiledEnv` as a batched environment: beside its original, in a replay, and in a run."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import resumes_with_the_same_bits, train

import gpu_envs
from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.capture import identical
from gpu_benchmark.commands.scripts import TEMPLATES
from gpu_benchmark.studies.ladder import simulators
from gpu_buffers.run import accelerate
from gpu_envs.checking.checks import random_actions

LADDER, TEMPLATE = simulators.__name__, f"{TEMPLATES['compiled']}:MySim"
CPU = torch.device("cpu")


class Relay(gpu_envs.CompiledEnv):
    """Runners cross a track one at a time, and leave at its end."""

    max_episode_steps, scores, settable = 12, ("success", "episodes"), ("prize",)

    def __init__(self, runners=3):
        self.observation_space, self.action_space = spaces.Box(0, 9, (2,)), spaces.Discrete(3)
        self.agents, self.runners = [f"runner_{i}" for i in range(runners)], runners
        self.episodes, self.prize = 0, 1.0

    def reset(self):
        self.place, self.home = np.zeros(self.runners, int), np.zeros(self.runners, bool)
        self.success = False
        self.episodes += 1

    def step(self, action):
        self.place += action * ~self.home
        self.home = self.place >= 4
        self.success = self.home.all()
        return self.prize * self.success, self.success

    def observe(self, obs):
        obs[:, 0], obs[:, 1] = self.place, self.home.sum()

    def action_mask(self, allowed):
        allowed[:, 2] = self.place < 3

    def alive(self, alive):
        alive[self.home] = False

    def render(self):
        return np.full((4, 4, 3), self.place[0], np.uint8)


def test_the_template_has_no_fault(capsys):
    gatherrl(["copy", "compiled"])
    gatherrl(["check-env", "my_compiled_sim.py:MySim", "--steps", "120"])
    assert "Found no fault" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "original", "kwargs"),
    [
        ("CartPole", "gym:CartPole-v1", []),
        pytest.param("Spread", "pettingzoo:mpe2.simple_spread_v4", ["--env-kwargs", "N=4"], marks=pytest.mark.slow),
    ],
)
def test_it_is_stepped_beside_its_original(name, original, kwargs, capsys):
    gatherrl(["check-env", f"{LADDER}:{name}", "--against", original, "--steps", "60", *kwargs])
    assert "agree within" in capsys.readouterr().out


def test_a_difference_from_the_original_is_found():
    with pytest.raises(SystemExit, match="At step 1, the next observation"):
        Path("heavy.py").write_text(Path(simulators.__file__).read_text().replace("9.8 * sin", "19.8 * sin"))
        gatherrl(["check-env", "heavy.py:CartPole", "--against", "gym:CartPole-v1", "--steps", "30"])


def test_the_other_forms_of_the_ladder_are_the_same_simulators():
    shop, port = (gpu_envs.make(f"{LADDER}:{name}", 5, noise=0.0) for name in ("Shop", "Shops"))
    shop.reset(seed=0), port.reset()
    port.state["day"].copy_(shop.attribute("day"))
    for action, _ in zip(random_actions(shop, 0), range(30), strict=False):
        torch.testing.assert_close(shop.step(action), port.step(action), rtol=1e-4, atol=1e-3)
    arrays, port = gpu_envs.make(f"{LADDER}:NumpyCartPoles", 5), gpu_envs.make(f"{LADDER}:CartPole", 5)
    port.reset()
    port.attribute("state").copy_(arrays.reset(seed=0)[0])
    for action, _ in zip(random_actions(port, 0), range(5), strict=False):
        torch.testing.assert_close(arrays.step(action)[:4], port.step(action)[:4])


def test_a_team_with_masks_scores_and_agents_that_leave():
    env = gpu_envs.make(f"{__name__}:Relay", 2)
    env.reset(seed=0)
    assert env.agents.teams == ("runner",) * 3
    env.set_attr("prize", 2.5)
    obs, _, _, _, info = env.step(torch.tensor([[2, 1, 2], [2, 2, 2]]))
    obs, reward, terminated, _, info = env.step(torch.tensor([[2, 2, 0], [2, 2, 2]]))
    assert obs.tolist() == [[[4, 1], [3, 1], [2, 1]], [[0, 0]] * 3] and info["final_obs"][1].tolist() == [[4, 3]] * 3
    assert reward.tolist() == [[0] * 3, [2.5] * 3] and terminated.tolist() == [False, True]
    assert info["alive"].tolist() == [[False, True, True], [True] * 3] and not info["final_alive"][1].any()
    assert info["action_mask"][0, :, 2].tolist() == [False, False, True] and info["score_success"].tolist() == [0, 1]
    assert env.attribute("episodes").tolist() == [1, 2] and env.render()[0, 0, 0] == 4
    env.reset(seed=0)
    assert env.attribute("prize").tolist() == [2.5] * 2 and env.attribute("episodes").tolist() == [1, 1]
    with pytest.raises(gpu_envs.EnvError, match="settable"):
        env.set_attr("runners", 2)


@pytest.mark.parametrize("execution", ["eager", "capture", "graph"])
def test_every_mode_and_any_number_of_threads_give_the_same_bits(execution, capsys):
    def played(execution, threads):
        torch.set_num_threads(threads)
        try:
            env = gpu_envs.make(TEMPLATE, 20_000)
            env.reset(seed=3, options={"stagger": True})
            action = torch.linspace(-1, 1, 20_000)[:, None]
            step = accelerate(lambda: env.step(action), execution, CPU, calls=5)
            return step(), step(), env.state, step
        finally:
            torch.set_num_threads(1)

    *results, step = played(execution, 3)
    assert identical(results, list(played("eager", 1)[:3])) and not capsys.readouterr().err
    assert execution != "graph" or step.program.loops_in_c


def test_copies_and_seeds_have_their_own_draws():
    env = gpu_envs.make(TEMPLATE, 1000)
    first, again, other = (env.reset(seed=seed)[0][:, 0] for seed in (1, 1, 2))
    assert first.equal(again) and len(torch.cat([first, other]).unique()) == 2000


@pytest.mark.parametrize(("script", "env_id"), [("ppo_gpu", TEMPLATE), ("mappo_gpu", f"{__name__}:Relay")])
def test_a_run_resumes_bit_for_bit(script, env_id, without_export):
    assert resumes_with_the_same_bits(script, 200, f"--env-id {env_id} --execution auto")


def test_ppo_learns_the_template():
    result = train("ppo_gpu", f"--env-id {TEMPLATE} --total-timesteps 400_000", quick=False)
    assert result["eval_success"] > 0.9 and result["eval_return"] > result["random_return"] / 3


def test_a_time_limit_may_be_given_and_workers_may_not():
    assert gpu_envs.make(TEMPLATE, max_episode_steps=7).max_episode_steps == 7
    with pytest.raises(gpu_envs.EnvError, match="batched already"):
        gpu_envs.make(TEMPLATE, 2, worker_processes=1)
