"""One call of a closure, as a list of operations on places in memory."""

import dis
import functools
import linecache
import math
import re
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

LIBRARIES = (Path(torch.__file__).parent, Path(np.__file__).parent, Path(__file__).parent.parent)
Line = tuple[tuple[str, int], ...]
"""File and number of the closure's own line, after those of the line that it called, if that is in another file."""


class Buffer:
    """A storage. `tensor` is set if it outlives the call, and keeps it alive."""

    def __init__(self, nbytes: int, tensor: Tensor | None = None) -> None:
        self.nbytes, self.tensor = nbytes, tensor
        self.address = tensor.untyped_storage().data_ptr() if tensor is not None else None
        """Where it was before the call, unless the call made it."""


class View(NamedTuple):
    buffer: Buffer
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def over(self, storage: torch.UntypedStorage, start: int = 0) -> Tensor:
        """As a tensor, given that the buffer begins `start` bytes into this storage."""
        offset = start // self.dtype.itemsize + self.offset
        return torch.empty(0, dtype=self.dtype).set_(storage, offset, self.shape, self.strides)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass
class Operation:
    function: Any
    args: Any
    kwargs: dict[str, Any]
    results: Any
    line: Line
    written: list[View] = field(default_factory=list)
    """Those of its arguments that it changes."""

    @property
    def on_host(self) -> bool:
        return hasattr(self.function, "runs_on_host")

    def views(self) -> list[View]:
        return list(leaves(View, (self.args, self.kwargs, self.results)))


class Problem(NamedTuple):
    """Why a closure cannot be replayed. The cause follows the closure's name in a sentence."""

    cause: str
    line: Line = ()

    def __str__(self) -> str:
        for file, _ in self.line:
            linecache.checkcache(file)  # in a notebook, a script is edited and run again in one process
        lines = (f"\n  {file}:{number}: {linecache.getline(file, number).strip()}" for file, number in self.line[::-1])
        return f"{self.cause}.{''.join(lines)}"


@dataclass
class Trace:
    operations: list[Operation] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    outputs: Any = None
    answers: list[tuple[Any, Tensor]] = field(default_factory=list)
    """What each call on the host returned, and torch's random state after it."""
    stood_in: bool = False
    codes: dict[CodeType, dict[str, Any]] = field(default_factory=dict)
    """The Python that ran, with its globals."""
    problem: Problem | None = None

    @property
    def left_tensors(self) -> bool:
        """Whether the call made tensors that outlive it, such as `.grad` or an optimiser's first state."""
        return any(buffer.address is None and buffer.tensor is not None for buffer in self.buffers)

    def fingerprints(self) -> list[str]:
        """One for each operation and one for the outputs. Calls that do the same work have the same."""
        names = {buffer: (number, buffer.address) for number, buffer in enumerate(self.buffers)}

        def plain(value: Any) -> Any:
            if isinstance(value, View):
                return names[value.buffer], *value[1:]
            if isinstance(value, Tensor):
                return hash(value.flatten().contiguous().view(torch.uint8).numpy().tobytes())
            return value._cdata if isinstance(value, torch.Generator) else value  # type: ignore[attr-defined]

        parts = [(op.function, op.args, op.kwargs, op.results) for op in self.operations]
        return [repr(replace((View, Tensor, torch.Generator), plain, part)) for part in (*parts, self.outputs)]


def leaves(kind: Any, value: Any) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(kind, item)


def replace(kind: Any, function: Callable[[Any], Any], value: Any) -> Any:
    """Like `tree_map_only`, in a tenth of the time."""
    if isinstance(value, kind):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([replace(kind, function, item) for item in value])
    if type(value) is dict:
        return {name: replace(kind, function, item) for name, item in value.items()}
    if isinstance(value, list | tuple | dict):
        return tree_map_only(kind, function, value, is_leaf=lambda item: isinstance(item, kind))
    return value


@functools.cache
def is_library(file: str) -> bool:
    standard = file.startswith((sysconfig.get_path("stdlib"), "<frozen")) and "-packages" not in file
    return standard or any(map(Path(file).is_relative_to, LIBRARIES))


def line_naming(path: str, codes: Iterable[CodeType], file: str) -> Line:
    """The line that has most words of a path such as `args.tau`, in that file if it can be. Else the first there."""
    words, lines = set(re.findall(r"\w+", path)), defaultdict[tuple[str, int], set[str]](set)
    for code in (code for code in codes if not is_library(code.co_filename)):
        for step in dis.get_instructions(code):
            if step.positions and step.positions.lineno and "CLOSURE" not in step.opname:
                named = step.argval if isinstance(step.argval, tuple) else (step.argval,)
                lines[code.co_filename, step.positions.lineno].update(
                    words & {word for word in named if type(word) is str}
                )
    return (max(lines, key=lambda line: (len(lines[line]), line[0] == file)),) if lines else ()
