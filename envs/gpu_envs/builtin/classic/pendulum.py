"""Pendulum-v1: swing a pendulum up and hold it there."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ...interface import State
from ..drawing import BLUE, DARK, Canvas
from .camera import Camera
from .task import ClassicTask, Physics, wrap

MAX_SPIN, MAX_TORQUE, TIME_STEP = 8.0, 2.0, 0.05


class Pendulum(ClassicTask):
    """State: the angle from upright, and the angular velocity. The angle is observed as its cosine and sine."""

    def __init__(
        self,
        num_envs: int,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        g: Physics = 10.0,
        max_episode_steps: int | None = 200,
        pixels: bool = False,
        image_size: int = 84,
        frames: int = 3,
        m: Physics = None,
        l: Physics = None,  # noqa: E741 (Gymnasium's name)
    ) -> None:
        bounds, starts = [(-1.0, 1.0), (-1.0, 1.0), (-MAX_SPIN, MAX_SPIN)], [(-math.pi, math.pi), (-1.0, 1.0)]
        action_space = spaces.Box(-MAX_TORQUE, MAX_TORQUE, (1,))
        super().__init__(num_envs, device, dtype, bounds, starts, action_space, max_episode_steps)
        self.use_pixels(pixels, image_size, frames)
        self.use_physics("g", g, 10.0, least=-math.inf)
        self.use_physics("m", m, 1.0)
        self.use_physics("l", l, 1.0)

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        angle, spin = state["physics"].unbind(1)
        torque = action[:, 0].to(self.dtype).clamp(-MAX_TORQUE, MAX_TORQUE)
        cost = wrap(angle).square() + 0.1 * spin.square() + 0.001 * torque.square()
        g, mass, length = self.physical(state, "g", "m", "l")
        # A rod's inertia is a third of its mass times its length squared.
        spin = (spin + TIME_STEP * 3 * (g / (2 * length) * angle.sin() + torque / (mass * length * length))).clamp(
            -MAX_SPIN, MAX_SPIN
        )
        physics = torch.stack([angle + TIME_STEP * spin, spin], dim=1)
        return self.state_after(state, physics), -cost, torch.zeros_like(cost, dtype=torch.bool)

    def picture(self, camera: Camera, physics: Tensor) -> Tensor:
        return camera.rod(0.0, 0.0, -physics[:, 0].sin(), physics[:, 0].cos(), length=0.85, width=0.2)

    def observe(self, state: State) -> Tensor:
        if self.camera:
            return state["frames"]
        angle, spin = state["physics"].unbind(1)
        return torch.stack([angle.cos(), angle.sin(), spin], dim=1)

    def render(self) -> np.ndarray:
        angle = self.state["physics"][0, 0].item()
        canvas = Canvas(1.3)
        canvas.line([(0, 0), (-math.sin(angle), math.cos(angle))], 0.14, BLUE)
        canvas.disc((0, 0), 0.09, DARK)
        return canvas.frame()
