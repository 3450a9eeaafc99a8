"""The matches that `gatherrl cross-play` stores, as matrices and ratings."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpu_buffers.run.messages.numbers import digits

CROSS_PLAY = "cross_play"


def elo_ratings(points: np.ndarray) -> np.ndarray:
    """The Bradley–Terry fit, with a mean of 0. `points[i, j]` are i's wins against j, and half of their draws.

    Every pair gets one more draw, which keeps a player who never loses finite.
    """
    points = (points + 0.5) * (1 - np.eye(len(points)))
    games, strength = points + points.T, np.zeros(len(points))
    for _ in range(200):  # Newton's method, in steps that cannot overshoot far
        chance = 1 / (1 + np.exp(strength - strength[:, None]))
        curvature = games * chance * chance.T
        step = np.linalg.lstsq(np.diag(curvature.sum(1)) - curvature, (points - games * chance).sum(1))[0]
        strength += step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-9:
            break
    return 400 / math.log(10) * (strength - strength.mean())


class Tournament:
    def __init__(self, record: Mapping[str, Any]) -> None:
        self.env_id, self.episodes = str(record["env_id"]), int(record["episodes"])
        self.names, self.matches = list(map(str, record["entrants"])), list(record["matches"])
        self.returns: dict[str, np.ndarray] = {}
        """For each side, the return of a row's policy there against a column's. NaN where they cannot meet."""
        for match in self.matches:
            empty = np.full((len(self.names),) * 2, np.nan)
            self.returns.setdefault(str(match["team"]), empty)[match["policy"], match["opponent"]] = match["return"]

    def elo(self) -> np.ndarray | None:
        """For a game that is won, drawn or lost, in which all have met."""
        if not all(match["outcomes"] for match in self.matches) or np.isnan([*self.returns.values()]).any():
            return None
        points = np.zeros((len(self.names),) * 2)
        for match in self.matches:
            own = match["outcomes"]["wins"] + match["outcomes"]["draws"] / 2
            points[match["policy"], match["opponent"]] += own
        return elo_ratings(points) if len(self.returns) == 2 else None

    def table(self) -> tuple[list[str], list[list[str]]]:
        """The header and the rows, best first."""
        means = np.ma.masked_invalid([*self.returns.values()]).mean(2)
        columns = {f"As {team}": each.filled(np.nan) for team, each in zip(self.returns, means, strict=True)}
        columns = {"Rating": means.filled(np.nan).mean(0), **columns}
        size = np.abs(means).max() / 10
        cells = {name: ["" if np.isnan(x) else digits(x, size) for x in column] for name, column in columns.items()}
        if (elo := self.elo()) is not None:
            cells["Elo"] = [f"{x:z.0f}" for x in elo]
        absent = np.ma.getmaskarray(means)
        order = np.lexsort([-means.mean(0), *absent[::-1], absent.any(0)])  # those of one side last, and together
        return ["Policy", *cells], [[self.names[row], *(column[row] for column in cells.values())] for row in order]

    def notes(self) -> list[str]:
        errors = [match["error"] for match in self.matches if match["error"] is not None]
        notes = [f"A rating is the mean return against all entrants, over {self.episodes:,} episodes a match."]
        notes += [f"The largest standard error of a match is {digits(max(errors))}."] if errors else []
        if (repeated := len(self.matches) - len(errors)) and self.episodes > 1:
            notes.append(f"In {repeated / len(self.matches):.0%} of the matches, all episodes were one and the same.")
        return notes

    def as_text(self) -> str:
        header, rows = self.table()
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in (header, *rows))
        return "\n".join([*lines, "", " ".join(self.notes())])
