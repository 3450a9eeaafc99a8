"""Particle scenarios as they are, and their ports on the public physics."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import read_json, train

import gpu_envs
from gpu_benchmark.cli import main as gatherrl
from gpu_envs.checking.checks import random_actions

OF_2017 = """
import numpy as np
from multiagent.core import Agent, Landmark, World
from multiagent.scenario import BaseScenario

class Scenario(BaseScenario):
    def make_world(self, N=4, talk=False, rivals=0):
        world = World()
        world.dim_c, world.collaborative, world.damping = 3, not rivals, 0.1
        world.agents, world.landmarks = [Agent() for _ in range(N)], [Landmark(), Landmark()]
        for i, agent in enumerate(world.agents):
            agent.name, agent.size, agent.adversary = "agent %d" % i, 0.1 + 0.05 * i, i < rivals
            agent.silent, agent.movable = not (talk and i < 2), not (talk and i == 0)
        world.agents[-1].accel, world.agents[-1].max_speed, world.agents[-1].initial_mass = 9.0, 0.4, 2.0
        world.landmarks[0].movable, world.landmarks[0].size, world.landmarks[1].collide = True, 0.4, False
        self.reset_world(world)
        return world

    def reset_world(self, world, verbose=False):
        for each in world.entities:
            each.state.p_pos, each.state.p_vel = np.random.uniform(-1, 1, 2), np.zeros(2)
        for agent in world.agents:
            agent.state.c = np.zeros(world.dim_c)

    def reward(self, agent, world):
        return -np.linalg.norm(agent.state.p_pos - world.landmarks[0].state.p_pos)

    def observation(self, agent, world):
        near = sorted((x.state.p_pos - agent.state.p_pos for x in world.agents if x is not agent), key=np.linalg.norm)
        ball, words = world.landmarks[0].state, [x.state.c for x in world.agents[:2]]
        return np.concatenate([agent.state.p_vel, agent.state.p_pos, ball.p_vel, *near[:2], *words])

import torch, gpu_envs

class Port(gpu_envs.ParticlePort):
    scenario = Scenario

    def reward(self, state):
        return -self.distances(state["position"], state["landmarks"])[..., 0]

    def observe(self, state):
        position = state["position"]
        words = state["words"][:, :2].flatten(1) if "words" in state else position.new_zeros(self.num_envs, 6)
        shared = [x[:, None].expand(-1, self.num_agents, -1) for x in (state["landmark_velocity"][:, 0], words)]
        return torch.cat([state["velocity"], position, shared[0], self.nearest(position, 2), shared[1]], 2)
"""
OF_MPE2 = """
import torch, gpu_envs
from mpe2.simple_spread.simple_spread import Scenario

class Port(gpu_envs.ParticlePort):
    scenario = Scenario

    def reward(self, state):
        return 1.0 - (self.distances(state["position"], state["position"]) < 0.3).sum(2)

    def is_terminal(self, state):
        return self.never()

    def global_reward(self, state):
        return -self.distances(state["landmarks"], state["position"]).amin(2).sum(1)

    def observe(self, state):
        position = state["position"]
        landmarks = (state["landmarks"][:, None] - position[:, :, None]).flatten(2)
        other = position.flip(1) - position
        return torch.cat([state["velocity"], position, landmarks, other, 0 * other], 2)
"""


@pytest.fixture(autouse=True)
def files(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    Path("old.py").write_text(OF_2017), Path("new.py").write_text(OF_MPE2)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "multiagent"]:
        del sys.modules[name]


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("name", ["simple_spread", "simple_speaker_listener", "simple_reference", "simple_world_comm"])
def test_a_scenario_of_mpe2_is_stepped_beside_its_own_environment(name, continuous):
    module = f"mpe2.{name}.{name}"
    kwargs = {"num_good_agents": 2} if name == "simple_world_comm" else {}
    ours = gpu_envs.make(f"{module}:Scenario", 2, continuous_actions=continuous, **kwargs)
    theirs = gpu_envs.make(f"pettingzoo:{module}", 2, continuous_actions=continuous)
    assert ours.agents == theirs.agents and ours.max_episode_steps == 25
    torch.testing.assert_close(ours.reset(seed=1)[0], theirs.reset(seed=1)[0])
    for action, _ in zip(random_actions(ours, 0), range(27), strict=False):
        torch.testing.assert_close(ours.step(action)[:4], theirs.step(action)[:4], atol=1e-4, rtol=1e-4)


def test_a_step_of_2017_by_hand():
    """Action 1 is to the right, the position moves by the new velocity, and all are paid the sum."""
    env = gpu_envs.make("old.py:Scenario", N=3)
    env.reset(seed=0)
    (world,) = (original.world for original in env.simulators.originals())
    for index, each in enumerate(world.entities):
        each.state.p_pos = np.array([0.0, 3.0 * index])
    obs, reward, *_ = env.step(torch.tensor([[1, 4, 2]]))
    wanted = [[0.5, 0, 0.05, 0], [0, -0.5, 0, 2.95], [-0.4, 0, -0.04, 6]]
    torch.testing.assert_close(obs[0, :, :4], torch.tensor(wanted))
    assert reward[0].tolist() == pytest.approx([-(np.hypot(0.05, 9) + 6.05 + np.hypot(0.04, 3))] * 3)


def test_adversaries_are_a_team():
    assert gpu_envs.make("old.py:Scenario", rivals=1).agents.teams == ("adversary", "agent", "agent", "agent")


def test_the_users_own_copy_of_the_old_package_comes_first():
    Path("multiagent/scenarios").mkdir(parents=True)
    Path("multiagent/__init__.py").write_text("raise SystemError('mine')")
    Path("old.py").rename("multiagent/scenarios/old.py")
    with pytest.raises(SystemError, match="mine"):
        gpu_envs.make("multiagent/scenarios/old.py:Scenario")


@pytest.mark.parametrize(
    ("file", "kwargs"),
    [
        ("old.py", "N=4"),
        ("old.py", "talk=True rivals=1"),
        ("old.py", "talk=True continuous_actions=True"),
        ("new.py", "N=2 local_ratio=0.2"),
    ],
)
def test_a_port_is_stepped_beside_its_scenario(file, kwargs, capsys):
    gatherrl(
        f"check-env {file}:Port --against {file}:Scenario --steps 30 --tolerance 1e-3 --env-kwargs {kwargs}".split()
    )
    assert "agree within" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            (
                "    def reward(self, agent",
                "    def done(self, agent, world): return False\n    def reward(self, agent",
            ),
            r"own done\(\), so Port needs is_terminal",
        ),
        (
            ("World()", "type('Windy', (World,), {'step': lambda self: None})()"),
            r"own step\(\), so Port needs transition",
        ),
        (("position, 2)", "position, 4)"), "asked for 4, and an agent has 3"),
    ],
)
def test_what_a_port_would_leave_out_is_refused(edit, message):
    Path("old.py").write_text(OF_2017.replace(*edit))
    with pytest.raises(gpu_envs.EnvError, match=message):
        gpu_envs.make("old.py:Port").reset()


def test_bad_arguments():
    for name in ("Scenario", "Port"):
        with pytest.raises(gpu_envs.EnvError, match="has no argument 'agents'"):
            gpu_envs.make(f"old.py:{name}", agents=3)
        with pytest.raises(gpu_envs.EnvError, match="global_reward"):
            gpu_envs.make(f"old.py:{name}", local_ratio=0.5)


@pytest.mark.parametrize("env_id", ["old.py:Scenario", "old.py:Port"])
def test_maddpg_trains_on_it(env_id, without_export, capsys):
    assert train("maddpg_gpu", f"--env-id {env_id} --execution auto --total-timesteps 160")["env_steps"] == 160
    assert "from Python" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("env_id", ["vmas:mine.py", "vmas:mine.py:Scenario", "mine.py:Scenario"])
def test_a_scenario_of_vmas_in_a_file(env_id, without_export):
    Path("mine.py").write_text("from vmas.scenarios.navigation import Scenario\n")
    ours, theirs = (gpu_envs.make(name, 2, n_agents=2) for name in (env_id, "vmas:navigation"))
    assert ours.reset(seed=1)[0].equal(theirs.reset(seed=1)[0])
    train("mappo_gpu", f"--env-id {env_id} --total-timesteps 80 --env-kwargs max_steps=5 --run-dir run")
    assert read_json("run/config.json")["simulator_sha256"]
    with pytest.raises(gpu_envs.EnvError, match="no scenario of VMAS's"):
        gpu_envs.make("vmas:old.py")
