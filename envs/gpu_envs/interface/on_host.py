"""Tells whatever records a closure where an outside simulator is called, so that the work around it can be replayed."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.overrides import handle_torch_function, has_torch_function

F = TypeVar("F", bound=Callable[..., Any])


def on_host(function: F) -> F:
    """The function takes tensors, which it leaves as they are, and returns tensors of the same shapes each time."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return handle_torch_function(call, args, *args) if has_torch_function(args) else function(*args)

    vars(call)["runs_on_host"] = True
    return cast(F, call)
