"""Worker processes that call methods of their share of the simulators, and are restarted when they crash or hang."""

import atexit
import contextlib
import multiprocessing
import os
import reprlib
import secrets
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from ...errors import EnvError, closing, require_count, require_number, warn
from ...randomness import seed_globals
from .guard import Guard

GOOD_STEPS = 1000
START_SECONDS, CLOSE_SECONDS, NOTICE_SECONDS = 120, 10, 30
LONGEST_WAIT = 2e6  # seconds; poll() takes no more


@dataclass(frozen=True)
class FailureLimits:
    step_timeout: float = 600.0  # `make_async` has a shorter one of its own
    max_failures: int = 5

    def __post_init__(self) -> None:
        require_number("step_timeout", self.step_timeout, low=1e-3)
        require_count("max_failures", self.max_failures)


class Failure(NamedTuple):
    message: str
    is_refusal: bool = False
    """Whether it is one that no restart mends."""


class Answers(NamedTuple):
    """The reply to `each`. An error in it is the caller's, so the worker lives on."""

    values: list[Any]
    failure: Failure | None = None


def become_worker() -> None:
    if hasattr(os, "setsid"):
        os.setsid()  # so that a guard can end it together with whatever it starts
    # A scheduler signals the whole job, and the learner needs its workers until it has saved a checkpoint.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    torch.set_num_threads(1)
    seed_globals(secrets.randbits(32))  # forks would all start with one state


def serve(
    pipe: Connection,
    open_share: Callable[[], Any],
    variables: Mapping[str, str],
    assigned: Mapping[str, Any] | None = None,
    filter_output: Callable[[], None] | None = None,
) -> None:
    """The share has a `description`, which is the first reply, `reset(seeds, ...)`, `step(...)` and `close()`."""
    become_worker()
    if filter_output:
        filter_output()
    os.environ.clear()  # these are the fork server's, from whenever it began
    os.environ.update(variables)
    try:
        with closing(open_share()) as share:
            for name, value in (assigned or {}).items():
                share.each("set", name, value)
            pipe.send(share.description)
            while True:
                try:
                    method, *arguments = pipe.recv()
                except (EOFError, ConnectionError):  # the learner has closed, or died
                    return
                if method == "reset" and arguments[0]:
                    seed_globals(arguments[0][0] ^ 2**31)  # a stream that no simulator was given
                pipe.send(answer(share, *arguments) if method == "each" else getattr(share, method)(*arguments))
    except (Exception, SystemExit) as error:
        with contextlib.suppress(OSError):
            pipe.send(failure_from(error))


def answer(share: Any, *arguments: Any) -> Answers:
    try:
        return Answers(share.each(*arguments))
    except Exception as error:
        return Answers([], failure_from(error))


def values_of(replies: Sequence[Any]) -> list[list[Any]]:
    """From each worker's reply to `each`."""
    for reply in replies:
        if failure := reply if isinstance(reply, Failure) else reply.failure:
            raise EnvError(failure.message)
    return [reply.values for reply in replies]


def failure_from(error: BaseException) -> Failure:
    if isinstance(error, SystemExit):
        call = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")][-1]
        place = f"in {call.name}(), at {call.filename}:{call.lineno}"
        remedy = "It must end an episode with terminated or truncated, and report a failure with an exception."
        return Failure(f"The simulator called sys.exit({error.code!r}) {place}. {remedy}", is_refusal=True)
    if isinstance(error, EnvError):
        return Failure(str(error), is_refusal=True)
    return Failure("".join(traceback.format_exception(error)).strip())


class Worker:
    """It owes one reply for its start and one for each order. A `Failure` takes the place of all that it still owes."""

    def __init__(self, rows: range, open_share: Callable[[range], Any], limits: FailureLimits) -> None:
        self.rows, self.open_share, self.limits = rows, partial(open_share, rows), limits
        self.name = f"The worker of environment {reprlib.repr(list(rows))[1:-1]}"
        self.failures = self.good_steps = 0
        self.reported_silence = False
        self.assigned: dict[str, Any] = {}
        """The attributes that its next process must be given too."""
        self.start()

    def start(self) -> None:
        # Forks of a fresh process that has imported torch start at once, share its memory, and inherit no threads.
        context: Any = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
        if os.name == "posix":
            context.set_forkserver_preload(["gpu_algos.startup", "gpu_envs", "gpu_buffers.run"])
        self.pipe, theirs = context.Pipe()
        filter_output = sys.stderr.for_worker() if hasattr(sys.stderr, "for_worker") else None  # a run's hides secrets
        given = theirs, self.open_share, dict(os.environ), self.assigned, filter_output
        self.process = context.Process(target=serve, args=given)
        self.process.start()
        theirs.close()
        self.guard, self.owed = Guard(self.process.pid), 1
        self._poller = select.poll() if hasattr(select, "poll") else None
        if self._poller:  # the pipe's own poll() builds a selector at every call, which would slow every step
            self._poller.register(self.pipe, select.POLLIN)
        self.allow(max(START_SECONDS, self.limits.step_timeout))

    def allow(self, seconds: float) -> None:
        """Its next reply is `due` that long from now. At `check_at` it is late, or its silence is worth a notice."""
        self.due = (now := time.monotonic()) + seconds
        self.check_at = self.due if self.reported_silence else min(self.due, now + NOTICE_SECONDS)

    def report_silence(self) -> None:
        """Only once, since some simulators are always that slow."""
        if (left := self.due - time.monotonic()) > 0:
            message = "%s has been silent for %g s. If it has hung, step_timeout ends it in %.0f s."
            warn(message, self.name, NOTICE_SECONDS, left)
            self.reported_silence, self.check_at = True, self.due

    def answers_by(self, moment: float) -> bool:
        seconds = min(max(moment - time.monotonic(), 0), LONGEST_WAIT)
        return bool(self._poller.poll(1000 * seconds) if self._poller else self.pipe.poll(seconds))

    def stop(self, due: float) -> None:
        self.pipe.close()
        self.process.join(max(due - time.monotonic(), 0))
        self.guard.fire()
        self.process.kill()
        self.process.join()

    def order(self, *method_and_arguments: Any) -> None:
        if self.pipe.closed:
            raise EnvError("The environment's workers have ended, as it was closed or has failed: make a new one.")
        if not self.owed:
            self.allow(self.limits.step_timeout)
        self.owed += 1
        with contextlib.suppress(OSError):  # its missing reply reports it
            self.pipe.send(method_and_arguments)

    def reply(self, has_come: bool = False) -> Any:
        """Waits until it is due. One that came while nobody was looking is no hang."""
        try:
            if not (has_come or self.answers_by(self.check_at)):
                self.report_silence()
                if not self.answers_by(self.due):
                    return Failure(f"It gave no answer in time: step_timeout allows it {self.limits.step_timeout:g} s.")
            reply = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(CLOSE_SECONDS)
            return Failure(f"It died with exit code {self.process.exitcode}.")
        self.owed, self.good_steps = self.owed - 1, self.good_steps + 1
        self.allow(self.limits.step_timeout)
        return reply

    def restart(self, failure: Failure, consequence: str) -> None:
        self.stop(due=0)
        self.failures, self.good_steps = 1 + self.failures * (self.good_steps < GOOD_STEPS), 0
        name, cause = self.name, failure.message
        if self.failures >= self.limits.max_failures:
            debug = "To debug the simulator, run it in this process with worker_processes=0."
            raise EnvError(f"{name} failed {self.failures} times, the last like this:\n{cause}\n{debug}")
        warn("%s is restarted, and %s. %s", name, consequence, cause.splitlines()[-1])
        self.start()


class Supervisor:
    """Starts a worker for each share of the rows, and ends them all."""

    def __init__(
        self, env_id: str, open_share: Callable[[range], Any], shares: Sequence[range], limits: FailureLimits
    ) -> None:
        self.workers: list[Worker] = []
        self.descriptions = []
        atexit.register(self.close)
        try:
            self.workers.extend(Worker(rows, open_share, limits) for rows in shares)
            for worker in self.workers:
                if isinstance(reply := worker.reply(), Failure):
                    raise EnvError(f"{env_id} did not start in a worker. {reply.message}")
                self.descriptions.append(reply)
        except BaseException:
            self.close()
            raise

    def note(self, verb: str, name: str, *given: Any) -> None:
        """After `each` has succeeded."""
        for worker in self.workers if verb == "set" else ():
            worker.assigned[name] = given[0]

    def close(self) -> None:
        atexit.unregister(self.close)
        for worker in self.workers:
            worker.pipe.close()  # so that they all wind down at once
        due = time.monotonic() + CLOSE_SECONDS
        for worker in self.workers:
            worker.stop(due)
