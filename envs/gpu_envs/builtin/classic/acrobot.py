"""Acrobot-v1: swing a double pendulum's tip above a line, by torque at its middle joint."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ...interface import State
from ..drawing import BLUE, DARK, GREY, Canvas
from .task import ClassicTask, Physics, wrap

GRAVITY, TIME_STEP = 9.8, 0.2
MAX_SPINS = (4 * math.pi, 9 * math.pi)


def rates(physics: Tensor, torque: Tensor, gravity: Tensor | float) -> Tensor:
    """The state's derivative. Each link has unit mass, length and inertia, and its centre of mass halfway along."""
    upper, lower, upper_spin, lower_spin = physics.unbind(1)
    sin, cos = lower.sin(), lower.cos()
    # The mass matrix is [[total, coupling], [coupling, 1.25]].
    total, coupling = 3.5 + cos, 1.25 + 0.5 * cos
    lower_weight = 0.5 * gravity * (upper + lower).sin()
    upper_load = 1.5 * gravity * upper.sin() + lower_weight - sin * lower_spin * (0.5 * lower_spin + upper_spin)
    lower_load = lower_weight + 0.5 * sin * upper_spin * upper_spin
    lower_rate = (torque - lower_load + coupling / total * upper_load) / (1.25 - coupling * coupling / total)
    upper_rate = -(coupling * lower_rate + upper_load) / total
    return torch.stack([upper_spin, lower_spin, upper_rate, lower_rate], dim=1)


class Acrobot(ClassicTask):
    """State: both joints' angles, then their angular velocities. An angle is observed as its cosine and sine."""

    def __init__(
        self,
        num_envs: int,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        max_episode_steps: int | None = 500,
        gravity: Physics = None,
    ) -> None:
        bounds = [(-high, high) for high in (1.0, 1.0, 1.0, 1.0, *MAX_SPINS)]
        super().__init__(num_envs, device, dtype, bounds, [(-0.1, 0.1)] * 4, spaces.Discrete(3), max_episode_steps)
        self.use_physics("gravity", gravity, GRAVITY, least=-math.inf)
        self.max_spins = torch.tensor(MAX_SPINS, dtype=dtype, device=self.device)

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        physics, torque = state["physics"], action.to(self.dtype) - 1
        (gravity,) = self.physical(state, "gravity")
        # One step of the classical Runge-Kutta method.
        k1 = rates(physics, torque, gravity)
        k2 = rates(physics + TIME_STEP / 2 * k1, torque, gravity)
        k3 = rates(physics + TIME_STEP / 2 * k2, torque, gravity)
        k4 = rates(physics + TIME_STEP * k3, torque, gravity)
        physics = physics + TIME_STEP / 6 * (k1 + 2 * (k2 + k3) + k4)

        angles, spins = wrap(physics[:, :2]), physics[:, 2:].clamp(-self.max_spins, self.max_spins)
        above = -angles[:, 0].cos() - angles.sum(1).cos() > 1
        return self.state_after(state, torch.cat([angles, spins], dim=1)), above.to(self.dtype) - 1, above

    def observe(self, state: State) -> Tensor:
        upper, lower, upper_spin, lower_spin = state["physics"].unbind(1)
        return torch.stack([upper.cos(), upper.sin(), lower.cos(), lower.sin(), upper_spin, lower_spin], dim=1)

    def render(self) -> np.ndarray:
        upper, lower, *_ = self.state["physics"][0].tolist()
        elbow = (math.sin(upper), -math.cos(upper))
        tip = (elbow[0] + math.sin(upper + lower), elbow[1] - math.cos(upper + lower))
        canvas = Canvas(2.2)
        canvas.line([(-2.2, 1), (2.2, 1)], 0.03, GREY)
        canvas.line([(0, 0), elbow, tip], 0.16, BLUE)
        for joint in ((0, 0), elbow):
            canvas.disc(joint, 0.1, DARK)
        return canvas.frame()
