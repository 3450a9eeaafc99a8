"""Refusals of bad environment ids and arguments."""

import difflib
import importlib
import math
from collections.abc import Iterable
from typing import Any


class EnvError(ValueError):
    """An environment cannot be made or used as asked."""

    is_refusal = True  # scripts print the message without a traceback


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence with the near matches of `word`, or with everything known if nothing is near."""
    by_lower = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), by_lower, n=3, cutoff=0.6)
    if near:
        return f"Did you mean {' or '.join(by_lower[name] for name in near)}?"
    if len(by_lower) > 30:
        return "Nothing has a similar name."
    return f"The choices are: {', '.join(by_lower.values())}." if by_lower else "There are none to choose from."


def import_extra(module: str, package: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise EnvError(f"{purpose} needs {error.name}, which is not installed: pip install {package}") from None


def require_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise EnvError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def require_number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high or math.isinf(value):
        raise EnvError(f"{name} must be a finite number from {low} to {high}, not {value!r}.")


def require_bool(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise EnvError(f"{name} must be True or False, not {value!r}.")
