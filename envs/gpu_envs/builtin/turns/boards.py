"""What games of stones in a row share. Each player's stones are the bits of one integer."""

from abc import abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ...interface import BatchedEnv, State
from ..drawing import BLUE, GREY, RED, Canvas


class BoardGame(BatchedEnv):
    """An observation has two entries for each cell: the mover's stone, and the other's. An illegal move loses."""

    hidden_information, longest_wait, render_fps = False, 2, 1

    def __init__(
        self, num_envs: int, device: torch.device | str, bits: list[list[int]], moves: int, players: tuple[str, str]
    ) -> None:
        """`bits` has the place of each cell in the integer, by row and column."""
        seen = spaces.Box(0, 1, (2 * np.size(bits),))
        super().__init__(num_envs, device, seen, spaces.Discrete(moves), players=players)
        self.cells = 2 ** torch.tensor(bits, device=self.device)
        self.full = sum(2**bit for row in bits for bit in row)
        self.seats = torch.arange(2, device=self.device)

    @abstractmethod
    def free_cells(self, taken: Tensor) -> Tensor:
        """The bit that each move would fill, [..., moves]. It is 0 for an illegal move."""

    @abstractmethod
    def has_line(self, stones: Tensor) -> Tensor: ...

    def initial_state(self) -> State:
        names = "mover", "other", "player"
        return {name: torch.zeros(self.num_envs, dtype=torch.int64, device=self.device) for name in names}

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        cell = self.free_cells(state["mover"] | state["other"]).gather(1, action.long()[:, None])[:, 0]
        stones = state["mover"] | cell
        outcome = torch.where(cell == 0, -1.0, self.has_line(stones).float())
        reward = torch.where(state["player"][:, None] == self.seats, outcome[:, None], 0.0 - outcome[:, None])
        ended = (outcome != 0) | ((stones | state["other"]) == self.full)
        return {"mover": state["other"], "other": stones, "player": 1 - state["player"]}, reward, ended

    def observe(self, state: State) -> Tensor:
        both = torch.stack([state["mover"], state["other"]], dim=1)
        return ((both[:, None] & self.cells.view(-1, 1)) != 0).flatten(1).float()

    def info(self, state: State) -> dict[str, Tensor]:
        return {"player": state["player"], "action_mask": self.free_cells(state["mover"] | state["other"]) != 0}

    def controller(self, values: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """It plays any of the legal moves with the highest of `values(mover, other)`, which are whole numbers."""

        def act(obs: Tensor) -> Tensor:
            mover, other = (obs.long().view(len(obs), -1, 2) * self.cells.view(-1, 1)).sum(1).unbind(1)
            legal = self.free_cells(mover | other) != 0
            noisy = values(mover, other) + 0.5 * torch.rand(legal.shape, device=obs.device)
            return noisy.masked_fill(~legal, -torch.inf).argmax(1)

        return act

    def render(self) -> np.ndarray:
        rows, columns = self.cells.shape
        canvas = Canvas(columns / 2, ((columns - 1) / 2, (1 - rows) / 2))
        mover, other, player = (int(self.state[name][0]) for name in ("mover", "other", "player"))
        first, second = (other, mover) if player else (mover, other)
        for (row, column), cell in np.ndenumerate(self.cells.cpu().numpy()):
            colour = RED if first & cell else BLUE if second & cell else GREY
            canvas.disc((column, -row), 0.1 if colour == GREY else 0.42, colour)
        return canvas.frame()
