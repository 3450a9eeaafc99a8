"""`set_attr` and `call` on one simulator."""

from typing import Any

from ..errors import EnvError, suggest


def owner_of(simulator: Any, name: str) -> Any:
    """The outermost wrapper that has it itself. Setting it on one that only passes reads on would change nothing."""
    layer = simulator
    while name not in dir(layer):
        if (inner := vars(layer).get("env", vars(layer).get("aec_env", vars(layer).get("simulator")))) is None:
            known = (key for key in dir(layer) if not key.startswith("_"))
            raise EnvError(f"{type(layer).__name__} has no attribute {name!r}. {suggest(name, known)}")
        layer = inner
    return layer


def apply(simulator: Any, verb: str, name: str, *given: Any) -> Any:
    """`set` takes a value, and `call` its arguments and keywords."""
    owner = owner_of(simulator, name)
    if verb == "set":
        return setattr(owner, name, *given)
    found, (args, kwargs) = getattr(owner, name), given
    return found(*args, **kwargs) if callable(found) or args or kwargs else found
