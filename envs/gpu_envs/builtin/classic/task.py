"""What the classic control tasks share."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ...errors import EnvError, require_bool, require_count, require_number
from ...interface import BatchedEnv, State
from .camera import Camera

Physics = float | Sequence[float] | None
"""A number, a range from which each episode draws one, or None for the original's."""


def require_physics(name: str, value: Any, least: float) -> None:
    ends = list(value) if isinstance(value, list | tuple) else [value]
    for end in ends:
        require_number(name, end, least)
    if isinstance(value, list | tuple) and (len(ends) != 2 or ends[0] > ends[1]):
        raise EnvError(f"{name} must be a number or a range such as 8,12 with its lower end first, not {value!r}.")


def draw_between(ends: Tensor, like: Tensor) -> Tensor:
    return ends[0] + (ends[1] - ends[0]) * torch.rand_like(like)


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
        self._least: dict[str, float] = {}
        self._drawn: list[str] = []
        self._start = torch.tensor([low for low, _ in starts], dtype=dtype, device=self.device)
        self._spread = torch.tensor([high - low for low, high in starts], dtype=dtype, device=self.device)

    def initial_state(self) -> State:
        uniform = torch.rand(self.num_envs, self._start.shape[0], dtype=self.dtype, device=self.device)
        drawn = {name: draw_between(getattr(self, name), uniform[:, 0]) for name in self._drawn}
        return self.state_after(drawn, self._start + self._spread * uniform)

    def use_physics(self, name: str, given: Physics, original: float, least: float = 1e-9) -> None:
        """What is given is kept in a tensor, which `set_attr` can change. A range's draw is an entry of the state."""
        self._least[name] = least
        if given is not None:
            require_physics(name, given, least)
        self._drawn += [name] * isinstance(given, list | tuple)
        setattr(self, name, original if given is None else torch.tensor(given, dtype=self.dtype, device=self.device))

    def physical(self, state: State, *names: str) -> list[Any]:
        return [state[name] if name in self._drawn else getattr(self, name) for name in names]

    def set_attr(self, name: str, value: Any) -> None:
        if name in self._least and not isinstance(value, Tensor):
            require_physics(name, value, self._least[name])
            if isinstance(value, list | tuple) and name not in self._drawn:
                raise EnvError(f"{name} takes a range only if it began as one, as with --env-kwargs {name}=1,1.")
        super().set_attr(name, value)

    def state_after(self, state: State, physics: Tensor) -> State:
        drawn = {name: state[name] for name in self._drawn}
        if not self.camera:
            return {"physics": physics, **drawn}
        frame = (255 * self.picture(self.camera, physics) + 0.5).to(torch.uint8)[:, None]
        earlier = state["frames"][:, 1:] if "frames" in state else frame.expand(-1, self.frames - 1, -1, -1)
        return {"physics": physics, "frames": torch.cat([earlier, frame], dim=1), **drawn}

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
