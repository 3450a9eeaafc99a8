"""A stockroom with a SQLite database for each copy, as an example of a served app: python app.py [PORT]

/COPY/ lists the items. POST /COPY/reset fills the database from a task's data, and POST /COPY/verify scores it.
"""

import contextlib
import json
import re
import sqlite3
import sys
import tempfile
from html import escape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

HEAD = "<!DOCTYPE html><meta charset=utf-8><link rel=icon href=data:,><style>label, a { display: block }</style>"
ROUTE = re.compile(r"/(\w+)/(|new|reset|verify|\d{1,9})")


def reset(database: sqlite3.Connection, data: dict[str, Any]) -> None:
    database.execute("DELETE FROM items")
    database.executemany("INSERT INTO items (name, quantity) VALUES (?, ?)", data["before"].items())


def verify(database: sqlite3.Connection, data: dict[str, Any], answer: str | None) -> bool:
    """The whole table must be right, so that no other change passes."""
    items = sorted(database.execute("SELECT name, quantity FROM items"))
    return items == sorted(data["after"].items()) and ("answer" not in data or (answer or "").strip() == data["answer"])


def listing(database: sqlite3.Connection) -> str:
    items = database.execute("SELECT id, name FROM items ORDER BY name")
    return "".join(f"<a href={key}>{escape(name)}</a>" for key, name in items) + "<p><a href=new>New item</a>"


def form(name: str, quantity: object, is_new: bool, complaint: str = "") -> str:
    return f"""<form method=post>{complaint}
        <label>Name <input name=name value="{escape(name)}" autocomplete=off></label>
        <label>Quantity <input name=quantity value="{escape(str(quantity))}" autocomplete=off></label>
        <button>Save</button> {"" if is_new else "<button name=delete value=1>Delete</button>"}</form>
        <a href=.>Back</a>"""


def submit(database: sqlite3.Connection, key: str, fields: dict[str, str]) -> str | None:
    """The form again, if it was not filled in properly."""
    name, quantity = fields.get("name", "").strip(), fields.get("quantity", "").strip()
    if "delete" in fields:
        database.execute("DELETE FROM items WHERE id = ?", [key])
    elif not (name and re.fullmatch(r"[0-9]{1,9}", quantity)):
        return form(name, quantity, key == "new", "<p>Give a name and a whole number.</p>")
    else:
        database.execute("REPLACE INTO items VALUES (?, ?, ?)", [None if key == "new" else key, name, int(quantity)])
    return None


class Stockroom(ThreadingHTTPServer):
    request_queue_size = 256  # every copy connects at once

    def __init__(self, port: int, folder: str) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.folder = Path(folder)


class Handler(BaseHTTPRequestHandler):
    server: Stockroom

    def do_GET(self) -> None:
        if not (route := ROUTE.fullmatch(self.path)):
            return self.send_error(404)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        with contextlib.closing(sqlite3.connect(self.server.folder / f"{route[1]}.sqlite")) as database, database:
            database.execute("PRAGMA synchronous = OFF")
            database.execute("CREATE TABLE IF NOT EXISTS items (id INTEGER PRIMARY KEY, name TEXT, quantity INTEGER)")
            status, text = (
                self.post(database, route[2], body) if self.command == "POST" else self.get(database, route[2])
            )
        self.send_response(status)
        self.send_header(*(("Location", ".") if status == 303 else ("Content-Type", "text/html")))
        self.end_headers()
        self.wfile.write(text.encode())

    do_POST = do_GET

    def get(self, database: sqlite3.Connection, page: str) -> tuple[int, str]:
        if page in ("", "new"):
            return 200, HEAD + (form("", "", is_new=True) if page else listing(database))
        item = database.execute("SELECT name, quantity FROM items WHERE id = ?", [page]).fetchone()
        return (200, HEAD + form(item[0], item[1], is_new=False)) if item else (404, HEAD + "<p>There is no such item.")

    def post(self, database: sqlite3.Connection, page: str, body: str) -> tuple[int, str]:
        if page == "reset":
            reset(database, json.loads(body)["data"])
            return 200, ""
        if page == "verify":
            asked = json.loads(body)
            return 200, json.dumps(verify(database, asked["data"], asked["answer"]))
        again = submit(database, page, dict(parse_qsl(body)))
        return (200, HEAD + again) if again else (303, "")

    def log_message(self, format: str, *args: Any) -> None:
        """Training makes thousands of requests."""


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(KeyboardInterrupt):
        server = Stockroom(int(sys.argv[1]) if sys.argv[1:] else 8000, scratch)
        print(f"Serving the stockroom. Use --env-kwargs origins=http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
