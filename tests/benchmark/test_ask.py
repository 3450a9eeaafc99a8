"""`gatherrl ask`: what it quotes, what it finds, and what it reads from a run."""

import functools
import json
import math
import re
import sys
from pathlib import Path

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from support import read_json, rows, shell, stop_at, train

from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.ask import command, diagnosis, meaning, search, sections
from gpu_benchmark.studies import questions


@functools.cache
def by_words():
    return search.Index(sections.all_sections(), None)


def titles(answer):
    return re.findall(r"^=== (.*) \(", answer, re.MULTILINE)


def test_every_line_of_the_manual_is_quoted_whole_and_stands_where_it_says():
    quoted = {}
    for section in by_words().sections:
        name, line = section.place.split(":")
        assert section.text.count("```") % 2 == 0 and len(section.text) < 4000
        if name.endswith(".md"):
            quoted.setdefault(name, set()).update(section.text.splitlines())
            assert (sections.MANUAL / name).read_text().splitlines()[int(line) - 1].strip() in section.text
    for name in quoted.keys() - {"reference.md"}:
        lines = (sections.MANUAL / name).read_text().splitlines()
        assert not [line for line in lines if line and line not in quoted[name] and not line.startswith(("#", "<!--"))]
    assert len(quoted) == len(list(sections.MANUAL.rglob("*.md"))) - 1


def test_every_entry_of_the_index_reaches_a_section():
    entries = re.findall(r"^- (.*?): [\[`]", (sections.MANUAL / sections.TOPICS).read_text(), re.MULTILINE)
    assert len(entries) > 50 and set("; ".join(entries).split("; ")) == {
        term for section in by_words().sections for term in section.terms
    }


def test_the_labels_of_the_questions_are_still_in_the_manual():
    text = "\n".join(section.text for section in by_words().sections)
    for split in ("tuning", "held_out"):
        assert not [q for q, right in questions.questions_of(split).items() if not any(x in text for x in right)]


def test_bm25_by_hand():
    texts = ("reward reward shaping", "replay", "replay reward")
    scores, coverage = search.Index([sections.Section("", "", text, ()) for text in texts], None).by_words("rewards?")
    rarity = math.log(4 / 2.5)
    assert scores == pytest.approx([rarity * 2 / (2 + 1.5), 0, rarity / (1 + 1.2)]) and coverage == pytest.approx(1)


@pytest.mark.parametrize(
    ("question", "first", "holds"),
    [
        ("What does --steps_per_update do?", "The flag --steps-per-update", "sac_gpu"),
        ("is --no-anneal-lr wise", "The flag --anneal-lr", "True in"),
        ("--lower-is-better", "gatherrl report", "--lower-is-better: for a score"),
        ("Error: Training diverged: losses/x was the first\n to be non-finite (nan)", "Troubleshooting", "check-env"),
        ("Error: Another live run is using runs/a: wait for it", "Troubleshooting", "Give each seed its own"),
    ],
)
def test_a_flag_or_a_message_finds_its_own_section_first(question, first, holds):
    found = by_words().search(question)[0]
    assert found.title.startswith(first) and holds in found.text


def test_it_says_when_a_flag_does_not_exist_or_nothing_fits():
    answer = command.answer(by_words(), "Should I raise --entropy-coef or --tau?")
    assert answer.startswith("No script or command has the flag --entropy-coef. Did you mean --ent-coef")
    assert answer.count("No script") == 1 and titles(answer)[0] == "The flag --tau"
    assert command.answer(by_words(), "What is the capital of France?") == command.NOTHING


@hypothesis.settings(max_examples=20)
@hypothesis.given(st.lists(st.text() | st.sampled_from(["--tau", "--x" * 200, "ppo", "resume"])).map(" ".join))
def test_any_question_gets_a_short_answer(question):
    assert 0 < len(command.answer(by_words(), question)) < 12_000


@pytest.mark.parametrize("missing", ["extra", "model"])
def test_with_no_model_it_says_so_and_matches_exactly(missing, monkeypatch, capsys):
    if missing == "extra":
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    else:
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    gatherrl(["ask", "how", "do", "I", "resume", "--model", "nobody/nothing"])
    printed = capsys.readouterr().out
    assert ("pip install onnxruntime" if missing == "extra" else "nobody/nothing cannot be loaded") in printed
    assert "only exact matches" in printed and "Runs > Stopping and resuming" in titles(printed)


@pytest.mark.parametrize(
    ("words", "message"), [([], "Give a question"), (["x" * 20_001], "over 20,000"), (["--run", "."], "no run folder")]
)
def test_bad_input_is_refused(words, message):
    with pytest.raises(SystemExit, match=message):
        gatherrl(["ask", *words])


@pytest.mark.parametrize("words", [["--tau is what?", "--model=."], ["--model", ".", "what", "is", "--tau"]])
def test_a_question_may_hold_flags_anywhere(words, capsys):
    gatherrl(["ask", *words])
    assert titles(capsys.readouterr().out)[0] == "The flag --tau"


def test_a_question_does_not_wait_for_torch():
    code = "import sys; from gpu_benchmark.cli import main; main(); print('torch' in sys.modules)"
    printed = shell([sys.executable, "-c", code, "ask", "resume", "--model=."]).stdout
    assert titles(printed) and printed.endswith("\nFalse\n")


def test_a_run_shows_its_own_faults(capsys, without_export):
    train("ppo_gpu", "--run-dir sound")
    assert diagnosis.findings(Path("sound")) == []
    train("dqn_gpu", "--learning-starts 10_000 --env-id MountainCar-v0 --run-dir idle")
    gatherrl(["ask", "--run", "idle", "--model", "."])
    printed = capsys.readouterr().out
    assert "It made no update" in printed and "Troubleshooting > A run that does not learn" in titles(printed)
    train("ppo_gpu", "--learning-rate 1 --max-grad-norm 100 --no-anneal-lr --run-dir wild")
    assert "The entropy has collapsed" in " ".join(diagnosis.findings(Path("wild")))
    stop_at("ppo_gpu", 200, "--env-id Pendulum-v1 --run-dir stopped")
    with Path("stopped/metrics.jsonl").open("a") as file:
        file.write('{"step": 3')
    unfinished, endless = diagnosis.findings(Path("stopped"))
    assert unfinished.startswith("The run is unfinished. At step") and "No training episode has ended" in endless

    records, result = rows("sound"), read_json("sound/result.json")
    for columns, scores, wanted in (
        ({}, {"eval_cut_episodes": 3}, "cut 3 of 4 episodes"),
        ({"charts/episodic_return": -200}, {}, "was -200 in every row"),
        ({"eval/episodic_return": 500}, {"eval_return": 40}, "peaked at 500 and ended at 40"),
        ({"losses/approx_kl": 0.5}, {}, "median approx_kl is 0.5"),
        ({"charts/cut_replies": 0.25}, {}, "25% of the late replies"),
    ):
        Path("sound/metrics.jsonl").write_text("".join(json.dumps(row | columns) + "\n" for row in records))
        Path("sound/result.json").write_text(json.dumps(result | scores))
        (found,) = diagnosis.findings(Path("sound"))
        assert wanted in found


@pytest.mark.parametrize(
    ("actions", "first", "last", "collapsed"),
    [
        ("shape () with 2 choices from 0", 0.69, 0.03, True),
        ("shape () with 2 choices from 0", 0.69, 0.04, False),
        ("shape (2,) with [2 3] choices from 0", 1.7, 0.08, True),
        ("shape (1,) from -2 to 2", 1.4, -1.7, True),
        ("shape (1,) from -2 to 2", 1.4, -1.5, False),
        ("shape (3, 6) from -1 to 1", 8.5, -6, False),
    ],
)
def test_entropy_has_collapsed_at_a_twentieth(actions, first, last, collapsed):
    assert diagnosis.has_collapsed([first, last], actions) == collapsed


@pytest.mark.slow
def test_a_real_model_finds_by_meaning_and_keeps_its_index(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    few = [each for each in by_words().sections if each.place.startswith(("runs.md", "sweeps.md"))]
    index = search.Index(few, embed := meaning.Embedder(command.MODEL))
    question = "Can I unpause an interrupted experiment?"
    assert not search.Index(few, None).search(question)
    assert "Runs > Stopping and resuming" in [each.title for each in index.search(question)[:2]]
    assert not index.search("Who won the world cup?") and "Indexing" in capsys.readouterr().err
    assert np.array_equal(search.Index(few, embed).vectors, index.vectors) and not capsys.readouterr().err

    (stored,) = tmp_path.glob("gatherrl/manual/*")
    stored.write_bytes(stored.read_bytes()[:1000])
    from_folder = meaning.Embedder(str(embed.weights.parents[1]))
    assert np.allclose(from_folder.cached(few[0].passages), index.vectors[: len(few[0].passages)], atol=1e-5)
