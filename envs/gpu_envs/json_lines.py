"""A user's file with one JSON object in each line."""

import difflib
import json
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from .errors import EnvError
from .text_files import read_text

T = TypeVar("T")
MOST_BYTES = 50_000_000


def read_json_lines(
    path: Path,
    required: Collection[str],
    optional: Collection[str],
    parse: Callable[[int, dict[str, Any]], T],
    most_bytes: int = 0,
    as_written: bool = False,
) -> list[T]:
    """`parse` gets each line's number and its object, whose keys are in lower case. Its `EnvError` gains the line.

    `as_written` is for data: only the keys named here change their case, and texts keep their hard spaces.
    """
    if path.is_file() and (size := path.stat().st_size) > (most_bytes := most_bytes or MOST_BYTES):
        raise EnvError(f"{path} has {size / 1e6:,.0f} MB, and the limit is {most_bytes / 1e6:,.0f}: split it.")
    entries = []
    # Not splitlines(), which also splits at characters that a JSON string may hold. Pasted text has hard spaces.
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if "\xa0" in line:
            line = re.sub(r'("(?:[^"\\]|\\.)*")|\xa0' if as_written else "()\xa0", lambda x: x[1] or " ", line)
        try:
            if line := line.strip().strip("\ufeff\x1a"):
                entries.append(parse(number, object_in(line, required, optional, as_written)))
        except EnvError as error:
            raise EnvError(f"{path}, line {number}: {error}") from None
    if not entries:
        raise EnvError(f"{path} is empty.")
    return entries


def object_in(line: str, required: Collection[str], optional: Collection[str], as_written: bool) -> dict[str, Any]:
    try:
        value = json.loads(line, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise EnvError(f"{error.msg} at column {error.colno}. Each line must be one whole JSON object.") from None
    except RecursionError:
        raise EnvError("it is nested too deeply.") from None
    if not isinstance(value, dict):
        raise EnvError("it must be one JSON object, in braces.")
    known = [*required, *optional]
    names = (low if (low := key.strip().lower()) in known or not as_written else key.strip() for key in value)
    entry = {key: x for key, x in without_repeats([*zip(names, value.values(), strict=True)]).items() if x is not None}
    for key in (
        entry.keys() - set(known) if not as_written or set(required) - entry.keys() else ()
    ):  # further keys are the user's own, unless one is a slip
        if near := difflib.get_close_matches(key, [name for name in known if name not in entry], n=1, cutoff=0.8):
            raise EnvError(f"it has {key!r}. Did you mean {near[0]!r}?")
    if missing := [key for key in required if key not in entry]:
        raise EnvError(f"it has no {missing[0]!r}.")
    return entry


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        raise EnvError("it has the same key twice.")
    return value


def text_in(entry: Mapping[str, Any], key: str) -> str:
    if not isinstance(entry[key], str) or not entry[key].strip():
        raise EnvError(f"{key} must be a text that is not empty, not {json.dumps(entry[key]):.60}.")
    return entry[key].strip()


def texts_in(entry: Mapping[str, Any], key: str) -> list[str]:
    """One text stands for a list of it."""
    value = entry.get(key, [])
    if not isinstance(texts := [value] if isinstance(value, str) else value, list) or {*map(type, texts)} - {str}:
        raise EnvError(f"{key} must be a list of texts, not {json.dumps(value):.60}.")
    return texts
