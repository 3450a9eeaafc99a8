import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from language_models import tiny_model
from PIL import Image
from support import ROOT, train

from gpu_algos import grpo_lm_gpu
from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.evaluate.intervals import share_interval
from gpu_benchmark.commands.evaluate.recorded_steps import choice_in, read_questions, score_questions
from gpu_envs import EnvError, json_lines

STEP = {"question": "Wohin führt das?", "options": ["left", "right", "back"], "answer": "B"}


def write(*steps, encoding="utf-8", end="\n"):
    lines = [x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for x in steps]
    (path := Path("steps.jsonl").absolute()).write_bytes(end.join(lines).encode(encoding))
    return path


@pytest.mark.parametrize(
    ("reply", "wanted"),
    [
        *(
            (reply, 1)
            for reply in ("B", "b", " B.", "(B)", "B) right", "**B**", "Answer: B", "The answer is B.", "Right.")
        ),
        *((reply, None) for reply in ("", "D", "A good question", "I think so", "A. Or answer: B", "not left", "Bad")),
    ],
)
def test_a_reply_is_read_only_where_it_names_one_option(reply, wanted):
    assert choice_in(reply, STEP["options"]) == wanted


@given(st.text())
def test_any_reply_is_an_option_or_unreadable(reply):
    assert choice_in(reply, STEP["options"]) in (0, 1, 2, None)


def test_scores_by_hand():
    Image.new("L", (3, 2)).save("a.png")
    path = write(*[STEP] * 3, STEP | {"images": "a.png", "options": {"B": 2, "A": 1}, "answer": 2})
    seen = []
    scores = score_questions(lambda xs: seen.extend(xs) or ["B", "A", "?", "2"], read_questions(path), path)
    assert (scores["accuracy"], scores["readable"], scores["chance"]) == (0.5, 0.75, 0.375)
    assert scores["interval"] == pytest.approx((0.15, 0.85), abs=1e-3)
    assert share_interval(10, 10) == pytest.approx((0.7225, 1), abs=1e-4)
    assert "A. 1\nB. 2" in seen[3][0].text and seen[3][0].images[0].shape == (2, 3, 3)


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_a_file_as_editors_save_it(encoding, end):
    other = {
        " Question": STEP["question"].replace(" ", "\xa0"),
        "OPTIONS": STEP["options"],
        "answer": "right",
        "images": None,
        "id": 7,
    }
    questions = read_questions(write(STEP, "  ", other, "", encoding=encoding, end=end))
    assert [tuple(each) for each in questions] == [(line, STEP["question"], STEP["options"], 1, []) for line in (1, 3)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"question": ', "whole JSON object"),
        ("[1]", "one JSON object"),
        ('{"answer": "A", "answer": "B"}', "same key twice"),
        ({"question": "?", "options": ["a", "b"]}, "no 'answer'"),
        (STEP | {"image": "a.png"}, "Did you mean 'images'"),
        (STEP | {"images": ["missing.png"]}, "cannot be read"),
        (STEP | {"answer": 1}, "neither a letter from A to C"),
        (STEP | {"options": ["B", "A"]}, "the letter of one option and the text of another"),
        (STEP | {"options": ["x", "x"]}, "the same"),
        (STEP | {"options": "x, y"}, "must be a list"),
        (STEP | {"question": 3}, "must be a text"),
    ],
)
def test_a_faulty_line_is_named(line, cause):
    with pytest.raises(EnvError, match=f"steps.jsonl, line 3: .*{cause}"):
        read_questions(write(STEP, "", line))


def test_an_empty_or_huge_file_is_refused(monkeypatch):
    with pytest.raises(EnvError, match="is empty"):
        read_questions(write("", ""))
    monkeypatch.setattr(json_lines, "MOST_BYTES", 10)
    with pytest.raises(EnvError, match="the limit is"):
        read_questions(write(STEP))


def test_the_command(capsys, without_export):
    env_id, sizes = f"{ROOT}/tests/language_models.py:Repeat", {"total_timesteps": 1, "eval_episodes": 1}
    grpo_lm_gpu.main(grpo_lm_gpu.Args(env_id=env_id, model=tiny_model(), run_dir="run", **sizes))
    path = write(*(STEP | {"answer": letter} for letter in "ABC"))
    gatherrl(["eval", "run", "--recorded", str(path)])
    assert "accuracy: 0.33 (95% interval 0.06 to 0.79)" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"line 2: A prompt of 3,0\d\d tokens"):
        gatherrl(["eval", "run", "--recorded", str(write(STEP, STEP | {"question": "a" * 3000}))])
    train("ppo_gpu", "--total-timesteps 1 --run-dir other")
    with pytest.raises(SystemExit, match="no run of a language model"):
        gatherrl(["eval", "other", "--recorded", str(path)])
