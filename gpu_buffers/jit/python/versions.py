"""Whether a dict has changed, in one step whatever its size: torch keeps a version of it, for its own guards."""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch

dict_version: Callable[[dict[Any, Any]], int] = torch._C._dynamo.guards.dict_version  # type: ignore[attr-defined]
_numbers = itertools.count()


def detach(table: dict[Any, Any]) -> None:
    """Python 3.13 keeps an object's attributes beside its `__dict__`, and changes them behind the version's back.

    A key that is no text moves them into the dict for good. Modules and classes need none, and are slower for one.
    """
    if sys.version_info >= (3, 13) and "__spec__" not in table and "__module__" not in table:
        table[detach] = None
        del table[detach]


@functools.cache
def version_reader() -> Callable[[dict[Any, Any]], int]:
    """On a Python where a write can still go unnoticed, every dict always counts as changed."""

    class Probe:
        count = 0

    probe = Probe()
    probe.count = 0
    detach(table := vars(probe))
    versions = {dict_version(table)}
    for count in range(1, 100):  # often enough for Python to take its shortcuts
        probe.count = count
        versions.add(dict_version(table))
    return dict_version if len(versions) == 100 else lambda table: next(_numbers)
