"""One call of a closure, as a list of operations on places in memory."""

import linecache
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .gathered import Gathered

CPU = torch.device("cpu")
Line = tuple[tuple[str, int], ...]
"""File and number of the closure's own line, after those of the line that it called, if that is in another file."""


class Buffer:
    """A storage. `tensor` is set if it outlives the call, and keeps it alive."""

    def __init__(self, nbytes: int, tensor: Tensor | None = None, device: torch.device = CPU) -> None:
        self.nbytes, self.tensor, self.device = nbytes, tensor, device
        self.address = tensor.untyped_storage().data_ptr() if tensor is not None else None
        """Where it was before the call, unless the call made it."""

    def made_at(self) -> int | None:
        """Its address, if the call made it and it outlives the call."""
        return self.tensor.untyped_storage().data_ptr() if self.tensor is not None and self.address is None else None


class View(NamedTuple):
    buffer: Buffer
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def over(self, storage: torch.UntypedStorage, start: int = 0) -> Tensor:
        """As a tensor, given that the buffer begins `start` bytes into this storage."""
        offset = start // self.dtype.itemsize + self.offset
        return torch.empty(0, dtype=self.dtype, device=self.buffer.device).set_(
            storage, offset, self.shape, self.strides
        )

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
    on_host: bool = False
    grad_enabled: bool = False

    @property
    def draws(self) -> bool:
        return not self.on_host and torch.Tag.nondeterministic_seeded in self.function.tags

    def views(self) -> list[View]:
        return list(leaves(View, (self.args, self.kwargs, self.results)))


class Problem(NamedTuple):
    """Why a closure cannot be replayed. The cause follows the closure's name in a sentence."""

    cause: str
    line: Line = ()
    in_part: bool = False
    """Whether it lies in a part of the closure that could be called on the host instead, such as a simulator."""

    def __str__(self) -> str:
        for file, _ in self.line:
            linecache.checkcache(file)  # in a notebook, a script is edited and run again in one process
        lines = (f"\n  {file}:{number}: {linecache.getline(file, number).strip()}" for file, number in self.line[::-1])
        return f"{self.cause}.{''.join(lines)}"


class Answer(NamedTuple):
    """What a call on the host returned, and torch's random state after it."""

    value: Any
    random_state: "RandomState"


class RandomState:
    """That of the default generators of the CPU and of a GPU in use, as it is now."""

    def __init__(self) -> None:
        self.cpu = torch.get_rng_state()
        self.cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        if self.cuda is not None:
            torch.cuda.set_rng_state(self.cuda)


@dataclass
class Trace:
    operations: list[Operation] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    outputs: Any = None
    answers: list[Answer] = field(default_factory=list)
    stood_in: bool = False
    problem: Problem | None = None

    @property
    def device(self) -> torch.device:
        return next((buffer.device for buffer in self.buffers if buffer.device != CPU), CPU)

    def survivors(self) -> set[int]:
        """The addresses of what the call made and outlives it, such as `.grad` or an optimiser's first state."""
        return {address for buffer in self.buffers if (address := buffer.made_at())}

    def fingerprints(self) -> list[str]:
        """One for each operation and one for the outputs. Calls that do the same work have the same."""
        names = {buffer: (number, buffer.address) for number, buffer in enumerate(self.buffers)}

        def plain(value: Any) -> Any:
            if isinstance(value, View):
                return names[value.buffer], *value[1:]
            if isinstance(value, Tensor):
                return hash(value.flatten().contiguous().view(torch.uint8).cpu().numpy().tobytes())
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
    if type(value) in (dict, Gathered):
        return {name: replace(kind, function, item) for name, item in value.items()}
    if isinstance(value, list | tuple | dict):
        return tree_map_only(kind, function, value, is_leaf=lambda item: isinstance(item, kind))
    return value


def is_plain(tensor: Tensor) -> bool:
    ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and (tensor.is_cpu or tensor.is_cuda)
    special = tensor.is_conj() or tensor.is_neg() or tensor.is_quantized or tensor.is_nested or tensor._is_zerotensor()
    return ordinary and tensor.layout == torch.strided and not special
