"""A recorded operation as the quickest call to torch that leaves its result in place."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .trace import Operation, Problem, View, leaves, replace

# Draws that depend on no tensor's values, as the methods that make them in place.
DRAWS = {"rand": "uniform_", "randn": "normal_", "randint": "random_"}
# torch's Python functions take these operations' arguments as they are, and parse them in a third of the time.
ARITHMETIC = {"add", "sub", "mul", "div"}
FUNCTIONS = ARITHMETIC | set(
    "neg abs exp log log1p sqrt rsqrt reciprocal sin cos tanh sigmoid pow clamp lerp where maximum minimum remainder "
    "eq ne lt le gt ge bitwise_and bitwise_or bitwise_not logical_and logical_or mm bmm addmm baddbmm cat stack "
    "index_select gather sum mean amax amin argmax cumsum".split()
)
WITHOUT_OUT = (torch.ops.aten.sum.default, torch.ops.aten.mean.default)
METHODS = {f"{name}_" for name in FUNCTIONS | {"copy", "fill", "masked_fill", "index_copy", "relu", "zero"}}


def bind(op: Operation, tensor: Callable[[View], Tensor]) -> Callable[[], object]:
    args, kwargs = replace(View, tensor, (op.args, op.kwargs))
    results = [tensor(view) for view in leaves(View, op.results)]
    name = op.function._opname if op.function.namespace == "aten" else ""
    if "device" in kwargs and results:
        kwargs["device"] = results[0].device
    by_number = name.rstrip("_") in ARITHMETIC and isinstance(args[0], Tensor) and type(args[1]) in (int, float)
    if by_number and args[0].is_cpu and args[0].dtype in (torch.float32, torch.float64):  # or torch makes it each time
        args = (args[0], torch.tensor(args[1], dtype=args[0].dtype), *args[2:])
    if all(view in op.written for view in leaves(View, op.results)):
        function = getattr(Tensor, name) if name in METHODS and not kwargs else op.function._op
        return functools.partial(function, *args, **kwargs)
    if name in ("clone", "_to_copy"):
        return functools.partial(results[0].copy_, args[0])
    if is_plain_draw(op):
        return filler(op, results[0])
    if (name in FUNCTIONS or torch.Tag.pointwise in op.function.tags) and (to_out := out_form(op.function)):
        as_they_are = name in FUNCTIONS and isinstance(args[0], Tensor | list) and op.function not in WITHOUT_OUT
        return functools.partial(getattr(torch, name) if as_they_are else to_out._op, *args, **kwargs, out=results[0])
    call = functools.partial(op.function._op, *args, **kwargs)
    if "rnn" in name:  # what these keep for a backward pass depends on the mode
        call = functools.partial(with_grad_mode, op.grad_enabled, call)
    return lambda: store(op, results, call())


def with_grad_mode(enabled: bool, call: Callable[[], Any]) -> Any:
    with torch.set_grad_enabled(enabled):
        return call()


def store(op: Operation, places: Sequence[Tensor], values: Any) -> None:
    found = [values] if isinstance(values, Tensor) else list(leaves(Tensor, values))
    if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in places]:
        cause = f"{op.function.__name__} gave tensors of other shapes or dtypes than when it was recorded"
        raise RuntimeError(str(Problem(f"{cause}, so it needs --execution eager", op.line)))
    for place, value in zip(places, found, strict=True):
        place.copy_(value.detach() if value.requires_grad else value)


def store_answer(op: Operation, place: Any, value: Any) -> None:
    """What a call on the host returned. A dict's entries go by name, and a float may hold a number of any dtype."""
    if isinstance(place, Tensor):
        fits = isinstance(value, Tensor) and value.shape == place.shape
        if fits and (value.dtype == place.dtype or (place.is_floating_point() and not value.is_complex())):
            place.copy_(value.detach() if value.requires_grad else value)
            return
    elif isinstance(place, dict | list | tuple) and type(value) is type(place) and len(value) == len(place):
        if not isinstance(place, dict) or set(value) == set(place):
            for key in place if isinstance(place, dict) else range(len(place)):
                store_answer(op, place[key], value[key])
            return
    elif place is None and value is None:
        return
    cause = f"{op.function.__name__}() gave {in_words(value)}, where its first steps gave {in_words(place)}"
    remedy = "Give the same keys, shapes and dtypes in every step, or use --execution eager"
    raise RuntimeError(str(Problem(f"{cause}. {remedy}", op.line)))


def answer_storer(op: Operation, places: Any) -> Callable[[Any], None]:
    """As `store_answer`, but quicker for the usual dict of tensors that are just as they were."""
    if type(places) is not dict or not all(isinstance(x, Tensor) for x in places.values()):
        return functools.partial(store_answer, op, places)
    names, own = [*places], [*places.values()]
    form = [(x.shape, x.dtype, False) for x in own]

    def store_quickly(answer: Any) -> None:
        values = [*answer.values()] if type(answer) is dict and [*answer] == names else []
        if [(x.shape, x.dtype, x.requires_grad) for x in values if type(x) is Tensor] != form:
            return store_answer(op, places, answer)
        for place, value in zip(own, values, strict=True):
            place.copy_(value)

    return store_quickly


def in_words(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"the keys {list(value)}" if isinstance(value, dict) else f"a {type(value).__name__}"


def is_plain_draw(op: Operation) -> bool:
    if op.on_host or op.written or op.function._opname.removesuffix("_like") not in DRAWS:
        return False
    bounded_by_tensor = any(isinstance(each, View) for each in op.args[1:])
    return op.results.buffer.tensor is None and op.kwargs.get("generator") is None and not bounded_by_tensor


def filler(op: Operation, place: Tensor) -> Callable[[], object]:
    bounds = [each for each in op.args if isinstance(each, int)]
    return functools.partial(getattr(place, DRAWS[op.function._opname.removesuffix("_like")]), *bounds)


@functools.cache
def out_form(function: Any) -> Any:
    wanted = [(each.name, str(each.type)) for each in function._schema.arguments]
    for overload in (getattr(function.overloadpacket, name) for name in function.overloadpacket.overloads()):
        if [(each.name, str(each.type)) for each in overload._schema.arguments] == [*wanted, ("out", "Tensor")]:
            return overload
    return None
