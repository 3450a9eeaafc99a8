"""A small process that acts for a run whose native code hangs while it holds Python's lock, as pybind11's does.

No handler or thread of that run can then say a word, but the numbers of its signals still arrive on this process's
standard input, a socket. They are passed back to it, and a 0 among them says that it is alive.
"""

import contextlib
import math
import os
import select
import signal
import sys
import time

NOTICE = "Native code, perhaps the simulator's, has blocked the run for {:g} s. If it has hung, send SIGTERM twice.\n"
KILLED = "A second SIGTERM, and native code blocks the run: killing it. Its last checkpoint, if it has one, is kept.\n"


def watch(run: int, notice_seconds: float, duplicate_seconds: float, grace_seconds: float) -> None:
    first, insisted, notified = math.inf, False, False
    silence = 0.0  # counted rather than read from a clock, which would go on while the job is suspended
    while os.getppid() == run:
        if not select.select([0], [], [], tick := grace_seconds / 4)[0]:
            silence += tick
        elif not (received := os.read(0, 1)):
            return
        elif not received[0]:
            silence = 0.0
        else:
            os.write(0, received)
            if received[0] == signal.SIGTERM and time.monotonic() > first + duplicate_seconds and not insisted:
                insisted, silence = True, 0.0
            if received[0] in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                first = min(first, time.monotonic())
        if insisted and silence >= grace_seconds:
            say(KILLED)
            os.kill(run, signal.SIGKILL)
            return
        if silence >= notice_seconds and not notified:
            say(NOTICE.format(notice_seconds))
            notified = True


def say(message: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, message.encode())


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):  # the run has ended
        watch(int(sys.argv[1]), *map(float, sys.argv[2:]))
