"""The numbers of this process's signals, for a thread that need not wait for the main one."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

SENTINEL = Path(__file__).with_name("sentinel.py")

_earlier_wakeup_files: list[int] = []
if hasattr(os, "register_at_fork"):  # or the signals that a simulator sends to its own forks would count as ours
    os.register_at_fork(after_in_child=lambda: _earlier_wakeup_files and signal.set_wakeup_fd(_earlier_wakeup_files[0]))


class SignalListener:
    """Python's low-level handler writes each number to `near`. It is read at `far`, or a sentinel there returns it."""

    def __init__(self, tick: float) -> None:
        self.near, self.far = socket.socketpair()
        self.near.settimeout(tick)
        self.far.settimeout(tick)
        self.sentinel: subprocess.Popen[bytes] | None = None
        self.thread: threading.Thread | None = None

    def __enter__(self) -> Self:
        _earlier_wakeup_files.append(signal.set_wakeup_fd(self.near.fileno(), warn_on_full_buffer=False))
        return self

    def __exit__(self, *error: object) -> None:
        signal.set_wakeup_fd(_earlier_wakeup_files.pop())
        with self.near, self.far:
            self.near.shutdown(socket.SHUT_RDWR)  # a fork may hold a copy, which closing would leave open
            if self.thread:
                self.thread.join()
            if self.sentinel:
                self.sentinel.kill()
                self.sentinel.wait()

    def start_sentinel(self, *seconds: float) -> None:
        """It inherits blocked signals, so that none that is meant for the whole job ends it."""
        command = [sys.executable, "-I", "-S", str(SENTINEL), str(os.getpid()), *map(str, seconds)]
        blocked = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
        before = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
        try:
            with contextlib.suppress(OSError):  # a run can do without
                self.sentinel = subprocess.Popen(command, stdin=self.far.fileno(), stdout=subprocess.DEVNULL)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def start(self, listen: Callable[[Self], None]) -> None:
        self.thread = threading.Thread(target=listen, args=(self,), daemon=True)
        self.thread.start()

    def numbers(self) -> Iterator[int]:
        """Each signal as it comes, and 0 after a tick with none, until the listener is closed."""
        with contextlib.suppress(OSError):
            while True:
                try:
                    if not (received := (self.near if self.sentinel else self.far).recv(1)):
                        return
                    yield received[0]
                except TimeoutError:
                    if self.sentinel:
                        self.near.send(b"\0")
                    yield 0
