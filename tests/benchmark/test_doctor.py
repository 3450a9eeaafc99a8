"""`gatherrl doctor` on the CPU, with sound scripts and with planted faults."""

import json
import math
import time
from pathlib import Path

import psutil
import pytest
import torch
from support import ROOT, SELF_CONTAINED, module_of, read_json

from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.doctor import checks, command, learning, matching, scheduler
from gpu_benchmark.commands.doctor.checks import Check
from gpu_benchmark.commands.doctor.worker import Job
from gpu_benchmark.commands.scripts import self_contained_scripts

SKIPS_THE_UPDATE = """
from gpu_buffers.jit import RecordedClosure
replay = RecordedClosure.__call__
RecordedClosure.__call__ = lambda self: {} if self.function.__name__ == "update" and self.guards else replay(self)
from gpu_buffers.run.logs.metrics import CallHistory
CallHistory.note_names = lambda self, names: setattr(self, "names", self.names or tuple(names))
"""
BLIND = """
from gpu_buffers.jit.python.guards import Guards
Guards.changed = lambda self: None
"""
SCHEDULE = "optimizer.learning_rate.fill_(args.learning_rate * run.annealing)"
STALE = [
    (SCHEDULE, "stale = args.learning_rate * run.annealing"),
    ("        optimizer.step(", "        optimizer.learning_rate.fill_(stale)\n        optimizer.step("),
]
FAKE = """
import time
def work(job, seconds=0.0, timed=False):
    began = time.time()
    time.sleep(seconds)
    if timed:
        job.wait_until_alone()
    alone = time.time()
    time.sleep(0.3 * timed)
    return {"began": began, "alone": alone, "ended": time.time()}
"""


def plant(name, extra="", edits=()):
    source = (ROOT / "algos" / "ppo_gpu.py").read_text()
    for old, new in edits:
        assert source.count(old) == 1
        source = source.replace(old, new)
    Path(name).write_text(source + extra)


def doctor(flags):
    """Its exit status, and the results by name."""
    try:
        gatherrl(f"doctor --device cpu --out out {flags}".split())
        status = 0
    except SystemExit as stop:
        status = stop.code
    return status, read_json("out/doctor.json")["checks"]


@pytest.mark.slow
def test_a_sound_script_passes_and_a_second_call_adds_to_the_file(capsys):
    status, first = doctor("--scripts ppo_gpu --only capture learns")
    assert status == 0 and [result["status"] for result in first.values()] == ["passed"] * 2
    assert first["learns ppo_gpu"]["exported_return"] >= 300 and first["capture ppo_gpu"]["differing"] == 0
    status, both = doctor("--scripts ppo_gpu")
    assert status == 0 and len(both) == 6 and first.items() <= both.items()
    speed = both["speed ppo_gpu"]
    assert speed["execution"] == "graph" and speed["steps_per_second"] > 0 and speed["peak_bytes"] > 1e8
    # A rollout, its advantages and four epochs. Only a row reads anything or computes the explained variance,
    # in under half of the iterations.
    assert speed["launches"] - speed["loose_operations"] == pytest.approx(6)
    assert speed["loose_operations"] < 35 and 0 < speed["host_syncs"] < 2.5
    row = [line for line in capsys.readouterr().out.splitlines() if line.startswith("ppo_gpu")][-1]
    assert row.split()[:7] == ["ppo_gpu", *["ok"] * 5, "graph"]
    assert read_json("out/doctor.json")["machine"]["versions"]["torch"] == torch.__version__


@pytest.mark.slow
def test_planted_faults_fail(capsys):
    plant("skips.py", SKIPS_THE_UPDATE)
    plant("stale.py", BLIND, STALE)
    plant("raises.py", edits=[(SCHEDULE, "1 / 0")])
    plant("crashes.py", "import ctypes", [(SCHEDULE, "ctypes.string_at(0)")])
    plant("frozen.py", edits=[(SCHEDULE, "optimizer.learning_rate.zero_()")])
    status, results = doctor("--only capture --scripts skips.py stale.py raises.py crashes.py")
    assert status == 1 and [result["status"] for result in results.values()] == ["failed"] * 4
    for name in ("skips", "stale"):
        assert "differ from eager" in (reason := results[f"capture {name}.py"]["reason"]) and "weights" in reason
    assert "1 / 0" in results["capture raises.py"]["traceback"]
    assert "SIGSEGV" in results["capture crashes.py"]["reason"] and "in main" in results["capture crashes.py"]["output"]
    assert "FAILED capture raises.py: ZeroDivisionError" in capsys.readouterr().out

    plant("stale.py")
    status, results = doctor("--only capture learns --scripts stale.py frozen.py")
    assert status == 1 and results["capture stale.py"]["status"] == "passed"
    assert "short of 300" in results["learns frozen.py"]["reason"]


@pytest.mark.exhaustive
def test_a_hang_fails_with_its_line_and_the_deadline_ends_it_too(capsys):
    plant("hangs.py", "import time\ndef hang():\n    time.sleep(1000)\nhang()")
    before, began = set(psutil.Process().children(recursive=True)), time.monotonic()
    status, results = doctor("--only capture --scripts hangs.py --minutes 0.5")
    assert time.monotonic() - began < 60 and results["capture hangs.py"]["status"] == "cut off"
    assert status == 1 and "Not reached, capture: hangs.py" in capsys.readouterr().out
    status, results = doctor("--only capture --scripts hangs.py --timeout 20")
    assert status == 1 and "hung" in results["capture hangs.py"]["reason"]
    assert "in hang" in results["capture hangs.py"]["output"]
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.exhaustive
def test_the_smallest_of_the_other_timings(monkeypatch):
    plan = checks.plan
    monkeypatch.setattr(command, "plan", lambda *args: [c for c in plan(*args) if c.subject.startswith(("256 ", "3 "))])
    status, results = doctor("--only scaling agents gather rejax")
    assert status == 0 and results.pop("rejax 256 environments")["status"] in ("skipped", "passed")
    assert [result["status"] for result in results.values()] == ["passed"] * 3


@pytest.mark.exhaustive
def test_every_check_of_every_script_passes():
    status, results = doctor("--only capture graph learns speed --minutes 60")
    assert status == 0 and [result["status"] for result in results.values()] == ["passed"] * 4 * len(SELF_CONTAINED)


def test_a_timed_check_gets_ready_beside_others_and_runs_alone():
    Path("fake.py").write_text(FAKE)
    sizes = [(1.5, False), (0, True), (0.5, True), (0, True), (0, False)]
    plan = [Check("fake", str(n), "fake:work", {"seconds": s, "timed": t}, t, 1) for n, (s, t) in enumerate(sizes)]
    limits = scheduler.Limits(processes=9, gigabytes=3, deadline=math.inf, silence=100)
    slow, *timed, last = (r for _, r in sorted(scheduler.run_checks(plan, "cpu", limits), key=lambda x: x[0].name))
    assert timed[0]["began"] < slow["ended"] < min(timed[0]["alone"], timed[2]["began"])  # memory held the third back
    for one in timed:
        for other in (slow, *timed, last):
            busy = [(other["began"], other["began"]), (other["alone"], other["ended"])]
            assert other is one or all(end <= one["alone"] or one["ended"] <= start for start, end in busy)


def test_the_plan_covers_every_script_and_an_edit_voids_only_its_own_results():
    plant("mine.py")
    scripts = self_contained_scripts() | {"mine.py": Path("mine.py")}
    plan = checks.plan(scripts, checks.KINDS)
    assert [check.name for check in plan[: len(SELF_CONTAINED)]] == [f"capture {script}" for script in SELF_CONTAINED]
    assert {"scaling 262,144 environments", "agents 48 agents", "rejax 256 environments"} <= {c.name for c in plan}
    assert {
        module_of(script).Args().env_id.removeprefix("gym:") for script in SELF_CONTAINED
    } == learning.THRESHOLDS.keys()

    results = {check.name: {"status": "passed", "code": check.code} for check in plan}
    results[plan[0].name] |= {"status": "cut off", "seconds": 400}
    results[plan[1].name] |= {"status": "failed"}
    plant("mine.py", "# edited")
    again = [check.name for check in command.still_to_do(checks.plan(scripts, checks.KINDS), results, 8)]
    assert again == [plan[1].name, *(f"{kind} mine.py" for kind in checks.SCRIPT_KINDS), plan[0].name]


@pytest.mark.parametrize(
    ("fast", "error"),
    [([1, 5.0], 0), ([1, 5.03], 0.5), ([1, 2], 50), ([1, math.nan], math.inf), ([1, 5, 0], math.inf)],
)
def test_an_error_is_judged_against_what_the_iteration_changed(fast, error):
    """Eager moved by 3, of which 2% is allowed."""
    states = ({"x": [torch.tensor(x, dtype=torch.float64)]} for x in ([1, 2], [1, 5], fast))
    assert matching.state_errors(*states)["x"] == pytest.approx(error, rel=1e-3)


def test_an_environment_without_a_threshold_is_skipped_and_not_passed(tmp_path, monkeypatch):
    monkeypatch.setattr("gpu_benchmark.commands.doctor.watched.tune_process", lambda: None)
    plant("mine.py", edits=[('env_id: str = "CartPole-v1"', 'env_id: str = "Acrobot-v1"')])
    with pytest.raises(learning.Skipped, match="Acrobot-v1"):
        learning.learn(Job(tmp_path, "cpu"), "mine.py")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device gpu", "auto, cpu, cuda or cuda:N"),
        ("--minutes 0", "--minutes"),
        ("--timeout nan", "--timeout"),
        ("--only sped", "Did you mean speed"),
        ("--scripts ppo", "no file or script 'ppo'"),
    ],
)
def test_bad_flags_are_refused_before_any_work(flags, message):
    with pytest.raises(SystemExit, match=message):
        gatherrl(["doctor", *flags.split()])
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "damaged"),
        (json.dumps({"format": 2, "machine": {}, "checks": {}}), "format 2"),
        (
            json.dumps({"format": 1, "machine": {"gpu": "A Card", "versions": {"torch": "2"}}, "checks": {}}),
            "of A Card",
        ),
    ],
)
def test_a_file_that_is_not_this_machines_is_left_alone(content, message, monkeypatch):
    monkeypatch.setattr(command, "examine", lambda *args: {"gpu": None, "cpu": "A CPU", "versions": {"torch": "2"}})
    Path("doctor.json").write_text(content)
    with pytest.raises(SystemExit, match=message):
        gatherrl(["doctor", "--out", "."])
    assert Path("doctor.json").read_text() == content


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_is_an_error():
    with pytest.raises(SystemExit, match="needs a GPU"):
        gatherrl(["doctor", "--device", "cuda"])
