"""Tells whatever records a closure where a simulator is called, so that the work around it can be replayed."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

F = TypeVar("F", bound=Callable[..., Any])


def on_host(function: F) -> F:
    """The function takes tensors, which it leaves as they are, and returns tensors of the same shapes each time."""
    return through_recorder(function, "call_on_host")


def on_host_if_needed(function: F) -> F:
    """The same, but it is recorded with the rest of the closure if that is safe."""
    return through_recorder(function, "call_part")


def through_recorder(function: F, method: str) -> F:
    """A recorder is a dispatch mode with that method."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for mode in () if torch.compiler.is_compiling() else _get_current_dispatch_mode_stack():
            if hasattr(mode, method):
                return getattr(mode, method)(function, args, kwargs)
        return function(*args, **kwargs)

    return cast(F, call)
