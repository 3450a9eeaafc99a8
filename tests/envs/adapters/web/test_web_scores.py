"""What a web task pays, which tasks are scored, and pages with more actions than rows."""

import re
from pathlib import Path

import pytest
import torch
from web_support import GO, browser, in_browser, site  # noqa: F401

import gpu_envs
from gpu_benchmark.cli import main as gatherrl
from gpu_envs import EnvError
from gpu_envs.adapters.web.tasks import open_pages, read_tasks
from gpu_envs.errors import closing
from gpu_envs.registry import for_evaluation

COUNTER = '<script>var n = 0</script><button onclick="n++">Go</button>'


def clicked(check, steps):
    """The rewards, and whether the episode ended in success."""
    with closing(gpu_envs.make_text(site(COUNTER, {"check": check}), max_episode_steps=steps)) as env:
        (episode,) = env.reset([0])
        while env.playing:
            env.step(["click 1"])
    return [turn.reward for turn in episode[1:]], episode[-1].success


@in_browser
@pytest.mark.parametrize(
    ("check", "rewards", "success"),
    [
        ("n && 0.25", [0.25, 0, 0], 0),
        ("n / 2", [0.5, 0.5], 1),
        ("n === 1 ? 0.5 : -0.25", [0.5, -0.75, 0], 0),
        ("n && 0.7 + 0.2 + 0.1", [1], 1),
        ("document.querySelectorAll('p')", [0, 0, 0], 0),
        ("n && document.querySelector('button')", [1], 1),
    ],
)
def test_an_episodes_return_is_its_checks_last_value(check, rewards, success):
    assert clicked(check, 3) == (rewards, success)


@in_browser
@pytest.mark.parametrize(
    ("check", "mended"),
    [("25 * n", "25 * n / 100"), ("n && '0.25'", "n && +'0.25'"), ("({score: n / 4})", "({score: n / 4}).score")],
)
def test_a_check_that_only_looks_true_is_refused(check, mended):
    with pytest.raises(EnvError, match=r"line 1: .*make it give true, false or a number from -1 to 1"):
        clicked(check, 1)
    assert clicked(mended, 1) == ([0.25], 0)


@in_browser
def test_partial_credit_as_rows_and_in_the_checker(capsys):
    env_id = site(COUNTER, {"check": "n / 4"})
    for steps, success in ((1, 0), (4, 1)):
        scores = gpu_envs.evaluate(
            lambda obs: torch.zeros(len(obs)).long(), env_id, 1, env_kwargs={"max_episode_steps": steps}
        )
        assert (scores.returns.item(), scores.scores["success"].item()) == (steps / 4, success)
    with pytest.raises(SystemExit):
        gatherrl(["check-env", env_id])
    assert "gives 0.25 after its solution" in capsys.readouterr().out


@in_browser
def test_without_test_tasks_no_score_is_of_the_test_split():
    env_id = site(GO)
    assert for_evaluation(env_id, {})["split"] == "train"
    with pytest.raises(EnvError, match="score the others with split=train"):
        gpu_envs.evaluate_text(lambda _: ["click 1"], env_id, 1, {"split": "test"})
    assert gpu_envs.evaluate_text(lambda _: ["click 1"], env_id, 1, {"split": "train"}).returns.tolist() == [1]
    Path("site/tasks.jsonl").rename("other.jsonl")
    site(GO, {}, {"split": "test", "instruction": "Press it."})
    assert for_evaluation(env_id, {})["split"] == "test"
    assert for_evaluation(env_id, {"tasks": "other.jsonl"})["split"] == "train"


@in_browser
def test_a_test_task_is_never_trained_on():
    with pytest.raises(EnvError, match="line 2: this test task is trained on in line 1"):
        gpu_envs.make_text(site(GO, {}, {"split": "test"}))
    gpu_envs.make_text(site(GO, {})).close()


@in_browser
def test_a_short_evaluation_is_of_all_parts_of_a_sorted_file():
    env_id = site(GO, *({"check": "window.done" if line < 50 else "false"} for line in range(100)))
    scores = gpu_envs.evaluate_text(lambda xs: ["click 1"] * len(xs), env_id, 12, {"max_episode_steps": 1}, seed=0)
    assert 0.2 < scores.returns.mean() < 0.8


@in_browser
@pytest.mark.parametrize(
    "task",
    [{"page": "crowded.html", "split": "test"}, {"solution": ['click "On"', 'click "Go"']}],
    ids=["a test page", "a later page"],
)
def test_a_page_with_more_actions_than_rows_is_refused_at_the_start(task):
    env_id = site("<a href=crowded.html>On</a>", {}, task, crowded="<button>x</button>" * 59 + GO)
    with pytest.raises(EnvError, match="60 actions, and a policy would see only 48") as refusal:
        gpu_envs.make(env_id)
    with closing(
        gpu_envs.make(env_id, max_elements=int(re.search(r"max_elements=(\d+)", str(refusal.value))[1]))
    ) as env:
        env.reset(seed=0)
        assert env.step(torch.tensor([0]))[4]["action_mask"].sum() == 60
        assert env.step(torch.tensor([59]))[1].tolist() == [1]


@in_browser
@pytest.mark.parametrize("actions", ["click", "all"])
def test_so_is_one_of_miniwob(actions):
    def reset(rows):
        with closing(gpu_envs.make("miniwob:click-checkboxes", actions=actions, max_elements=rows)) as env:
            return env.reset(seed=1)[1]["action_mask"]

    with pytest.raises(EnvError, match="would see only 2") as refusal:
        reset(2)
    assert 2 < reset(rows := int(re.search(r"max_elements=(\d+)", str(refusal.value))[1])).sum() < rows


def test_the_files_that_pages_name_are_opened_for_a_run_to_record(monkeypatch):
    site('<script src="app.js?v=2"></script><a href=next.html>On</a>', next="<img src='../outside.png'>", unused="")
    for name, text in {"site/app.js": 'fetch("my data.json")', "site/my data.json": "", "outside.png": ""}.items():
        Path(name).write_text(text)
    tasks, opened, open_file = read_tasks(folder := Path("site").resolve(), folder / "tasks.jsonl"), [], Path.open
    monkeypatch.setattr(Path, "open", lambda path, mode: opened.append(path.name) or open_file(path, mode))
    open_pages(folder, tasks)
    assert sorted(opened) == ["app.js", "index.html", "my data.json", "next.html"]
