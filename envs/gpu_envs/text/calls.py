"""The user's reward functions and tools: find them, and call many at once with a time limit."""

import asyncio
import ctypes
import inspect
import queue
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..errors import EnvError
from ..sources import find

Function = Callable[..., Any]


class Failure(NamedTuple):
    cause: str
    place: str = ""


class OutOfTime(BaseException):
    """Raised inside a call that nobody waits for any more."""


def functions_named(given: str | Sequence[str], role: str) -> dict[str, Function]:
    """By their names. Only files are taken, so that a run folder cannot name an installed function."""
    found: dict[str, Function] = {}
    for text in [given] if isinstance(given, str) or not isinstance(given, Sequence) else given:
        place, _, names = str(text).rpartition(":")
        if not place.endswith(".py"):
            raise EnvError(f"Name a {role} by its file and its function, as in my_file.py:name, not {text!r}.")
        for name in names.split(","):
            if name in found:
                raise EnvError(f"Two {role}s are called {name}: each needs a name of its own.")
            found[name] = find(f"{place}:{name}")[0]
    return found


def outcome_of(call: Callable[[], Any]) -> Any:
    try:
        return asyncio.run(result) if inspect.iscoroutine(result := call()) else result
    except (Exception, SystemExit) as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        return Failure(f"{type(error).__name__}: {error}", f"{last.filename}:{last.lineno}")


def call_all(calls: Sequence[Callable[[], Any]], concurrency: int, seconds: float) -> list[Any]:
    """Each one's result or `Failure`. Its time counts from its own start. With no concurrency, there is no limit."""
    if not concurrency:
        return [outcome_of(call) for call in calls]
    results: list[Any] = [Failure(f"It gave no answer within {seconds:g} s.")] * len(calls)
    waiting, finished = deque(range(len(calls))), queue.SimpleQueue[tuple[int, Any]]()
    running: dict[int, tuple[threading.Thread, float]] = {}

    def work(index: int) -> None:
        try:  # noqa: SIM105 (it may also be raised while a context manager is left)
            finished.put((index, outcome_of(calls[index])))
        except OutOfTime:
            pass

    while waiting or running:
        while waiting and len(running) < concurrency:
            # A pool's threads would be waited for at exit, however long they hang.
            (thread := threading.Thread(target=work, args=(index := waiting.popleft(),), daemon=True)).start()
            running[index] = thread, time.monotonic() + seconds
        oldest, (thread, due) = next(iter(running.items()))
        try:
            index, result = finished.get(timeout=max(due - time.monotonic(), 0))
        except queue.Empty:
            del running[oldest]
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(OutOfTime))
        else:
            if running.pop(index, None):
                results[index] = result
    return results
