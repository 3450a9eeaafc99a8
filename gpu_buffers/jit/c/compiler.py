"""From C source to a loaded library, through a cache that many processes and machines may share."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
# Compilers use half of an AVX-512 register unless they are asked for all of it.
THIS_CPU = {"x86_64": ["-mprefer-vector-width=512", "-march=native"]}.get(platform.machine(), ["-mcpu=native"])
# No contraction: a * b + c rounds twice, as it does in torch. Neither of the other -f options changes a value.
FLAGS = (
    "-std=gnu11 -shared -fPIC -pthread -fopenmp-simd -ffp-contract=off -fno-math-errno -fno-trapping-math -fwrapv "
    "-fno-strict-aliasing -pipe"
).split() + THIS_CPU
# gcc vectorises the loops that ask for it at -O1, in half the time of -O2. Threading jumps would split every clamp.
KERNEL_FLAGS = {"gcc": ["-O1", "-fno-thread-jumps"], "clang": ["-O2"]}
RUNTIME_FLAGS = {
    "gcc": ["-O2", "-ffp-contract=fast", "--param=avoid-fma-max-bits=0"],
    "clang": ["-O2", "-ffp-contract=fast"],
}
SECONDS = 600


class CompilerError(Exception):
    """The message is a sentence without its end."""


class Compiler:
    """The C compiler that `CC` names, or `cc`. It starts at once on the runtime, in the background.

    At its first failure it tells `on_failure` why, and from then on builds nothing.
    """

    def __init__(self, on_failure: Callable[[str], None]) -> None:
        self.command = compiler_command()
        self.on_failure, self.failed = on_failure, False
        self.cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.runtime = ThreadPoolExecutor(1).submit(self.load, (HERE / "runtime.c").read_text(), RUNTIME_FLAGS)

    def build(self, sources: Sequence[str]) -> list[ctypes.CDLL] | None:
        """The runtime, then a library for each source, compiled side by side."""
        if self.failed:
            return None
        try:
            with ThreadPoolExecutor(self.cores) as pool:
                libraries = list(pool.map(functools.partial(self.load, flags=KERNEL_FLAGS), sources))
            return [self.runtime.result(), *libraries]
        except CompilerError as error:
            self.failed = True
            self.on_failure(str(error))
            return None

    def load(self, source: str, flags: dict[str, list[str]]) -> ctypes.CDLL:
        command = [*self.command, *FLAGS, *flags["clang" if b"__clang__" in macros(self.command) else "gcc"]]
        key = repr((source, command, macros(self.command), platform.libc_ver(), platform.system()))
        folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gatherrl", "kernels")
        path = folder.absolute() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
        try:
            if not is_whole(path):
                folder.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(dir=folder, prefix="partial-") as scratch:
                    built = Path(scratch, path.name)
                    call([*command, "-x", "c", "-", "-o", str(built), "-lm"], source)
                    if not built.exists():
                        raise CompilerError(f"The C compiler {command[0]} wrote no library")
                    built.with_suffix(".sha256").write_bytes(hashlib.sha256(built.read_bytes()).digest())
                    built.replace(path)
                    built.with_suffix(".sha256").replace(path.with_suffix(".sha256"))
            return ctypes.CDLL(str(path))
        except OSError as error:
            reason = error.strerror or error
            raise CompilerError(f"Cannot use the cache {folder} ({reason}; XDG_CACHE_HOME moves it)") from None


def compiler_command() -> tuple[str, ...]:
    return tuple(shlex.split(os.environ.get("CC") or "cc"))


def multiplies_pairs() -> bool:
    """Whether the runtime has the instruction that multiplies two bfloat16 in the time of one float32."""
    with contextlib.suppress(CompilerError):
        return b"__AVX512BF16__" in macros(compiler_command())
    return False


def is_whole(path: Path) -> bool:
    """Loading a library that a crash cut short would kill the process."""
    digest = path.with_suffix(".sha256")
    return path.exists() and digest.exists() and hashlib.sha256(path.read_bytes()).digest() == digest.read_bytes()


@functools.cache
def macros(command: tuple[str, ...]) -> bytes:
    """What the compiler defines here, which names its version and every feature of this CPU that it may use."""
    return call([*command, FLAGS[-1], "-dM", "-E", "-x", "c", "-"], "")


def call(command: Sequence[str], source: str, tries: int = 2) -> bytes:
    """In a session of its own, out of Ctrl-C's way. A scheduler may still kill it, so it gets a second try."""
    try:
        done = subprocess.run(
            command, input=source.encode(), capture_output=True, start_new_session=True, timeout=SECONDS, check=False
        )
    except OSError:
        raise CompilerError(f"Found no C compiler ({command[0]}; CC names another)") from None
    except subprocess.TimeoutExpired:
        raise CompilerError(f"The C compiler {command[0]} did not finish in {SECONDS} s") from None
    if done.returncode and tries > 1:
        return call(command, source, tries - 1)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        reason = next(
            (line for line in lines if re.search("error|space|quota", line)),
            lines[0] if lines else f"status {done.returncode}",
        )
        raise CompilerError(f"The C compiler {command[0]} failed ({reason.strip()})")
    return done.stdout
