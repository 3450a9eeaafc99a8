"""MountainCar-v0 and MountainCarContinuous-v0: rock a weak car out of a valley."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ...errors import require_number
from ...interface import State
from ..drawing import BLUE, GREEN, GREY, Canvas
from .task import ClassicTask, Physics

LEFT_WALL, RIGHT_WALL, MAX_SPEED, GRAVITY = -1.2, 0.6, 0.07, 0.0025


class Valley(ClassicTask):
    """State and observation: position and velocity."""

    goal: float

    def __init__(
        self,
        num_envs: int,
        device: torch.device | str,
        dtype: torch.dtype,
        action_space: spaces.Space[Any],
        goal_velocity: float,
        max_episode_steps: int | None,
        gravity: Physics,
    ) -> None:
        require_number("goal_velocity", goal_velocity)
        self.goal_velocity = goal_velocity
        bounds, starts = [(LEFT_WALL, RIGHT_WALL), (-MAX_SPEED, MAX_SPEED)], [(-0.6, -0.4), (0.0, 0.0)]
        super().__init__(num_envs, device, dtype, bounds, starts, action_space, max_episode_steps)
        self.use_physics("gravity", gravity, GRAVITY, least=0)

    def drive(self, state: State, push: Tensor) -> tuple[State, Tensor]:
        """The next state, and whether the car has arrived."""
        position, velocity = state["physics"].unbind(1)
        (gravity,) = self.physical(state, "gravity")
        velocity = (velocity + push - gravity * (3 * position).cos()).clamp(-MAX_SPEED, MAX_SPEED)
        position = (position + velocity).clamp(LEFT_WALL, RIGHT_WALL)
        velocity = torch.where(position <= LEFT_WALL, velocity.relu(), velocity)
        arrived = (position >= self.goal) & (velocity >= self.goal_velocity)
        return self.state_after(state, torch.stack([position, velocity], dim=1)), arrived

    def render(self) -> np.ndarray:
        def ground(x: float, above: float = 0.0) -> tuple[float, float]:
            return x, 0.45 * math.sin(3 * x) + above

        canvas = Canvas(0.95, centre=((LEFT_WALL + RIGHT_WALL) / 2, 0))
        canvas.line([ground(x) for x in np.linspace(LEFT_WALL, RIGHT_WALL, 60)], 0.012, GREY)
        canvas.line([ground(self.goal), ground(self.goal, 0.2)], 0.02, GREEN)
        canvas.disc(ground(self.state["physics"][0, 0].item(), 0.06), 0.05, BLUE)
        return canvas.frame()


class MountainCar(Valley):
    goal = 0.5

    def __init__(
        self,
        num_envs: int,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        goal_velocity: float = 0.0,
        max_episode_steps: int | None = 200,
        gravity: Physics = None,
        force: Physics = None,
    ) -> None:
        super().__init__(num_envs, device, dtype, spaces.Discrete(3), goal_velocity, max_episode_steps, gravity)
        self.use_physics("force", force, 0.001, least=0)

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        push = self.physical(state, "force")[0] * (action.to(self.dtype) - 1)
        state, arrived = self.drive(state, push)
        return state, torch.full_like(push, -1.0), arrived


class MountainCarContinuous(Valley):
    goal = 0.45

    def __init__(
        self,
        num_envs: int,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        goal_velocity: float = 0.0,
        max_episode_steps: int | None = 999,
        gravity: Physics = None,
        power: Physics = None,
    ) -> None:
        action_space = spaces.Box(-1.0, 1.0, (1,))
        super().__init__(num_envs, device, dtype, action_space, goal_velocity, max_episode_steps, gravity)
        self.use_physics("power", power, 0.0015, least=0)

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        effort = action[:, 0].to(self.dtype)
        state, arrived = self.drive(state, self.physical(state, "power")[0] * effort.clamp(-1, 1))
        # As in Gymnasium, the cost is that of the action before clipping.
        return state, 100 * arrived.to(self.dtype) - 0.1 * effort * effort, arrived
