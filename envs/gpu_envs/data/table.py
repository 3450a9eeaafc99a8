"""A log as columns, under the names that we know them by."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import EnvError, warn_once

GROUPS = {
    "action_mask": "action_masks?",
    "next_action_mask": "next_?action_masks?",
    "critic_state": "critic_state",
    "obs": "obs|observations?",
    "next_obs": "next_?(?:obs|observations?)",
    "state": "states?",
    "next_state": "next_?states?",
    "action": "actions?",
}
SINGLES = {
    "reward": "reward rewards",
    "terminated": "terminated terminal terminals termination terminations term",
    "truncated": "truncated truncation truncations timeout timeouts time_out time_outs timelimit_truncated trunc",
    "done": "done dones last",
    "first": "first episode_start episode_starts",
    "episode": "episode episodes episode_id episode_index episode_num episode_number ep ep_id",
    "time": "time timestamp date datetime step timestep",
}
SPELLINGS = {word: name for name, words in SINGLES.items() for word in words.split()}
FLAGS = ("terminated", "truncated", "done", "first", "action_mask", "next_action_mask")


def plain(name: str) -> str:
    """`Obs[3]`, `obs.3` and `OBS 3` are all obs_3."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def meaning_of(heading: str) -> tuple[str, str] | None:
    """What a column holds, and which entry of that. None for a column that is not read."""
    name = plain(re.sub(r"[\[(](?!\d+[\])])[^\])]*[\])]$", "", heading))  # without its unit
    if kind := "time" if heading == "t" else SPELLINGS.get(name.removeprefix("is_")):  # T is a temperature
        return kind, heading if kind == "time" else ""
    for group, pattern in GROUPS.items():
        if found := re.fullmatch(rf"(?:{pattern})(?:_|(?=\d)|$)(.*)", name):
            return group, found[1]
    return None


def meanings_of(source: Path, headings: Sequence[str]) -> dict[tuple[str, str], int]:
    """The place of each column that is read. The others are named, or refused if they may be slips for ours."""
    meanings = [None if heading.startswith("#") else meaning_of(heading) for heading in headings]
    kinds = {meaning[0] for meaning in meanings if meaning}
    renamed = {"state": "", "next_state": ""} if "obs" in kinds else {"state": "obs", "next_state": "next_obs"}
    known = [(renamed.get(each[0], each[0]), each[1]) if each else ("", "") for each in meanings]
    numbered = {kind for kind, entry in known if re.fullmatch(r"\d*", entry)}
    places: dict[tuple[str, str], int] = {}
    for place, (heading, (kind, entry)) in enumerate(zip(headings, known, strict=True)):
        words = [word for word, name in SPELLINGS.items() if name != "time" and len(word) > 5]
        if (kind, entry) in places:
            raise EnvError(f"the columns {headings[places[kind, entry]]!r} and {heading!r} hold the same thing.")
        if kind == "obs" and "next" in entry.split("_"):
            raise EnvError(f"begin the heading {heading!r} with next_obs, if it is of the step's result.")
        if not (kind or heading.startswith("#")) and (
            near := difflib.get_close_matches(plain(heading), words, 1, 0.85)
        ):
            raise EnvError(f"the column {heading!r} is not read. Name it {near[0]}, or begin its heading with #.")
        if kind and not (kind in numbered and re.search(r"\D", entry)):  # as action_source is, beside action
            places[kind, entry] = place
    if unread := [x for place, x in enumerate(headings) if place not in places.values() and x[:1] not in ("", "#")]:
        warn_once(f"Of {source}, these columns are not read: {', '.join(unread)}.")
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
    headings: Sequence[str] = ()
    """As the file spells them."""

    def spelled(self, name: str) -> str:
        """An entry's name with the capitals that the file gives it."""
        pattern = r"[\W_](" + r"[\W_]+".join(name.split("_")) + r")(?![^\W_])"
        return (
            next((found[1] for each in self.headings if (found := re.search(pattern, each, re.I))), name)
            if name
            else ""
        )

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
