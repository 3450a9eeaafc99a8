"""Simulators that hold objects of a library in C, whose classes name no module."""

import Box2D
import pytest
import torch
from gymnasium.spaces import Box
from support import train

import gpu_envs

pytestmark = pytest.mark.usefixtures("without_export")


class Falling(gpu_envs.BatchedEnv):
    """Episodes of 10 steps. Each pays the speed that a body gains in a tenth of a second, which is 1."""

    def __init__(self, num_envs, device="cpu"):
        super().__init__(num_envs, device, Box(0, 1, (1,)), Box(-1, 1, (1,)), max_episode_steps=10)
        self.world = Box2D.b2World(gravity=(0, 10), doSleep=False)
        self.body = self.world.CreateDynamicBody()

    def initial_state(self):
        return {"x": torch.rand(self.num_envs, device=self.device)}

    def observe(self, state):
        return state["x"][:, None]

    def transition(self, state, action):
        self.body.linearVelocity = (0, 0)
        self.world.Step(0.1, 1, 1)
        return state, torch.full_like(state["x"], self.body.linearVelocity.y), state["x"] > 9


def test_a_batched_simulator_with_a_box2d_world_trains(monkeypatch):
    assert not hasattr(type(Box2D.b2World().this), "__module__")
    monkeypatch.setitem(gpu_envs.registry.BUILT_IN, "Falling", Falling)
    assert train("ppo_gpu", "--env-id Falling --execution auto")["eval_return"] == pytest.approx(10)


def test_lunar_lander_trains_and_is_evaluated():
    result = train("ppo_gpu", "--env-id gym:LunarLander-v3 --eval-episodes 2")
    assert result["eval_episodes"] == 2 and result["eval_return"] < 0
