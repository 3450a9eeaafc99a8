"""A page's elements and its instruction as a table of numbers."""

import functools
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import EnvError

KINDS = ("BUTTON", "A", "INPUT_checkbox", "INPUT_radio", "INPUT", "TEXTAREA", "SELECT", "LABEL", "SPAN", "DIV", "LI")
WORD_BUCKETS = 32
FEATURES = len(KINDS) + 1 + 4 + 3 + 6 + 4 + 2 * WORD_BUCKETS


def require_rows(count: int, rows: int, what: str) -> None:
    """The advice leaves room, since later pages may have more."""
    if count > rows:
        raise EnvError(
            f"A page has {count} {what}, and a policy would see only {rows}: "
            f"train with --env-kwargs max_elements={2 * count}."
        )


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


@functools.lru_cache(4096)
def bag_of_words(text: str) -> np.ndarray:
    bag = np.zeros(WORD_BUCKETS, dtype=np.float32)
    bag[[zlib.crc32(word.encode()) % WORD_BUCKETS for word in words_of(text)]] = 1
    return bag


@functools.lru_cache(4096)
def mentions(text: str, instruction: str) -> tuple[float, float, float, float]:
    """Whether the instruction has the text, as written and in any case; the share of its words; and how far in."""
    if not (words := words_of(text)):
        return 0, 0, 0, 0
    whole = rf"(?<!\w){re.escape(text)}(?!\w)"
    exact, loose = re.search(whole, instruction), re.search(whole, instruction, re.IGNORECASE)
    share = len(set(words) & set(words_of(instruction))) / len(set(words))
    return bool(exact), bool(loose), share, loose.start() / len(instruction) if loose else 0


@functools.lru_cache(256)
def rgb(colour: str) -> list[float]:
    """From CSS's rgb() or rgba(), over white."""
    red, green, blue, alpha = [*map(float, re.findall(r"[\d.]+", colour)), 1, 1, 1, 1][:4]
    return [1 + alpha * (value / 255 - 1) for value in (red, green, blue)]


def encode(instruction: str, elements: Sequence[Mapping[str, Any]], rows: int, size: tuple[int, int]) -> np.ndarray:
    """[rows, FEATURES], with zeros below the last element."""
    table = np.zeros((rows, FEATURES), dtype=np.float32)
    for row, element in zip(table, elements, strict=False):
        tag = element["tag"] if element["tag"] in KINDS else element["tag"].partition("_")[0]
        row[KINDS.index(tag) if tag in KINDS else len(KINDS)] = 1
        row[len(KINDS) + 1 : -2 * WORD_BUCKETS] = [
            *(element["box"] / np.array(2 * size)),
            *element["filled_focused_clicked"],
            *rgb(element["colours"][0]),
            *rgb(element["colours"][1]),
            *mentions(element["text"], instruction),
        ]
        row[-2 * WORD_BUCKETS :] = np.concatenate([bag_of_words(element["text"]), bag_of_words(instruction)])
    return table
