"""tic_tac_toe, with the cells and the players' names of PettingZoo's tictactoe_v3."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...interface import State
from .boards import BoardGame

LINES = 0o007, 0o070, 0o700, 0o111, 0o222, 0o444, 0o421, 0o124
BOARDS = 2**9


class TicTacToe(BoardGame):
    usual_opponent = "minimax"

    def __init__(self, num_envs: int, device: torch.device | str = "cpu") -> None:
        super().__init__(num_envs, device, [[0, 1, 2], [3, 4, 5], [6, 7, 8]], 9, ("player_1", "player_2"))
        wins = [any(stones & line == line for line in LINES) for stones in range(BOARDS)]
        self.wins = torch.tensor(wins, device=self.device)

    def free_cells(self, taken: Tensor) -> Tensor:
        return self.cells.flatten() & ~taken[..., None]

    def has_line(self, stones: Tensor) -> Tensor:
        return self.wins[stones]

    def all_deals(self) -> State:
        return {name: value[:1] for name, value in self.initial_state().items()}

    def scripted_policies(self) -> dict[str, Callable[[], Any]]:
        return {"minimax": self.minimax}

    def minimax(self) -> Any:
        """A perfect player, from the value of every position to its mover."""
        table = torch.zeros(BOARDS, BOARDS, device=self.device)

        def values(mover: Tensor, other: Tensor) -> Tensor:
            return -table[other[:, None], mover[:, None] | self.cells.flatten()]

        stones = torch.arange(BOARDS)
        mover, other = ((stones[:, None] & stones) == 0).nonzero().to(self.device).unbind(1)
        legal = self.free_cells(mover | other) != 0
        for _ in range(10):  # each pass is right for one more empty cell
            best = values(mover, other).masked_fill(~legal, -1).amax(1) * legal.any(1)
            table[mover, other] = torch.where(self.has_line(other), -1.0, best)
        return self.controller(values)
