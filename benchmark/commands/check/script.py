"""`gatherrl check`: do this script's closures do the same when they are replayed, and what slows them?"""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from gpu_buffers.jit import MOST_RECORDINGS, Compiler, RecordedClosure
from gpu_buffers.run import RunError
from gpu_buffers.run.dry_run import Closure, DryRun, Enough
from gpu_buffers.run.execution import notify_capture_fallback, repeated, simulator_notice

from ..capture import CaptureError, MetaAsGpu, call_on_meta, identical, replayed
from ..observing import Counting, run_under
from ..scripts import find_script
from .fallbacks import describe_fallbacks

REPLAYS = 8
# Values that a driver changes once an iteration freeze too, so replays must span several iterations.
ITERATIONS_AFTER_CAPTURE = 3


def check(script: str, flags: tuple[str, ...] = (), /) -> None:
    """Test, without a GPU, that a script's closures are safe to replay, and list what is left to torch.

    Args:
        script: a file, or the name of a shipped script
        flags: the script's own flags, for the set-up to check
    """
    path = find_script(script)
    replay = probe(path, flags, "replay")
    closures = {name: closure for name, closure in replay.closures.items() if closure.program}
    names = ", ".join(closures)
    if not closures:
        raise RunError(f"{path} captures nothing with these flags, so there is nothing to check.")
    if any(not closure.program or closure.program.trace.answers for closure in replay.closures.values()):
        print("Skipped the check for CPU tensors, since a closure calls a simulator from Python.")
    else:
        probe(path, flags, "meta")
        print(f"No host reads or CPU tensors in {names}.")

    eager = probe(path, flags, "eager")
    if not (differing := differences(eager, replay)):
        print(f"Replaying {names} gives exactly the eager results.")
        compiler = Compiler(notify_capture_fallback)
        for name, closure in closures.items():
            print(describe_fallbacks(name, closure, compiler), end="")
        return
    if differences(eager, probe(path, flags, "eager")):
        raise CaptureError(f"Two eager runs of {path} from one seed differ, so replay cannot be judged: seed it all.")
    raise CaptureError(
        f"Replaying {names} gives other results than eager calls, in: {', '.join(differing)}.\n"
        "Something changes in Python between calls: a counter, a float such as a learning rate, a Python or NumPy "
        "random number, or a tensor that is rebound. Keep it in a tensor, and update that in place."
    )


def differences(a: "Probe", b: "Probe") -> list[str]:
    return [name for name in a.seen if name not in b.seen or not identical(a.seen[name], b.seen[name])]


class Probe(Counting, DryRun):
    """Stops the script once every closure is exercised. `mode` is "eager", "replay" or "meta"."""

    def __init__(self, mode: str) -> None:
        super().__init__()
        self.mode = mode
        self.closures: dict[str, RecordedClosure[Any]] = {}
        self.outputs: dict[str, Any] = {}
        self.seen: dict[str, Any] = {}
        self.iterations = self.iterations_after_capture = 0

    def begin(self) -> None:
        if self.mode == "meta":
            self.run.device = torch.device("meta")
        self.divert_values(self.note)

    def wrap(self, name: str, function: Closure, capturable: bool, calls: int) -> Closure:
        if self.mode == "replay":
            closure = replayed(function, calls, capturable, lambda problem: print(simulator_notice(name, problem)))
            return self.noting_unsaved(function, self.closures.setdefault(name, closure))
        return function if self.mode == "meta" else repeated(function, calls)

    def call_closure(self, name: str, wrapped: Closure, capturable: bool) -> Any:
        if self.mode != "meta":
            return wrapped()
        if self.calls[name] <= 2:  # meta is slow, and later calls would show nothing new
            self.outputs[name] = call_on_meta(wrapped, name)
        return self.outputs[name]

    def driving(self) -> contextlib.AbstractContextManager[Any]:
        return MetaAsGpu() if self.mode == "meta" else contextlib.nullcontext()

    def note(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items() if self.mode != "meta" else ():
            if not name.startswith("idle/"):  # times never repeat
                self.seen.setdefault(name, []).append(torch.as_tensor(value).detach().double().sum())

    def end_iteration(self) -> None:
        self.iterations += 1
        if not self.calls or (self.mode == "meta" and self.all_called(2)):
            raise Enough
        self.iterations_after_capture += self.all_called(MOST_RECORDINGS + 1)
        if self.all_called(MOST_RECORDINGS + REPLAYS + 1) and self.iterations_after_capture > ITERATIONS_AFTER_CAPTURE:
            self.seen.update(copy.deepcopy(self.state()))
            raise Enough

    def finish(self) -> None:
        raise RunError(
            f"The run ended before its closures were replayed ({dict(self.calls)}): raise --total-timesteps."
        )


def probe(path: Path, flags: Sequence[str], mode: str) -> Probe:
    found = run_under(Probe(mode), path, flags, lambda args: vars(args).update(device="cpu", execution="eager"))
    if not found.iterations:
        raise RunError(f"{path} never called run.end_iteration(), so it cannot be checked.")
    return found
