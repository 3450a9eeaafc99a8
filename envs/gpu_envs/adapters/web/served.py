"""The app behind served tasks: which origins may be reached, and which copy of its state an episode has to itself."""

import contextlib
import hashlib
import itertools
import re
import tempfile
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import urlsplit

import filelock

from ...errors import EnvError, require_number, warn_once
from .hooks import COPY, Hook
from .tasks import WebTask

LOOPBACK = re.compile(r"//(localhost|\[::1\]):")


def words_in(name: str, value: object) -> list[str]:
    """A list, or a text with commas."""
    words = value.split(",") if isinstance(value, str) else [value] if isinstance(value, int) else value or []
    if not isinstance(words, list | tuple) or not all(type(word) in (str, int) for word in words):
        raise EnvError(f"{name} must be a list, or a text with commas between its entries, not {value!r}.")
    return list(dict.fromkeys(filter(None, (str(word).strip() for word in words))))


def origin_of(url: str) -> str:
    """With its port, and in lower case."""
    try:
        parts = urlsplit(url)
        port = parts.port or {"http": 80, "https": 443}[parts.scheme]
    except (ValueError, KeyError):
        return ""
    is_plain = re.fullmatch(r"(\w[\w.-]*|\[[\da-f:]+\])(:\d+)?", parts.netloc.lower(), re.ASCII)
    host = f"[{parts.hostname}]" if "[" in parts.netloc else parts.hostname
    return f"{parts.scheme}://{host}:{port}" if is_plain and parts.scheme in ("http", "https") else ""


class App:
    """`{copy}` stands for one of `copies`, or without those for 0, 1, 2 and so on.

    An episode holds a file lock on its copy, so that no evaluation, other rank or other run on this machine resets it.
    """

    turns: ClassVar = threading.RLock()
    """Held while stepping an app that has few copies, so that none is taken over in the middle of a step."""
    _holders: ClassVar[dict[str, tuple["App", int]]] = {}

    def __init__(self, tasks: Sequence[WebTask], settings: Mapping[str, Any], file: Path | None) -> None:
        self.listed, self.copies = (words_in(name, settings.get(name)) for name in ("origins", "copies"))
        self.file, self.held = file, dict[int, tuple[str, filelock.BaseFileLock]]()
        self.seconds = settings.get("timeout", 30)
        require_number("timeout", self.seconds, 0.001, 86_400)
        for copy in self.copies:
            if not re.fullmatch(r"\w[\w.-]*", copy, re.ASCII):
                raise EnvError(f"Each of copies must be one word of letters, digits, _, . and -, unlike {copy!r}.")
        for origin, copy in itertools.product(self.listed, self.copies or ["1"]):
            if not origin_of(filled := origin.replace(COPY, copy)) or urlsplit(filled)[2:] not in (
                ("", "", ""),
                ("/", "", ""),
            ):
                raise EnvError(f"Each of origins must be as in http://localhost:8000, with no path, unlike {origin!r}.")
        if not self.copies and any(re.search(r":\d*\{copy\}", origin) for origin in self.listed):
            raise EnvError("Where {copy} is a port, list the ports too, as in --env-kwargs 'copies=[8001, 8002]'.")
        self.tasks = [self._resolved(task) if task.served else task for task in tasks]
        served = [task for task in self.tasks if task.served]
        self.has_state = any(task.reset for task in served)
        self.is_shared = self.has_state and not all(COPY in task.url for task in served)
        if self.is_shared and (some := [task for task in served if COPY in task.url]):
            other = next(task for task in served if COPY not in task.url)
            raise EnvError(f"{file}, line {other.line}: its url needs {COPY}, as that of line {some[0].line} has.")
        self.capacity = 1 if self.is_shared else len(self.copies) if self.has_state and self.copies else None
        """How many episodes can be under way at once, if there is a limit."""
        first_lines = {hook: task.line for task in served[::-1] for hook in (task.reset, task.verify) if hook}
        for hook, line in first_lines.items():
            try:
                hook.prepare()
            except EnvError as error:
                raise EnvError(f"{file}, line {line}: {error}") from None

    def origins(self, copy: str) -> list[str]:
        return [origin_of(origin.replace(COPY, copy)) for origin in self.listed]

    def lease(self, row: int, task: WebTask, spared: Collection[int]) -> str:
        """A copy for this row. If none is free it takes that of an idle episode, other than those of `spared`."""
        if not (task.served and self.has_state):
            return self.copies[row % len(self.copies)] if self.copies else "0"
        for takes_over in (False, True):
            for copy in (self.copies[:1] or ["0"]) if self.is_shared else self.copies or map(str, itertools.count()):
                origin = LOOPBACK.sub("//127.0.0.1:", origin_of(task.url.replace(COPY, copy)))
                name = hashlib.sha256(f"{origin} {'0' if self.is_shared else copy}".encode()).hexdigest()[:24]
                app, other = self._holders.get(name, (None, -1))
                if takes_over and app and app.capacity and not (app is self and other in spared):
                    warn_once(f"Episodes take turns on the app, and are played again each time. {self._remedy()}")
                    app.release(other)
                lock = filelock.FileLock(Path(tempfile.gettempdir(), f"gatherrl-{name}.lock"), thread_local=False)
                with contextlib.suppress(filelock.Timeout, PermissionError):  # the second, if it is another user's
                    lock.acquire(blocking=False)
                    self.held[row], self._holders[name] = (name, lock), (self, row)
                    return copy
        raise EnvError(f"Another run is using the app, and the two would change each other's data. {self._remedy()}")

    def has_lost(self, row: int, task: WebTask) -> bool:
        return task.served and self.has_state and row not in self.held

    def release(self, row: int) -> None:
        if row in self.held:
            name, lock = self.held.pop(row)
            del self._holders[name]
            lock.release()

    def _remedy(self) -> str:
        if self.is_shared:
            return f"The urls of {self.file} all lead to one state: give each copy its own, with {COPY} in them."
        return f"Serve more copies than the {len(self.copies)} that copies lists."

    def _resolved(self, task: WebTask) -> WebTask:
        def absolute(key: str, url: str) -> str:
            if url.startswith("/") and self.listed:
                url = self.listed[0].rstrip("/") + url
            for copy in self.copies or ["0", "1"]:
                if (origin := origin_of(url.replace(COPY, copy))) not in self.origins(copy):
                    wanted = "{}://{}".format(*urlsplit(url)) if origin else "http://127.0.0.1:8000"
                    raise EnvError(
                        f"{self.file}, line {task.line}: its {key} {url} is on no origin that you have listed. "
                        f"If it may be reached, add --env-kwargs origins={','.join([*self.listed, wanted])}"
                    )
            return url

        def hooked(key: str, hook: Hook | None) -> Hook | None:
            if hook and hook.url:
                hook = replace(hook, url=absolute(key, hook.url))
                if (COPY in hook.url) != (COPY in url):
                    raise EnvError(f"{self.file}, line {task.line}: only one of its url and its {key} has {COPY}.")
            return hook

        url = absolute("url", task.url)
        return replace(task, url=url, reset=hooked("reset", task.reset), verify=hooked("verify", task.verify))
