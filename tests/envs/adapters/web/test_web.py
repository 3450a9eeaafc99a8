import json
import socket
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import train
from web_support import GO, TASK, browser, elements, in_browser, site  # noqa: F401

import gpu_envs
from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.studies import contact_tasks
from gpu_envs import EnvError
from gpu_envs.adapters.web.actions import Action, parse
from gpu_envs.adapters.web.tasks import SHIPPED, read_tasks
from gpu_envs.errors import closing

TARGETS = st.integers(0, 999) | st.text()


@given(
    st.builds(Action, st.just("click"), TARGETS, st.none())
    | st.builds(Action, st.sampled_from(["type", "select"]), TARGETS, st.text())
    | st.builds(Action, st.just("scroll"), st.none() | TARGETS, st.sampled_from(["up", "down"]))
    | st.sampled_from([Action("back"), Action("press", None, "Shift+Tab"), Action("click", None, "3,40")])
    | st.builds(Action, st.just("answer"), st.none(), st.text())
)
def test_an_action_reads_back_as_it_was_written(action):
    assert parse(str(action)) == action


def test_replies_as_models_write_them():
    assert parse(" Click [3]\nbecause") == Action("click", 3) and parse("scroll DOWN") == Action("scroll", None, "down")
    assert parse("type 2 two words") == Action("type", 2, "two words") and parse("answer 42").text == "42"
    assert [parse(reply) for reply in ("", "click", "click 3 4", "type 2", "scroll left", "press on")] == [None] * 6


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ({"page": "missing.html"}, "must be a file inside"),
        ({"page": "../outside.html"}, "must be a file inside"),
        ({"page": "http://localhost/index.html"}, "must be a file inside"),
        ({"check": None}, "no 'check'"),
        ({"split": "validation"}, "train or test"),
        ({"solution": ["drag 1"]}, "its solution has 'drag 1'"),
        ({"solution": None, "solutions": []}, "Did you mean 'solution'"),
    ],
)
def test_a_faulty_line_is_named_before_any_browser_starts(task, cause):
    Path("outside.html").touch()
    with pytest.raises(EnvError, match=f"tasks.jsonl, line 2: .*{cause}"):
        gpu_envs.make(site(GO, {}, task))


def test_the_shipped_tasks_are_those_of_their_templates_and_the_splits_share_no_name():
    file = SHIPPED / "contacts" / "tasks.jsonl"
    assert file.read_text().splitlines() == list(contact_tasks.lines())
    held_out = [task for task in read_tasks(file.parent, file) if task.split == "test"]
    assert len(held_out) == 20 and not any(
        f"{x}=" in task.url for task in held_out for x in contact_tasks.NAMES["train"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("step", [8, pytest.param(1, marks=pytest.mark.exhaustive)])
@in_browser
def test_a_copy_of_the_shipped_app_passes_its_check(step, capsys):
    gatherrl(["copy", "web", "--to", "my app #1"])
    Path("some.jsonl").write_text("\n".join(Path("my app #1/tasks.jsonl").read_text().splitlines()[::step]))
    gatherrl(["check-env", "web:my app #1", "--env-kwargs", "tasks=some.jsonl"])
    assert f"{80 // step} of {80 // step} tasks" in capsys.readouterr().out


@in_browser
def test_every_action_and_what_is_shown():
    page = f"""<label>Name <input></label><select aria-label=Size><option>S<option>L</select><p hidden>Unseen</p>
        <label><input type=checkbox>Keep</label><button disabled>Off</button><div style="height: 400px"></div>{GO}"""
    with closing(gpu_envs.make_text(site(page, {"check": "answer === 'L'"}), 2)) as env:
        first, second = env.reset([0, 0])
        assert first[0].admissible[:5] == (
            'type "Name" "hi"',
            'select "Size" "S"',
            'select "Size" "L"',
            'click "Keep"',
            "scroll down",
        )
        for action in ('type "Name" old', "type 1 new", 'select "Size" "L"', 'click "Keep"'):
            env.step([action, 'click "Go"'])
        assert elements(first) == [
            '[1] input "Name" = "new"',
            '[2] select "Size" = "L" of "S", "L"',
            '[3] checkbox "Keep" checked',
            '[4] button "Off"',
            "There is more if you scroll down.",
        ]
        assert elements(second)[0] == '[1] input "Name" = ""' and "no such element" in second[-1].text
        env.step(["scroll down", "hello"])
        assert (
            elements(first) == ['[1] button "Go"', "There is more if you scroll up."] and "no action" in second[-1].text
        )
        env.step(["answer L", "answer S"])
        assert [(x[-1].reward, x[-1].terminated) for x in (first, second)] == [(1, True), (0, True)]


@in_browser
def test_pages_link_and_each_episode_has_its_own_storage():
    page = '<form action=next.html target=_blank onsubmit="localStorage.seen = this.q.value">'
    page += "<input name=q><button>Go</button></form>"
    shown = (
        "<p id=p></p><script>p.textContent = [localStorage.getItem('seen'), location.search, Math.random()]</script>"
    )
    with closing(gpu_envs.make_text(site(page + shown, next=shown), 3)) as env:
        episodes = env.reset([5, 5, 6])
        starts = [elements(each)[-1] for each in episodes]
        env.step(["type 1 a", "type 1 b", "type 1 c"]), env.step(['click "Go"'] * 3)
        assert [elements(each)[0][:16] for each in episodes] == [f'[1] text "{x},?q={x},'[:16] for x in "abc"]
        assert starts[0] == starts[1] == elements(env.reset([5])[0])[-1] != starts[2]


@in_browser
def test_what_a_policy_types_or_answers_stays_text():
    attack = "'\"`);window.done=true;//</script><img src=x onerror=window.done=true>"
    with closing(gpu_envs.make_text(site("<input>", {"check": "window.done || answer === 1"}))) as env:
        (episode,) = env.reset([0])
        env.step([str(Action("type", 1, attack))])
        assert elements(episode) == [f"[1] input = {json.dumps(attack)}"]
        env.step([str(Action("answer", None, attack))])
        assert [turn.reward for turn in episode] == [0, 0, 0]


@in_browser
def test_pages_reach_no_host():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        calls = [f"fetch('http://{x}:{port}'); new WebSocket('ws://{x}:{port}');" for x in ("127.0.0.1", "localhost")]
        page = f"<img src=http://127.0.0.1:{port}/a.png><a href=http://127.0.0.1:{port}>Go</a><script>{''.join(calls)}</script>"
        with closing(gpu_envs.make_text(site(page), settle_ms=200)) as env:
            (episode,) = env.reset([0])
            env.step(['click "Go"']), env.step(["scroll down"])
            assert elements(episode) == [] and elements(env.reset([0])[0]) == ['[1] link "Go"']
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@in_browser
def test_the_check_keeps_only_tasks_that_go_from_0_to_1_and_back(capsys):
    faults = {
        "gives 1 at the start": {"check": "true"},
        "gives 0 after its solution (ReferenceError": {"check": "dnoe"},
        "no element in view fits": {"solution": ['click "Og"']},
        "has no solution": {"solution": None},
        "before its solution does": {"solution": ['click "Go"'] * 2},
    }
    env_id = site(GO, {"id": "good"}, *faults.values())
    with pytest.raises(SystemExit, match="--keep FILE"):
        gatherrl(["check-env", env_id])
    lines = capsys.readouterr().out.splitlines()
    assert all(f"line {n}: dropped" in lines[n - 2] and cause in lines[n - 2] for n, cause in enumerate(faults, 2))
    gatherrl(["check-env", env_id, "--keep", "kept.jsonl"])
    assert [json.loads(line) for line in Path("kept.jsonl").read_text().splitlines()] == [TASK | {"id": "good"}]
    gatherrl(["check-env", env_id, "--env-kwargs", "tasks=kept.jsonl"])
    for check, cause in {
        "true": "passes before any action",
        "a b": "no JavaScript expression",
        "() => 0": "a function",
    }.items():
        with (
            pytest.raises(EnvError, match=f"line 1: .*{cause}"),
            closing(gpu_envs.make_text(site(GO, {"check": check}))) as env,
        ):
            env.reset([0])


@in_browser
def test_evaluation_plays_the_held_out_split_as_text_rows_or_screenshots():
    page = f'<body style="background: rgb(255, 0, 0)">{GO}'
    env_id = site(page, {"check": "false"}, {"split": "test"})
    assert gpu_envs.evaluate_text(lambda xs: ["click 1"] * len(xs), env_id, 2).returns.tolist() == [1, 1]
    for kwargs, wanted in (({}, 1), ({"split": "train", "max_episode_steps": 2}, 0)):
        scores = gpu_envs.evaluate(lambda obs: torch.zeros(len(obs)).long(), env_id, 2, env_kwargs=kwargs)
        assert scores.returns.tolist() == scores.scores["success"].tolist() == [wanted] * 2
    sizes = {"observation": "screenshot", "width": 90, "height": 60}
    with closing(gpu_envs.make_text(env_id, **sizes)) as text, closing(gpu_envs.make(env_id, 2, **sizes)) as tensors:
        ((turn,),), (obs, info) = text.reset([0]), tensors.reset(seed=0)
        assert turn.images[0].shape == (60, 90, 3) and turn.images[0][-1, -1].tolist() == [255, 0, 0]
        assert "[1]" not in turn.text and (obs.numpy() == turn.images[0]).all() and info["action_mask"].sum() == 2


@in_browser
def test_miniwob_takes_typing_and_judges_as_its_pages_do():
    def log_in(episodes):
        """Each of the instruction's two texts can go into each field."""
        return [each[-1].admissible[[0, 3, 4][len(each) - 1]] for each in episodes]

    assert gpu_envs.evaluate_text(log_in, "miniwob:login-user", 3).returns.tolist() == [1] * 3
    for reply, length in (('click "Login"', 1), ("scroll down", 2)):
        scores = gpu_envs.evaluate_text(lambda xs, x=reply: [x], "miniwob:login-user", 1, {"max_episode_steps": 2})
        assert (scores.returns.item(), scores.lengths.item()) == (-1, length)

    def choose(episodes):
        wanted = [
            each[0].text.splitlines()[1].removeprefix("Select ").partition(" from the list")[0] for each in episodes
        ]
        return ['click "Submit"' if each[1:] else f"select 1 {x}" for each, x in zip(episodes, wanted, strict=True)]

    assert gpu_envs.evaluate_text(choose, "miniwob:choose-list", 3).returns.tolist() == [1] * 3


@pytest.mark.slow
@in_browser
def test_a_small_network_learns_to_type(without_export):
    flags = "--preset miniwob-typing --env-id miniwob:enter-text --total-timesteps 400 --num-envs 8 --eval-episodes 8"
    assert train("gigpo_gpu", flags, quick=False)["eval_success"] >= 0.9
