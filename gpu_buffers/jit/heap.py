"""What glibc's allocator is told. Under any other, none of this does anything."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KEPT_BLOCK, LARGE_BLOCK = 2**30, 2**22
_keeping = False


def _call(name: str, *numbers: int) -> None:
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), name):  # musl has neither function
        library[name](*numbers)


def keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the kernel, and the next tensor then faults in every page again."""
    global _keeping
    _keeping = True
    _call("mallopt", M_MMAP_THRESHOLD, KEPT_BLOCK)
    _call("mallopt", M_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    _call("malloc_trim", 0)


@contextlib.contextmanager
def returning_large_blocks() -> Iterator[None]:
    """Kept blocks seldom fit the next tensor, so a recorded call would grow the heap to several times what it holds."""
    if _keeping:
        _call("mallopt", M_MMAP_THRESHOLD, LARGE_BLOCK)
    try:
        yield
    finally:
        if _keeping:
            keep_freed_memory()
