"""A path on its landscape, beside its energy profile."""

import itertools
from collections.abc import Sequence

import numpy as np

from ..drawing import DARK, GREEN, GREY, RED, Canvas

LOW, HIGH = np.array([30, 70, 160]), np.array([250, 245, 225])
Cell = tuple[int, ...]


def draw_path(energy: np.ndarray, trail: Sequence[Cell], goal: Cell) -> np.ndarray:
    """`energy` counts from the start's. A 3-D grid is seen from above, with the lowest energy of each column."""
    floor = energy.min(2) if energy.ndim == 3 else energy
    low, high = np.percentile(floor, [0, 80])
    shade = ((floor - low) / (high - low or 1)).clip(0, 1).T[::-1, :, None]
    side = max(floor.shape)
    canvas = Canvas(side / 2, centre=((floor.shape[0] - 1) / 2, (floor.shape[1] - 1) / 2))
    corners = (-0.5, floor.shape[1] - 0.5), (floor.shape[0] - 0.5, -0.5)
    canvas.picture((LOW + shade * (HIGH - LOW)).astype(np.uint8), *corners)
    for before, after in itertools.pairwise(trail):
        if abs(before[0] - after[0]) + abs(before[1] - after[1]) == 1:  # no line across a periodic edge
            canvas.line([before[:2], after[:2]], side / 100, RED)
    canvas.disc(goal[:2], side / 50, GREEN)
    canvas.disc(trail[-1][:2], side / 50, RED)
    return np.hstack([canvas.frame(), draw_profile([float(energy[cell]) for cell in trail], float(energy[goal]))])


def draw_profile(energies: list[float], goal: float) -> np.ndarray:
    low, high = min(*energies, goal, 0), max(*energies, goal, 0)
    heights = np.interp([*energies, 0, goal], (low, high), (-0.75, 0.65))
    canvas, stride = Canvas(1.0), 1.7 / max(len(energies), 10)
    canvas.line([(-0.85, heights[-2]), (0.85, heights[-2])], 0.008, GREY)
    points = [(stride * step - 0.85, height) for step, height in enumerate(heights[:-2])]
    canvas.line(points, 0.015, RED)
    canvas.disc(points[-1], 0.03, RED)
    canvas.disc((0.85, heights[-1]), 0.03, GREEN)
    canvas.text((-0.85, 0.92), f"Energy above the start's: highest {max(energies):.4g}", DARK)
    canvas.text((-0.85, -0.85), f"Step {len(energies) - 1}", DARK)
    return canvas.frame()
