"""What the classic control tasks share."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ...errors import require_bool, require_count
from ...interface import BatchedEnv, State
from .camera import Camera


class ClassicTask(BatchedEnv):
    """The state is `physics`, whose rows are laid out as Gymnasium's `env.state`, and with pixels also `frames`."""

    camera: Camera | None = None
    refused_arguments: ClassVar[dict[str, str]] = {"render_mode": "render() always returns an image"}

    def __init__(
        self,
        num_envs: int,
        device: torch.device | str,
        dtype: torch.dtype,
        bounds: Sequence[tuple[float, float]],
        starts: Sequence[tuple[float, float]],
        action_space: spaces.Space[Any],
        max_episode_steps: int | None,
    ) -> None:
        """`bounds` has the range of each entry of an observation, and `starts` of each entry of a first state."""
        low, high = np.array(bounds, dtype=np.float64 if dtype == torch.float64 else np.float32).T
        observation_space = spaces.Box(low, high, dtype=low.dtype.type)
        super().__init__(num_envs, device, observation_space, action_space, max_episode_steps)
        self.dtype = dtype
        self._start = torch.tensor([low for low, _ in starts], dtype=dtype, device=self.device)
        self._spread = torch.tensor([high - low for low, high in starts], dtype=dtype, device=self.device)

    def initial_state(self) -> State:
        uniform = torch.rand(self.num_envs, self._start.shape[0], dtype=self.dtype, device=self.device)
        return self.state_after({}, self._start + self._spread * uniform)

    def state_after(self, state: State, physics: Tensor) -> State:
        if not self.camera:
            return {"physics": physics}
        frame = (255 * self.picture(self.camera, physics) + 0.5).to(torch.uint8)[:, None]
        earlier = state["frames"][:, 1:] if state else frame.expand(-1, self.frames - 1, -1, -1)
        return {"physics": physics, "frames": torch.cat([earlier, frame], dim=1)}

    def observe(self, state: State) -> Tensor:
        return state["frames" if self.camera else "physics"]

    def use_pixels(self, pixels: bool, image_size: int, frames: int) -> None:
        require_bool("pixels", pixels)
        require_count("image_size", image_size, minimum=8)
        require_count("frames", frames)
        if pixels:
            self._require_observations(self.num_envs, frames * image_size**2, self.device, np.uint8)
            self._require_memory(self.num_envs, 16 * image_size**2, self.device)  # a picture is drawn in floats
            self.camera, self.frames, self.stacks_frames = Camera(image_size, self.device), frames, True
            self.single_observation_space = spaces.Box(0, 255, (frames, image_size, image_size), np.uint8)

    def picture(self, camera: Camera, physics: Tensor) -> Tensor:
        """Brightness from 0 to 1, [environments, size, size]."""
        raise NotImplementedError

    def state_from(self, original: Any) -> dict[str, Any]:
        return {"physics": original.state}


def wrap(angle: Tensor) -> Tensor:
    """The same direction, between −π and π."""
    return (angle + math.pi) % (2 * math.pi) - math.pi
