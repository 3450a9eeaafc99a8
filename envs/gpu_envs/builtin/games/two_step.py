"""two_step: the game of Rashid et al. (2018) whose best joint action no sum of the agents' values can find."""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ...interface import Agents, BatchedEnv, State
from ..drawing import BLUE, GREY, Canvas

# By stage, then by each agent's action. In stage 0 the first agent chooses which of the other two follows.
PAYOFFS = [[[0, 0], [0, 0]], [[7, 7], [7, 7]], [[0, 1], [1, 8]]]


class TwoStep(BatchedEnv):
    """Both agents see the stage, one-hot."""

    render_fps = 1

    def __init__(self, num_envs: int, device: torch.device | str = "cpu") -> None:
        agents = Agents(("agent_0", "agent_1"), ("agent", "agent"), (3, 3), (2, 2))
        super().__init__(num_envs, device, spaces.Box(0, 1, (2, 3)), spaces.MultiDiscrete([2, 2]), None, agents)
        self.payoffs = torch.tensor(PAYOFFS, dtype=torch.float32, device=self.device)
        self.one_hot = torch.eye(3, device=self.device)

    def initial_state(self) -> State:
        return {"stage": torch.zeros(self.num_envs, dtype=torch.int64, device=self.device)}

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        stage, (first, second) = state["stage"], action.long().unbind(1)
        reward = self.payoffs[stage, first, second]
        return {"stage": torch.where(stage == 0, 1 + first, stage)}, reward[:, None].repeat(1, 2), stage > 0

    def observe(self, state: State) -> Tensor:
        return self.one_hot[state["stage"]][:, None].repeat(1, 2, 1)

    def render(self) -> np.ndarray:
        canvas, places = Canvas(1.5), [(0, 0.8), (-0.8, -0.8), (0.8, -0.8)]
        canvas.line([places[1], places[0], places[2]], 0.04, GREY)
        for stage, place in enumerate(places):
            canvas.disc(place, 0.3, BLUE if stage == self.state["stage"][0] else GREY)
        return canvas.frame()
