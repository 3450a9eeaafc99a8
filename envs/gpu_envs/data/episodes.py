"""Where a log's episodes end, and which of those ends are the task's own."""

import contextlib
import re
import warnings

import numpy as np

from ..errors import warn_once
from .table import Table

# Of a clock's changes: more falls than this are no restarts of episodes.
MOST_FALLS = 0.3


def episodes_in(table: Table, limit: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows in the order of their episodes, and in that order which terminate and which are an episode's last."""
    never = np.zeros(len(table.rows), bool)
    given = {name: table.single(name) for name in ("terminated", "truncated", "done", "first", "only_seen")}
    terminated, truncated, done, first, only_seen = (never if x is None else x > 0 for x in given.values())
    if given["terminated"] is None and done.any():
        if given["truncated"] is None:
            remedy = "Name the column terminated or truncated, or give both."
            raise table.error(f"`done` may be the task's end or a time limit. {remedy}", done)
        terminated = done & ~truncated
    episode = never if (labels := table.single("episode")) is None else labels
    if episode.dtype.kind == "U" and (blank := episode == "").any():
        raise table.error("it has no episode.", blank)
    _, firsts, numbers = np.unique(episode, return_index=True, return_inverse=True)
    order = firsts[numbers].argsort(kind="stable")  # several machines' rows may be interleaved
    last = (terminated | truncated | done | only_seen)[order] | np.roll(first[order], -1)
    last |= np.append(np.diff(numbers[order]) != 0, True)
    # A last row with only the observation may have the flag of the step that led to it.
    terminated = (terminated & ~only_seen)[order] | (np.roll((terminated & only_seen)[order], -1) & ~last)
    last |= clock_restarts(table, order, last)
    lengths = np.diff(np.flatnonzero(last), prepend=-1)
    if given["truncated"] is None and (at_limit := np.flatnonzero(last)[(lengths == limit) & terminated[last]]).size:
        warn_once(f"{table.source} has no column truncated, so its ends after {limit:,} steps count as the time limit.")
        terminated[at_limit] = False
    return order, terminated, last


def clock_restarts(table: Table, order: np.ndarray, last: np.ndarray) -> np.ndarray:
    """The rows after which any column of times falls."""
    restarts = np.zeros_like(last)
    for (kind, heading), cells in table.columns.items():
        if kind != "time":
            continue
        if (time := times_in(cells.ravel()[order])) is None:
            warn_once(f"{heading} in {table.source} has no numbers or ISO dates, so its rows must be oldest first.")
        else:
            falls, changes = ((x & ~last[:-1]) for x in (time[1:] < time[:-1], time[1:] != time[:-1]))
            if falls.sum() > MOST_FALLS * changes.sum():
                remedy = "Sort the log with the oldest row first, or if that is no time, begin its heading with #."
                raise table.error(f"{heading} runs backwards. {remedy}")
            restarts[:-1] |= falls
    return restarts


def times_in(cells: np.ndarray) -> np.ndarray | None:
    """Numbers, times of day, or dates that are ISO's or day.month.year. A blank is neither earlier nor later."""
    if cells.dtype.kind != "U":
        return cells
    texts = [cell.replace(",", ".") for cell in cells.tolist()]
    if re.match(r"\d\d[.:]\d\d[.:]\d\d|\d\d:\d\d$", max(texts)):
        texts = [
            re.sub(r"^(\d\d)\.(\d\d)\.(\d{4})", r"\3-\2-\1", re.sub(r"^(?=\d\d:)", "2000-01-01 ", x)) for x in texts
        ]
    for dtype, blank in ((np.float64, "nan"), ("datetime64[ms]", "NaT")):
        with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
            return np.array([text or blank for text in texts]).astype(dtype)
    return None
