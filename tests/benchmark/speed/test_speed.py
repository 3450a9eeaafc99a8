"""`gatherrl speed`: its arithmetic, reports and plans, and our own workers at tiny sizes. Nothing asserts a time."""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import ROOT

import gpu_envs
from gpu_benchmark.speed import command, docs, machine, peers, suites
from gpu_benchmark.speed.command import speed
from gpu_benchmark.speed.measure import Measurement, measure
from gpu_benchmark.speed.process import OUT_OF_TIME, WORKER_PACKAGE, Conditions
from gpu_benchmark.speed.report import Ratio, figure, ratio, tables
from gpu_benchmark.speed.suites import SUITES, build, names_for
from gpu_benchmark.speed.suites.description import Case, Comparison, Contender, Plan, Suite
from gpu_benchmark.speed.workers import off_policy, priorities, sampling, script, stepping, timing, training

FAKE_WORKERS = """
import os, time
from .timing import Trial

def constant(agents, seconds):
    print("a library's chatter")
    return Trial(lambda: seconds * agents, 2.0)

def turns(agents, file):
    def repeat():
        with open(file, "a") as turns:
            return turns.write("x") and turns.tell()
    return Trial(repeat)

def cores(agents):
    return Trial(lambda: len(os.sched_getaffinity(0)))

def fails_to_start(agents):
    raise RuntimeError("no such scenario")

def fails_later(agents):
    return Trial(iter([1.0]).__next__)

def hangs(agents):
    time.sleep(600)
"""


@pytest.fixture(autouse=True)
def fake_workers(monkeypatch):
    prepare = Conditions.prepare

    def prepare_with_fakes(self):
        prepare(self)
        (self.scratch / WORKER_PACKAGE / "fake.py").write_text(FAKE_WORKERS)

    monkeypatch.setattr(Conditions, "prepare", prepare_with_fakes)


def suite_of(*contenders, targets=None):
    comparisons = [Comparison(contenders[0].name, other.name, targets or {}) for other in contenders[1:]]
    return Suite("a step", [Case("3 agents", {"agents": 3})], list(contenders), comparisons, plotted=True)


def constant(name, seconds=1.0, peer=None):
    return Contender(name, ".fake:constant", {"seconds": seconds}, peer)


def run(tmp_path, suite, seconds=600):
    conditions = Conditions(tmp_path, tmp_path / "logs", 1, time.monotonic() + seconds)
    conditions.prepare()
    return measure("test", suite, 2, conditions, tmp_path / "peers")["3 agents"]


def test_ratio_is_of_the_medians_and_its_range_of_the_pairs():
    assert ratio([1.0, 2.0, 4.0], [5.0, 3.0, 8.0]) == Ratio(middle=2.5, low=1.5, high=5.0)


def test_figures_have_three_digits():
    values = [0.04567, 2.5, 12.34, 99.97, 5712.3]
    assert [figure(value) for value in values] == ["0.0457", "2.50", "12.3", "100", "5,712"]


def test_progress_gives_the_last_intervals_per_unit_of_work():
    trial = timing.from_progress([(10, 30.0), (20, 50.0), (30, 51.0), (50, 55.0)], 2, 29.0)
    assert (trial.repeat(), trial.repeat(), trial.startup_seconds) == (0.1, 0.2, 29.0)
    with pytest.raises(ValueError, match="3 readings"):
        timing.from_progress([(10, 1.0), (20, 2.0)], 2, 0.0)


def test_the_device_is_waited_for_on_both_sides_of_a_timing():
    events = []
    timing.seconds_of(lambda: events.append("work"), 2, lambda: events.append("wait"))
    assert events == ["wait", "work", "work", "wait"]


def test_tables_give_verdicts_start_up_versions_and_gaps():
    results = {
        "ours": Measurement([0.001, 0.002], 20.0, {"torch": "2.13"}),
        "slow": Measurement([0.004, 0.005], 1.0, {"torch": "2.13", "slow": "1.0"}),
        "fast": Measurement([0.002, 0.002], 1.0),
        "gone": Measurement(failure="failed to install: no wheel"),
    }
    text = tables(suite_of(*map(constant, results), targets={"3 agents": 2.5}), {"3 agents": results}, "A CPU.")
    assert {
        "| ours against slow | **3.00** (2.50–4.00), target 2.5: met |",
        "| ours against fast | **1.33** (1.00–2.00), target 2.5: missed |",
        "| ours against gone | not measured |",
        "| ours | 1.50 (20.0 s) |",
        "- gone (3 agents): failed to install: no wheel",
        "A CPU. torch 2.13, slow 1.0.",
    } <= set(text.splitlines())


def test_many_cases_get_a_row_each():
    labels = list("abcdefg")
    suite = Suite(
        "a run", [Case(x, {}) for x in labels], [constant("new"), constant("old")], [Comparison("new", "old")]
    )
    results = {x: {"new": Measurement([1.0], 0.5), "old": Measurement([3.0], 0.25)} for x in labels}
    lines = tables(suite, results, "").splitlines()
    assert {"|  | new | old | new against old |", "| g | 1,000 (0.5 s) | 3,000 (0.2 s) | **3.00** |"} <= set(lines)


def test_what_users_get_is_timed_with_no_execution_flag():
    suite = build("training", Plan())
    assert suite.contenders[1].name == "GatherRL" and suite.comparisons[1].targets
    assert "--execution" not in training.script_flags(**suite.cases[0].arguments, **suite.contenders[1].arguments)


def test_repeats_are_interleaved(tmp_path):
    contenders = [Contender(name, ".fake:turns", {"file": str(tmp_path / "turns")}) for name in "ab"]
    results = run(tmp_path, suite_of(*contenders))
    assert (results["a"].seconds, results["b"].seconds) == ([1, 3], [2, 4])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins processes")
def test_workers_are_pinned_and_share_their_settings(tmp_path, monkeypatch):
    assert run(tmp_path, suite_of(Contender("a", ".fake:cores")))["a"].seconds == [1, 1]
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Nehalem")
    variables = Conditions(tmp_path, tmp_path, threads=2).variables()
    assert "OPENBLAS_CORETYPE" not in variables
    assert (variables["MALLOC_MMAP_MAX_"], variables["OMP_NUM_THREADS"]) == ("0", "2")


def test_failures_are_reported_and_the_rest_are_measured(tmp_path, monkeypatch):
    broken_python = tmp_path / "python"
    broken_python.write_text("#!/bin/sh\necho 'ensurepip is not available'\nexit 1\n")
    broken_python.chmod(0o755)
    monkeypatch.setattr(peers, "sys", SimpleNamespace(executable=str(broken_python), version="3", stderr=sys.stderr))
    suite = suite_of(
        Contender("start", ".fake:fails_to_start"),
        Contender("later", ".fake:fails_later"),
        constant("peer", peer=peers.CPPRB),
        constant("fine"),
    )
    results = run(tmp_path, suite)
    assert results["start"] == Measurement(failure="failed to run: RuntimeError: no such scenario")
    assert results["later"] == Measurement(failure="failed to run: StopIteration")
    assert results["peer"] == Measurement(failure="failed to install: ensurepip is not available")
    assert results["fine"].seconds == [3.0, 3.0]
    assert not list((tmp_path / "peers").glob("*/installed"))


def test_the_deadline_ends_a_worker_and_starts_no_other(tmp_path):
    results = run(tmp_path, suite_of(Contender("stuck", ".fake:hangs"), constant("next")), seconds=0.3)
    assert [result.failure for result in results.values()] == [OUT_OF_TIME, OUT_OF_TIME]
    assert not list((tmp_path / "logs").glob("*next*"))


def test_peers_get_our_release_of_torch():
    assert f"torch=={torch.__version__.partition('+')[0]}" in peers.BENCHMARL.pip_arguments()[0]


def test_the_cuda_plan():
    plan = Plan(device="cuda:1")
    assert all(contender.peer is None for name in SUITES for contender in build(name, plan).contenders)
    for suite in (build(name, plan) for name in names_for(plan)):
        assert all((a.arguments | b.arguments)["device"] == "cuda:1" for a in suite.cases for b in suite.contenders)
    assert next(iter(SUITES)) == "training"
    suite = build("training", plan)
    runs = [
        " ".join(training.script_flags(**case.arguments, **contender.arguments))
        for case in suite.cases
        for contender in suite.contenders
    ]
    wanted = [(agents, mode) for agents in (3, 12, 48) for mode in ("eager", "capture", "graph")]
    for flags, (agents, mode) in zip(runs, wanted, strict=True):
        size = f"--buffer-size {143_183 if agents == 48 else 10**6} "
        for flag in ("--preset original", f"N={agents} ", size, f"--execution {mode}", "cuda:1"):
            assert flag in flags


def test_a_cuda_run_out_of_time_reports_it_in_tables_of_its_own(tmp_path, monkeypatch):
    assert command.CUDA_SECONDS < 8 * 60
    monkeypatch.setattr(machine, "describe", lambda device: "A GPU")
    monkeypatch.setattr(command, "CUDA_SECONDS", 0)
    with pytest.raises(SystemExit, match=r"time was up.*--only training ppo"):
        speed(device="cuda", out=tmp_path)
    assert list(json.loads((tmp_path / "speed.json").read_text())) == [f"{n}-cuda" for n in names_for(Plan("cuda"))]
    assert f"- GatherRL graph (3 agents, 12 agents, 48 agents): {OUT_OF_TIME}" in (tmp_path / "report.md").read_text()


def test_a_partial_run_rewrites_only_its_own_results(tmp_path, monkeypatch):
    monkeypatch.setitem(suites.SUITES, "training", lambda plan: suite_of(constant("a", 1.0), constant("b", 4.0)))
    page, record = tmp_path / "speed.md", tmp_path / "record.json"
    kept = "<!-- results:training-cuda -->\nkept\n<!-- /results:training-cuda -->\nAfter\n"
    page.write_text(f"Before\n<!-- results:training -->\nstale\n<!-- /results:training -->\n{kept}")
    record.write_text(json.dumps({"training": "stale", "training-cuda": "kept"}))
    speed(only=("training",), repeats=2, out=tmp_path / "out", docs=page, record=record)

    text, raw = page.read_text(), json.loads(record.read_text())
    assert text.startswith("Before\n") and text.endswith(kept) and "stale" not in text
    assert "| a against b | **4.00** (4.00–4.00) |" in text and machine.describe("cpu") in text
    assert "(speed.png)" in text and (tmp_path / "speed.png").exists()
    assert raw["training-cuda"] == "kept"
    assert raw["training"]["cases"]["3 agents"]["contenders"]["b"]["seconds"] == [12.0, 12.0]


def test_a_failure_of_ours_is_written_down_and_fails_the_command(tmp_path, monkeypatch):
    monkeypatch.setitem(suites.SUITES, "training", lambda plan: suite_of(Contender("a", ".fake:fails_to_start")))
    with pytest.raises(SystemExit, match="own measurements failed"):
        speed(only=("training",), out=tmp_path)
    assert "no such scenario" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_docs_have_a_place_for_every_suite(device):
    page = (ROOT / "docs" / "speed.md").read_text(encoding="utf-8")
    for name in names_for(Plan(device)):
        key = Plan(device).key(name)
        placed = docs.with_place_for(page, key)
        assert placed.startswith(page.rstrip()) and docs.with_place_for(placed, key) == placed
        assert r"C:\1" in docs.replace_block(placed, key, r"C:\1")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"device": "gpu"}, "no device 'gpu'"),
        ({"device": "cuda", "only": ("ranks",)}, "ranks measures only a CPU"),
        ({"device": "cuda:99"}, "GPU"),
        ({"only": ("trainig",)}, "training pendulum ppo updates"),
        ({"agents": (3, 0)}, "--agents has 0"),
        ({"repeats": 0}, "--repeats is 0"),
        ({"threads": 10_000}, "--threads is 10000"),
        ({"docs": Path("no-such-page.md")}, "cannot rewrite"),
        ({"docs": Path(timing.__file__)}, "<!-- results:training -->"),
    ],
)
def test_bad_input_is_refused_before_any_work(tmp_path, flags, message):
    with pytest.raises(SystemExit, match=f"^gatherrl speed: .*{message}"):
        speed(out=tmp_path / "out", peers=False, **flags)
    assert not (tmp_path / "out").exists()


def test_without_a_compiler_eager_is_not_timed_as_compiled(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(SystemExit, match="compiler"):
        training.ours(2, 5, "cpu", "compile")
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(SystemExit, match="no C compiler"):
        training.ours(2, 5, "cpu", "auto")


def test_a_transition_has_simple_spreads_size():
    assert sampling.transition_bytes(3) == 4 * 3 * (18 + 5 + 1 + 18) + 1


@pytest.mark.parametrize(
    "start",
    [
        lambda: sampling.ours(3, 2000, "cpu", reuse_output=False),
        lambda: sampling.ours(3, 2000, "cpu", reuse_output=True),
        lambda: sampling.plain_copy(3, 2000, "cpu"),
        lambda: stepping.ours(3, 4, "cpu", "eager"),
        lambda: priorities.ours(10_000, "cpu", "eager"),
        lambda: off_policy.our_update("dqn", "cpu", "eager"),
        lambda: training.ours(2, 5, "cpu", "auto"),
        lambda: script.whole_run("ppo_gpu", "--total-timesteps 4096 --eval-episodes 2", "cpu", "eager"),
    ],
    ids=["sample", "sample-out", "copy", "step", "priorities", "update", "train", "whole"],
)
@pytest.mark.slow
def test_our_workers_run(start, monkeypatch):
    monkeypatch.setattr(timing, "REPEAT_SECONDS", 0.001)
    assert start().repeat() > 0


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_the_peer_is_scored_on_our_evaluations_episodes(env_id):
    def policy(obs):
        return (obs[:, 2] > 0).long() if env_id == "CartPole-v1" else -obs[:, 2:].clamp(-2, 2)

    model = SimpleNamespace(predict=lambda obs, deterministic: (policy(torch.tensor(obs)).numpy(), None))
    ours = gpu_envs.evaluate(policy, env_id, off_policy.EPISODES).summary()["episodic_return"]
    assert off_policy.their_score(model, env_id) == pytest.approx(ours, rel=1e-3)
