"""tag_grid: taggers corner one runner on a grid."""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ...errors import require_count, require_number
from ...interface import Agents, BatchedEnv, State
from ..drawing import BLUE, GREY, RED, Canvas

MOVES = [[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]]  # stay, left, right, down, up
TAG_REWARD = 10.0


class TagGrid(BatchedEnv):
    """The runner comes last. An agent sees its own cell, then the offset of every agent, in units of the side.

    All move at once, and the runner is caught if it then shares a cell with a tagger. Moves off the grid are masked.
    """

    render_fps = 5

    def __init__(
        self,
        num_envs: int,
        device: torch.device | str = "cpu",
        num_taggers: int = 4,
        side: int = 10,
        max_episode_steps: int | None = 100,
    ) -> None:
        require_count("num_taggers", num_taggers)
        require_count("side", side, minimum=2)
        require_number("side", side, 2, 2**31)  # cells are numbered in 64 bits
        self._require_observations(num_envs, 2 * num_taggers**2, device)
        names, count = (*(f"tagger_{i}" for i in range(num_taggers)), "runner_0"), num_taggers + 1
        agents = Agents(names, ("tagger",) * num_taggers + ("runner",), (2 + 2 * count,) * count, (len(MOVES),) * count)
        observation_space = spaces.Box(-1, 1, (count, 2 + 2 * count))
        action_space = spaces.MultiDiscrete(list(agents.action_sizes))
        super().__init__(num_envs, device, observation_space, action_space, max_episode_steps, agents)
        self.side, self.num_taggers, self.moves = side, num_taggers, torch.tensor(MOVES, device=self.device)
        self.stakes = torch.tensor([TAG_REWARD] * num_taggers + [-TAG_REWARD], device=self.device)

    def initial_state(self) -> State:
        """Uniform cells, but no tagger on the runner's."""
        cells = self.side**2
        runner = torch.randint(cells, (self.num_envs, 1), device=self.device)
        taggers = (runner + torch.randint(1, cells, (self.num_envs, self.num_taggers), device=self.device)) % cells
        cell = torch.cat([taggers, runner], dim=1)
        return {"position": torch.stack([cell % self.side, cell // self.side], dim=2)}

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        position = (state["position"] + self.moves[action.long()]).clamp(0, self.side - 1)
        caught = (position[:, :-1] == position[:, -1:]).all(2).any(1)
        return {"position": position}, torch.where(caught[:, None], self.stakes, 0.0), caught

    def observe(self, state: State) -> Tensor:
        position = state["position"]
        return torch.cat([position, (position[:, None] - position[:, :, None]).flatten(2)], dim=2) / self.side

    def info(self, state: State) -> dict[str, Tensor]:
        targets = state["position"][:, :, None] + self.moves
        return {"action_mask": ((targets >= 0) & (targets < self.side)).all(3)}

    def render(self) -> np.ndarray:
        canvas = Canvas(self.side / 2, centre=(self.side / 2, self.side / 2))
        for line in range(self.side + 1):
            canvas.line([(line, 0), (line, self.side)], self.side / 300, GREY)
            canvas.line([(0, line), (self.side, line)], self.side / 300, GREY)
        for index, cell in enumerate((self.state["position"][0] + 0.5).tolist()):
            canvas.disc(cell, 0.35, RED if index < self.num_taggers else BLUE)
        return canvas.frame()
