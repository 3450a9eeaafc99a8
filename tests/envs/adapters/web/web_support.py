import contextlib
import json
import os
import shutil
import threading
from pathlib import Path

import pytest

from gpu_envs.adapters.web.browser.process import PROGRAMS, Browser

has_browser = "GATHERRL_CHROMIUM" in os.environ or any(map(shutil.which, PROGRAMS))
in_browser = pytest.mark.usefixtures("browser")
TASK = {"instruction": 'Type "hi".', "page": "index.html", "check": "window.done", "solution": ['click "Go"']}
GO = '<button onclick="window.done = true">Go</button>'


@pytest.fixture(scope="module")
def browser():
    """One for all of a file's tests."""
    if not has_browser:
        pytest.skip("needs Chromium")
    yield (shared := Browser.acquire())
    shared.release()


def write_tasks(tasks):
    Path("site").mkdir(exist_ok=True)
    Path("site/tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    return "web:site"


def site(page, *tasks, **more_pages):
    env_id = write_tasks(TASK | task for task in tasks or [{}])
    for name, text in {"index": page, **more_pages}.items():
        Path("site", f"{name}.html").write_text(f"<!DOCTYPE html><meta charset=utf-8><body>{text}", "utf-8")
    return env_id


def elements(episode):
    return episode[-1].text.splitlines()[2:]


@contextlib.contextmanager
def serving(server):
    """Gives its origin."""
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with server:
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
