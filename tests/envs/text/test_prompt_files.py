"""A file of prompts, with rewards and tools, as an environment."""

import json
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpu_envs
from gpu_benchmark.cli import main as gatherrl
from gpu_envs import EnvError
from gpu_envs.data.prompts import Settings, row_from, rows_in_split
from gpu_envs.sources import forget_edited_files

CODE = '''
import asyncio, threading, time

TOGETHER = threading.Barrier(16, timeout=20)

def exact(completion, answer): return completion == str(answer)
def batched(completions, prompts, answer, **others): return [len(x) + y for x, y in zip(completions, answer)]
def of_messages(completions): return [len(x[0]["content"]) for x in completions]
def only_even(completion, answer): return None if answer % 2 else 5
def fragile(completion): return -3 * float(completion)
def slow(completion): return time.sleep(float(completion)) or 1
def together(completion): return TOGETHER.wait() >= 0
async def awaited(completion): return await asyncio.sleep(0, 7)
def text(completion): return "1"
def infinite(completion): return float("inf")
def too_few(completions): return [1]
def misspelt(completion, anwser): return 0
def backwards(answer, reply): return 0
def spoken(completion, conversation, notes): return len(conversation) + 10 * len(notes)

def add(a: int, b: int = 1):
    """Add two numbers.

    Args:
        a: the first
        b: the second
    """
    return {"sum": a + b}

def note(text, *, notes):
    """Keep a note."""
    notes.append(text)
    return text * 3

def meet(): return TOGETHER.wait() >= 0
def hang(): time.sleep(5)
def leave(): raise SystemExit("gone")
'''


@pytest.fixture(autouse=True)
def code():
    Path("mine.py").write_text(CODE)
    write({"prompt": f"Say {n}.", "answer": n, "notes": []} for n in range(40))


def write(rows):
    Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def opened(reward="exact", tools="", **kwargs):
    more = {"tools": f"mine.py:{tools}"} if tools else {}
    return gpu_envs.make_text("data.jsonl", 40, reward=f"mine.py:{reward}", **more, **kwargs)


def last_turns(env, replies):
    episodes = env.reset(range(len(replies)))
    env.step(replies)
    return [episode[-1] for episode in episodes]


def calling(*calls):
    made = [{"type": "function", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return {"role": "assistant", "content": "", "tool_calls": made}


@given(st.lists(st.integers(0, 30), min_size=1, max_size=40).filter(lambda x: len(set(x)) > 1), st.randoms())
def test_the_split_keeps_a_prompt_on_one_side_whatever_the_order_and_spacing(numbers, draw):
    def sides(order):
        rows = [row_from(i, {"prompt": f"Say{' ' * (1 + i % 2)}{n}", "n": n}) for i, n in enumerate(order)]
        return [{x.columns["n"] for x in rows_in_split(rows, Settings(split=s), Path())} for s in ("train", "test")]

    training, test = sides(numbers)
    assert not training & test and training | test == set(numbers) and len(test) == math.ceil(len(set(numbers)) / 10)
    assert sides(draw.sample(numbers, len(numbers))) == [training, test]


def test_training_passes_over_its_rows_and_evaluation_plays_each_other_row_once():
    env, asked = opened(), []
    drawn = [seed for rollout in range(9) for seed in env.draw_tasks(1, rollout, 8)]
    assert sorted(drawn[:36]) == sorted(drawn[36:]) == list(range(36)) and drawn[:36] != drawn[36:]
    trained_on = {episode[0].text for episode in env.reset(drawn[:36])}

    def policy(episodes):
        return [asked.append(each[0].text) or each[0].text[4:-1] for each in episodes]

    for count in (None, 1000):
        asked.clear()
        scores = gpu_envs.evaluate_text(policy, "data.jsonl", count, {"reward": "mine.py:exact"})
        assert len(asked) == 4 and len(trained_on | set(asked)) == 40 and scores.returns.tolist() == [1] * 4


def test_a_file_may_mark_its_own_test_rows():
    write(rows := [{"prompt": x, "answer": 0, "split": y} for x, y in zip("abc", ["train", "Test", None], strict=True)])
    assert [[x.line for x in opened(split=side).rows] for side in ("train", "test")] == [[1, 3], [2]]
    write([*rows, {"prompt": "b", "answer": 1}])
    forget_edited_files()
    with pytest.raises(EnvError, match="line 2: this test prompt is also in training, in line 4"):
        opened()


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "a"}, "prompt"),
        ({"prompt": 3}, "a text or a list of messages"),
        ({"prompt": [{"role": "robot", "content": "a"}]}, "needs a role"),
        ({"prompt": [{"role": "assistant", "content": "a"}]}, "must end with the user's message"),
        ({"prompt": "\ud83d"}, "half of a character"),
        ({"prompt": "a", "split": "later"}, "split must be"),
    ],
)
def test_a_faulty_row_is_refused_with_its_line(row, cause):
    write([{"prompt": "fine", "answer": 1}, row])
    with pytest.raises(EnvError, match=f"line 2.*{cause}"):
        opened()


def test_rewards_in_both_forms_are_weighted_and_logged_apart():
    env = opened("batched,only_even,awaited", reward_weights=[1, 2, -1])
    for row, turn in zip(env.rows, last_turns(env, ["abc"] * 8), strict=False):
        n, own = row.columns["answer"], turn.scores
        assert turn.terminated and turn.reward == 3 + n + (0 if n % 2 else 10) - 7
        assert (own["reward/batched"], own["reward/awaited"], math.isnan(own["reward/only_even"])) == (3 + n, 7, n % 2)


def test_as_in_trl_a_prompt_of_messages_gets_its_completion_as_messages():
    write({"prompt": [{"role": "system", "content": "S"}, {"role": "user", "content": x}]} for x in "ab")
    (episode,) = (env := opened("of_messages", system_prompt="Mine")).reset([0])
    env.step(["four"])
    said = [(each["role"], each["content"]) for each in gpu_envs.conversation(episode)]
    assert episode[-1].reward == 4 and said == [("system", "Mine\n\nS"), ("user", said[1][1]), ("assistant", "four")]


def test_a_reward_that_fails_or_hangs_never_pays_better_than_one_that_does_not(caplog):
    turns = last_turns(opened("fragile"), ["1", "x", "2"])
    assert [(x.reward, x.scores["reward_failures"]) for x in turns] == [(-3, 0), (-6, 1), (-6, 0)]
    assert "mine.py:" in caplog.text and "ValueError" in caplog.text
    assert [x.reward for x in last_turns(opened("slow", call_seconds=0.5), ["0", "30"])] == [1, 0]


def test_an_evaluation_says_how_often_a_reward_failed(caplog):
    env = opened("fragile")
    scores = gpu_envs.evaluate_text(lambda playing: ["x"] * len(playing), str(env.path), 1, env.kwargs)
    assert scores.summary()["reward_failures"] == 1 and "failed in 1 of 1 evaluation episodes" in caplog.text


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        ("text", "finite number"),
        ("infinite", "finite number"),
        ("too_few", "each of 2 completions"),
        ("misspelt", "no column.*answer"),
        ("backwards", "the completion first"),
        ("exact,exact", "Two rewards"),
    ],
)
def test_a_faulty_reward_is_named(reward, cause):
    with pytest.raises(EnvError, match=cause):
        last_turns(opened(reward), ["a", "b"])


def test_calls_run_at_once():
    """Each waits for all the others."""
    assert [x.reward for x in last_turns(opened("together"), ["a"] * 16)] == [1] * 16
    assert [x.text for x in last_turns(opened(tools="meet"), [calling(("meet", {}))] * 16)] == ["true"] * 16


def test_tools_are_described_called_in_order_and_answered_in_their_role():
    (episode, other) = (env := opened("spoken", "add,note", max_result_characters=12)).reset([0, 0])
    add, note = (each["function"] for each in episode[0].tools)
    assert add["parameters"]["properties"]["a"] == {"type": "integer", "description": "the first"}
    assert add["parameters"]["required"] == ["a"] and list(note["parameters"]["properties"]) == ["text"]
    env.step([calling(("add", {"a": 2}), ("note", {"text": "hello"})), "done"])
    env.step(["3"])
    assert [(each["role"], each["content"]) for each in gpu_envs.conversation(episode)[1:]] == [
        ("assistant", ""),
        ("tool", '{"sum": 3}'),
        ("tool", "hellohellohe [cut from 15 characters]"),
        ("assistant", "3"),
    ]
    assert (episode[-1].reward, other[-1].reward) == (14, 1)  # each has notes of its own


def test_a_call_that_fails_is_an_observation():
    calls = {
        "TypeError": ("add", {"a": "x"}),
        "missing a required argument: 'a'": ("add", {}),
        "unexpected keyword argument 'notes'": ("note", {"text": "a", "notes": []}),
        "There is no tool sub": ("sub", {}),
        "one JSON object": ("", {}),
        "SystemExit: gone": ("leave", {}),
        "no answer within 0.5 s": ("hang", {}),
    }
    env = opened(tools="add,note,hang,leave", call_seconds=0.5, max_episode_steps=2)
    for cause, turn in zip(calls, last_turns(env, [*map(calling, calls.values())]), strict=True):
        assert turn.text.startswith("Error: ") and cause in turn.text and not turn.done
    env.step([calling(("hang", {}))] * len(calls))  # the last turn's calls are not made
    assert all(x[-1].truncated and x[-1].scores["tool_failures"] == 1 for x in env.episodes)


def test_check_env_takes_the_file(capsys):
    gatherrl(["check-env", "data.jsonl", "--env-kwargs", "reward=mine.py:exact"])
    assert "data.jsonl" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="Nothing scores"):
        gatherrl(["check-env", "data.jsonl"])
