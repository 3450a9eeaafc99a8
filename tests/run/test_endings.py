"""A run ends, and says what happened: endless episodes, hangs, exits, signals, no updates and undefined scores."""

import contextlib
import csv
import itertools
import os
import re
import signal
import subprocess
import sys
import threading
import time
import zipfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from support import ROOT, SCRIPTS, command, has_flag, module_of, read_json, rows, train

import gpu_envs
from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.capture import identical
from gpu_buffers.run import Run, RunError
from gpu_buffers.run.ending.budget import budget_warning, count_updates
from gpu_buffers.run.logs.metrics import mean_of, weighted_mean_of
from gpu_buffers.run.startup.process import refusals_as_messages
from gpu_buffers.run.stopping import signals, simulator_faults
from gpu_buffers.run.store.upgrade import roles_of
from gpu_envs import EnvError
from gpu_envs.adapters.workers import supervisor
from gpu_envs.adapters.workers.simulators import WorkerSimulators
from gpu_envs.evaluation import episodes as evaluation

pytestmark = pytest.mark.usefixtures("without_export")
SIM = f"{ROOT}/tests/troubled.py"
SHORT = "--total-timesteps 80 --run-dir run"
REPLAY_SCRIPTS = [script for script in SCRIPTS if has_flag(script, "--learning-starts")]


def idle(obs):
    return torch.zeros(len(obs), dtype=torch.int64)


def scored(capsys, *flags):
    """What `gatherrl eval` prints. These simulators ignore actions, so the policy need not be loaded."""
    with mock.patch(
        "gpu_benchmark.commands.evaluate.tasks.load_program", lambda *_: SimpleNamespace(module=lambda: idle)
    ):
        capsys.readouterr()
        gatherrl(["eval", "run", *flags])
    return capsys.readouterr().out


def reported(*flags):
    with mock.patch("gpu_benchmark.commands.report.figures.save_figures", lambda analysis, out: []):
        gatherrl(["report", ".", *flags])
    with Path("report/runs.csv").open(newline="") as file:
        return Path("report/report.md").read_text(), list(csv.DictReader(file))


@pytest.mark.filterwarnings("ignore:Evaluation cut")
def test_a_cut_evaluation_says_so_everywhere(monkeypatch, capsys):
    monkeypatch.setattr(evaluation, "LONGEST_UNLIMITED_EPISODE", 30)
    monkeypatch.setattr("gpu_buffers.run.run.LONG_EPISODE", 5)
    result = train("ppo_gpu", f"--env-id {SIM}:Clock --env-kwargs length=40 {SHORT} --log-interval 1")
    assert (result["eval_return"], result["eval_cut_episodes"]) == (30, 4)
    out, err = capsys.readouterr()
    assert "cut short" in out and err.count("No episode has ended in 5 steps") == 1 and "max_episode_steps" in err
    assert "4 of them had not ended and were cut" in scored(capsys)
    whole = scored(capsys, "--env-kwargs", "max_episode_steps=50")
    assert "return: 40.00" in whole and "were cut" not in whole
    text, (run,) = reported()
    assert "30.00, episodes cut short in 1 of 1 runs" in text and run["cut_episodes"] == "4"


def test_episodes_that_end_get_no_such_words(monkeypatch, capsys, caplog):
    monkeypatch.setattr(evaluation, "LONGEST_UNLIMITED_EPISODE", 3)
    monkeypatch.setattr("gpu_buffers.run.run.LONG_EPISODE", 5)
    assert "eval_cut_episodes" not in train("ppo_gpu", f"--env-id {SIM}:Clock {SHORT}")
    assert not capsys.readouterr().err and not caplog.text
    assert "| 3.000 |" in reported()[0]


def test_a_long_evaluation_shows_progress_and_names_the_time_limit_once(monkeypatch, caplog):
    """Each look at the clock finds it a second later."""
    monkeypatch.setattr(evaluation, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    gpu_envs.evaluate(idle, f"{SIM}:Clock", 2, env_kwargs={"length": 50})
    assert re.findall(r"0 of 2 episodes have ended by step (\d+) of at most 30,000", caplog.text) == ["10", "21", "44"]
    assert ["max_episode_steps" in message for message in caplog.messages] == [True, False, False]
    caplog.clear()
    gpu_envs.evaluate(idle, f"{SIM}:Clock", 2, env_kwargs={"length": 50, "max_episode_steps": 15})
    assert "step 10 of at most 15." in caplog.text and "max_episode_steps" not in caplog.text


@pytest.mark.parametrize("script", ["ppo_gpu", "ppo_population_gpu"])
def test_a_signal_ends_the_final_evaluation_with_the_policy_written(script, monkeypatch, capsys):
    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.05)
    Path("ENDLESS").touch()
    with pytest.raises(SystemExit, match="143"):
        train(script, flags := f"--env-id {SIM}:EndlessEvaluation {SHORT}")
    assert len(list(Path("run").rglob("policy.pt2"))) == (1 if script == "ppo_gpu" else 3)
    assert not list(Path("run").rglob("result.json")) and "not yet scored" in capsys.readouterr().err
    Path("ENDLESS").unlink()
    assert train(script, flags)["eval_return"] == 3


def test_a_signal_ends_an_evaluation_in_training_which_resumes_unchanged(monkeypatch):
    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.05)
    flags = f"--env-id {SIM}:EndlessEvaluation --total-timesteps 120 --eval-interval 40"
    Path("ENDLESS").touch()
    with pytest.raises(SystemExit, match="143"):
        train("ppo_gpu", f"{flags} --run-dir run")
    Path("ENDLESS").unlink()
    for folder in ("run", "whole"):
        train("ppo_gpu", f"{flags} --run-dir {folder}")
    assert identical(*(torch.load(f"{folder}/checkpoint.pt")["state"] for folder in ("run", "whole")))
    assert [(row["step"], row.get("eval/episodic_return")) for row in rows("run")] == [(40, None), (80, 3), (120, 3)]


@pytest.mark.parametrize("make", [gpu_envs.make, gpu_envs.make_async])
def test_an_episode_that_always_crashes_is_replayed_only_so_often(make, monkeypatch, caplog):
    """The steps before each crash are enough for the worker to be forgiven the last."""
    monkeypatch.setattr(supervisor, "GOOD_STEPS", 10)
    kwargs = {"length": 20, "trouble": "raise", "at": 12, "worker_processes": 1, "max_failures": 3}
    with pytest.raises(EnvError, match=r"lost one episode of .* 3 times"):
        gpu_envs.evaluate(idle, f"{SIM}:Clock", 1, env_kwargs=kwargs, make=lambda i, device, **more: make(i, **more))
    assert caplog.text.count("the engine is gone") == 3


@pytest.mark.slow
def test_impala_ends_with_an_error_and_its_policy_if_step_1200_always_crashes(capsys):
    flags = f"--env-id {SIM}:Clock --env-kwargs length=2000 trouble=raise at=1200 worker_processes=1 --max-failures 2"
    with pytest.raises(EnvError, match="2 times"):
        train("impala_gpu", f"{flags} {SHORT} --eval-episodes 1")
    assert Path("run/policy.pt2").exists() and "The policy is in run" in capsys.readouterr().err


@pytest.mark.parametrize("where", ["init", "reset", "step"])
@pytest.mark.parametrize(("script", "workers"), [("ppo_gpu", 0), ("ppo_gpu", 1), ("impala_gpu", 1)])
def test_a_simulators_exit_is_an_error(script, workers, where):
    flags = f"--env-id {SIM}:Clock --env-kwargs trouble=exit where={where} worker_processes={workers}"
    message = r"Error: .*The simulator called sys.exit\(0\) in pass_through\(\), at .*troubled.py:\d+\."
    with pytest.raises(SystemExit, match=message), refusals_as_messages():
        train(script, flags)


def test_the_place_of_an_exit_is_found_under_wandbs_hook(monkeypatch):
    from wandb.sdk.lib.exit_hooks import ExitHooks

    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    ExitHooks().hook()
    with pytest.raises(RunError, match=r"sys.exit\(0\) in transition"):
        train("ppo_gpu", f"--env-id {SIM}:Batch --env-kwargs trouble=exit")


def test_so_is_that_of_a_batched_simulator_and_of_a_file_as_it_is_imported():
    with pytest.raises(RunError, match=r"sys.exit\(None\) in transition"):
        train("ppo_gpu", f"--env-id {SIM}:Batch --env-kwargs trouble=exit")
    Path("sim.py").write_text("exit()")
    with mock.patch("sys.stdin"), pytest.raises(SystemExit, match=r"sys.exit\(None\) in <module>\(\), at .*sim.py:1"):
        gatherrl(["check-env", "sim.py:Sim"])


@pytest.mark.parametrize(
    "simulator",
    [
        "Clock --env-kwargs trouble=raise where=close",
        "Clock --env-kwargs trouble=exit where=close",
        "Clock --env-kwargs trouble=raise where=close worker_processes=1",
        "Batch --env-kwargs trouble=close",
    ],
)
def test_a_failing_close_is_a_warning(simulator, capsys, caplog):
    assert train("ppo_gpu", f"--env-id {SIM}:{simulator} {SHORT}") == read_json("run/result.json")
    assert Path("run/policy.pt2").exists() and (Path("IN_TROUBLE").exists() or "Batch" in simulator)
    if "worker" not in simulator:  # a worker writes to the terminal itself
        assert "close() failed, which changes no result" in caplog.text + capsys.readouterr().err
    assert "return: 3.00" in scored(capsys)


def test_one_long_call_gets_a_notice_and_many_short_ones_do_not(monkeypatch, capsys):
    """The samples are taken inside the simulator's steps, so that no load can move them."""
    samples, main = [], threading.get_ident()

    def sample(count):
        for _ in range(count):
            (thread := threading.Thread(target=lambda: samples.append(simulator_faults.lasting_call(main)))).start()
            thread.join()

    env = gpu_envs.make(f"{SIM}:Clock", pause=1)
    env.reset()
    for count in (1, 1, 1, 2):
        with mock.patch("time.sleep", lambda _, count=count: sample(count)):
            env.step(torch.tensor([0]))
    assert samples[:4] == [None] * 4 and re.match(r"in step\(\), at .*troubled.py:\d+", samples[4])

    monkeypatch.setattr(simulator_faults, "NOTICE_SECONDS", 0.03)
    said = []

    def wait_for_notice(_):
        due = time.monotonic() + 60
        while not said and time.monotonic() < due:
            threading.Event().wait(0.01)

    monkeypatch.setattr(simulator_faults, "notify", said.append)
    with simulator_faults.noticing_hangs(), mock.patch("time.sleep", wait_for_notice):
        env.step(torch.tensor([0]))
    assert "over 0.03 s in one call, in step()" in said[0] and "worker_processes" in said[0]


@pytest.mark.parametrize("make", [gpu_envs.make, gpu_envs.make_async])
def test_a_silent_worker_gets_one_notice_before_its_timeout(make, monkeypatch, caplog):
    kwargs = {"trouble": "sleep", "at": 2, "worker_processes": 1, "step_timeout": 1, "max_failures": 1}
    with contextlib.closing(make(f"{SIM}:Clock", **kwargs)) as env:
        env.reset()
        env.step(torch.tensor([0]))
        monkeypatch.setattr(supervisor, "NOTICE_SECONDS", 0.01)
        with pytest.raises(EnvError, match="no answer in time"):
            (env.step if make is gpu_envs.make else partial(env.send, torch.tensor([0])))(torch.tensor([0]))
            while not len(env.receive(timeout=0.02)["id"]):
                pass
    assert caplog.text.count("has been silent for 0.01 s") == 1


def test_a_lost_steps_scores_are_undefined_and_its_other_arrays_stay():
    def arrays(value):
        return {name: np.full((1, 1), value) for name in ("obs", "state", "action_mask")}

    worker, simulators = mock.Mock(rows=range(1)), WorkerSimulators.__new__(WorkerSimulators)
    worker.reply.side_effect = ["its description", arrays(0)]
    vars(simulators).update(description=SimpleNamespace(reward_shape=()), _random=np.random.default_rng())
    simulators._latest = {worker: {**arrays(7), "score_success": np.float32([1])}}
    lost = simulators._lose_step(worker, supervisor.Failure("It died."))
    assert np.isnan(lost["score_success"]).all() and lost["score_success"].dtype == np.float32
    assert [lost[name].item() for name in ("state", "final_state", "action_mask", "final_action_mask")] == [0, 7, 0, 7]


@pytest.mark.parametrize("ignored", [False, True])
def test_sighup_saves_and_stops_unless_it_is_ignored_as_under_nohup(ignored):
    class HungUp(Run):
        def end_iteration(self, evaluate=None):
            for _ in range(2):  # the shell sends one, and so does the system
                signal.raise_signal(signal.SIGHUP)
            super().end_iteration(evaluate)

    before = signal.signal(signal.SIGHUP, signal.SIG_IGN if ignored else lambda *_: None)
    try:
        outcome = contextlib.nullcontext() if ignored else pytest.raises(SystemExit, match="129")
        with mock.patch.object(module_of("ppo_gpu"), "Run", HungUp), outcome:
            train("ppo_gpu", SHORT)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert torch.load("run/checkpoint.pt")["step"] == (80 if ignored else 40)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def live(argv, **kwargs):
    """With Ctrl-C as a terminal has it: a background job ignores it."""
    kwargs |= {"stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(argv, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **kwargs) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        pytest.param("sleep", "stopping without saving", marks=pytest.mark.exhaustive),
        pytest.param("native", "stopping without saving. No checkpoint was due yet.", marks=pytest.mark.slow),
    ],
)
def test_a_hung_step_yields_to_a_second_sigterm(trouble, words):
    flags = f"--env-id {SIM}:Clock --env-kwargs trouble={trouble} length=99 at=70"  # later than the checks at the start
    with live(command("ppo_gpu", flags)) as process:
        wait_for(Path("IN_TROUBLE").exists)
        for _ in range(2):
            time.sleep(1.5)
            assert process.poll() is None
            process.terminate()
        assert words in process.communicate(timeout=60)[1] and process.returncode == 143


@pytest.mark.exhaustive
def test_a_sigterm_that_arrives_twice_waits_for_a_long_iteration():
    flags = f"--env-id {SIM}:Clock --env-kwargs pause=0.2 {SHORT}"
    with live(command("ppo_gpu", flags)) as process:
        wait_for(Path("run/metrics.jsonl").exists)
        for pause in (1, 0.02):
            time.sleep(pause)
            process.terminate()
        message = process.communicate(timeout=60)[1]
    assert process.returncode == 143 and "once this iteration ends" in message and "saved step 40" in message


@pytest.mark.parametrize("program", ["gatherrl", "a copy of a 0.2 script"])
def test_while_torch_is_imported_ctrl_c_is_quiet_and_sigusr1_harmless(program):
    """This torch sends the signals itself."""
    zipfile.ZipFile(ROOT / "tests" / "stored_runs" / "0_2_ppo_gpu.zip").extract("script.py")
    sent = ["SIGINT"] if program == "gatherrl" else ["SIGUSR1", "SIGINT"]
    Path("torch.py").write_text("import signal\n" + "".join(f"signal.raise_signal(signal.{name})\n" for name in sent))
    words = ["-m", "gpu_benchmark", "eval", "run"] if program == "gatherrl" else ["script.py"]
    with live([sys.executable, *words], env={**os.environ, "PYTHONPATH": os.getcwd()}) as process:
        assert process.communicate(timeout=60)[1] == "" and process.returncode == -signal.SIGINT


@pytest.mark.parametrize(
    "script", [name if name == "maddpg_gpu" else pytest.param(name, marks=pytest.mark.slow) for name in REPLAY_SCRIPTS]
)
def test_a_budget_without_an_update_is_named_at_the_start_and_recorded(script, capsys):
    """TD3 updates its critics in pairs."""
    assert train(script, "--learning-starts 48 --total-timesteps 40 --run-dir run")["updates"] == 0
    out, err = capsys.readouterr()
    assert "at step 48. Raise --total-timesteps 40, or lower --learning-starts 48." in err and "no update" in out
    assert "no update in 1 of 1 runs" in reported()[0]
    capsys.readouterr()
    pairs = 2 if script == "td3_gpu" else 1
    assert train(script, "--learning-starts 48 --total-timesteps 41 --run-dir run2")["updates"] == pairs
    assert "no update" not in "".join(capsys.readouterr())


def test_the_warning_agrees_with_the_scripts_loop():
    for envs, starts, period, frequency, total in itertools.product(
        (1, 8), (0, 7, 24), (0.5, 5, 32), (1, 2), range(1, 70)
    ):
        steps, every = range(envs, total + envs, envs), period * frequency
        updates = sum(step // every - (step - envs) // every for step in steps if step >= starts)
        sizes = {"num_envs": envs, "learning_starts": starts, "total_timesteps": total}
        args = SimpleNamespace(**sizes, steps_per_update=period, policy_frequency=frequency)
        assert bool(budget_warning(roles_of(args))) == (updates == 0), args
    assert "or --steps-per-update 32" in budget_warning(
        roles_of(SimpleNamespace(**vars(args) | {"total_timesteps": 40}))
    )


def test_updates_are_counted_over_a_resume_and_for_torchs_optimisers():
    assert train("ppo_gpu", SHORT)["updates"] == 2 * 2 * 2
    assert train("ppo_gpu", f"{SHORT} --total-timesteps 120")["updates"] == 3 * 2 * 2
    weight = torch.zeros(1, requires_grad=True)
    weight.grad, optimizer = torch.ones(1), torch.optim.Optimizer.__new__(torch.optim.Adam)
    optimizer.state = {weight: {"step": torch.tensor(5.0)}}  # its constructor would import torch's compiler
    assert count_updates({"optimizer": optimizer}) == 5 and count_updates({"weight": weight}) is None


@pytest.mark.parametrize(("script", "missing"), [("ppo_gpu", "nan"), ("ppo_gpu", "inf"), ("ppo_population_gpu", "nan")])
def test_an_undefined_score_is_the_mean_over_episodes_that_have_it(script, missing, capsys):
    result = train(script, f"--env-id {SIM}:Batch --env-kwargs missing={missing} {SHORT} --eval-episodes 8")
    scores = {name: value for name, value in result.items() if "arrival" in name or "rescue" in name}
    assert scores == {"eval_arrival": 4, "eval_arrival_share": 0.25, "eval_rescue_share": 0}
    if (script, missing) == ("ppo_gpu", "nan"):
        printed = scored(capsys)
        assert "arrival: 4.00 (95% interval 4.00 to 4.00), in the 2 episodes (25%) that have it" in printed
        assert "rescue: no episode has it" in printed
        text, (run,) = reported("--score", "arrival")
        assert "4.000, of the 25% of episodes that have it" in text and run["share"] == "0.25"
        with pytest.raises(SystemExit, match="undefined in every episode"):
            reported("--score", "rescue")


def test_a_report_lists_a_run_in_which_no_episode_has_the_score():
    for folder, missing in (("never", "nan"), ("always", 2)):
        train("ppo_gpu", f"--env-id {SIM}:Batch --env-kwargs missing={missing} {SHORT} --run-dir {folder}")
    text, runs = reported("--score", "rescue")
    assert [(run["run"], run["state"]) for run in runs] == [("always", "finished"), ("never", "undefined")]
    assert "| 2.000 |" in text and "If runs have no score because they were going badly" in text


def test_summaries_whose_scores_differ_combine_as_their_episodes_would():
    """Arrival: none of 4 episodes, 10 in one of 4, and 5 in all 4. Only the last has any figure of success."""
    none = {"return": 1.0, "arrival_share": 0.0}
    some = {"return": 2.0, "arrival": 10.0, "arrival_share": 0.25, "cut_episodes": 3}
    every = {"return": 6.0, "arrival": 5.0, "success": 0.5}
    pooled = {"return": 3, "arrival": 6, "arrival_share": 5 / 12, "success": 0.5, "success_share": 1 / 3}
    for order in itertools.permutations([none, some, {}, every]):
        assert mean_of(order) == pytest.approx({**pooled, "cut_episodes": 1})
    weighted = weighted_mean_of([none, some, {}], [2, 8, 0])
    assert weighted == pytest.approx({"return": 1.8, "arrival": 10, "arrival_share": 0.2, "cut_episodes": 2.4})
    assert all(mean_of([each, each]) == each for each in (none, some, every, {"charts/dropped_share": 0.5}))
