"""Turn signals into requests that the run serves when its state is whole, and see that none waits for ever."""

import contextlib
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

from ..messages.errors import notify

T = TypeVar("T")
STOPS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGHUP") if hasattr(signal, name)]
SAVE = getattr(signal, "SIGUSR1", None)
GRACE_SECONDS = 2.0
# torchrun, `timeout` and schedulers send a SIGTERM both to a process and to its group.
DUPLICATE_SECONDS = 0.4

_earlier_wakeup_files: list[int] = []
if hasattr(os, "register_at_fork"):  # or the signals that a simulator sends to its own forks would count as ours
    os.register_at_fork(after_in_child=lambda: _earlier_wakeup_files and signal.set_wakeup_fd(_earlier_wakeup_files[0]))


class Interrupted(BaseException):
    """No `Exception`, so that a simulator's own handlers let it pass."""


class Signals:
    """SIGUSR1 asks for a checkpoint. SIGTERM, SIGHUP and Ctrl-C also ask to stop. A second SIGTERM or Ctrl-C insists.

    Python's handlers wait while the main thread is in native code, where a simulator may hang. So a thread listens too.
    `describe_loss` says what is left if the process ends without saving.
    """

    def __init__(self, describe_loss: Callable[[], str]) -> None:
        self.save = False
        self.stop: int | None = None
        self._describe_loss = describe_loss
        self._stop_at = self._interruptible_from = math.inf
        self._writing = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in filter(None, (*STOPS, SAVE)):
                    if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                        before: Any = signal.signal(number, self._receive)
                        stack.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
                stack.enter_context(listening(self._listen))
            yield

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """A second SIGTERM waits for the files that are written inside it."""
        self._writing = True
        try:
            yield
        finally:
            self._writing = False

    def unless_stopped(self, work: Callable[[], T]) -> T | None:
        """For work that can be given up at any point. None if it outlasts a request to stop by `GRACE_SECONDS`."""
        try:
            try:
                self._interruptible_from = time.monotonic()
                return work()
            finally:
                self._interruptible_from = math.inf
        except Interrupted:
            return None

    def _interruption_is_due(self) -> bool:
        return time.monotonic() > max(self._stop_at, self._interruptible_from) + GRACE_SECONDS

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.stop is not None:
            raise KeyboardInterrupt
        self.save = True
        if number in STOPS:
            self.stop, self._stop_at = number, min(self._stop_at, time.monotonic())
        if self._interruption_is_due():
            self._interruptible_from = time.monotonic() + 5 * GRACE_SECONDS  # it has that long to close its simulators
            raise Interrupted

    def _listen(self, numbers: Iterator[int]) -> None:
        first = second = math.inf
        notified = False
        for number in numbers:
            now = time.monotonic()
            first = min(first, now) if number in STOPS else first
            second = min(second, now) if number == signal.SIGTERM and now > first + DUPLICATE_SECONDS else second
            if number or self._writing:
                continue
            if now > second + GRACE_SECONDS:
                notify(f"A second SIGTERM: stopping without saving. {self._describe_loss()}")
                os._exit(128 + signal.SIGTERM)  # the main thread may never return. Workers' guards end them
            if SAVE and self._interruption_is_due():
                signal.pthread_kill(threading.main_thread().ident or 0, SAVE)  # so that `_receive` runs again
            if not notified and now > first + 2 * GRACE_SECONDS:
                notify("The run will save and stop once this iteration ends. A second SIGTERM stops it at once.")
                notified = True


@contextlib.contextmanager
def listening(listen: Callable[[Iterator[int]], None]) -> Iterator[None]:
    """Calls it in a thread, with each signal's number as Python's low-level handler writes it, and 0 in each pause."""
    near, far = socket.socketpair()
    near.setblocking(False)
    far.settimeout(GRACE_SECONDS / 4)

    def numbers() -> Iterator[int]:
        while True:
            try:
                if not (received := far.recv(1)):
                    return
                yield received[0]
            except TimeoutError:
                yield 0

    with near, far:
        _earlier_wakeup_files.append(signal.set_wakeup_fd(near.fileno(), warn_on_full_buffer=False))
        (thread := threading.Thread(target=listen, args=(numbers(),), daemon=True)).start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(_earlier_wakeup_files.pop())
            near.shutdown(socket.SHUT_RDWR)  # a fork may hold a copy, which closing would leave open
            thread.join()
