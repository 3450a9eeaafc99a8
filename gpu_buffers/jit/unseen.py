"""What a call does to tensors without passing the dispatcher, and which operations no replay can make."""

import array
import sys
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .trace import is_plain, leaves

aten = torch.ops.aten
TAKE_NUMBERS = {"item", "__bool__", "__int__", "__float__", "__index__", "__complex__"}
TAKE_MEMORY = {"tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__", "data_ptr", "apply_", "map_"}
# Given a second tensor of whole numbers, these read it in C++.
TAKE_SIZES = {"tensor_split", "_pack_padded_sequence", "_pad_packed_sequence", "lstm", "gru", "rnn_tanh", "rnn_relu"}
FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
DATA, VERSION = (vars(torch._C.TensorBase)[name] for name in ("data", "_version"))
# Operations of any other namespace may be Python with state, so they are called on the host.
STATELESS = ("aten", "prims", "gatherrl")
REMEDIES = {
    "torch.distributions": "give the distribution validate_args=False",
    "torch.optim.optimizer": "give the optimiser fused=True, if it takes that",
}


class FunctionWatcher(TorchFunctionMode):
    """Calls `refuse` with a cause, unless `is_idle()`."""

    def __init__(self, is_idle: Callable[[], bool], refuse: Callable[[str], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_idle, self.refuse = is_idle, refuse
        self.differentiated = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.is_idle():
            name = getattr(func, "__name__", "")
            if cause := hidden_work(func, name, args, kwargs or {}):
                self.refuse(cause)
            self.differentiated |= name in ("backward", "grad")
        return func(*args, **(kwargs or {}))


def hidden_work(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> str | None:
    if name in TAKE_NUMBERS:
        return reads_a_value()
    if name in TAKE_MEMORY or (name in TAKE_SIZES and any(map(is_whole, [*args[1:2], *kwargs.values()]))):
        return f"reads a tensor's values in Python, with {name}()"
    if name in FROM_DATA and any(map(lists_tensors, (*args, *kwargs.values()))):
        return f"reads a tensor's values in Python, with {name}(): use torch.stack"
    if name in ("__getitem__", "__setitem__"):
        parts = args[1] if type(args[1]) is tuple else (args[1],)
        if any(map(lists_tensors, (*parts, *args[2:]))):
            return "reads a tensor's values in Python, to index with a list of them: use torch.stack"
    if name == "__set__" and func.__self__ is DATA and memory_of(args[0]) != memory_of(args[1]):
        return "gives a tensor other memory, through `.data`: use copy_()"
    if name == "__get__" and func.__self__ is VERSION:
        return "reads a tensor's version, which a replay does not count"
    return None


def memory_of(tensor: Tensor) -> tuple[Any, ...]:
    return (
        (id(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
        if is_plain(tensor)
        else (id(tensor),)
    )


def is_whole(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.int64


def lists_tensors(value: Any) -> bool:
    """Of a sequence that cannot be looked into, it must be assumed."""
    if isinstance(value, list | tuple | deque):
        return any(isinstance(item, Tensor) or lists_tensors(item) for item in value if type(item) not in (int, float))
    opaque = hasattr(type(value), "__len__") and not isinstance(value, Tensor | str | range)
    return opaque and not hasattr(value, "__array_interface__") and not isinstance(value, array.array)


def reads_a_value() -> str:
    """With the remedy for the part of torch that does, if it is not the closure's own line."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())]
    found = (remedy for name, remedy in REMEDIES.items() if any(each.startswith(name) for each in modules))
    usual = "use torch.where in place of .item(), `if tensor` or a function that needs them"
    return f"reads a tensor's value in Python: {next(found, usual)}"


def unrecordable(func: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    if not all(map(is_plain, leaves(Tensor, (args, kwargs)))):
        return f"gives {func} something other than a plain dense tensor"
    if func is aten.lift_fresh.default and not args[0].untyped_storage().resizable():
        return "takes values from a NumPy array: keep them in a tensor"
    if any(isinstance(each, torch.UntypedStorage | torch.TypedStorage) for each in args):
        return "works on a tensor's storage, as copy.deepcopy does: use clone() or copy_()"
    if "c10d" in func.namespace:
        return "exchanges tensors between processes by itself"
    if func.namespace not in STATELESS and func._schema.is_mutable:
        return f"has {func} change its arguments: let it return new tensors"
    by_numbers = func is aten.index.Tensor and all(x.dtype.itemsize > 1 for x in leaves(Tensor, args[1]))
    if torch.Tag.dynamic_output_shape in func.tags and kwargs.get("output_size") is None and not by_numbers:
        how = "a boolean index: use torch.where" if func is aten.index.Tensor else f"{func._opname}()"
        return f"makes a tensor whose shape depends on values, with {how}"
    return None
