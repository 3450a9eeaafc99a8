"""CartPole-v1: push a cart left or right to keep a pole upright."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ...errors import require_bool
from ...interface import State
from ..drawing import BLUE, DARK, GREY, Canvas
from .camera import Camera
from .task import ClassicTask, Physics

GRAVITY, PUSH, TIME_STEP = 9.8, 10.0, 0.02
POLE_MASS, TOTAL_MASS, HALF_LENGTH = 0.1, 1.1, 0.5
MAX_POSITION, MAX_ANGLE = 2.4, math.radians(12)


class CartPole(ClassicTask):
    """State and observation: the cart's position and velocity, the pole's angle and angular velocity."""

    def __init__(
        self,
        num_envs: int,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        sutton_barto_reward: bool = False,
        max_episode_steps: int | None = 500,
        pixels: bool = False,
        image_size: int = 84,
        frames: int = 3,
        gravity: Physics = None,
        masscart: Physics = None,
        masspole: Physics = None,
        length: Physics = None,
        force_mag: Physics = None,
    ) -> None:
        require_bool("sutton_barto_reward", sutton_barto_reward)
        self.sutton_barto_reward = sutton_barto_reward
        bounds = [(-high, high) for high in (2 * MAX_POSITION, math.inf, 2 * MAX_ANGLE, math.inf)]
        super().__init__(num_envs, device, dtype, bounds, [(-0.05, 0.05)] * 4, spaces.Discrete(2), max_episode_steps)
        self.use_pixels(pixels, image_size, frames)
        self.use_physics("gravity", gravity, GRAVITY, least=-math.inf)
        self.use_physics("masscart", masscart, TOTAL_MASS - POLE_MASS)
        self.use_physics("masspole", masspole, POLE_MASS)
        self.use_physics("length", length, HALF_LENGTH)
        self.use_physics("force_mag", force_mag, PUSH, least=0)

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        _, velocity, angle, spin = state["physics"].unbind(1)
        sin, cos = angle.sin(), angle.cos()
        gravity, cart, pole, half, force = self.physical(
            state, "gravity", "masscart", "masspole", "length", "force_mag"
        )
        push, total = force * (2 * action.to(self.dtype) - 1), cart + pole
        drive = (push + pole * half * spin * spin * sin) / total
        spin_rate = (gravity * sin - cos * drive) / (half * (4 / 3 - pole / total * cos * cos))
        acceleration = drive - pole * half / total * spin_rate * cos
        physics = state["physics"] + TIME_STEP * torch.stack([velocity, acceleration, spin, spin_rate], dim=1)

        fallen = (physics[:, 0].abs() > MAX_POSITION) | (physics[:, 2].abs() > MAX_ANGLE)
        reward = -fallen.to(self.dtype) if self.sutton_barto_reward else torch.ones_like(push)
        return self.state_after(state, physics), reward, fallen

    def picture(self, camera: Camera, physics: Tensor) -> Tensor:
        """The whole track. The pole is drawn four times too long, or its angle would hardly show."""
        x, angle = physics[:, 0] / 3, physics[:, 2]
        cart = camera.rod(x, -0.8, 0.0, 1.0, length=0.2, width=0.36)
        return torch.maximum(0.5 * cart, camera.rod(x, -0.6, angle.sin(), angle.cos(), length=4 / 3, width=0.12))

    def render(self) -> np.ndarray:
        x, _, angle, _ = self.state["physics"][0].tolist()
        canvas = Canvas(MAX_POSITION + 0.3, centre=(0, 0.5))
        canvas.line([(-MAX_POSITION, 0), (MAX_POSITION, 0)], 0.03, GREY)
        canvas.line([(x - 0.25, 0), (x + 0.25, 0)], 0.28, DARK)
        canvas.line([(x, 0), (x + 2 * HALF_LENGTH * math.sin(angle), 2 * HALF_LENGTH * math.cos(angle))], 0.09, BLUE)
        return canvas.frame()


class CartPoleNoVelocity(CartPole):
    """The observation is only the cart's position and the pole's angle, so balancing takes memory."""

    def __init__(
        self,
        num_envs: int,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        max_episode_steps: int | None = 500,
        gravity: Physics = None,
        masscart: Physics = None,
        masspole: Physics = None,
        length: Physics = None,
        force_mag: Physics = None,
    ) -> None:
        physics: Any = {
            "gravity": gravity,
            "masscart": masscart,
            "masspole": masspole,
            "length": length,
            "force_mag": force_mag,
        }
        super().__init__(num_envs, device, dtype, max_episode_steps=max_episode_steps, **physics)
        whole = self.single_observation_space
        assert isinstance(whole, spaces.Box)
        self.single_observation_space = spaces.Box(whole.low[::2], whole.high[::2], dtype=whole.low.dtype.type)

    def observe(self, state: State) -> Tensor:
        return state["physics"][:, ::2].contiguous()
