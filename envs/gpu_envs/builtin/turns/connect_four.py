"""connect_four, with the cells and the players' names of PettingZoo's connect_four_v3."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...errors import EnvError, require_count
from ...interface import State
from .boards import BoardGame

ROWS, COLUMNS = 6, 7
STRIDE = ROWS + 1  # a spare bit above each column keeps a line from running on into the next
LONGEST_OPENING = 6  # no game ends sooner, and no column is overfilled


class ConnectFour(BoardGame):
    """Each game starts with `opening_moves` random moves."""

    usual_opponent = "win_or_block"

    def __init__(self, num_envs: int, device: torch.device | str = "cpu", opening_moves: int = 0) -> None:
        require_count("opening_moves", opening_moves, minimum=0)
        if opening_moves > LONGEST_OPENING:
            raise EnvError(f"opening_moves can be {LONGEST_OPENING} at most, not {opening_moves}.")
        bits = [[STRIDE * column + row for column in range(COLUMNS)] for row in reversed(range(ROWS))]
        super().__init__(num_envs, device, bits, COLUMNS, ("player_0", "player_1"))
        self.bottoms, self.columns, self.opening_moves = self.cells[-1].clone(), self.cells.sum(0), opening_moves

    def free_cells(self, taken: Tensor) -> Tensor:
        return (taken[..., None] + self.bottoms) & self.columns  # the carry runs up to the first empty cell

    def has_line(self, stones: Tensor) -> Tensor:
        ends = torch.zeros_like(stones)
        for step in (1, STRIDE - 1, STRIDE, STRIDE + 1):
            run = stones
            for _ in range(3):
                run = stones & (run * 2**step)
            ends = ends | run
        return ends != 0

    def initial_state(self) -> State:
        state = super().initial_state()
        for _ in range(self.opening_moves):
            state = self.transition(state, torch.randint(COLUMNS, (self.num_envs,), device=self.device))[0]
        return state

    def scripted_policies(self) -> dict[str, Callable[[], Any]]:
        searches: dict[str, Any] = {f"depth{depth}": partial(self.search, depth=depth) for depth in (2, 4)}
        return {name: partial(self.controller, x) for name, x in {"win_or_block": self.threats, **searches}.items()}

    def threats(self, mover: Tensor, other: Tensor) -> Tensor:
        cells = self.free_cells(mover | other)
        return 2 * self.has_line(mover[:, None] | cells) + self.has_line(other[:, None] | cells)

    def search(self, mover: Tensor, other: Tensor, depth: int) -> Tensor:
        """Negamax over that many moves, [..., moves]. Only wins count, and a sooner one for more."""
        cells = self.free_cells(mover | other)
        after, value = mover[..., None] | cells, torch.zeros_like(cells)
        if depth > 1:
            replies = self.search(other[..., None].expand_as(after), after, depth - 1)
            value = torch.where((after | other[..., None]) == self.full, 0, -replies.amax(-1))
        return torch.where(cells == 0, -2 * depth, torch.where(self.has_line(after), depth, value))
