"""Runs on a file of prompts: what they learn, keep and show."""

import itertools
import json
import shlex
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from language_models import PRINTABLE, tiny_model
from markdown_it import MarkdownIt
from support import LOOPBACK, ROOT, free_port, read_json, rows, shell

from gpu_algos import grpo_lm_gpu
from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.trained import language_policy
from gpu_buffers.run import Run, RunError, parse_args
from gpu_buffers.run.logs.transcripts import read_transcripts
from gpu_envs import EnvError

CODE = '''
def first(completion, answer): return completion[:1] == answer
def length(completions): return [len(x) / 100 for x in completions]
def nothing(completion): return 0
def look(*, answer):
    """See."""
    return answer
'''
MARKUP = "```\n<script>alert(1)</script> ![x](http://localhost/x.png)\x1b[2J"
TASK = "--env-id data.jsonl --reward mine.py:first"
SMALL = "--num-envs 16 --group-size 4 --total-timesteps 48 --max-new-tokens 2 --log-interval 1 --learning-rate 0.01"


@pytest.fixture(autouse=True)
def task():
    Path("mine.py").write_text(CODE)
    write()


def write(before="", solution=lambda answer: answer):
    words = ("".join(letters) for letters in itertools.product("cd.", "cd.", "cd.", "ab"))
    table = ({"prompt": before + x, "answer": x[-1], "solution": solution(x[-1])} for x in words)
    Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in table))


def flags_of(flags):
    return shlex.split(f"--device cpu --no-progress --model {tiny_model()} {TASK} {SMALL} {flags}")


def train(flags):
    return grpo_lm_gpu.main(parse_args(grpo_lm_gpu.Args, grpo_lm_gpu.PRESETS, flags_of(flags)))


def transcripts(run, kind):
    return list(read_transcripts(Path(run, "transcripts", f"{kind}.jsonl")))


def test_a_stored_policy_has_the_precision_that_it_was_trained_in():
    train("--precision bf16 --run-dir run")
    assert language_policy("run", False, "last").dtype == torch.bfloat16


def scored(capsys, words):
    capsys.readouterr()
    gatherrl(["eval", *words.split(), "--json"])
    return json.loads(capsys.readouterr().out)[0]["scores"]


def test_it_learns_and_its_adapter_answers_in_plain_transformers(capsys):
    import peft
    import transformers

    result = train("--reward mine.py:first mine.py:length --num-envs 64 --total-timesteps 2560 --run-dir run")
    assert rows("run")[0]["charts/reward/first"] < 0.4 and result["eval_reward/first"] == 1
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/adapter")
    model = peft.AutoPeftModelForCausalLM.from_pretrained("run/adapter")
    played = transcripts("run", "evaluation")
    assert len(played) == 6
    for asked, reply in (each["messages"] for each in played):
        given = tokenizer.apply_chat_template([asked], add_generation_prompt=True, return_tensors="pt")
        written = model.generate(**given, max_new_tokens=2, do_sample=False)[0, given["input_ids"].shape[1] :]
        assert tokenizer.decode(written, skip_special_tokens=True).strip() == reply["content"]
    assert {path.stat().st_mode for path in Path("run/adapter").iterdir()} == {Path("mine.py").stat().st_mode}

    by_name = scored(capsys, f"{tiny_model()} {TASK} mine.py:length --max-new-tokens 2")
    assert by_name == scored(capsys, "run --checkpoint base") and by_name["reward/first"] < 1
    assert scored(capsys, "run")["episodic_return"] == result["eval_return"]


def test_a_warm_start_teaches_tool_calls_and_needs_solutions():
    write(solution=lambda answer: [{"name": "look"}, answer])
    model = tiny_model(letters=PRINTABLE, max_position_embeddings=512)
    flags = f"--model {model} --tools mine.py:look --warm-start-rollouts 99 --max-new-tokens 4 --eval-episodes 1"
    train(f"{flags} --num-envs 4 --total-timesteps 80 --run-dir run")
    assert rows("run")[-1]["losses/imitation_loss"] < 0.8 * rows("run")[0]["losses/imitation_loss"]
    assert not any("charts/episodic_return" in row for row in rows("run"))  # which would be the solutions'
    write(solution=lambda answer: [{"name": "look"}])
    with pytest.raises(EnvError, match="ends before its episode does"):
        train(flags)


def test_a_resumed_run_has_each_transcript_once_and_notices_an_edit():
    class Killed(Run):
        def end_iteration(self, evaluate=None):
            if self.step == 32:
                signal.raise_signal(signal.SIGTERM)
            super().end_iteration(evaluate)

    train("--run-dir whole")
    with mock.patch.object(grpo_lm_gpu, "Run", Killed), pytest.raises(SystemExit):
        train("--run-dir resumed")
    with open("resumed/transcripts/training.jsonl", "a") as file:
        file.write('{"step": 48, "return": 9}\n{"step": 48, "ret')
    for name in ("mine.py", "data.jsonl"):
        Path(name).write_text((was := Path(name).read_text()).replace("answer", "wanted"))
        with pytest.raises((RunError, EnvError)):
            train("--run-dir resumed")
        Path(name).write_text(was)
    Path("mine.py").write_text(CODE.replace("==", "!="))
    with pytest.raises(RunError, match=r"mine\.py"):
        train("--run-dir resumed")
    Path("mine.py").write_text(CODE)
    train("--run-dir resumed")
    assert len(whole := transcripts("whole", "training")) == 48 and whole == transcripts("resumed", "training")


def test_equal_rewards_are_said_to_teach_nothing(capsys):
    for kl_coef in (0, 0.01):
        train(f"--reward mine.py:nothing --kl-coef {kl_coef} --run-dir {kl_coef}")
        assert "cannot learn" in capsys.readouterr().err and rows(str(kl_coef))[-1]["charts/equal_groups"] == 1
    train("--reward mine.py:length")
    assert "cannot learn" not in capsys.readouterr().err


@pytest.mark.slow
def test_transcripts_stay_text_in_the_report_and_in_wandb():
    write(before=MARKUP)
    train("--track --run-dir runs/a")
    train("--env-id tool_choice --reward --score-actions --eval-episodes 2 --total-timesteps 16 --run-dir runs/b")
    gatherrl(["report", "runs", "--out", "report"])
    page = MarkdownIt().render(next(Path("report").glob("*.md")).read_text())
    assert "&lt;script&gt;" in page and not any(x in page for x in ("<script>", 'src="http', "\x1b"))
    for kind in ("training", "evaluation"):
        table = read_json(next(Path("runs/a").rglob(f"{kind}*.table.json")))
        assert table["columns"] == ["step", "return", "text"] and MARKUP[:-4] in table["data"][0][2]


def test_the_rewards_of_someone_elses_run_need_trust_on_any_file(monkeypatch, tmp_path_factory):
    Path("inbox").mkdir()
    Path("mine.py").rename("inbox/theirs.py")
    train("--reward inbox/theirs.py:first --total-timesteps 16 --run-dir inbox/run")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    Path("other.jsonl").write_text(Path("data.jsonl").read_text())
    for more in ([], ["--env-id", "other.jsonl"]):
        with pytest.raises(SystemExit, match=r"theirs\.py.*--trust"):
            gatherrl(["eval", "inbox/run", *more])


@pytest.mark.slow
def test_two_ranks_make_the_update_of_one():
    """Solutions are the same on any rank, so the warm start's gradient is too. A later rollout keeps its groups."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    flags = "--warm-start-rollouts 1 --num-envs 8 --total-timesteps 24"
    words = [ROOT / "algos/grpo_lm_gpu.py", *flags_of(f"{flags} --group-size 4 --run-dir two")]
    done = shell([*launcher, "--master-port", free_port(), *words], env=LOOPBACK)
    assert done.returncode == 0, done.stderr
    train(f"{flags} --group-size 8 --run-dir one")
    assert rows("two")[0]["losses/imitation_loss"] == pytest.approx(rows("one")[0]["losses/imitation_loss"], rel=1e-5)
    asked = [each["messages"][0]["content"] for each in transcripts("two", "training")]
    assert [len(list(group)) for _, group in itertools.groupby(asked)] == [4] * 4 and len(set(asked)) == 4
    assert read_json("two/result.json")["env_steps"] == 24 and rows("two")[1]["losses/approx_kl"] < 1e-6
    assert torch.load("two/checkpoint.pt")["state"]["rollouts"] == 3
