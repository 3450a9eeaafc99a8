"""Every script survives being stopped, killed, starved of disk and fed NaN."""

import contextlib
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import (
    IN_A_NEW_PROCESS,
    ROOT,
    SCRIPTS,
    command,
    module_of,
    quick_flags,
    read_json,
    rows,
    shell,
    stop_at,
    train,
)

import gpu_envs
from gpu_benchmark.commands.capture import identical
from gpu_benchmark.studies.kills import kill_repeatedly
from gpu_buffers.run import Run, RunError
from gpu_buffers.run.store import folder

pytestmark = pytest.mark.usefixtures("without_export")
every_script = pytest.mark.parametrize("script", SCRIPTS)
# For what `Run` does the same under every script.
with_and_without_replay = pytest.mark.parametrize("script", ["qmix_gpu", "ppo_gpu"])


def checkpoint(run):
    return torch.load(Path(run, "checkpoint.pt"), weights_only=True)


def contents(run):
    return {path.name: path.read_bytes() for path in Path(run).iterdir() if path.is_file()}


@pytest.mark.sampled
@every_script
def test_a_resumed_run_goes_on_bit_for_bit(script, capsys):
    flags = "--eval-interval 250"
    whole = train(script, f"{flags} --run-dir whole")
    stop_at(script, 320, f"{flags} --run-dir parts")
    assert checkpoint("parts")["step"] == 320 and not Path("parts/result.json").exists()
    if script in IN_A_NEW_PROCESS:
        done = shell(command(script, f"{flags} --run-dir parts"))
        assert done.returncode == 0 and "from step 320" in done.stderr, done.stderr
    else:
        train(script, f"{flags} --run-dir parts")
        assert "from step 320" in capsys.readouterr().err
    assert identical(checkpoint("parts")["state"], checkpoint("whole")["state"])
    assert rows("parts", timeless=True) == rows("whole", timeless=True)
    assert read_json("parts/result.json")["eval_return"] == whole["eval_return"]


@pytest.mark.parametrize("script", ["qmix_gpu"])
@pytest.mark.slow
def test_kills_at_random_times_change_nothing(script, tmp_path):
    outcome = kill_repeatedly(command(script, "--total-timesteps 4000"), tmp_path, kills=2, longest_wait=0.05)
    assert outcome.kills and outcome.same_state and outcome.same_metrics


@pytest.mark.sampled
@every_script
def test_a_finished_run_says_so_and_a_larger_total_extends_it(script, capsys):
    first = train(script, "--run-dir run")
    before, early_rows = contents("run"), rows("run")
    assert train(script, "--run-dir run") == first and contents("run") == before
    assert "is finished" in capsys.readouterr().err
    assert train(script, "--run-dir run --total-timesteps 800")["env_steps"] == 800
    assert "annealed schedules jump" in capsys.readouterr().err
    assert rows("run")[: len(early_rows)] == early_rows and rows("run")[-1]["step"] == 800


@with_and_without_replay
def test_other_settings_are_refused_with_the_difference_and_logging_may_change(script):
    stop_at(script, 320, "--run-dir run --gamma 0.5")
    before = contents("run")
    limit = next(name for name in read_json("run/config.json")["env_kwargs"] if name.startswith("max_"))
    with pytest.raises(RunError, match=rf"(?s)--gamma: 0.5 then, 0.6 now.*640 then, 400 now.*{limit}: \d+ then, 7 now"):
        train(script, f"--run-dir run --gamma 0.6 --total-timesteps 400 --env-kwargs {limit}=7")
    assert contents("run") == before
    free = "--log-interval 50 --eval-interval 200 --eval-episodes 3 --checkpoint-seconds 9.5 --precision bf16"
    assert train(script, f"--run-dir run --gamma 0.5 {free}")["eval_episodes"] == 3


@pytest.mark.parametrize("script", ["qmix_gpu"])
@pytest.mark.slow
def test_changed_code_is_refused_unless_allowed_and_outside_episodes_restart(script):
    shutil.copy(ROOT / "algos" / f"{script}.py", "mine.py")
    shutil.copy(ROOT / "tests" / "simulators.py", "sim.py")
    argv = [sys.executable, "mine.py", *quick_flags(script, "--env-id sim.py:Pair --run-dir run")]
    assert shell(argv).returncode == 0
    original = Path("mine.py").read_text()
    for file in ("mine.py", "sim.py"):
        Path(file).write_text(Path(file).read_text() + "# edited\n")
    refused = shell([*argv, "--total-timesteps", "800"])
    assert refused.returncode == 1 and "The script and the simulator changed" in refused.stderr
    allowed = shell([*argv, "--total-timesteps", "800", "--allow-changed-code"])
    assert allowed.returncode == 0 and "episodes restart" in allowed.stderr, allowed.stderr
    assert [path.read_text() for path in Path("run").glob("script.*.py")] == [original]


def test_replay_does_not_join_episodes_across_the_restart_of_an_outside_simulator():
    flags = (
        f"--env-id {ROOT}/tests/simulators.py:Noise --env-kwargs max_episode_steps=50 --buffer-size 640 --run-dir run"
    )
    stop_at("dqn_gpu", 320, flags)
    train("dqn_gpu", flags)
    terminated, done = checkpoint("run")["state"]["replay"]["blocks"]["torch.bool"].view(80, 8, 2).unbind(2)
    assert done.sum(1).tolist() == [0] * 39 + [8] + [0] * 40 and not terminated.any()


@contextlib.contextmanager
def live_run(script):
    argv = command(script, "--run-dir run --total-timesteps 1e9 --checkpoint-seconds 0")
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").stat().st_size)
            yield process
        finally:
            process.kill()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@with_and_without_replay
def test_signals_save_and_a_live_run_keeps_its_folder(script):
    with live_run(script) as process:
        with pytest.raises(RunError, match="Another live run"):
            train(script, "--run-dir run --total-timesteps 1e9")
        assert not Path("run/checkpoint.pt").exists()
        process.send_signal(signal.SIGUSR1)
        wait_for(Path("run/checkpoint.pt").exists)
        first = checkpoint("run")["step"]
        wait_for(lambda: rows("run")[-1]["step"] > first)
        process.send_signal(signal.SIGINT)
        message = process.communicate(timeout=60)[1]
    last = checkpoint("run")["step"]
    assert process.returncode == 130 and last > first and f"saved step {last:,}" in message


@with_and_without_replay
def test_a_full_disk_leaves_the_last_checkpoint(script):
    stop_at(script, 320, "--run-dir run")
    good = Path("run/checkpoint.pt").read_bytes()
    limit = len(good) - 1000
    done = shell(
        command(script, "--run-dir run --checkpoint-seconds 1e-9"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert done.returncode == 1 and "Could not write run/checkpoint.pt" in done.stderr, done.stderr
    assert "Traceback" not in done.stderr and Path("run/checkpoint.pt").read_bytes() == good
    assert not list(Path("run").glob("*.partial")) and train(script, "--run-dir run")["env_steps"] == 640


def flip_a_weight(data):
    weights = next(value for value in checkpoint("run")["state"]["policy"].values() if value.numel() > 50)
    at = data.index(weights.numpy().tobytes())
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("checkpoint.pt", lambda data: data[: len(data) // 2]),
        ("checkpoint.pt", lambda data: b""),
        ("checkpoint.pt", flip_a_weight),
        ("config.json", lambda data: data[:-20]),
        ("metrics.jsonl", lambda data: data[:10]),
    ],
)
@with_and_without_replay
def test_a_damaged_file_is_named_and_left_as_it_is(script, name, damage):
    stop_at(script, 320, "--run-dir run")
    path = Path("run", name)
    path.write_bytes(damaged := damage(path.read_bytes()))
    with pytest.raises(RunError, match=f"{name} is damaged"):
        train(script, "--run-dir run")
    assert path.read_bytes() == damaged


@pytest.mark.sampled
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("what", ["observation", "reward"])
@every_script
def test_divergence_names_what_went_first_and_keeps_the_checkpoint(script, what, bad):
    if what == "observation" and script in ("ppo_pixels_gpu", "drqv2_gpu"):
        pytest.skip("bytes are always finite")
    stop_at(script, 320, "--run-dir run")
    good, real_step, calls = Path("run/checkpoint.pt").read_bytes(), gpu_envs.BatchedEnv.step, []

    def step(self, action):
        obs, reward, terminated, truncated, info = real_step(self, action)
        calls.append(None)
        for tensor in [obs, info["final_obs"]] if what == "observation" else [reward]:
            tensor[3] = bad if len(calls) == 3 else tensor[3]
        return obs, reward, terminated, truncated, info

    message = f"{what} was the first .* near step 344. The checkpoint from step 320 is kept"
    with mock.patch.object(gpu_envs.BatchedEnv, "step", step), pytest.raises(RunError, match=message):
        train(script, "--run-dir run")
    assert Path("run/checkpoint.pt").read_bytes() == good


@every_script
def test_a_diverged_loss_is_named_and_never_saved(script):
    with pytest.raises(RunError, match=r"diverged: \S+ was the first"):
        train(script, "--learning-rate 1e38 --checkpoint-seconds 1e-9 --run-dir run")
    if Path("run/checkpoint.pt").exists():
        assert all(weights.isfinite().all() for weights in checkpoint("run")["state"]["policy"].values())
    assert not Path("run", folder.RESULT).exists()


@pytest.mark.sampled
# IMPALA's simulators are on the host, so it reads every action.
@pytest.mark.parametrize("script", [script for script in SCRIPTS if script != "impala_gpu"])
def test_nothing_is_read_from_the_device_between_rows(script):
    reads = []

    class CountReads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            reads.extend([func] * (func.__name__ in ("item", "tolist", "__bool__", "__float__", "__int__", "numpy")))
            return func(*args, **(kwargs or {}))

    class Counted(Run):
        def end_iteration(self, evaluate=None):
            super().end_iteration(evaluate)
            counts[self.step] = len(reads)

    counts = {}
    with mock.patch.object(module_of(script), "Run", Counted), CountReads():
        train(script, "--log-interval 600")
    assert counts[80] == counts[560] < counts[600]


@pytest.mark.sampled
@every_script
def test_evaluation_is_on_a_grid_and_leaves_training_alone(script):
    train(script, "--run-dir plain")
    train(script, "--run-dir scored --eval-interval 200")
    assert [row["step"] for row in rows("scored") if "eval/episodic_return" in row] == [200, 400, 600]
    assert identical(checkpoint("plain")["state"], checkpoint("scored")["state"])


@pytest.mark.cuda
@pytest.mark.parametrize(("first", "second"), [("cpu", "cuda"), ("cuda", "cpu")])
@every_script
def test_a_checkpoint_opens_on_another_device(script, first, second):
    stop_at(script, 320, f"--run-dir run --device {first} --execution auto")
    assert train(script, f"--run-dir run --device {second} --execution auto")["env_steps"] == 640
