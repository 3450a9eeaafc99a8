"""A closure that is recorded, checked and then replayed, until it gives a reason not to be."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from .check import Changes, check
from .compiler import Compiler
from .guards import Guards, source_file
from .heap import returning_large_blocks
from .program import Program
from .recorder import Recorder
from .trace import Problem, Trace

T = TypeVar("T")
# Calls 1 and 2 are recorded, and then each that is this many times as late as the last.
INTERVAL_GROWTH = 16
MOST_HARMLESS_CHANGES = 3


class RecordedClosure(Generic[T]):
    """Calling it is `calls` calls of `function`. They run as C, given a `compiler` that works, and else through torch.

    Python runs only in the calls that are recorded. Even their results are the program's, so that it makes no
    difference which calls those are. At the first problem `give_up` is told, and unless it raises, the function is
    called as it is from then on. With `needs_host_call`, that happens in silence to one that calls nothing `on_host`.
    The first two recordings, which compile, are made in the context `starting()`.
    """

    def __init__(
        self,
        function: Callable[[], T],
        calls: int,
        compiler: Compiler | None,
        give_up: Callable[[Problem], None],
        needs_host_call: bool = False,
        starting: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        self.function, self.calls, self.compiler, self.starting = function, calls, compiler, starting
        self.give_up, self.needs_host_call = give_up, needs_host_call
        self.eager = False
        self.program: Program | None = None
        self.fingerprints: list[str] = []
        self.made = self.last_recorded = self.next_recording = self.recordings = self.harmless_changes = 0
        self.may_differ = False

    def __call__(self) -> T:
        left = self.calls
        while left:
            if self.eager:
                count, outputs = 1, self.function()
            elif (changed := self.program and self.guards.changed()) or self.made >= self.next_recording:
                with self.starting() if self.recordings < 2 else contextlib.nullcontext(), returning_large_blocks():
                    count, outputs = 1, self.record(changed or None)
            else:
                assert self.program
                count = min(left, self.next_recording - self.made)
                outputs = self.program.run(count)
            self.made, left = self.made + count, left - count
        return outputs

    def record(self, changed: str | None) -> T:
        if changed or not self.program:
            code = getattr(inspect.unwrap(self.function), "__code__", None)
            known = self.program.trace if self.program else Trace(codes={code: {}} if code else {})
            self.guards = Guards(self.function, known)
        if self.program:
            self.program.trim()
        earlier, changes = self.guards, Changes()
        recorder = Recorder(source_file(self.function), changes)
        outputs, trace = recorder.record(self.function), recorder.trace
        problem = trace.problem
        if silent := self.needs_host_call and not trace.answers:
            problem = Problem("calls nothing on the host")
        if not problem:
            self.guards = Guards(self.function, trace)
            problem = self.guards.problem or self.staleness(trace, earlier, changed)
        if not problem and (not self.program or trace.left_tensors or self.may_differ):
            self.program = Program(trace, self.compiler)
        # Comparing takes copies of all that changes, so a large program that has passed twice is taken on trust.
        trusted = self.program and self.program.is_large and self.recordings >= 2 and not trace.answers
        if self.program and not (problem or trusted):
            outputs, problem = check(self.program, trace, changes, outputs)
        # A first call may set up what later ones use, so the two after it must then agree.
        self.recordings, self.last_recorded = self.recordings + 1, self.made
        unsettled = self.recordings == 1 or self.may_differ
        self.may_differ = self.recordings == 1 and trace.left_tensors
        self.next_recording = self.made + 1 if unsettled else max(self.next_recording, INTERVAL_GROWTH * self.made)
        if problem:
            self.eager, self.program = True, None
            if not silent:
                self.give_up(problem)
        if not (trace.stood_in or (trusted and self.program)):
            return outputs
        changes.write(changes.before())
        del outputs, changes, recorder
        if self.program:
            self.program.trim()
            return self.program.run()
        earlier.put_back()
        return self.function()

    def staleness(self, trace: Trace, earlier: Guards, changed: str | None) -> Problem | None:
        """Compare a recording with the one before."""
        old, self.fingerprints = self.fingerprints, trace.fingerprints()
        if not old:
            return None
        if not self.may_differ and (own := earlier.changed(ignore="a parameter's grad")):
            return Problem(f"changes {own} in Python: keep it in a tensor, updated in place", earlier.line_of(own))
        self.harmless_changes += changed is not None
        differs = old != self.fingerprints and not self.may_differ
        if changed and (differs or self.harmless_changes > MOST_HARMLESS_CHANGES):
            cause = f"reads {changed}, which changes in Python: keep it in a tensor, updated in place"
            return Problem(cause, earlier.line_of(changed))
        if not differs:
            return None
        first = next(index for index, pair in enumerate(zip(old, self.fingerprints, strict=False)) if len({*pair}) > 1)
        cause = "does other work than when it was last recorded, so something that it reads changes in Python"
        if replays := self.made - self.last_recorded - 1:
            cause += f" (up to {replays:,} calls since then may have used the old value)"
        return Problem(cause, trace.operations[first].line if first < len(trace.operations) else ())
