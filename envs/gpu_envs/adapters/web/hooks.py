"""How a served task is reset and verified: by a URL, a Python function or a command."""

import contextlib
import http.client
import inspect
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import numpy as np

from ... import sources
from ...errors import EnvError

COPY = "{copy}"
FIELDS = ("copy", "instruction", "data", "seed", "url", "answer")
SCRIPTS = (".py", ".sh", ".js", ".mjs", ".rb", ".pl", ".php", ".sql")
MOST_BYTES = 1_000_000


@dataclass(frozen=True)
class Hook:
    """Exactly one of `url`, `function` and `command` is set."""

    folder: Path
    url: str = ""
    function: str = ""
    command: tuple[str, ...] = ()

    @classmethod
    def read(cls, key: str, value: object, folder: Path) -> "Hook":
        if isinstance(value, list) and value and all(isinstance(word, str) and "\0" not in word for word in value):
            return cls(folder, command=tuple(value))
        if isinstance(value, str) and is_url(value := value.strip()):
            return cls(folder, url=value)
        if isinstance(value, str) and value.rpartition(":")[0].endswith(".py"):
            return cls(folder, function=value)
        raise EnvError(
            f'{key} must be a URL, a function as in "app.py:{key}", or a command as a list of its words, as in '
            f'["sh", "{key}.sh"]: not {json.dumps(value):.60}.'
        )

    def __str__(self) -> str:
        return self.url or self.function or " ".join(self.command)

    def files(self) -> list[Path]:
        """The code that it names."""
        names = [self.function.rpartition(":")[0], *self.command[:1], *(x for x in self.command if x.endswith(SCRIPTS))]
        return [self.folder / name for name in dict.fromkeys(names) if name and os.path.isfile(self.folder / name)]

    def prepare(self) -> None:
        """Refuses what cannot be called, and opens its files for a run to record."""
        for file in self.files():
            file.open("rb").close()
        if self.function:
            for name, parameter in inspect.signature(self._found()).parameters.items():
                is_needed = parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD
                if is_needed and name not in FIELDS:
                    raise EnvError(f"{self} takes {name!r}, which is none of {', '.join(FIELDS)}.")
        elif self.command and not shutil.which(self._program()):
            raise EnvError(f"there is no program {self.command[0]!r}, on PATH or in {self.folder}.")

    def __call__(self, fields: Mapping[str, Any], seconds: float) -> Any:
        """What a function returns, or else the text of the reply. Only `copy` is put into a URL or a command."""
        try:
            if self.function:
                return self._call(fields, seconds)
            body, copy = json.dumps(fields).encode(), fields["copy"]
            reply = self._post(body, copy, seconds) if self.url else self._run(body, copy, seconds)
            return reply.decode(errors="replace")
        except (TimeoutError, subprocess.TimeoutExpired):
            raise EnvError(f"took over timeout={seconds:g} seconds") from None
        except (OSError, http.client.HTTPException) as error:
            raise EnvError(f"failed: {error}" + ". Is the app running?" * bool(self.url)) from None

    def _found(self) -> Any:
        return sources.find(str(self.folder / self.function))[0]

    def _program(self) -> str:
        """`python` is the one that is running, whatever PATH has."""
        name = self.command[0]
        return sys.executable if name == "python" else str(self.folder / name) if "/" in name else name

    def _call(self, fields: Mapping[str, Any], seconds: float) -> Any:
        function, result = self._found(), Future[Any]()
        names = inspect.signature(function).parameters
        takes_all = any(each.kind == each.VAR_KEYWORD for each in names.values())

        def work() -> None:
            try:
                result.set_result(function(**{name: x for name, x in fields.items() if takes_all or name in names}))
            except BaseException as error:
                result.set_exception(EnvError(f"raised {error!r}"))

        threading.Thread(target=work, daemon=True).start()  # one that hangs must not keep the process alive
        if inspect.iscoroutine(value := result.result(seconds)):
            value.close()
            raise EnvError("is async, and must be a plain function")
        return value

    def _post(self, body: bytes, copy: str, seconds: float) -> bytes:
        """With no proxy and no redirect, either of which would lead to an origin that is not listed."""
        url = urlsplit(self.url.replace(COPY, copy))
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        path = quote(url._replace(scheme="", netloc="", fragment="").geturl() or "/", safe="%/?&=:@+,;")
        with contextlib.closing(kind(url.netloc, timeout=seconds)) as connection:
            connection.request("POST", path, body, {"Content-Type": "application/json"})
            if (response := connection.getresponse()).status >= 300:
                raise EnvError(f"answered with status {response.status}")
            return response.read(MOST_BYTES)

    def _run(self, body: bytes, copy: str, seconds: float) -> bytes:
        words = [self._program(), *(word.replace(COPY, copy) for word in self.command[1:])]
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen(words, cwd=self.folder, start_new_session=True, **pipes) as process:
            try:
                printed, complaints = process.communicate(body, seconds)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
                raise
        if process.returncode:
            last_line = complaints.decode(errors="replace").strip().rpartition("\n")[2]
            raise EnvError(f"exited with status {process.returncode}" + f": {last_line:.200}" * bool(last_line))
        return printed.strip().rpartition(b"\n")[2]


def is_url(text: str) -> bool:
    """A path is one too: it is on the first of the origins."""
    return text.lower().startswith(("http://", "https://", "/")) and not text.rpartition(":")[0].endswith(".py")


def score_in(hook: Hook, reply: Any) -> float:
    value = reply.item() if isinstance(reply, np.generic) else reply
    if not hook.function:
        with contextlib.suppress(ValueError):
            value = json.loads(reply.lower())
    # Rounded, since ten tenths add up to less than 1.
    if not isinstance(value, int | float) or not -1 <= round(value, 9) <= 1:
        raise EnvError(f"gave {reply!r:.60}: make it give true, false or a number from -1 to 1")
    return float(round(value, 9))
