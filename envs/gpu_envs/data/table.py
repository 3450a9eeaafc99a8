"""A log as columns, under the names that we know them by."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..errors import EnvError

GROUPS = {
    "action_mask": "action_masks?",
    "next_action_mask": "next_?action_masks?",
    "critic_state": "critic_state",
    "obs": "obs|observations?|states?",
    "next_obs": "next_?(?:obs|observations?|states?)",
    "action": "actions?",
}
SINGLES = {
    "reward": "reward rewards",
    "terminated": "terminated terminal terminals termination terminations",
    "truncated": "truncated truncation truncations timeout timeouts time_out time_outs timelimit_truncated",
    "done": "done dones",
    "episode": "episode episodes episode_id episode_index",
    "time": "time timestamp date datetime t step timestep",
}
SPELLINGS = {word: name for name, words in SINGLES.items() for word in words.split()}
FLAGS = ("terminated", "truncated", "done", "action_mask", "next_action_mask")


def plain(name: str) -> str:
    """`Obs[3]`, `obs.3` and `OBS 3` are all obs_3."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def meaning_of(heading: str) -> tuple[str, str] | None:
    """What a column holds, and which entry of that. None for a column that is not read."""
    if (name := plain(heading)) in SPELLINGS:
        return SPELLINGS[name], ""
    for group, pattern in GROUPS.items():
        if found := re.fullmatch(rf"(?:{pattern})(?:_|(?=\d)|$)(.*)", name):
            return group, found[1]
    return None


def meanings_of(headings: Sequence[str]) -> dict[tuple[str, str], int]:
    """The place of each column that is read. A heading that may be a slip for one of ours is refused."""
    places: dict[tuple[str, str], int] = {}
    for place, heading in enumerate(headings):
        if heading.startswith("#"):
            continue
        meaning, words = meaning_of(heading), [word for word, name in SPELLINGS.items() if name != "time"]
        if meaning in places and meaning[0] != "time":
            raise EnvError(f"the columns {headings[places[meaning]]!r} and {heading!r} hold the same thing.")
        if meaning and meaning[0] == "obs" and "next" in meaning[1].split("_"):
            raise EnvError(f"begin the heading {heading!r} with next_obs, if it is of the step's result.")
        near = difflib.get_close_matches(plain(heading).removeprefix("is_"), words, n=1, cutoff=0.85)
        if not meaning and near:
            raise EnvError(f"the column {heading!r} is not read. Name it {near[0]}, or begin its heading with #.")
        if meaning:
            places.setdefault(meaning, place)
    return places


@dataclass
class Table:
    """Each array has a row for each step."""

    source: str
    columns: dict[tuple[str, str], np.ndarray]
    rows: np.ndarray
    """The number that the user knows each by."""
    row_word: str = "row"
    spaces: tuple[Any, ...] = field(default=())
    """Of observations and actions, if the file declares them."""

    def error(self, cause: str, where: np.ndarray | None = None) -> EnvError:
        """`where` marks the faulty rows."""
        place = "" if where is None else f", {self.row_word} {self.rows[where.argmax()]}"
        return EnvError(f"{self.source}{place}: {cause}")

    def single(self, name: str) -> Any:
        values = self.columns.get((name, ""))
        if values is not None and values.size != len(self.rows):
            raise self.error(f"{name} has the shape {values.shape}, and must have one value for each step.")
        return None if values is None else values.ravel()

    def entries(self, group: str) -> dict[str, np.ndarray]:
        """Each as [rows, size], by its name. Columns that end in 0, 1, 2 and so on, or from 1, are one entry."""
        pieces: dict[str, dict[int, np.ndarray]] = {}
        for (kind, suffix), values in self.columns.items():
            if kind == group:
                name, number = re.fullmatch(r"(.*?)(?:(?:^|_)(\d+))?", suffix).groups()  # type: ignore[union-attr]
                own = pieces.setdefault(name, {})
                if own and (number is None or -1 in own or int(number) in own):
                    raise self.error(f"{label(group, name)} is there twice.")
                own[-1 if number is None else int(number)] = values.reshape(len(values), -1)
        for name, own in pieces.items():
            if missing := set(range(min(*own, 1), max(own))) - own.keys():
                raise self.error(f"there is no column {label(group, name)}_{min(missing)}, but there are later ones.")
        return {name: np.concatenate([own[key] for key in sorted(own)], 1) for name, own in pieces.items()}


def label(group: str, name: str) -> str:
    return f"{group}_{name}".rstrip("_")
