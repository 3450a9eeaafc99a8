"""A closure that is recorded, checked and then replayed, until it gives a reason not to be."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from .c.compiler import Compiler
from .check import Changes, check
from .cuda import CudaProgram
from .heap import returning_large_blocks
from .inductor import CompiledClosure
from .program import Program, Replayer
from .python.guards import Guards
from .python.values import Place
from .recorder import Recorder, are_tensors, is_recording
from .trace import Problem, Trace

T = TypeVar("T")
# A first call may set up what later ones use, and the second may still find it half done, as gradients that add up.
MOST_RECORDINGS = 3
MOST_HARMLESS_CHANGES = 3
IN_PLACE = "keep it in a tensor, updated in place"


class RecordedClosure(Generic[T]):
    """Calling it is `calls` calls of `function`, made without its Python for as long as the guards hold.

    On a CPU they run as C, given a `compiler` that works, and else through torch. On CUDA they are graphs. With
    `inductor`, torch.compile makes their kernels where it can. Even a recorded call's results are the replay's, so that
    it makes no difference which calls are recorded.

    If the function cannot be replayed, `give_up` is told why. Unless that raises, the function is called as it is from
    then on. With `needs_host_call`, that happens in silence to one that calls nothing `on_host`. If the fault lies in a
    part of it, such as a simulator's step, `separate` is told instead, and only that part is called as it is.
    `stand_ins` starts out that way. `slower` is told of lesser setbacks. First calls are made inside `starting()`.
    """

    def __init__(
        self,
        function: Callable[[], T],
        calls: int,
        compiler: Compiler | None,
        give_up: Callable[[Problem], None],
        needs_host_call: bool = False,
        starting: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
        *,
        inductor: bool = False,
        separate: Callable[[Problem], None] = lambda problem: None,
        slower: Callable[[Problem], None] = lambda problem: None,
        stand_ins: Sequence[Any] = (),
    ) -> None:
        self.function, self.calls, self.compiler, self.inductor = function, calls, compiler, inductor
        self.give_up, self.separate, self.slower = give_up, separate, slower
        self.needs_host_call, self.starting, self.stand_ins = needs_host_call, starting, stand_ins
        self.eager = False
        self.program: Replayer | None = None
        self.guards: Guards | None = None
        """Those of a recorded call that changed nothing in Python. Without them the next call is recorded."""
        self.fingerprints: list[str] = []
        self.recordings = self.unsettled = self.harmless_changes = 0

    def __call__(self) -> T:
        left = self.calls
        while left:
            changed = None
            if self.eager or is_recording():  # the closure around this one then records its work too
                outputs = self.function()
            elif self.guards and not (changed := self.guards.changed()):
                assert self.program
                outputs = self.program.run(left)
                self.guards.hand_out_gradients()
                return outputs
            else:
                with contextlib.nullcontext() if changed else self.starting(), returning_large_blocks():
                    outputs = self.record(changed)
            left -= 1
        return outputs

    def record(self, changed: Place | None) -> T:
        self.guards = None
        if self.program:
            self.program.trim()
        recorder = Recorder(self.function, changes := Changes(), self.stand_ins)
        outputs, trace, guards = recorder.record(), recorder.trace, recorder.guards
        self.recordings += 1
        fingerprints = [] if trace.problem else trace.fingerprints()
        same = bool(fingerprints) and fingerprints == self.fingerprints
        doubt = trace.problem or own_change(trace, guards)
        problem = self.judge(recorder, doubt, changed, same)
        checked = False
        if problem or not (same and not trace.survivors()):
            self.program, self.fingerprints = None, []
            if not (problem or trace.problem) and (not doubt or (self.recordings == 1 and not self.inductor)):
                outputs, problem = self.build(trace, changes, outputs)
                self.fingerprints, checked = fingerprints, True
        if problem:
            self.retreat(problem, recorder)
        elif not doubt:
            self.guards, self.unsettled = guards, 0
        if trace.stood_in or (self.program and not (checked or trace.answers)):
            changes.write(changes.before())
            del outputs, changes, recorder
            if not self.program:
                guards.put_back()
                return self.function()
            self.program.trim()
            outputs = self.program.run()
        if self.guards:
            self.guards.hand_out_gradients()
        return outputs

    def judge(self, recorder: Recorder, doubt: Problem | None, changed: Place | None, same: bool) -> Problem | None:
        """The problem that is final. A `doubt` only keeps this recording from being replayed."""
        if self.needs_host_call and not recorder.called_host:
            return Problem("calls nothing on the host", in_part=True)
        self.unsettled += doubt is not None
        self.harmless_changes += changed is not None
        if changed and (not same or self.harmless_changes > MOST_HARMLESS_CHANGES):
            return changed.problem(f"reads {{}}, which changes in Python: {IN_PLACE}")
        is_final = (recorder.trace.problem and not recorder.may_pass) or self.unsettled >= MOST_RECORDINGS
        return doubt if is_final else None

    def build(self, trace: Trace, changes: Changes, outputs: T) -> tuple[T, Problem | None]:
        """Take the first program that agrees with the recorded call."""
        problem = None
        for program in self.candidates(trace):
            if problem:
                self.slower(problem._replace(cause=f"runs without torch.compile, since compiled it {problem.cause}"))
            outputs, problem = check(program, trace, changes, outputs)
            if not problem:
                self.program = program
                break
        return outputs, problem

    def candidates(self, trace: Trace) -> Iterator[Replayer]:
        on_cuda = trace.device.type == "cuda"
        program = CudaProgram(trace, self.slower) if on_cuda else None
        if self.inductor and not (trace.answers or trace.survivors()) and (not program or program.is_one_graph):
            yield CompiledClosure(self.function, trace)
        yield program or Program(trace, self.compiler)

    def retreat(self, problem: Problem, recorder: Recorder) -> None:
        self.program, self.fingerprints, self.unsettled, self.harmless_changes = None, [], 0, 0
        silent, results = self.needs_host_call and not recorder.called_host, recorder.part_results
        if problem.in_part and results and are_tensors(results) and not self.stand_ins:
            self.stand_ins, tell = results, self.separate
        else:
            self.eager, tell = True, self.give_up
        if not silent:
            tell(problem)


def own_change(trace: Trace, guards: Guards) -> Problem | None:
    """What the recorded call did besides its operations, which a replay would leave undone."""
    if place := guards.changed():
        return place.problem(f"changes {{}} in Python: {IN_PLACE}")
    if kept := trace.survivors() - {gradient.untyped_storage().data_ptr() for _, gradient in guards.gradients}:
        made = (op for op in trace.operations for view in op.views() if view.buffer.made_at() in kept)
        return Problem("makes a tensor that outlives the call: copy it into a lasting one", next(made).line)
    return None
