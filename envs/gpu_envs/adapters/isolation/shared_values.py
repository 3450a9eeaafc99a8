"""The values that a simulator can reach from Python: on itself, in its classes and in its author's modules."""

import collections
import functools
import logging
import random
import sys
import sysconfig
import zlib
from collections.abc import Iterable, Mapping
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

MOST_VALUES, MOST_ENTRIES, MOST_NUMBERS = 20_000, 512, 2**16
# Sharing one of these changes no result's distribution.
HARMLESS = (np.random.Generator, np.random.RandomState, random.Random, logging.Logger, logging.Handler)
INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})


def values_in_reach(simulator: Any) -> dict[str, Any]:
    """By the path that leads to each, nearest first, in a form that `==` compares."""
    package = type(simulator).__module__.partition(".")[0]
    values: dict[str, Any] = {}
    waiting, seen = collections.deque([("self", simulator)]), {}
    while waiting and len(values) < MOST_VALUES:
        path, value = waiting.popleft()
        if isinstance(value, int | float | str | bytes | np.generic | None):
            values[path] = repr(value) if isinstance(value, float | np.generic) else value
        elif isinstance(value, np.ndarray | torch.Tensor):
            values[path] = checksum(value)
        elif id(value) not in seen and not isinstance(value, HARMLESS):
            seen[id(value)] = value
            values[path] = len(value) if isinstance(value, dict | list | set | collections.deque) else None
            waiting.extend((f"{path}.{name}", x) for name, x in islice(entries(value, package), MOST_ENTRIES))
    return values


def checksum(array: np.ndarray | torch.Tensor) -> int:
    if isinstance(array, torch.Tensor):
        is_plain = array.layout == torch.strided and not array.is_meta
        return hash(str(array.detach().flatten()[:MOST_ENTRIES].tolist())) if is_plain else 0
    return zlib.crc32(np.asarray(array).flat[:MOST_NUMBERS].tobytes())


def entries(value: Any, package: str) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(islice(value.items(), MOST_ENTRIES))
    if isinstance(value, list | tuple | collections.deque):
        return list(enumerate(islice(value, MOST_ENTRIES)))
    if isinstance(value, MethodType):
        return [("self", value.__self__), ("function", value.__func__)]
    if isinstance(value, ModuleType):
        return attributes(value) if is_authors(value.__name__, package) else []
    if not isinstance(value, type | FunctionType):
        return [("class", type(value)), *attributes(value)]
    if not is_authors(str(getattr(value, "__module__", None)), package):
        return []
    module = ("module", sys.modules.get(value.__module__))
    if isinstance(value, type):
        return [module, *attributes(value), ("bases", value.__bases__)]
    cells = [cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)]
    return [module, ("closure", cells), ("defaults", value.__defaults__)]


def attributes(owner: Any) -> list[tuple[str, Any]]:
    own = getattr(owner, "__dict__", None) if isinstance(owner, type) or type(owner).__dictoffset__ else None
    return [(name, x) for name, x in own.items() if not str(name).startswith("__")] if isinstance(own, Mapping) else []


@functools.cache
def is_authors(module: str, package: str) -> bool:
    """Of the simulator's own package, or not installed."""
    file, top = getattr(sys.modules.get(module), "__file__", None), module.partition(".")[0]
    return top == package or (bool(file) and not str(file).startswith(INSTALLED) and not top.startswith("gpu_"))
