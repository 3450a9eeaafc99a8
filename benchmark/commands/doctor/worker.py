"""The process of one check. It talks to the command through files in its own folder, and is told to go on by a line."""

import faulthandler
import importlib
import json
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

REQUEST, ALIVE, READY, RESULT = "request.json", "alive", "ready", "result.json"


class Failed(Exception):
    """The check ran, and found a fault."""


class Skipped(Exception):
    """The check cannot be made here."""


class Job:
    def __init__(self, folder: Path, device: str) -> None:
        self.folder, self.device = folder, device

    def show_life(self) -> None:
        (self.folder / ALIVE).touch()

    def wait_until_alone(self) -> None:
        (self.folder / READY).touch()
        if not sys.stdin.readline():
            raise SystemExit("The command has gone.")


def serve(folder: Path) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2, chain=True)  # a hung check prints where it is, and ends
    request = json.loads((folder / REQUEST).read_text())
    module, _, function = request["worker"].partition(":")
    result: dict[str, Any]
    try:
        work = getattr(importlib.import_module(module, __package__), function)
        result = {"status": "passed", **work(Job(folder, request["device"]), **request["arguments"])}
    except Skipped as skipped:
        result = {"status": "skipped", "reason": str(skipped)}
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        told = isinstance(error, Failed) or getattr(error, "is_refusal", False)
        reason = cause if told else f"{type(error).__name__}: {cause}"
        result = {"status": "failed", "reason": reason, "traceback": traceback.format_exc()}
    (folder / "partial").write_text(json.dumps(result))
    (folder / "partial").rename(folder / RESULT)


if __name__ == "__main__":
    # Run as a program, this file would have classes of its own, which the checks do not raise.
    importlib.import_module(".worker", __package__).serve(Path(sys.argv[1]))
