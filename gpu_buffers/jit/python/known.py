"""Whose code a file is, and what is known to depend on its arguments alone."""

import datetime
import functools
import inspect
import operator
import re
import sysconfig
import types
import typing
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch

TORCH, NUMPY, JIT = Path(torch.__file__).parent, Path(np.__file__).parent, Path(__file__).parents[1]
# A closure may call these parts of torch. Others seed, save, time or set something that no operation shows.
TORCH_PARTS = re.compile(
    r"(nn|optim|distributions|autograd|amp|cuda/amp|linalg|special|fft|signal|func|_functorch|fx|export)/"
    r"|(compiler|_library)/|(functional|overrides|_tensor|_ops|_VF|_compile|_jit_internal|_utils|_lowrank)\.py"
    r"|utils/_\w+\.py|jit/_trace\.py|utils/checkpoint\.py"
)
NUMPY_OUTSIDE = re.compile(r"random|matlib|npyio|memmap|datasource|format|ctypeslib|testing")
TORCH_QUERIES = {"is_tensor", "is_available", "get_default_device", "typename", "_assert", "_check", "__getattr__"}
PURE_MODULES = set(
    "builtins math cmath operator _operator itertools functools _functools collections _collections types typing "
    "_typing _abc array _bisect _heapq _struct re _sre _statistics _weakref weakref _string datetime "
    "numpy torch".split()
)
IMPURE = re.compile(
    r"builtins\.(print|input|open|eval|exec|globals|breakpoint|__import__)"
    r"|numpy\.(random\..*|(.*\.)?(fromfile|datetime64))"
    r"|torch\.(.*\.)?(_?set_(?!grad_|autocast_).*|_cuda_.*|from_file|get_num_\w*threads|Event|Stream)"
)
IMPURE_METHODS = {
    torch.Generator: {"seed", "manual_seed", "initial_seed", "get_state", "set_state", "get_offset", "set_offset"},
    datetime.date: {"now", "utcnow", "today"},
}
NEVER_PURE = {"tofile", "dump", "__subclasses__"}  # of objects that a call can make by itself
PLAIN = (int, float, complex, str, bytes, np.number, np.bool_)
IMMUTABLE = (
    *PLAIN,
    *(
        range,
        re.Pattern,
        datetime.date,
        datetime.time,
        datetime.timedelta,
        datetime.tzinfo,
        types.CodeType,
        types.GenericAlias,
        types.UnionType,
    ),
    *(types.NoneType, types.EllipsisType, types.NotImplementedType, np.dtype, np.ufunc, torch.jit.ScriptFunction),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
)
# Made in C, these have no state but the objects that they refer to.
TRANSPARENT = (
    *(tuple, frozenset, slice, property, types.MethodType, types.MappingProxyType),
    *(types.SimpleNamespace, functools.partial, operator.attrgetter, operator.itemgetter, operator.methodcaller),
    *(type(getattr(kind(), view)()) for kind in (dict, OrderedDict) for view in ("keys", "values", "items")),
    *(type(functools.cache(len)), type(np.sum), type(functools._CacheInfo.hits)),
)
FUNCTIONS_IN_C = (types.BuiltinFunctionType, types.MethodWrapperType)
DESCRIPTORS_IN_C = (
    *(types.WrapperDescriptorType, types.MethodDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
)
HEAP_TYPE, IMMUTABLE_TYPE = 1 << 9, 1 << 8


@functools.cache
def is_trusted(file: str) -> bool:
    """Whether its lines need no following: it keeps nothing in globals that decides a result."""
    return file == typing.__file__ or any(map(Path(file).is_relative_to, (TORCH, NUMPY, JIT)))


@functools.cache
def is_support(file: str) -> bool:
    """Whether it works for its caller: the standard library, what that generates, and torch's helpers."""
    standard = file.startswith((sysconfig.get_path("stdlib"), "<frozen")) and "-packages" not in file
    helper = re.search(r"-packages[/\\](typing_extensions|optree|sympy|opt_einsum)", file)
    return standard or file == "<string>" or bool(helper)


@functools.cache
def is_library(file: str) -> bool:
    """Whether it is nobody's to edit: all of the above, and the packages that come with this one."""
    ours = Path(file).is_relative_to(JIT.parent) or "gpu_envs" in Path(file).parts
    return ours or is_trusted(file) or (is_support(file) and file != "<string>")


@functools.cache
def may_call(file: str, name: str, directly: bool) -> bool:
    """Whether this trusted function may run in a recording. torch itself knows when to call its other parts."""
    if Path(file).is_relative_to(NUMPY):
        return not NUMPY_OUTSIDE.search(Path(file).relative_to(NUMPY).as_posix())
    if not Path(file).is_relative_to(TORCH):
        return True
    part = Path(file).relative_to(TORCH).as_posix()
    if part in ("random.py", "cuda/random.py"):
        return name == "fork_rng"  # which calls the others, unless it is switched off
    return not directly or name in TORCH_QUERIES or bool(TORCH_PARTS.match(part))


def is_pure(module: str, name: str) -> bool:
    """Of a function or a class that is written in C."""
    return module.partition(".")[0] in PURE_MODULES and not IMPURE.fullmatch(f"{module}.{name}")


def module_of(thing: Any) -> str:
    """A class that is written in C may name none, as SWIG's pointers do."""
    return str(getattr(thing, "__module__", ""))


def is_native(kind: type) -> bool:
    """Whether the class is written in C, where its instances may keep state that Python cannot see."""
    if not kind.__flags__ & HEAP_TYPE or kind.__flags__ & IMMUTABLE_TYPE:
        return True
    new, init = vars(kind).get("__new__"), vars(kind).get("__init__")
    return getattr(new, "__self__", None) is kind or getattr(init, "__objclass__", None) is kind


def source_file(value: Any) -> str:
    """Where a function, class or module is defined. Anything built in counts as the standard library's."""
    if isinstance(value, functools.partial):
        return source_file(value.func)
    if not isinstance(value, types.FunctionType | types.MethodType | types.ModuleType | type):
        return "<frozen>" if inspect.isbuiltin(value) else source_file(getattr(type(value), "__call__", len))  # noqa: B004
    try:
        return str(inspect.getfile(value if isinstance(value, type | types.ModuleType) else inspect.unwrap(value)))
    except (TypeError, OSError, RuntimeError, ValueError):
        built_in = is_native(value) if isinstance(value, type) else getattr(value, "__spec__", None)
        return "<frozen>" if built_in else ""
