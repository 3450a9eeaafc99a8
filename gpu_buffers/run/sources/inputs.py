"""The user's modules and data files behind a run: what config.json records of them, and when two runs disagree."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..messages.redaction import placeholder_for
from . import trusted_code
from .file_watch import MOST_VERSIONS, Access, Watch, at_import, digest_of, is_installed

KEY = "inputs"
MOST_OUTPUTS = 100
Files = dict[str, dict[str, Any]]
"""By path, from the working folder if it is inside: `sha256`, `owner` and `at_start`, as in an `Access`.

`sha256` is None for a file that the run writes. `scenarios/*.csv` stands for the names in a folder that it lists.
"""


class Inputs:
    """Gathers them from now on. Those under `run` are its own."""

    def __init__(self, run: Path | None = None) -> None:
        self.watch, self.home = Watch(), Path.cwd()
        self.run = os.path.join(os.path.abspath(run), "") if run else None
        self.files: Files = {}
        self.versions: dict[str, list[str]] = {}
        self.listed: dict[str, Access] = {}
        self.written: set[str] = set()
        self.recorded_elsewhere: set[str] = set()
        self.followed: set[tuple[str, str]] = set()

    def follow(self, file: str | Path, owner: str, apart: bool = False) -> None:
        """Add a module, those that it has imported, and what they read then. One that is `apart` has its own hash."""
        self.recorded_elsewhere |= {os.path.abspath(file)} if apart else set()
        waiting = [os.path.abspath(file)]
        while waiting:
            if (path := waiting.pop(), owner) not in self.followed and (apart or not is_installed(path)):
                self.followed.add((path, owner))
                self._add(Access(path, "read", owner, at_start=True))
                for access in tuple(at_import.get(path, ())):
                    waiting += [access.path] if access.verb == "import" else []
                    self._add(access._replace(owner=owner) if owner == "simulator" else access)
                waiting += [] if is_installed(path) else imported_by(path)

    def follow_simulator(self, env_id: str, kwargs: Mapping[str, Any], source_file: str | None) -> None:
        """Also the files that its arguments name, which native code may open unseen."""
        if source_file:
            self.follow(source_file, "simulator", apart=True)
        for text in texts_in([env_id, kwargs]):
            for place in text.split(":")[:-1] + text.split(":")[1:2]:
                if file := place if place.endswith(".py") else getattr(sys.modules.get(place), "__file__", None):
                    self.follow(os.path.expanduser(file), "simulator")
        named = [os.path.abspath(os.path.expanduser(text)) for text in texts_in(kwargs) if "\0" not in text]
        for path in named:
            if digest_of(path) and os.stat(path).st_mtime < self.watch.began:  # a newer one is its output
                self._add(Access(path, "read", "simulator", at_start=True))

    def gathered(self) -> Files:
        """All so far."""
        for access in self.watch.take():
            self._add(access)
            if access.verb == "import":
                self.follow(access.path, access.owner)
        files, outputs = {}, {(os.path.dirname(path), Path(path).suffix) for path in self.written}
        for path, entry in self.files.items():
            versions = self.versions[path]
            if path in self.recorded_elsewhere or not os.path.exists(path):
                continue
            is_output = path in self.written or len(versions) > MOST_VERSIONS
            files[self._name(path)] = entry | {"sha256": None if is_output else "+".join(versions)}
            if (place := os.path.dirname(path)) in self.listed and not path.endswith(".py"):
                files[self._name(path)]["at_start"] = False
                pattern = self._name(os.path.join(place, f"*{Path(path).suffix}"))
                if pattern not in files and (place, Path(path).suffix) not in outputs:
                    self.versions.setdefault(pattern, [current_digest(str(self.home / pattern)) or ""])
                    files[pattern] = entry | {"at_start": False, "sha256": self.versions[pattern][0]}
        # Another run may read these, as a cache. Logs of single episodes would go on for ever.
        for path in filter(os.path.isfile, sorted(self.written)[:MOST_OUTPUTS]):
            files.setdefault(self._name(path), {"owner": "simulator", "at_start": False, "sha256": None})
        return dict(sorted(files.items()))

    def code(self) -> Iterator[bytes]:
        """The user's modules and their simulator's file, as `trusted_code` has them: by content, and by place."""
        for path in self.files:
            with contextlib.suppress(OSError):
                if path.endswith(".py") or path in self.recorded_elsewhere:
                    yield from (Path(path).read_bytes(), trusted_code.place_of(path))

    def close(self) -> None:
        self.watch.close()

    def _add(self, access: Access) -> None:
        path = access.path
        if self._is_incidental(path):
            return
        if access.verb == "write":
            self.written.add(path)
        elif access.verb == "list":
            self.listed[path] = access
        elif digest := access.digest or self.versions.get(path, [None])[-1] or digest_of(path):
            entry = self.files.setdefault(path, {"owner": access.owner, "at_start": access.at_start})
            entry["owner"] = "simulator" if access.owner == "simulator" else entry["owner"]
            if digest not in (versions := self.versions.setdefault(path, [])):
                versions.append(digest)

    def _is_incidental(self, path: str) -> bool:
        """Settings, caches, scratch files and credentials, of which even a hash would say too much."""
        file = Path(path)
        if is_installed(path) or (self.run and path.startswith(self.run)):
            return True
        inside = file.is_relative_to(self.home)
        parts = (
            file.parts[len(Path(os.path.commonpath([file, self.home])).parts) :]
            if file.drive == self.home.drive
            else ()
        )
        if any(part.startswith(".") for part in parts) or file.suffix in (".pem", ".key"):
            return True
        if file.suffix != ".py" and placeholder_for(file.stem, "text") == "<secret>":
            return True
        with contextlib.suppress(OSError):
            is_scratch = not inside and file.is_relative_to(tempfile.gettempdir())
            return is_scratch and path not in self.files and file.stat().st_mtime > self.watch.began
        return False

    def _name(self, path: str) -> str:
        return (file.relative_to(self.home) if (file := Path(path)).is_relative_to(self.home) else file).as_posix()


def merged(earlier: Files, later: Files) -> Files:
    """What an earlier process of a run wrote stays its output."""
    return earlier | later | {name: entry for name, entry in earlier.items() if not entry["sha256"]}


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield os.fsdecode(value)
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from texts_in(each)


def imported_by(path: str) -> list[str]:
    """The files of the loaded modules that its import statements name."""
    names = set()
    for level, name in import_statements(path, digest_of(path)) if path.endswith(".py") else ():
        with contextlib.suppress(ImportError, StopIteration):
            modules = (x for x in tuple(sys.modules.values()) if getattr(x, "__dict__", {}).get("__file__") == path)
            parts = importlib.util.resolve_name("." * level + name, next(modules).__package__ if level else None)
            names |= {parts.rsplit(".", count)[0] for count in range(parts.count(".") + 1)}
    files = (getattr(sys.modules.get(name), "__file__", None) for name in sorted(names))
    return [os.path.abspath(file) for file in files if isinstance(file, str) and not is_installed(file)]


@functools.lru_cache(4096)
def import_statements(path: str, version: str | None) -> list[tuple[int, str]]:
    found: list[tuple[int, str]] = []
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(Path(path).read_bytes())):
            if isinstance(node, ast.Import):
                found += [(0, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                found += [(node.level, ".".join(filter(None, (node.module, alias.name)))) for alias in node.names]
    return found


def current_digest(name: str) -> str | None:
    """Of what an entry of `Files` names, as it is now."""
    path = Path(name)
    if not (path.name.startswith("*") and path.parent.is_dir()):
        return digest_of(path)
    names = sorted(x.name for x in path.parent.iterdir() if x.suffix == path.name[1:] and not x.name.startswith("."))
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()


def edited_since(config: Mapping[str, Any], owner: str | None = None) -> dict[str, str]:
    """The hashes of today, for the files that a run has read and that differ from then."""
    files = {name: x["sha256"] for name, x in files_of(config, owner).items() if x["sha256"]}
    now = {name: current_digest(name) for name in files}
    return {name: digest for name, digest in now.items() if digest and digest != files[name].rpartition("+")[2]}


def files_of(config: Mapping[str, Any], owner: str | None = None) -> Files:
    return {name: entry for name, entry in config.get(KEY, {}).items() if owner in (None, entry["owner"])}


def disagreements(one: Files, other: Files) -> list[str]:
    """The files of the first that make it another task. Seeds may well open different files as their episodes go."""
    shared = [name for name in one if name in other and one[name]["sha256"] and other[name]["sha256"]]
    differing = [name for name in shared if one[name]["sha256"] != other[name]["sha256"]]
    replaced, replacing = only_in(one, other), only_in(other, one)
    return differing + (replaced if replacing else [])


def only_in(one: Files, other: Files) -> list[str]:
    """Of those read at the start. A file that has only moved is the same."""
    there = {entry["sha256"] for entry in other.values()}
    return [n for n, x in one.items() if x["at_start"] and x["sha256"] and n not in other and x["sha256"] not in there]


def versions_among(runs: Sequence[Files]) -> list[str]:
    """A label for each, which those share that agree. All are empty if there is no disagreement."""
    groups: list[Files] = []
    places: dict[int, int | None] = {}
    for number in sorted(range(len(runs)), key=lambda number: -len(runs[number])):
        if all(disagreements(runs[number], group) for group in groups):
            groups.append(dict(runs[number]))
        fitting = [place for place, group in enumerate(groups) if not disagreements(runs[number], group)]
        places[number] = fitting[0] if len(fitting) == 1 else None
        if len(fitting) == 1:
            groups[fitting[0]] |= runs[number]
    if len(groups) < 2:
        return [""] * len(runs)
    labels = [label_of(group, {name for other in groups for name in disagreements(group, other)}) for group in groups]
    # One that fits several has not read, or not recorded, the files that tell them apart.
    sure = [sum(not disagreements(run, group) for group in groups) == 1 for run in runs]
    return [labels[place] if (place := places[n]) is not None and sure[n] else "unknown" for n in range(len(runs))]


def label_of(files: Files, names: Iterable[str]) -> str:
    first, *others = ordered = sorted(names)
    digest = hashlib.sha256(json.dumps([files[name]["sha256"] for name in ordered]).encode()).hexdigest()[:8]
    return f"{Path(first).name}{'…' * bool(others)}@{digest}"
