"""A batched simulator to start from: push a damped mass on a line to the origin.

    gatherrl check-env my_sim.py:MySim
    python ppo_gpu.py --env-id my_sim.py:MySim --env-kwargs damping=0.2

Every tensor has one row for each environment. Write `torch.where` in place of `if`, draw random numbers with torch,
and keep whatever changes in the state. The base class does the resets and the time limit.
"""

import math

import torch
from gymnasium import spaces
from torch import Tensor

from gpu_envs import BatchedEnv, State

TIME_STEP = 0.1


class MySim(BatchedEnv):
    def __init__(self, num_envs: int, device: torch.device | str = "cpu", damping: float = 0.5) -> None:
        observation_space = spaces.Box(-math.inf, math.inf, (2,))
        action_space = spaces.Box(-1.0, 1.0, (1,))
        super().__init__(num_envs, device, observation_space, action_space, max_episode_steps=100)
        self.damping = damping

    def initial_state(self) -> State:
        position = 4 * torch.rand(self.num_envs, device=self.device) - 2
        return {"position": position, "velocity": torch.zeros_like(position)}

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        force = action[:, 0].clamp(-1, 1) - self.damping * state["velocity"]
        velocity = state["velocity"] + TIME_STEP * force
        position = state["position"] + TIME_STEP * velocity
        reward = -position.abs()
        terminated = (position.abs() < 0.05) & (velocity.abs() < 0.1)
        return {"position": position, "velocity": velocity}, reward, terminated

    def observe(self, state: State) -> Tensor:
        return torch.stack([state["position"], state["velocity"]], dim=1)
