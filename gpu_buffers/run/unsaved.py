"""What a closure changes and no checkpoint holds, which a resumed run would start again without a word."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..jit import is_recording
from .execution import name_of
from .networks.adam import Adam

T = TypeVar("T")
STATEFUL = Tensor | nn.Module | Adam | torch.optim.Optimizer
FILLS = (
    torch.ops.aten.copy_,
    torch.ops.aten.fill_,
    torch.ops.aten.zero_,
    torch.ops.aten.normal_,
    torch.ops.aten.uniform_,
)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, torch.optim.Optimizer):
        value = list(value.state.values())
    elif hasattr(value, "state_dict") and not isinstance(value, type):
        value = value.state_dict()
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and leaf.numel()]


def variables(function: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The tensors, modules and optimisers that it closes over, through the functions and containers that it does."""
    if (
        not isinstance(function, FunctionType)
        or id(function) in seen
        or str(function.__module__).startswith("gpu_envs")
    ):
        return
    seen.add(id(function))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            for leaf in tree_leaves(cell.cell_contents):
                if isinstance(leaf, STATEFUL):
                    yield name, leaf
                yield from variables(leaf, seen)


def address(tensor: Tensor) -> int:
    """0 for one without plain memory, such as a sparse one, which is not followed."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    return tensor.untyped_storage().data_ptr() if is_plain else 0


class UnsavedWatch(TorchDispatchMode):
    """Follows each closure's first call. A tensor that is filled before it is read is scratch, and needs no saving."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or torch imports its compiler, which takes seconds."""
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or whatever the closure compiles, as torch.cond does, stays uncompiled for good."""
        return True

    def __init__(self, parts: Callable[[], list[Any]], report: Callable[[str], None]) -> None:
        super().__init__()
        self.parts, self.report, self.reported = parts, report, set[str]()
        self.unsaved: dict[int, tuple[str, Tensor]] = {}
        self.filled: Counter[int] = Counter()
        self.read_first: set[int] = set()
        self.was_recorded = False

    def wrap(self, function: Callable[[], Any], fast: Callable[[], T]) -> Callable[[], T]:
        """`fast` is the accelerated `function`. What the driver writes before its first call is the driver's to set."""
        versions = [
            (x, x._version) for _, x in variables(function, set()) if isinstance(x, Tensor) and not x.is_inference()
        ]

        @contextlib.contextmanager
        def watching() -> Iterator[None]:
            self.was_recorded = False
            self.filled.update({address(x): x.numel() for x, version in versions if x._version != version})
            with self if self._finds_unsaved(function) else contextlib.nullcontext():
                yield
            for place, (name, tensor) in self.unsaved.items():
                written = self.filled[place]
                if written and name not in self.reported and (place in self.read_first or written < tensor.numel()):
                    self.reported.add(name)
                    self.report(
                        f"{name_of(function)} changes {name}, which no checkpoint holds, so a resumed run would start "
                        f"it again. Add {name}={name} to run.restore()."
                    )

        first = [watching()]

        def call() -> T:
            if not first:
                return fast()
            with first.pop():
                return fast()

        return call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.was_recorded |= (recording := is_recording())
        # Checking a recording only does its work again. torch.cond and its like have no schema.
        if (self.was_recorded and not recording) or not isinstance(func, torch._ops.OpOverload):
            return func(*args, **(kwargs or {}))
        kwargs, declared = kwargs or {}, func._schema.arguments
        given = [*zip(declared, args, strict=False), *((x, kwargs[x.name]) for x in declared if x.name in kwargs)]
        for argument, value in (
            () if func.is_view or "_like" in func.__name__ or "new_" in func.__name__ else reversed(given)
        ):
            writes = bool(argument.alias_info and argument.alias_info.is_write)
            for tensor in value if isinstance(value, list | tuple) else [value]:
                if isinstance(tensor, Tensor) and (place := address(tensor)) in self.unsaved:
                    if not self.filled[place] and not (writes and (func.overloadpacket in FILLS or argument.is_out)):
                        self.read_first.add(place)
                    if writes:
                        self.filled[place] += tensor.numel()
        return func(*args, **kwargs)

    def _finds_unsaved(self, function: Callable[[], Any]) -> bool:
        parts = self.parts()
        held = {0} | {address(x) for part in parts if isinstance(part, STATEFUL) for x in tensors_in(part)}
        found = {
            address(tensor): (name, tensor)
            for name, value in (variables(function, set()) if parts else ())
            for tensor in tensors_in(value)
            if address(tensor) not in held and not any(value is part for part in parts)
        }
        self.unsaved = found | self.unsaved
        return bool(found)
