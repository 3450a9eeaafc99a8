"""Say so when a simulator in this process hangs, exits or fails to close.

The first two are read from the call stack, so that they cost a step nothing, whichever adapter makes the call.
"""

import contextlib
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ..messages.errors import RunError, notify

NOTICE_SECONDS, SAMPLES = 30.0, 6
# What `gpu_envs` calls besides simulators: its own code, policies, compilers, and the wait for workers.
NO_SIMULATOR = {"gpu_envs", "gpu_buffers", "gpu_benchmark", "torch", "multiprocessing", "selectors"}
EXIT_WRAPPERS = ("_sitebuiltins", "wandb.sdk.lib.exit_hooks")


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def package_of(frame: FrameType) -> str:
    return module_of(frame).partition(".")[0]


def place_of(frame: FrameType, line: int) -> str:
    return f"in {frame.f_code.co_name}(), at {frame.f_code.co_filename}:{line}"


def close_or_warn(env: Any) -> None:
    """Its work is done, so a failure must neither cost the result nor hide an earlier error."""
    try:
        env.close()
    except (Exception, SystemExit) as error:
        notify(f"The simulator's close() failed, which changes no result: {error!r}")


def refusal_of_exit(error: BaseException | None) -> RunError | None:
    """The error that a simulator's `sys.exit()` stands for. Left alone, it would pass for success."""
    if not isinstance(error, SystemExit):
        return None
    calls = [call for call in traceback.walk_tb(error.__traceback__) if module_of(call[0]) not in EXIT_WRAPPERS]
    packages = [package_of(frame) for frame, _ in calls]
    if "gpu_envs" not in packages or packages[-1] in ("gpu_buffers", "gpu_benchmark"):
        return None
    remedy = "It must end an episode with terminated or truncated, and report a failure with an exception."
    return RunError(f"The simulator called sys.exit({error.code!r}) {place_of(*calls[-1])}. {remedy}")


@contextlib.contextmanager
def noticing_hangs() -> Iterator[None]:
    """One notice, if a single call of a simulator by this thread lasts `NOTICE_SECONDS`. Some are always that slow."""
    over, caller = threading.Event(), threading.get_ident()

    def watch() -> None:
        samples = 0
        while not over.wait(NOTICE_SECONDS / SAMPLES):
            place = lasting_call(caller)
            if (samples := samples + 1 if place else 0) == SAMPLES:
                notify(
                    f"The simulator has spent over {NOTICE_SECONDS:g} s in one call, {place}. If it has hung, send "
                    "SIGTERM twice. With --env-kwargs worker_processes=1 step_timeout=SECONDS, a Gymnasium or "
                    "PettingZoo simulator that hangs is restarted."
                )
                return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def lasting_call(thread: int) -> str | None:
    """Where the thread's call of a simulator stands, if the last sample found that same call."""
    frame, callee = sys._current_frames().get(thread), None
    while frame and package_of(frame) != "gpu_envs":
        frame, callee = frame.f_back, frame
    if not frame or ".workers." in module_of(frame) or (callee and package_of(callee) in NO_SIMULATOR):
        return None
    call = callee or frame  # a native simulator has no frame
    # A frame's address is reused, and holding it would keep its tensors alive, which changes a recording. So it is
    # marked by a flag that only a debugger reads, and only while it has none.
    seen, call.f_trace_lines = not call.f_trace_lines, call.f_trace is not None
    return place_of(call, call.f_lineno) if seen else None
