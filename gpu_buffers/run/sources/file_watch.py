"""See which of the user's files a run reads, in this process and in its workers, through Python's audit events.

The hook is there from the first import, since a module may read its data as it is imported. Workers are forks of a
process that has imported this, and report through a file that an environment variable names.
"""

import contextlib
import functools
import hashlib
import importlib.util
import itertools
import json
import os
import secrets
import stat
import sys
import sysconfig
import tempfile
import threading
import time
import weakref
from collections import defaultdict
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

JOURNAL = "GATHERRL_OPENED_FILES"
PACKAGES = ("gpu_envs", "gpu_buffers", "gpu_algos", "gpu_benchmark")
LOADER = "gpu_envs.sources"  # it runs scripts and parts as well as simulators
SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/run", "/lib", "/usr/lib", "/usr/share", "/System", "/Library")
DISKS = ("/dev/shm/", "/run/media/")
READERS_OF_SOURCE = ("importlib", "_frozen_importlib", "_frozen_importlib_external", "linecache", "zipimport")
EVENTS = frozenset(("open", "exec", "os.listdir", "os.scandir", "os.rename", "ctypes.dlopen"))
BUILDING = {"__init__", "factory_of", "make_from", "make_text", "open_in_worker"}
MOST_FILES = 100_000
MOST_VERSIONS = 2
"""A file that changes more often is a channel from another program, and no data."""
LARGE_BYTES = 2**26


class Access(NamedTuple):
    path: str
    verb: str
    """read, import, write or list."""
    owner: str
    """simulator or script."""
    at_start: bool
    """During an import or a constructor, where no episode has a say in which file it is."""
    digest: str | None = None


class Watch:
    """Collects every `Access` until it is closed, or another is made."""

    def __init__(self) -> None:
        global _watch
        self.accesses: list[Access] = []
        self.pid, self.began, self.read_bytes = os.getpid(), time.time(), 0
        self.journal = Path(tempfile.gettempdir(), f"gatherrl-{secrets.token_hex(12)}.jsonl")
        self.remove_journal = weakref.finalize(self, self.journal.unlink, missing_ok=True)
        _seen.clear()
        _watch, os.environ[JOURNAL] = self, str(self.journal)

    def take(self) -> list[Access]:
        """Those since the last call."""
        taken = [self.accesses.pop(0) for _ in range(len(self.accesses))]
        with contextlib.suppress(FileNotFoundError), self.journal.open("rb") as file:
            file.seek(self.read_bytes)
            lines = file.read().split(b"\n")[:-1]
            self.read_bytes += sum(len(line) + 1 for line in lines)
            taken += [Access(*json.loads(line)) for line in lines]
        return taken

    def close(self) -> None:
        global _watch
        if _watch is self:
            _watch = None
            os.environ.pop(JOURNAL, None)
        self.remove_journal()


_watch: Watch | None = None
_seen: dict[tuple[str, str], list[Any]] = {}
_inside = threading.local()
at_import: dict[str, dict[Access, None]] = defaultdict(dict)
"""What the top level of each of the user's files did, which it will not do again for a later run."""


def digest_of(path: str | Path) -> str | None:
    """None unless it is a plain file that can be read."""
    try:
        found = os.stat(path)
        return hash_of(os.path.abspath(path), version_of(found)) if stat.S_ISREG(found.st_mode) else None
    except (OSError, ValueError):
        return None


def version_of(found: os.stat_result) -> tuple[int, ...]:
    # The clock of a file system is too coarse to tell two writes apart that have only just happened.
    fresh = time.monotonic_ns() if 0 <= time.time() - found.st_ctime < 0.02 else 0
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns, fresh


@functools.lru_cache(MOST_FILES)
def hash_of(path: str, version: tuple[int, ...]) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.cache
def installed_folders() -> tuple[str, ...]:
    specs = filter(None, map(importlib.util.find_spec, PACKAGES))
    ours = [place for spec in specs for place in spec.submodule_search_locations or ()]
    places = [*SYSTEM, *ours, sysconfig.get_path("stdlib"), sysconfig.get_path("scripts")]
    return tuple({os.path.join(form(place), "") for place in places for form in (os.path.abspath, os.path.realpath)})


@functools.lru_cache(4096)
def is_installed(path: str) -> bool:
    in_packages = not {"site-packages", "dist-packages", "__pycache__"}.isdisjoint(path.split(os.sep))
    return in_packages or (path.startswith(("<", *installed_folders())) and not path.startswith(DISKS))


def on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event in EVENTS and not getattr(_inside, "hook", False):
        _inside.hook = True
        try:
            notice(event, arguments, sys._getframe(1))
        except Exception:  # it would be raised by the caller's own `open`
            pass
        finally:
            _inside.hook = False


def notice(event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
    given, verb = arguments[event == "os.rename"], "read"
    if event == "exec":
        given, verb = given.co_filename, "import"
    elif event == "os.rename" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_CREAT)):
        verb = "write"
    elif event in ("os.listdir", "os.scandir"):
        given, verb = given or ".", "list"
    if not isinstance(given, str | bytes | os.PathLike) or (name := os.fsdecode(given)).startswith("<"):
        return
    if is_installed(path := os.path.abspath(name)):
        return
    watch = _watch if _watch and _watch.pid == os.getpid() else None
    journal = None if watch else os.environ.get(JOURNAL)
    versions = _seen.get((path, verb), [])
    if (watch or journal) and (len(versions) > MOST_VERSIONS or len(_seen) > MOST_FILES or (path, "write") in _seen):
        return
    version = version_of(os.stat(path)) if verb in ("read", "import") else None
    if (watch or journal) and version in versions:
        return
    if not (caller := caller_of(frame, verb)):
        return
    owner, at_start, module = caller
    access = Access(path, verb, "simulator" if journal else owner, at_start)
    if module and len(at_import[module]) < MOST_FILES:
        at_import[module][access] = None
    if watch or journal:
        _seen[path, verb] = [*versions, version]
        if version and (watch or version[1] < LARGE_BYTES):  # the learner reads a large one, once for all its workers
            access = access._replace(digest=digest_of(path))
        if watch:
            watch.accesses.append(access)
        elif journal:
            with open(journal, "ab", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(json.dumps(access).encode() + b"\n")


def caller_of(innermost: FrameType, verb: str) -> tuple[str, bool, str | None] | None:
    """The owner, whether it is at the start, and the user's file whose top level is running. None if it is we."""
    frames: list[tuple[str, str, str]] = []
    frame: FrameType | None = innermost
    while frame:
        module = str(frame.f_globals.get("__name__"))
        package = module if module == LOADER else module.partition(".")[0]
        frames.append((package, frame.f_code.co_name, frame.f_code.co_filename))
        frame = frame.f_back
    for package, _, file in frames:
        if package in READERS_OF_SOURCE and verb != "import":
            return None
        if package in ("gpu_envs", LOADER) or not (package in PACKAGES or is_installed(file)):
            break
        if package in PACKAGES:
            return None
    else:
        return None
    # A script's top level spans all its runs, whose simulators are no part of it.
    inner = itertools.takewhile(lambda each: each[0] != "gpu_envs" or not _watch, frames)
    modules = (os.path.abspath(file) for _, name, file in inner if name == "<module>" and not is_installed(file))
    packages, names = {package for package, *_ in frames}, {name for _, name, _ in frames}
    in_simulator = "gpu_envs" in packages or threading.current_thread() is not threading.main_thread()
    at_start = not names & {"reset", "step"} and bool(names & BUILDING or "gpu_envs" not in packages)
    return "simulator" if in_simulator else "script", at_start, next(modules, None)


sys.addaudithook(on_event)
