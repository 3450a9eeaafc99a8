"""reach: bring a point mass to a small goal, with no reward for coming closer."""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ...errors import EnvError, require_count
from ...interface import BatchedEnv, Goals, State
from ..drawing import BLUE, GREEN, GREY, Canvas

PUSH, DAMPING = 0.04, 0.75
TOP_SPEED = PUSH / (1 - DAMPING)


class Reach(BatchedEnv):
    """The observation is position, velocity and goal. Each step costs 1, until one ends within `radius` of the goal."""

    render_fps = 10

    def __init__(
        self,
        num_envs: int,
        device: torch.device | str = "cpu",
        dimensions: int = 4,
        radius: float = 0.1,
        max_episode_steps: int | None = 50,
    ) -> None:
        require_count("dimensions", dimensions, minimum=2)
        if isinstance(radius, bool) or not isinstance(radius, int | float) or not 0 < radius < np.inf:
            raise EnvError(f"radius must be a number above 0, not {radius!r}.")
        self._require_observations(num_envs, 3 * dimensions, device)
        observations, actions = spaces.Box(-1, 1, (3 * dimensions,)), spaces.Box(-1, 1, (dimensions,))
        super().__init__(num_envs, device, observations, actions, max_episode_steps)
        self.dimensions, self.radius = dimensions, radius
        self.goals = Goals(slice(0, dimensions), slice(2 * dimensions, 3 * dimensions), self.judge)

    def judge(self, achieved: Tensor, desired: Tensor) -> tuple[Tensor, Tensor]:
        reached = (achieved - desired).square().sum(1) < self.radius**2
        return reached.float() - 1, reached

    def initial_state(self) -> State:
        position, goal = 2 * torch.rand(2, self.num_envs, self.dimensions, device=self.device) - 1
        return {"position": position, "velocity": torch.zeros_like(position), "goal": goal}

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        velocity = DAMPING * state["velocity"] + PUSH * action.float().clamp(-1, 1)
        position = (state["position"] + velocity).clamp(-1, 1)
        moved = {"position": position, "velocity": position - state["position"], "goal": state["goal"]}
        return moved, *self.judge(position, state["goal"])

    def observe(self, state: State) -> Tensor:
        return torch.cat([state["position"], (state["velocity"] / TOP_SPEED).clamp(-1, 1), state["goal"]], dim=1)

    def scores(self, state: State) -> dict[str, Tensor]:
        return {"success": self.judge(state["position"], state["goal"])[1]}

    def render(self) -> np.ndarray:
        """The first two axes, and the last two in smaller discs."""
        canvas = Canvas(1.2)
        canvas.line([(-1, -1), (1, -1), (1, 1), (-1, 1), (-1, -1)], 0.02, GREY)
        for name, colour, size in (("goal", GREEN, self.radius), ("position", BLUE, 0.06)):
            point = self.state[name][0].tolist()
            canvas.disc(point[:2], size, colour)
            canvas.disc(point[-2:], size / 2, colour)
        return canvas.frame()
