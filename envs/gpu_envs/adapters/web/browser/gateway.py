"""The proxy of every tab. It serves one folder and forwards nothing, so only the origins that bypass it are reachable.

Chromium applies a proxy below all that a page can do: redirects, workers, WebSockets and popups go through it too.
"""

import asyncio
import contextlib
import mimetypes
import secrets
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ....errors import warn_once

# A name under localhost is a secure context. Other users of the machine cannot guess this one, and so read no file.
FOLDER_ORIGIN = f"http://{secrets.token_hex(12)}.localhost"
BLANK = f"{FOLDER_ORIGIN}/.blank"
TYPES = {".js": "text/javascript", ".mjs": "text/javascript", ".wasm": "application/wasm"}


class Gateway:
    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.server: asyncio.Server | None = None

    async def open(self) -> None:
        self.server = await asyncio.start_server(self._answer, "127.0.0.1", 0)
        self.address = f"http://127.0.0.1:{self.server.sockets[0].getsockname()[1]}"

    def proxy(self, origins: Sequence[str]) -> dict[str, str]:
        """Playwright's settings. Each origin has its port, and by default Chromium would let all of localhost by."""
        sockets = [origin.replace("http", "ws", 1) for origin in origins]
        return {"server": self.address, "bypass": ",".join(["<-loopback>", *origins, *sockets])}

    def close(self) -> None:
        if self.server:
            self.server.close()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        gone = (OSError, EOFError, ValueError, asyncio.LimitOverrunError, asyncio.CancelledError)
        with contextlib.suppress(*gone), contextlib.closing(writer):
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")
                method, url, _ = first.split(" ")
                headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
                if not (self.folder and url.startswith(f"{FOLDER_ORIGIN}/")):
                    return  # which the page sees as a failure of the network
                await reader.readexactly(int(headers.get("content-length", 0)))
                status, kind, body = self._file(self.folder, unquote(urlsplit(url).path))
                head = f"HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n"
                writer.write(f"{head}Cache-Control: max-age=86400\r\n\r\n".encode() + body * (method != "HEAD"))
                await writer.drain()

    def _file(self, folder: Path, path: str) -> tuple[str, str, bytes]:
        file = folder / path.lstrip("/")
        if ".." not in file.parts[len(folder.parts) :] and file.is_relative_to(folder):
            file = file / "index.html" if file.is_dir() else file
            if file.is_file():
                kind = TYPES.get(file.suffix) or mimetypes.guess_type(file)[0] or "application/octet-stream"
                body = file.read_bytes()
                with contextlib.suppress(UnicodeDecodeError):  # as Chromium reads a local file that names no encoding
                    kind += "; charset=utf-8" * bool(kind.startswith("text/") and body.decode())
                return "200 OK", kind, body
        if path not in ("/favicon.ico", urlsplit(BLANK).path):
            warn_once(f"A page asked for {path[:80]!r}, which is not in {folder}.")
        return "200 OK" if path == urlsplit(BLANK).path else "404 Not Found", "text/html", b"<!DOCTYPE html><body>"
