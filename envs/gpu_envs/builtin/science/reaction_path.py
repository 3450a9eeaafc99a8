"""reaction_path: an atom crosses an energy landscape by the path with the lowest barrier."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ...errors import EnvError, require_number
from ...interface import BatchedEnv, State
from . import landscape as grids
from .path_picture import draw_path

OCTAVES = 4
STEP_COST = 0.002  # so that standing still does not pay, and the shorter of two equally low paths wins
ARRIVAL = 2.0  # so that giving up before the barrier is soon seen not to pay
PULL = 0.02  # for each cell nearer to the goal; it sums to the same on every path that arrives


class ReactionPath(BatchedEnv):
    """The rewards of a path to the goal sum to a constant, less the height of its highest cell and a little a step.

    Energies count from the start's. docs/science.md has the details.
    """

    render_fps = 10

    def __init__(
        self,
        num_envs: int,
        device: torch.device | str = "cpu",
        landscape: str | Path | None = None,
        start: Sequence[int] | None = None,
        goal: Sequence[int] | None = None,
        periodic: str | Sequence[str] | None = None,
        random_starts: float = 0.0,
        max_episode_steps: int | None = None,
    ) -> None:
        require_number("random_starts", random_starts, 0, 1)
        self.grid = grid = grids.load_landscape(landscape)
        if landscape is not None and (start is None or goal is None):
            raise EnvError("A landscape of your own needs its two cells, as in start=3,6,2 goal=5,16,10.")
        self.start = grids.cell_on(grid, "start", grids.MULLER_BROWN_ENDS[0] if start is None else start)
        self.goal = grids.cell_on(grid, "goal", grids.MULLER_BROWN_ENDS[1] if goal is None else goal)
        if self.start == self.goal:
            raise EnvError("start and goal are the same cell.")
        self.periodic, self.random_starts = grids.periodic_axes(grid, periodic), random_starts
        units = np.eye(grid.ndim, dtype=np.int64)[np.array(grid.shape) > 1]
        moves = np.stack([-units, units], axis=1).reshape(-1, grid.ndim)
        obs_size = grid.ndim * (2 * OCTAVES + 1) + 2 + 2 * len(moves)
        time_limit = 2 * sum(grid.shape) if max_episode_steps is None else max_episode_steps
        super().__init__(
            num_envs, device, spaces.Box(-np.inf, np.inf, (obs_size,)), spaces.Discrete(len(moves)), time_limit
        )
        self.source_file = None if landscape is None else str(Path(landscape).expanduser())

        # The start's energy goes first, in float64: total energies dwarf their differences.
        energy = grid - grid[self.start]
        self.highest = float(energy.max())
        self.trail: list[tuple[int, ...]] = []
        above_lowest = energy[energy > energy.min()] - energy.min()
        self.scale = float(np.median(above_lowest)) / 4 if above_lowest.size else 1.0
        self.energy = torch.tensor(energy.ravel(), dtype=torch.float32, device=self.device)
        self.lowest_first = torch.tensor(energy.argsort(axis=None, kind="stable"), device=self.device)
        strides = [math.prod(grid.shape[axis + 1 :]) for axis in range(grid.ndim)]
        self.shape, self.strides, self.moves, self.wraps, self.start_cell, self.goal_cell = (
            torch.tensor(value, device=self.device)
            for value in (grid.shape, strides, moves, self.periodic, self.start, self.goal)
        )
        turns = np.where(self.periodic, 2 * np.pi, np.pi) / grid.shape
        self.waves = torch.tensor(turns[:, None] * 2.0 ** np.arange(OCTAVES), dtype=torch.float32, device=self.device)

    def energy_at(self, cell: Tensor) -> Tensor:
        return self.energy[(cell * self.strides).sum(-1)]

    def height(self, energy: Tensor) -> Tensor:
        """It rises with the energy, so the lowest path stays the lowest, but the inside of an atom drowns nothing."""
        return (energy / self.scale).asinh()

    def moved(self, cell: Tensor, move: Tensor) -> Tensor:
        """A move off the grid goes round a periodic axis, and otherwise stays."""
        target = cell + move
        return torch.where(self.wraps | ((target >= 0) & (target < self.shape)), target % self.shape, cell)

    def to_goal(self, cell: Tensor) -> Tensor:
        offset, half = self.goal_cell - cell, self.shape // 2
        return torch.where(self.wraps, (offset + half) % self.shape - half, offset).float()

    def initial_state(self) -> State:
        """Random starts favour low cells, where paths run: half of them are among the lowest eighth."""
        cell = self.start_cell.expand(self.num_envs, -1)
        if self.random_starts and not self.evaluating:
            chance, rank = torch.rand(2, self.num_envs, 1, device=self.device)
            drawn = self.lowest_first[(rank**3 * (len(self.energy) - 1)).long()] // self.strides % self.shape
            cell = torch.where(chance < self.random_starts, drawn, cell)
        return {"cell": cell.clone(), "peak": self.energy_at(cell).clamp(min=0)}

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        cell = self.moved(state["cell"], self.moves[action.long()])
        peak = torch.maximum(state["peak"], self.energy_at(cell))
        arrived = (cell == self.goal_cell).all(1)
        nearer = self.to_goal(state["cell"]).abs().sum(1) - self.to_goal(cell).abs().sum(1)
        reward = self.height(state["peak"]) - self.height(peak) + PULL * nearer - STEP_COST + ARRIVAL * arrived
        return {"cell": cell, "peak": peak}, reward, arrived

    def observe(self, state: State) -> Tensor:
        cell, peak = state["cell"], self.height(state["peak"])[:, None]
        phase, here = (cell[:, :, None] * self.waves).flatten(1), self.height(self.energy_at(cell))[:, None]
        around = self.height(self.energy_at(self.moved(cell[:, None], self.moves)))
        seen = [phase.sin(), phase.cos(), self.to_goal(cell) / self.shape, here, peak]
        return torch.cat([*seen, (around - here).tanh(), (10 * (around - peak).relu()).tanh()], dim=1)

    def scores(self, state: State) -> dict[str, Tensor]:
        """A path that does not arrive gets the grid's highest energy, so that it can never look like a good one."""
        arrived = (state["cell"] == self.goal_cell).all(1)
        return {"barrier": torch.where(arrived, state["peak"], self.highest), "success": arrived.float()}

    def exact_barrier(self) -> float:
        """By graph search. Rewards and observations never use it."""
        return grids.exact_barrier(self.grid, self.start, self.goal, self.periodic)

    def render(self) -> np.ndarray:
        """The path is that of the cells in which this was called during the episode."""
        self.trail = [*(self.trail if self._elapsed[0] else []), tuple(self.state["cell"][0].tolist())]
        return draw_path(self.grid - self.grid[self.start], self.trail, self.goal)
