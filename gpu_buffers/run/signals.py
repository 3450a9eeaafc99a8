"""Turn signals into requests that the run serves between iterations, when its state is whole."""

import signal
import threading
from types import FrameType
from typing import Any


class Signals:
    """SIGUSR1 asks for a checkpoint. SIGTERM and Ctrl-C also ask to stop; a second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.save = False
        self.stop: int | None = None
        self._previous: dict[int, Any] = {}

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]
            self._previous = {number: signal.signal(number, self._receive) for number in numbers}

    def uninstall(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._previous = {}

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.stop is not None:
            raise KeyboardInterrupt
        self.save = True
        if number in (signal.SIGTERM, signal.SIGINT):
            self.stop = number
