"""Ids for a class, a function or an instance that a notebook gives in place of one."""

import copy
import hashlib
import inspect
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from .adapters.host.wrapper_stack import layers
from .errors import EnvError
from .interface import Env
from .interface.packing import pack

PREFIX = "python"
OBJECTS: dict[str, Callable[..., Any]] = {}
"""By id, what makes each simulator that has no file."""
OF_EVERY_CLASS = ("__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "_abc_impl")
WRAPPED = "__wrapped__ __func__ __self__ func pyfunc py_func fget fset args keywords".split()


def id_of(given: Any) -> str:
    """Its file and name if it has those. Any other id is good only in this process, and changes with the code."""
    if isinstance(given, str):
        return given
    module, name = sys.modules.get(getattr(given, "__module__", "")), getattr(given, "__qualname__", "")
    if module and getattr(module, name, None) is given and is_imported(given):
        is_file = module.__name__.startswith("gatherrl_simulator_")
        return f"{module.__file__ if is_file else module.__name__}:{name}"
    is_instance = not isinstance(given, type) and hasattr(given, "reset")
    if not (is_instance or callable(given)):
        raise EnvError(
            f"An environment is an id, a class, a function that makes one or an instance, not {given!r:.60}."
        )
    make = copier(given) if is_instance else given
    name = type(getattr(given, "unwrapped", given)).__name__ if is_instance else getattr(given, "__name__", "function")
    digest = hashlib.sha256(b"\0".join(traits(given, {}))).hexdigest()[:8]
    OBJECTS[env_id := f"{PREFIX}:{re.sub('[<>]', '', name)}-{digest}"] = make
    return env_id


def copier(instance: Any) -> Callable[[], Any]:
    remedy = "Give its class, or a function that makes it."
    if isinstance(instance, Env | gymnasium.vector.VectorEnv):
        raise EnvError(f"This {type(instance).__name__} has a fixed number of copies, and a run needs others. {remedy}")
    if any(isinstance(layer, gymnasium.utils.EzPickle) for layer in layers(instance)):
        raise EnvError(f"A copy of this simulator would be made anew, and lose what has been set on it. {remedy}")
    try:
        kept = copy.deepcopy(instance)
    except Exception as error:
        raise EnvError(f"This {type(instance).__name__} cannot be copied ({error}). {remedy}") from None
    return lambda: copy.deepcopy(kept)


def is_imported(code: Any) -> bool:
    name = getattr(code, "__module__", "") or ""
    return name in sys.builtin_module_names or (name != "__main__" and hasattr(sys.modules.get(name), "__file__"))


def traits(value: Any, seen: dict[int, Any]) -> Iterator[bytes]:
    """What decides its behaviour: its code, without names of files or lines, and the values that the code names."""
    if isinstance(value, int | float | str | bytes | None | types.ModuleType):
        yield repr(getattr(value, "__name__", value)).encode()
    elif id(value) not in seen:
        seen[id(value)] = value  # kept, so that no other gets its id
        for each in contents(value):
            yield from traits(each, seen)


def contents(value: Any) -> list[Any]:
    if isinstance(value, type | types.FunctionType) and is_imported(value) and "<" not in value.__qualname__:
        return [value.__module__, value.__qualname__, *numbers_of(value)]
    if isinstance(value, type):
        return [*value.__bases__, {name: x for name, x in vars(value).items() if name not in OF_EVERY_CLASS}]
    if isinstance(value, types.FunctionType):
        names = names_in(value.__code__)
        named = [value.__globals__[name] for name in names if name in value.__globals__]
        named += [vars(x).get(name) for x in named if is_users_module(x) for name in names]
        named += [x for module in named if is_users_module(module) for x in numbers_of(module)]
        held = inspect.getclosurevars(value).nonlocals.values()
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *held, *named]
    if isinstance(value, types.CodeType):
        specs = [gymnasium.registry.get(each) for each in value.co_consts if isinstance(each, str)]
        registered = [(spec.entry_point, spec.kwargs, spec.max_episode_steps) for spec in specs if spec]
        return [value.co_code, *value.co_names, *value.co_consts, *registered]
    if isinstance(value, dict | list | tuple):
        return [*value, *(value.values() if isinstance(value, dict) else ())]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, np.random.Generator):  # whose state moves on with every draw
        return [getattr(value.bit_generator.seed_seq, "entropy", None)]
    if wrapped := [wrapped_in(value, name) for name in WRAPPED if wrapped_in(value, name) is not None]:
        return wrapped
    is_data = is_imported(type(value)) and not hasattr(value, "reset") and not isinstance(value, gymnasium.Space)
    return [(is_data and pack(value)) or (type(value), getattr(value, "__dict__", None))]


def wrapped_in(value: Any, name: str) -> Any:
    """An attribute of a function's wrapper, such as a property, a partial or a method."""
    return getattr(value, name, None) if is_imported(type(value)) and not hasattr(value, "reset") else None


def is_users_module(value: Any) -> bool:
    file = getattr(value, "__file__", None) if isinstance(value, types.ModuleType) else None
    return (
        bool(file) and "-packages" not in str(file) and value.__name__.partition(".")[0] not in sys.stdlib_module_names
    )


def numbers_of(holder: Any) -> list[Any]:
    """A cell may have set those of an imported class or module."""
    return [(name, x) for name, x in vars(holder).items() if isinstance(x, int | float) and name not in OF_EVERY_CLASS]


def names_in(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in names_in(each))]


def find(env_id: str) -> Callable[..., Any]:
    if env_id not in OBJECTS:
        raise EnvError(
            f"{env_id} was given as a Python object, which only that process had. Give that object again, or save it "
            "in a file and name that, as in --env-id my_sim.py:MySim."
        )
    return OBJECTS[env_id]


class Carried:
    """A function of an id that takes any object behind that id along to a worker process."""

    def __init__(self, function: Callable[..., Any], env_id: str, *args: Any) -> None:
        self.function, self.env_id, self.args, self.pickled = function, env_id, args, b""

    def __call__(self) -> Any:
        if self.pickled:
            OBJECTS.setdefault(self.env_id, cloudpickle.loads(self.pickled))
        return self.function(self.env_id, *self.args)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"pickled": cloudpickle.dumps(OBJECTS[self.env_id]) if self.env_id in OBJECTS else b""}
