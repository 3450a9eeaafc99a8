"""The `gatherrl` command."""

import contextlib
import importlib
import itertools
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import get_type_hints

# Only the chosen command's module is imported: most of them need torch, which takes seconds.
COMMANDS = {
    "copy": (".scripts", "copy", "write a script, or the simulator template, into this folder, to run or edit"),
    "check": (".check.script", "check", "test that a script is safe to replay, and show what is left to torch"),
    "check-env": (".check.env", "check_env", "test an environment, alone or beside its original"),
    "eval": (".evaluate.command", "evaluate", "score policies and controllers, and draw one"),
    "cross-play": (".cross_play.command", "cross_play", "play policies against each other, and rate them"),
    "export": (".export", "export", "rebuild a run's policy.pt2, and write ONNX"),
    "sweep": (".sweep.command", "sweep", "run scripts × environments × settings × seeds, here or on Slurm"),
    "report": (".report.command", "report", "draw figures and tables from runs"),
    "ask": (".ask.command", "ask", "find the answer to a question in the manual, and look into a run"),
    "doctor": (".doctor.command", "doctor", "prove and time every script on this machine's GPU or CPU"),
    "speed": ("..speed.command", "speed", "time GatherRL beside its peers"),
}


@contextlib.contextmanager
def ctrl_c_ends_at_once() -> Iterator[None]:
    """For imports, which have nothing to clean up, and which may turn a KeyboardInterrupt into another error."""
    usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with contextlib.ExitStack() as stack:
        if usual and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_DFL))
        yield


@contextlib.contextmanager
def quiet_if_the_reader_leaves() -> Iterator[None]:
    """As `| head` does."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at its exit
        raise SystemExit(141) from None


def watching(command: str) -> contextlib.AbstractContextManager[None]:
    """A stored score says which files its simulator read."""
    if command != "eval":
        return contextlib.nullcontext()
    from .commands.evaluate.stored_scores import noting_inputs

    return noting_inputs()


def with_question_last(words: Sequence[str]) -> list[str]:
    """Any flag but `ask`'s own is part of the question."""
    own, question, rest = list[str](), list[str](), iter(words)
    for word in rest:
        if word.partition("=")[0] not in ("--run", "--model", "--help", "-h"):
            question.append(word)
        else:
            own += [word, *itertools.islice(rest, word in ("--run", "--model"))]
    return [*own, "--", " ".join(question)]


def main(argv: Sequence[str] | None = None) -> None:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    usage = "\n".join(["usage: gatherrl COMMAND [--help]", "", *(f"  {n:<10} {c[2]}" for n, c in COMMANDS.items())])
    if name in ("-h", "--help"):
        print(usage)
        return
    if name not in COMMANDS:
        raise SystemExit(f"Error: There is no command {name!r}.\n{usage}")

    module, function, _ = COMMANDS[name]
    with ctrl_c_ends_at_once():
        import tyro

        command = getattr(importlib.import_module(module, f"{__package__}.commands"), function)
        if name == "ask":  # what follows imports torch
            with quiet_if_the_reader_leaves():
                return tyro.cli(command, args=with_question_last(rest), prog="gatherrl ask")

        from gpu_buffers.run.messages.redaction import note_typed, scrubbing_output
        from gpu_buffers.run.startup.parsing import with_integers
        from gpu_buffers.run.startup.process import refusals_as_messages
        from gpu_buffers.run.startup.sizes import checking_flags
        from gpu_buffers.run.stopping.simulator_faults import noticing_hangs
    with scrubbing_output(), quiet_if_the_reader_leaves(), refusals_as_messages(), noticing_hangs(), watching(name):
        note_typed(rest)
        if name == "check" and rest and not rest[0].startswith("-"):
            rest.insert(1, "--")  # what follows the script's name is for the script
        tyro.cli(checking_flags(command), args=with_integers(rest, get_type_hints(command)), prog=f"gatherrl {name}")
