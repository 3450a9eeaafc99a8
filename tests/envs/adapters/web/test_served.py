"""Tasks on apps that these tests serve on localhost."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from web_support import browser, elements, in_browser, serving, write_tasks  # noqa: F401

import gpu_envs
from gpu_algos.stored.trust import Opening
from gpu_benchmark.cli import main as gatherrl
from gpu_buffers.run.sources import trusted_code
from gpu_envs import EnvError, sources
from gpu_envs.adapters.web.actions import Action
from gpu_envs.adapters.web.hooks import Hook, score_in
from gpu_envs.adapters.web.served import App
from gpu_envs.adapters.web.tasks import SHIPPED, read_tasks
from gpu_envs.errors import closing

STOCKROOM = SHIPPED / "stockroom"
DELETE = {
    "instruction": "Delete nails.",
    "url": "/{copy}/",
    "reset": "/{copy}/reset",
    "verify": "/{copy}/verify",
    "data": {"before": {"bolts": 1, "nails": 2}, "after": {"bolts": 1}},
    "solution": ['click "nails"', 'click "Delete"'],
}
SHARED = DELETE | {"url": "/one/", "reset": "/one/reset", "verify": "/one/verify"}


@pytest.fixture
def origin():
    """Of the example app, whose databases are in the working folder."""
    with serving(sources.import_file(STOCKROOM / "app.py").Stockroom(0, Path.cwd())) as address:
        yield address


def rewards(episodes):
    return [sum(turn.reward for turn in episode) for episode in episodes]


@pytest.mark.parametrize(
    ("task", "kwargs", "cause"),
    [
        ({}, {"origins": None}, "its url /{copy}/ is on no origin that you have listed"),
        ({"url": "http://localhost:2/{copy}"}, {}, "add --env-kwargs origins=http://localhost:1,http://localhost:2$"),
        ({"verify": "https://localhost:1/{copy}", "split": "test"}, {}, "line 2: its verify .* no origin"),
        ({"url": "http://localhost:1@localhost:2/{copy}"}, {}, "no origin"),
        ({"reset": "/reset"}, {}, "only one of its url and its reset has {copy}"),
        (SHARED, {}, "line 2: its url needs {copy}"),
        ({"reset": None}, {}, '"reset": false'),
        ({"check": "true"}, {}, "not both"),
        ({"reset": "make clean"}, {}, "a command as a list of its words"),
        ({"reset": ["no-such-program"]}, {}, "line 2: there is no program"),
        ({"verify": "gone.py:verify"}, {}, "line 2: There is no file"),
        ({}, {"origins": "*"}, "as in http://localhost:8000"),
        ({}, {"origins": "http://localhost:1/app"}, "with no path"),
        ({}, {"origins": "http://localhost:{copy}"}, "list the ports too"),
        ({}, {"copies": "a;b"}, "one word"),
    ],
)
def test_a_faulty_task_is_refused_before_any_browser_starts(task, kwargs, cause, monkeypatch):
    monkeypatch.setattr("gpu_envs.adapters.web.worlds.Browser", None)
    with pytest.raises(EnvError, match=cause):
        gpu_envs.make_text(write_tasks([DELETE, DELETE | task]), **{"origins": "http://localhost:1"} | kwargs)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import time; time.sleep(60)", "took over timeout"),
        ("raise SystemExit('no table')", "status 1: no table"),
        ("print('False.')", "gave 'False.'"),
        ("print(25)", "from -1 to 1"),
        ("print('NaN')", "from -1 to 1"),
    ],
)
def test_a_command_that_fails_gives_no_score(source, cause):
    hook = Hook.read("verify", ["python", "-S", "-c", source], Path.cwd())
    with pytest.raises(EnvError, match=cause):
        score_in(hook, hook({"copy": "0"}, 0.05 if "sleep" in source else 60))


@pytest.mark.parametrize(
    ("body", "cause"),
    [("threading.Event().wait(5)", "took over timeout"), ("1 / 0", "ZeroDivision"), ("None", "gave None")],
)
def test_nor_does_a_function(body, cause):
    Path("hooks.py").write_text(f"import threading\ndef verify(): return {body}")
    hook = Hook.read("verify", "hooks.py:verify", Path.cwd())
    with pytest.raises(EnvError, match=cause):
        score_in(hook, hook({"copy": "0"}, 0.05 if "wait" in body else 60))


@in_browser
def test_each_copy_has_its_own_database_also_beside_an_evaluation_in_another_thread(origin):
    env_id = write_tasks([DELETE])
    with closing(gpu_envs.make_text(env_id, 2, origins=origin)) as env, ThreadPoolExecutor() as threads:
        episodes = env.reset([0, 0])
        env.step(['click "nails"', 'click "bolts"'])
        with closing(threads.submit(gpu_envs.make_text, env_id, origins=origin).result()) as other:
            evaluated = other.reset([0])
            for action in other.solutions()[0]:
                other.step([action])
        threads.submit(env.step, ['click "Delete"'] * 2).result()
        assert rewards([*episodes, *evaluated]) == [1, 0, 1] and elements(episodes[1])[0] == '[1] link "nails"'
    assert sorted(path.stem for path in Path().glob("*.sqlite")) == ["0", "1", "2"]


@in_browser
def test_episodes_take_turns_on_an_app_with_one_state(origin):
    with closing(gpu_envs.make_text(write_tasks([SHARED]), 2, origins=origin)) as env:
        episodes = env.reset([0, 0])
        env.step(['click "bolts"', 'click "nails"']), env.step(['click "Delete"'] * 2)
        assert rewards(episodes) == [0, 1]
        env.step(["scroll down"])
        assert elements(episodes[0]) == ['[1] link "nails"', '[2] link "New item"']


def test_another_process_gets_no_copy_that_is_in_use():
    write_tasks([DELETE])
    tasks, settings = read_tasks(Path("site"), Path("site/tasks.jsonl")), {"origins": "http://localhost:1"}
    app = App(tasks, settings | {"copies": f"a{Path.cwd().name}"}, None)
    app.lease(0, app.tasks[0], ())
    holding = "import sys, filelock; (x := filelock.FileLock(sys.argv[1])).acquire(); print(flush=True); input()"
    file = app.held[0][1].lock_file
    app.release(0)
    with subprocess.Popen(
        [sys.executable, "-c", holding, file], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        with pytest.raises(EnvError, match="Another run is using the app"):
            app.lease(0, app.tasks[0], ())
        other.communicate(b"\n")


@in_browser
def test_functions_and_commands_get_a_policys_text_as_data_and_may_pay_fractions(origin):
    attack = "'; touch hacked; $(touch hacked) {copy} \"`"
    verify = "import json, sys; x = json.load(sys.stdin); print('log'); print(0.25 * (x['answer'] == x['data']))"
    task = DELETE | {"reset": "hooks.py:reset", "verify": ["python", "-S", "-c", verify, "{copy}"], "data": attack}
    env_id = write_tasks([task])
    Path("site/hooks.py").write_text("def reset(copy, seed): open(f'reset {copy} {seed}', 'w').close()")
    with closing(gpu_envs.make_text(env_id, origins=origin, copies=["a"])) as env:
        (episode,) = env.reset([7])
        env.step([str(Action("answer", None, attack))])
    assert (episode[-1].reward, episode[-1].success, episode[-1].terminated) == (0.25, 0, True)
    assert Path("reset a 7").exists() and not list(Path().rglob("hacked"))


@in_browser
def test_the_checker_finds_a_reset_that_does_nothing_and_a_verifier_that_always_passes(origin, capsys):
    lazy = {"url": "/{copy}/new", "reset": ["true"], "data": {"after": {"x": 1}}}
    lazy["solution"] = ["type 1 x", "type 2 1", 'click "Save"']
    env_id = write_tasks([DELETE | lazy, DELETE | {"data": {"before": {}, "after": {}}}])
    with pytest.raises(SystemExit, match="FAULT"):
        gatherrl(["check-env", env_id, "--env-kwargs", f"origins={origin}"])
    first, second = capsys.readouterr().out.splitlines()[:2]
    assert "its verify gives 1 after a reset" in first and "its verify gives 1 at the start" in second
    write_tasks([DELETE | {"verify": "/{copy}/gone"}])
    with (
        pytest.raises(EnvError, match=r"line 1: its verify, .*/gone, answered with status 404"),
        closing(gpu_envs.make_text(env_id, origins=origin)) as env,
    ):
        env.reset([0])


class Pages(BaseHTTPRequestHandler):
    def do_GET(self):
        page = self.server.pages.get(self.path, "")
        self.send_response(302 if page.startswith("http") else 200)
        self.send_header("Location", page) if page.startswith("http") else None
        self.send_header("Content-Type", "text/javascript" if self.path.endswith(".js") else "text/html")
        self.end_headers()
        self.wfile.write(page.encode())
        self.server.asked.append(self.path)

    def log_message(self, *_):
        pass


@in_browser
def test_only_listed_origins_are_reached():
    server, listed = ThreadingHTTPServer(("127.0.0.1", 0), Pages), ThreadingHTTPServer(("127.0.0.1", 0), Pages)
    with socket.create_server(("127.0.0.1", 0)) as unlisted, serving(server) as origin, serving(listed) as second:
        out = f"127.0.0.1:{unlisted.getsockname()[1]}"
        script = f"""const tried = Promise.allSettled([
            fetch('http://{out}'), fetch('/away'), fetch('http://localhost:{server.server_port}/other-name'),
            navigator.serviceWorker.register('/worker.js').then(() => navigator.serviceWorker.ready),
            ...['{out}', '{second[7:]}/socket'].map(x => new Promise(end => new WebSocket('ws://' + x).onerror = end)),
        ]);"""
        server.asked, listed.asked, listed.pages = [], [], {"/": "<button onclick=\"textContent = 'Did'\">Do</button>"}
        server.pages = {
            "/": f"""<script>{script}</script><img src=http://{out}/a.png><iframe src=http://{out} height=9></iframe>
                <iframe src={second}></iframe><a href=/away>Away</a>
                <button onclick="window.open('http://{out}')">Open</button>""",
            "/away": f"http://{out}",
            "/worker.js": f"oninstall = x => x.waitUntil(fetch('http://{out}').catch(() => fetch('/worker-ran')))",
        }
        env_id = write_tasks([{"instruction": "Leave.", "url": "/", "reset": False, "check": "false"}])
        with closing(gpu_envs.make_text(env_id, 2, origins=[origin, second])) as env:
            episodes = env.reset([0, 0])
            env.world.browser.run(env.world.tabs[0].page.evaluate("tried.then(() => null)"))
            env.step(['click "Do"'] * 2)
            assert elements(episodes[0])[0] == '[1] button "Did"'
            env.step(['click "Away"', 'click "Open"'])
            assert all("Open" not in episode[-1].text for episode in episodes)
        assert "/worker-ran" in server.asked and "/socket" in listed.asked and "/other-name" not in server.asked
        unlisted.setblocking(False)
        with pytest.raises(BlockingIOError):
            unlisted.accept()


def test_someone_elses_run_reaches_no_origin_and_runs_no_hook_untrusted():
    Path("run").mkdir(), Path("run/config.json").touch()
    write_tasks([DELETE | {"reset": ["sh", "reset.sh"], "verify": "hooks.py:verify"}])
    for name in ("reset.sh", "hooks.py", "helper.py"):
        Path("site", name).write_text(f"raise SystemExit('{name} ran')")
    Path("site").rename("run/site")
    config = {"args": {"env_id": "web:run/site"}, "env_kwargs": {"origins": "http://localhost:1"}, "run_id": "x"}
    config["simulator_sha256"] = None

    def foreign():
        return dict(Opening(Path("run"), config).foreign(simulator=True))

    assert any("may reach http://localhost:1" in what for what in foreign())
    trusted_code.remember(trusted_code.task_of(config), Path("run/site/tasks.jsonl").read_bytes())
    assert sorted(Path(what.partition(",")[0]).name for what in foreign()) == ["helper.py", "hooks.py", "reset.sh"]
    trusted_code.remember(*foreign().values())
    assert not foreign()


def test_the_examples_tasks_are_those_of_its_templates_and_the_splits_share_no_item():
    lines = (STOCKROOM / "tasks.jsonl").read_text().splitlines()
    assert lines == list(sources.import_file(STOCKROOM / "write_tasks.py").lines())
    train, test = (
        {name for task in map(json.loads, lines) if task["split"] == split for name in task["data"]["after"]}
        for split in ("train", "test")
    )
    assert test and train.isdisjoint(test)


@pytest.mark.slow
@in_browser
@pytest.mark.parametrize("step", [32, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_a_copy_of_the_example_passes_its_check(origin, step, capsys):
    gatherrl(["copy", "web-app", "--to", "mine"])
    Path("some.jsonl").write_text("\n".join(Path("mine/tasks.jsonl").read_text().splitlines()[::step]))
    gatherrl(["check-env", "web:mine", "--env-kwargs", f"origins={origin}", "tasks=some.jsonl"])
    assert f"{160 // step} of {160 // step} tasks" in capsys.readouterr().out


DJANGO = """
import sys, django
from django.conf import settings
apps = [f"django.contrib.{x}" for x in "admin auth contenttypes sessions messages staticfiles".split()]
middleware = "contrib.sessions.middleware.Session middleware.csrf.CsrfView contrib.auth.middleware.Authentication"
processors = ["django.contrib.auth.context_processors.auth", "django.template.context_processors.request"]
settings.configure(
    SECRET_KEY="test", ALLOWED_HOSTS=["127.0.0.1"], ROOT_URLCONF=__name__, INSTALLED_APPS=apps, STATIC_URL="/static/",
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "admin.sqlite"}},
    MIDDLEWARE=[f"django.{x}Middleware" for x in [*middleware.split(), "contrib.messages.middleware.Message"]],
    TEMPLATES=[{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True,
                "OPTIONS": {"context_processors": processors}}],
    PASSWORD_HASHERS=["django.contrib.auth.hashers.MD5PasswordHasher"],
)
django.setup()
from django.contrib import admin, auth
from django.contrib.staticfiles.handlers import StaticFilesHandler
from django.core import management, wsgi
from django.core.servers import basehttp
urlpatterns = [django.urls.path("admin/", admin.site.urls)]
management.call_command("migrate", verbosity=0)
auth.get_user_model().objects.create_superuser("ana", password="pw")
server = basehttp.ThreadedWSGIServer(("127.0.0.1", 0), basehttp.WSGIRequestHandler)
server.set_app(StaticFilesHandler(wsgi.get_wsgi_application()))
print(server.server_port, flush=True)
server.serve_forever()
"""
DJANGO_HOOKS = """
import contextlib, sqlite3
def query(sql):
    with contextlib.closing(sqlite3.connect("admin.sqlite")) as database, database:
        return database.execute(sql).fetchall()
def reset():
    query("DELETE FROM auth_group")
def verify(data):
    return query("SELECT name FROM auth_group") == [(data,)]
"""


@pytest.mark.slow
@in_browser
def test_djangos_admin(capsys):
    pytest.importorskip("django")
    log_in = ['type "Username:" "ana"', 'type "Password:" "pw\\n"']
    task = {"instruction": 'Add the group "Editors".', "url": "/admin/auth/group/", "data": "Editors"}
    task |= {"reset": "hooks.py:reset", "verify": "hooks.py:verify"}
    env_id = write_tasks(
        [task | {"solution": [*log_in, 'click "ADD GROUP"', 'type "Name:" "Editors"', 'click "Save"']}]
    )
    Path("site/hooks.py").write_text(DJANGO_HOOKS)
    with subprocess.Popen([sys.executable, "-c", DJANGO], stdout=subprocess.PIPE, text=True) as server:
        try:
            origin = f"origins=http://127.0.0.1:{int(server.stdout.readline())}"
            gatherrl(["check-env", env_id, "--env-kwargs", origin, "width=1100", "height=800"])
        finally:
            server.kill()
    assert "1 of 1 tasks" in capsys.readouterr().out
