"""What `gatherrl cross-play` has stored, and its figure."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from gpu_buffers.run import RunError
from gpu_buffers.run.store import folder

from ..cross_play.ratings import Tournament
from .runs import LeftOut

MOST_WITH_NUMBERS = 12


def read_tournaments(files: Sequence[Path]) -> tuple[list[Tournament], list[LeftOut]]:
    found, left_out = [], []
    for file in files:
        try:
            (tournament := Tournament(folder.read_json(file, ("env_id", "episodes", "entrants", "matches")))).as_text()
        except (RunError, OSError, LookupError, TypeError, ValueError) as error:
            left_out.append(LeftOut(str(file), "damaged", str(error) if isinstance(error, RunError) else repr(error)))
        else:
            found.append(tournament)
    return found, left_out


def short_names(names: Sequence[str]) -> list[str]:
    """Without the folder that all runs share."""
    parents = [os.path.dirname(name) for name in names if "/" in name and not os.path.isabs(name)]
    shared = os.path.commonpath(parents) if parents else ""
    names = [name.removeprefix(f"{shared}/") for name in names]
    return [name if len(name) <= 32 else f"{name[:12]}…{name[-19:]}" for name in names]


def matrices(tournament: Tournament, width: float) -> Figure:
    """A panel for each side."""
    figure = Figure(figsize=(width, 1.0 + width / len(tournament.returns)), layout="constrained")
    names = np.array(short_names(tournament.names))
    for axes, (team, returns) in zip(
        figure.subplots(1, len(tournament.returns)), tournament.returns.items(), strict=True
    ):
        rows, columns = (~np.isnan(returns).all(axis) for axis in (1, 0))
        shown = returns[rows][:, columns]
        reach = np.nanmax(np.abs(shown)) or 1
        picture = axes.imshow(shown, cmap="RdBu", vmin=-reach, vmax=reach)
        size = min(8, 110 / max(shown.shape))
        axes.set_xticks(range(columns.sum()), names[columns], rotation=90, fontsize=size)
        axes.set_yticks(range(rows.sum()), names[rows], fontsize=size)
        axes.set(title=f"Return as {team}", xlabel="Opponent")
        axes.grid(False)
        if max(shown.shape) > MOST_WITH_NUMBERS:
            figure.colorbar(picture, shrink=0.5)
            continue
        for (row, column), value in np.ndenumerate(shown):
            words = "" if np.isnan(value) else f"{value:z.{2 if reach < 10 else 0}f}"
            colour = "white" if abs(value) > 0.6 * reach else "black"
            axes.text(column, row, words, color=colour, ha="center", va="center", fontsize=min(8, 40 / len(shown.T)))
    figure.suptitle(tournament.env_id)
    return figure
