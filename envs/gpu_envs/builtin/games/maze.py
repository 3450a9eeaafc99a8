"""key_maze: fetch a key from one end of a maze, and take it through a door at the other."""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ...interface import BatchedEnv, State
from ..drawing import BLUE, DARK, GREEN, RED, Canvas

# Episodes start on any s. K is the key, D the door and G the goal.
PLAN = """
#############
#...#sss#...#
#....sss....#
#...#sss#...#
#.#########.#
#...#...#...#
#...#G..D...#
#..K#...#...#
#############
""".split()
MOVES = [[0, -1], [0, 1], [1, 0], [-1, 0]]  # left, right, down, up, as row and column


class KeyMaze(BatchedEnv):
    """The agent sees its row and its column, one-hot, in other entries once it has the key. Only the goal pays."""

    render_fps = 10

    def __init__(self, num_envs: int, device: torch.device | str = "cpu", max_episode_steps: int | None = 80) -> None:
        plan = np.array([list(row) for row in PLAN])
        observation_space = spaces.Box(0, 1, (2 * (sum(plan.shape) - 4),))
        super().__init__(num_envs, device, observation_space, spaces.Discrete(len(MOVES)), max_episode_steps)
        self.wall, self.key, self.door, self.goal = (torch.tensor(plan == sign, device=self.device) for sign in "#KDG")
        self.starts, self.moves = (torch.tensor(x, device=self.device) for x in (np.argwhere(plan == "s"), MOVES))
        self.rows, self.columns = (torch.arange(1, size - 1, device=self.device) for size in plan.shape)

    def initial_state(self) -> State:
        cell = self.starts[torch.randint(len(self.starts), (self.num_envs,), device=self.device)]
        return {"cell": cell, "has_key": torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)}

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        target = state["cell"] + self.moves[action.long()]
        blocked = self.wall[target.unbind(1)] | (self.door[target.unbind(1)] & ~state["has_key"])
        cell = torch.where(blocked[:, None], state["cell"], target)
        arrived = self.goal[cell.unbind(1)]
        return {"cell": cell, "has_key": state["has_key"] | self.key[cell.unbind(1)]}, arrived.float(), arrived

    def observe(self, state: State) -> Tensor:
        row, column = state["cell"].split(1, dim=1)
        place, has_key = torch.cat([row == self.rows, column == self.columns], dim=1), state["has_key"][:, None]
        return torch.cat([place & ~has_key, place & has_key], dim=1).float()

    def scores(self, state: State) -> dict[str, Tensor]:
        return {"success": self.goal[state["cell"].unbind(1)].float()}

    def render(self) -> np.ndarray:
        canvas = Canvas(len(PLAN[0]) / 2, centre=((len(PLAN[0]) - 1) / 2, (1 - len(PLAN)) / 2))
        colours = {"#": DARK, "G": GREEN, **({} if self.state["has_key"][0] else {"K": RED, "D": RED})}
        for (row, column), sign in np.ndenumerate([list(row) for row in PLAN]):
            if sign in colours:
                canvas.line([(column - 0.5, -row), (column + 0.5, -row)], 1, colours[sign])
        row, column = self.state["cell"][0].tolist()
        canvas.disc((column, -row), 0.4, BLUE)
        return canvas.frame()
