"""What this account has run, written or said that it trusts: an empty file for each, named by a hash."""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_unwritten: set[Path] = set()


def fingerprint(content: bytes) -> str:
    """Git on Windows changes the ends of lines."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()


def entry_for(content: bytes) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "gatherrl", "own", fingerprint(content))


def remember(*contents: bytes) -> None:
    for entry in map(entry_for, contents):
        try:
            entry.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            entry.touch()
        except OSError:
            _unwritten.add(entry)


def is_known(content: bytes) -> bool:
    with contextlib.suppress(OSError):
        return (entry := entry_for(content)) in _unwritten or entry.exists()
    return False


def place_of(file: str | Path) -> bytes:
    """Stands for a file that the user trains with, whatever they edit it to."""
    return b"\0place " + os.fsencode(Path(file).resolve())


def run_at(folder: Path, config: Mapping[str, Any]) -> bytes:
    """Stands for a run that is where it was trained. A population's members are where it is."""
    if "member" in config:
        return place_of(folder.resolve().parents[1]) + str(config["run_id"]).rpartition("-")[0].encode()
    return place_of(folder) + str(config["run_id"]).encode()


def task_of(config: Mapping[str, Any]) -> bytes:
    """Stands for the simulator that a run has made, and with what."""
    return b"\0task " + json.dumps([config["args"]["env_id"], config["env_kwargs"]], sort_keys=True).encode()


def code_of_model(name: object) -> bytes:
    """Stands for whatever code a pretrained model brings."""
    return f"\0model {name!r}".encode()
