"""Messages for the person at the terminal."""

import contextlib
import math
import sys

from tqdm import tqdm

from .redaction import scrubbed


class RunError(RuntimeError):
    """A run cannot start or go on, for a reason that its message explains in full."""

    is_refusal = True  # scripts print the message without a traceback


class Diverged(RunError):
    def __init__(self, name: str, step: int, value: float = math.nan) -> None:
        super().__init__(f"Training diverged: {name} was the first to be non-finite ({value}), near step {step:,}.")


def notify(message: str) -> None:
    with contextlib.suppress(OSError):  # after a SIGHUP the terminal is gone
        tqdm.write(scrubbed(message), file=sys.stderr)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
