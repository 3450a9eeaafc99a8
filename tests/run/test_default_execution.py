"""Whole runs with no execution flag: edited scripts, outside simulators, compilers, the cache and released copies."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from support import ROOT, command, quick_flags, read_json, rows, shell, stop_at, train

import gpu_envs
from gpu_benchmark.commands.capture import identical
from gpu_benchmark.commands.scripts import import_script
from gpu_buffers.jit import Compiler, RecordedClosure
from gpu_buffers.jit.c import compiler
from gpu_buffers.run import RunError, accelerate, parse_args

CPU = torch.device("cpu")
LOSS = "        gradients, norm = clip_gradients("
pytestmark = pytest.mark.usefixtures("without_export")


def state(folder):
    return torch.load(Path(folder, "checkpoint.pt"), weights_only=True)["state"]


def run_file(path, flags):
    module = import_script(Path(path))
    return module.main(parse_args(module.Args, module.PRESETS, flags))


def edited(line, driver=""):
    source = (ROOT / "algos" / "ppo_gpu.py").read_text().replace(LOSS, f"        {line}\n{LOSS}")
    Path("mine.py").write_text(source.replace("            collect_fast()\n", f"            collect_fast(){driver}\n"))
    return 1 + Path("mine.py").read_text().splitlines().index(f"        {line}")


@pytest.fixture
def closures(monkeypatch):
    made, init = [], RecordedClosure.__init__
    monkeypatch.setattr(RecordedClosure, "__init__", lambda self, *a, **k: (init(self, *a, **k), made.append(self))[0])
    return made


@pytest.mark.parametrize(
    ("line", "driver", "cause"),
    [
        ("loss = loss * (1 - run.step / args.total_timesteps)", "", "reads run.step"),
        ("loss = loss * args.gamma_now", "; args.gamma_now = 0.99 ** run.step", "reads args.gamma_now"),
        ("loss = loss if entropy.mean() > 0.5 else 2 * loss", "", "reads a tensor's value"),
    ],
)
def test_an_edit_that_cannot_be_replayed_gets_its_line_and_eager_results(line, driver, cause, capsys):
    number = edited(line, driver)
    for execution in ("auto", "eager"):
        run_file("mine.py", quick_flags("ppo_gpu", f"--execution {execution} --run-dir {execution}"))
    message, place = capsys.readouterr().err.splitlines()
    assert message.startswith(f"update() runs eagerly, which is slower, because it {cause}")
    assert place == f"  mine.py:{number}: {line}"
    torch.testing.assert_close(state("auto")["policy"], state("eager")["policy"], rtol=1e-3, atol=1e-4)
    with pytest.raises(RunError, match=f"(?s)capture mode cannot replay update.*{cause}.*mine.py:{number}"):
        run_file("mine.py", quick_flags("ppo_gpu", "--execution capture"))


def test_a_closure_that_went_eager_stays_eager_after_a_resume():
    edited("loss = loss * args.now", "; args.now = 0.999 ** run.step; run.step == 200 and stop()")
    source = Path("mine.py").read_text()
    stop = "import os, signal\nstop = lambda: os.environ.pop('STOP', 0) and signal.raise_signal(15)\n"
    Path("mine.py").write_text(source.replace("\n\n@dataclass", f"\n{stop}\n@dataclass"))
    run_file("mine.py", quick_flags("ppo_gpu", "--execution auto --run-dir whole"))
    os.environ["STOP"] = "1"
    with pytest.raises(SystemExit):
        run_file("mine.py", quick_flags("ppo_gpu", "--execution auto --run-dir resumed"))
    run_file("mine.py", quick_flags("ppo_gpu", "--execution auto --run-dir resumed"))
    assert identical(state("whole"), state("resumed"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "env_id"),
    [("ppo_gpu", "gym:CartPole-v1"), ("sac_gpu", "envpool:Pendulum-v1"), ("maddpg_gpu", "vmas:navigation")],
)
def test_the_work_around_an_outside_simulator_is_compiled(script, env_id, closures, capsys):
    for execution in ("eager", "capture", "auto"):
        closures.clear()
        limit = "max_steps" if "vmas" in env_id else "max_episode_steps"
        flags = f"--env-id {env_id} --env-kwargs {limit}=20 --total-timesteps 240"
        train(script, f"{flags} --execution {execution} --run-dir {execution}")
    assert identical(state("capture"), state("eager")) and rows("capture", True) == rows("eager", True)
    torch.testing.assert_close(state("auto")["policy"], state("eager")["policy"], rtol=1e-3, atol=1e-3)
    assert [isinstance(step, list) or step.on_host for step in closures[0].program.plan if not is_draw(step)].count(
        False
    ) == 0
    assert not closures[0].eager and closures[-1].program.loops_in_c and "slower" not in capsys.readouterr().err


def is_draw(step):
    return not isinstance(step, list) and step.function.__name__.startswith("rand")


@pytest.mark.parametrize(("interval", "compiled"), [(0, False), (20, True)])
def test_evaluation_is_recorded_once_and_compiled_if_it_is_long(interval, compiled, closures):
    train("ppo_gpu", f"--execution auto --eval-interval {interval}")
    assert len(closures) == 4 and closures[-1].program.loops_in_c == compiled


@pytest.mark.parametrize("execution", ["eager", "capture", "graph"])
def test_a_kept_evaluation_scores_the_policy_as_it_now_is(execution):
    gain = torch.zeros(())

    def policy(obs):
        return (gain * (obs[:, 2] + obs[:, 3]) > 0).long()

    kwargs, returns = {"max_episode_steps": 40}, []
    evaluate = gpu_envs.evaluator(policy, "CartPole-v1", 5, CPU, kwargs, lambda step: accelerate(step, execution, CPU))
    for value in (0, 1, 0):
        gain.fill_(value)
        before = torch.get_rng_state()
        returns.append(evaluate().returns)
        assert torch.equal(torch.get_rng_state(), before)
        assert torch.equal(returns[-1], gpu_envs.evaluate(policy, "CartPole-v1", 5, CPU, kwargs).returns)
    assert returns[0].max() < 15 and returns[1].min() == 40


def fake_compiler(text):
    Path("fake").write_text(f"#!/bin/sh\n{text}\n")
    Path("fake").chmod(0o755)
    return str(Path("fake").resolve())


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("CC", lambda: "no-such-compiler", "Found no C compiler (no-such-compiler"),
        ("CC", lambda: fake_compiler("echo 'cc1: internal error' >&2; exit 1"), "failed (cc1: internal error)"),
        ("CC", lambda: fake_compiler("exit 0"), "The C compiler"),
        ("CC", lambda: fake_compiler("kill -9 $$"), "failed (status -9)"),
        (
            "CC",
            lambda: fake_compiler('case "$*" in *-dM*) exec cc "$@";; esac; exec cc "$@" -o /dev/full'),
            "No space left",
        ),
        ("XDG_CACHE_HOME", lambda: f"{__file__}/cache", "Cannot use the cache"),
    ],
    ids=["missing", "broken", "silent", "killed", "full", "unwritable"],
)
def test_without_a_compiler_or_a_cache_one_sentence_and_capture(variable, value, cause, monkeypatch, capsys):
    monkeypatch.setenv(variable, value())
    train("ppo_gpu", "--execution auto --run-dir run")
    (sentence,) = capsys.readouterr().err.splitlines()
    assert cause in sentence and sentence.endswith("goes on in capture mode, which is slower.")
    assert read_json("run/config.json")["resolved"]["execution"] == "capture"
    train("ppo_gpu", "--run-dir eager")
    assert identical(state("run"), state("eager"))


@pytest.mark.parametrize("first", ["eager", "capture"])
def test_a_resumed_run_keeps_its_mode(first):
    stop_at("ppo_gpu", 200, f"--execution {first} --run-dir run")
    train("ppo_gpu", "--execution auto --run-dir run")
    assert read_json("run/config.json")["resolved"]["execution"] == first


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "gatherrl" / "kernels"


def answer(number=42):
    return Compiler(pytest.fail).build([f"int answer(void) {{ return {number}; }}"])[1].answer()


def test_the_cache_is_keyed_by_source_compiler_and_processor(cache, monkeypatch):
    counts = []
    for change in ("", "", "source", "compiler", "processor"):
        if change == "compiler":
            monkeypatch.setenv("CC", "cc -DOTHER")
        if change == "processor":
            features = compiler.macros(("cc", "-DOTHER"))
            monkeypatch.setattr(compiler, "macros", lambda command: features + b"#define __AVX1024__ 1")  # noqa: B023
        assert answer(7 if change else 42) == (7 if change else 42)
        counts.append(len(list(cache.glob("*.so"))))
    assert counts == [2, 2, 3, 5, 7]


def test_a_compiler_that_is_killed_once_is_run_again(cache, monkeypatch):
    once = 'case "$*" in *-shared*) mkdir killed 2>/dev/null && kill -9 $$;; esac; exec cc "$@"'
    monkeypatch.setenv("CC", fake_compiler(once))
    assert answer() == 42 and Path("killed").exists() and not list(cache.glob("partial-*"))


def test_processes_that_start_at_once_share_a_cache_and_mend_it(cache):
    """It runs the one module alone, as importing torch in each would spread their starts."""
    code = f"import runpy; build = runpy.run_path({compiler.__file__!r})['Compiler'](print).build\n"
    code += "print(build(['int answer(void) { return 42; }'])[1].answer())"
    for _ in ("empty", "cut short"):
        processes = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in range(4)]
        assert [each.communicate()[0] for each in processes] == [b"42\n"] * 4
        assert len(list(cache.glob("*.so"))) == 2
        for library in cache.glob("*.so"):
            library.write_bytes(library.read_bytes()[:3000])


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_group_while_compiling_saves_and_keeps_the_mode(number, monkeypatch, cache):
    monkeypatch.setenv("CC", fake_compiler('case "$*" in *-O1*) touch compiling; sleep 0.3;; esac; exec cc "$@"'))
    argv = command("ppo_gpu", "--execution auto --total-timesteps 1e9 --run-dir run")
    process = subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, start_new_session=True)
    while not Path("compiling").exists():
        assert process.poll() is None
        time.sleep(0.02)
    os.killpg(process.pid, number)
    assert "saved step 40." in process.communicate(timeout=120)[1] and process.returncode == 128 + number
    assert read_json("run/config.json")["resolved"]["execution"] == "graph"


def test_torch_is_left_with_more_threads_than_cores_so_that_they_stop_spinning():
    code = (
        "import os, psutil, torch; from gpu_buffers.run.startup.threads import stop_idle_spinning as stop;"
        "os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2]); torch.set_num_threads(2); torch.ones(2**20);"
        "before = psutil.Process().num_threads(); stop(); stop();"
        "print(psutil.Process().num_threads() - before, torch.get_num_threads())"
    )
    if len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2:
        pytest.skip("needs two cores, on Linux")
    assert shell([sys.executable, "-c", code]).stdout == "2 2\n"
