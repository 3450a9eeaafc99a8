"""Ways to run the scripts, shared by the tests."""

import contextlib
import dataclasses
import functools
import importlib
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from gpu_benchmark.commands.capture import identical
from gpu_buffers.run import Run, parse_args

ROOT = Path(__file__).parent.parent
# The language script has no tensors to observe, record or export, and test_language.py holds it to the rest.
# IQL takes no environment steps, and has test_iql.py.
SCRIPTS = sorted({path.stem for path in (ROOT / "algos").glob("[!_]*.py")} - {"grpo_lm_gpu", "iql_gpu"})


def module_of(script):
    return importlib.import_module(f"gpu_algos.{script}")


def has_flag(script, flag):
    """For a flag as it is typed, with or without its value."""
    name = flag.split(" ")[0].removeprefix("--").replace("-", "_")
    return any(field.name in (name, name.removeprefix("no_")) for field in dataclasses.fields(module_of(script).Args))


def those_it_has(script, flags):
    return " ".join(flag for flag in re.split(r" (?=--)", flags) if has_flag(script, flag))


SINGLE_RUNS = [script for script in SCRIPTS if not has_flag(script, "--num-seeds")]
SELF_CONTAINED = [script for script in SCRIPTS if not has_flag(script, "--teachers")]

# Importing torch takes seconds, so only these get a process of their own where the code under test is shared.
IN_A_NEW_PROCESS = ("ppo_gpu", "qmix_gpu")

LOOPBACK = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

COMMON = "--device cpu --execution eager --no-progress --eval-episodes 4 --eval-interval 0 --no-verdict"
# A fraction of a second of training that reaches every code path. A script gets those that it has.
SMALL = (
    "--total-timesteps 640 --num-envs 8 --hidden-size 16 --log-interval 100 --channels 2 --num-seeds 3 "
    "--num-steps 5 --num-minibatches 2 --update-epochs 2 --group-size 4 --sequence-length 3"
)
SMALL_REPLAY = "--batch-size 16 --buffer-size 200 --learning-starts 32 --steps-per-update 8"


def single_run(folder):
    """Where the policy is: in the run folder, or for a population in its last member's."""
    return Path(folder, read_json(Path(folder, "config.json")).get("members", [""])[-1])


def quick_flags(script, flags=""):
    replay = SMALL_REPLAY * has_flag(script, "--buffer-size")
    built_in = "--env-id CartPole-v1" * (module_of(script).Args.env_id == "gym:CartPole-v1")
    built_in += "--env-id simple_spread" * (module_of(script).Args.env_id == "foraging")  # it pays from the start
    words = shlex.split(f"{COMMON} {those_it_has(script, SMALL)} {replay} {built_in} {flags}")
    return (
        [*words, "--teachers", teacher_for(words)]
        if has_flag(script, "--teachers") and "--teachers" not in words
        else words
    )


def teacher_for(words):
    """A short PPO run in the environment that these flags name."""
    flags = re.split(r" (?=--)", shlex.join(words))
    return trained_teacher(" ".join(flag for flag in flags if flag.startswith("--env-")))


@functools.cache
def trained_teacher(flags):
    folder = tempfile.mkdtemp(dir=os.environ["XDG_CACHE_HOME"])
    with contextlib.redirect_stdout(None), mock.patch.object(Run, "_export", return_value={"env_steps": 80}):
        train("ppo_gpu", f"{flags} --total-timesteps 80 --run-dir {folder}")
    return folder


def train(script, flags="", quick=True):
    """Run a script in this process, and return its result."""
    module = module_of(script)
    argv = quick_flags(script, flags) if quick else shlex.split(f"--device cpu --no-progress {flags}")
    return module.main(parse_args(module.Args, module.PRESETS, argv))


def stop_at(script, step, flags):
    """Run a script until it gets SIGTERM at that step."""

    class Terminated(Run):
        def end_iteration(self, evaluate=None):
            if self.step >= step:
                signal.raise_signal(signal.SIGTERM)
            super().end_iteration(evaluate)

    with mock.patch.object(module_of(script), "Run", Terminated), pytest.raises(SystemExit) as stopped:
        train(script, flags)
    assert stopped.value.code == 128 + signal.SIGTERM


def resumes_with_the_same_bits(script, step, flags):
    """Leaves the runs `whole` and `resumed`."""
    train(script, f"{flags} --run-dir whole")
    stop_at(script, step, f"{flags} --run-dir resumed")
    train(script, f"{flags} --run-dir resumed")
    return identical(*(torch.load(f"{name}/checkpoint.pt")["state"] for name in ("whole", "resumed")))


def assert_remembers_as_a_gru(network):
    """For a memory of 6 numbers."""
    cell, (x, hidden) = torch.nn.GRUCell(6, 6), torch.randn(2, 5, 6)
    cell.weight_ih, cell.bias_ih = network.of_input.parameters()
    cell.weight_hh, cell.bias_hh = network.of_hidden.parameters()
    torch.testing.assert_close(network.remember(network.of_input(x), hidden), cell(x, hidden))


def command(script, flags=""):
    return [sys.executable, str(ROOT / "algos" / f"{script}.py"), *quick_flags(script, flags)]


def shell(argv, **kwargs):
    return subprocess.run([str(word) for word in argv], capture_output=True, text=True, timeout=300, **kwargs)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def read_json(path):
    return json.loads(Path(path).read_text())


def rows(folder, timeless=False):
    """metrics.jsonl, optionally without the columns that depend on the clock."""
    lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    dropped = ("wall_seconds", "charts/SPS", "idle/") if timeless else ()
    return [{name: value for name, value in row.items() if not name.startswith(dropped)} for row in lines]


def closed_over(function):
    """The variables of `main` that a closure uses, by name."""
    return {
        name: cell.cell_contents for name, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True)
    }


def set_up(script, flags=""):
    """Run a script up to its driver. Returns what it gave to `restore`, and its closures, by name."""
    found = {}

    class Ready(Exception):
        pass

    class Paused(Run):
        def restore(self, stream, **parts):
            info = dict(stream._current)
            found.update({name: part for name, part in parts.items() if part is not None})
            found.update(stream=stream, env=stream.env, obs=info.pop("obs"), info=info, args=self.args)

        def accelerate(self, function, capturable=True, calls=1, eager=False):
            found[function.__name__] = function

        def accelerate_and_log(self, function, calls):
            self.accelerate(function)

        def __enter__(self):
            raise Ready

    with mock.patch.object(module_of(script), "Run", Paused):
        try:
            train(script, flags)
        except Ready:
            return found
    raise AssertionError("the script never reached its driver")


def set_up_unscaled(script, flags=""):
    """With raw rewards and plain layers, for values that are computed by hand."""
    return set_up(script, f"{'--preset short' * ('short' in module_of(script).PRESETS)} {flags}")
