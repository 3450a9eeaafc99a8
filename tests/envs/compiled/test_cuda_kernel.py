"""The CUDA kernel without a card: its numbers under Numba's simulator, and its code as NVIDIA's compiler makes it."""

import os
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import shell

import gpu_envs
from gpu_benchmark.commands.doctor.compiled import match_compiled
from gpu_benchmark.commands.doctor.worker import Job
from gpu_benchmark.commands.scripts import TEMPLATES
from gpu_benchmark.studies.ladder import simulators
from gpu_envs.compiled import copies, kernels

IDS = [f"{TEMPLATES['compiled']}:MySim", *(f"{simulators.__name__}:{name}" for name in ("CartPole", "Shop", "Spread"))]
SIMULATED = """
import sys, torch, gpu_envs
from gpu_benchmark.commands.doctor.compiled import largest_difference
from gpu_envs.compiled.copies import CompiledCopies
for env_id in sys.argv[1:]:
    kwargs = {"N": 3} if "Spread" in env_id else {}
    on_cpu = gpu_envs.make(env_id, 5, **kwargs)
    CompiledCopies._on_a_gpu, before = lambda self: True, CompiledCopies._on_a_gpu
    env, CompiledCopies._on_a_gpu = gpu_envs.make(env_id, 5, **kwargs), before
    print(largest_difference(env, on_cpu, 12), env.state["reals"].dtype)
"""


def assembly(env_id, monkeypatch, **kwargs):
    pytest.importorskip("numba_cuda")
    from numba.cuda.np.numpy_support import from_dtype

    from gpu_envs.compiled import cuda

    card = SimpleNamespace(compute_capability=(8, 0))
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: card)
    monkeypatch.setattr(copies.CompiledCopies, "_on_a_gpu", lambda self: True)
    kernel = kernels.KERNELS[gpu_envs.make(env_id, **kwargs).kernel_number]
    signature = tuple(from_dtype(record)[::1] for record in kernel.records)
    with kernels.explaining(kernel.program, cuda.ADVICE):
        return cuda.cuda.compile_ptx(kernel.function, signature, cc=(8, 0))[0]


@pytest.mark.slow
def test_under_the_simulator_it_gives_the_cpus_numbers_in_float32():
    pytest.importorskip("numba_cuda")
    done = shell([sys.executable, "-c", SIMULATED, *IDS], env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"})
    results = [line.split() for line in done.stdout.splitlines()]
    assert [(0 < float(gap) < 1e-3, dtype) for gap, dtype in results] == [(True, "torch.float32")] * 4, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("env_id", IDS, ids=lambda env_id: env_id.rpartition(":")[2])
def test_it_compiles_for_a_card_with_no_arithmetic_in_float64(env_id, monkeypatch):
    code = assembly(env_id, monkeypatch)
    assert re.search(r"\b(mul|fma)[.\w]*\.f32", code)
    # NVIDIA's own sine takes a huge argument to its period with one product in float64.
    assert (
        re.findall(r"\b(?:add|sub|mul|fma|div|sqrt|rcp|setp)[.\w]*\.f64.*", re.sub(r".*0d3BF921FB54442D19;", "", code))
        == []
    )


class Sorting(simulators.CartPole):
    def observe(self, obs):
        obs[0] = np.sort(self.state)[0]


class Allocating(simulators.CartPole):
    def observe(self, obs):
        obs[:] = 2 * self.state


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Sorting", "Allocating"])
def test_what_only_a_cpu_compiles_gets_its_line(name, monkeypatch):
    with pytest.raises(gpu_envs.EnvError, match=r"(?s)--device cpu.*obs\[.\] = .*self.state"):
        assembly(f"{__name__}:{name}", monkeypatch)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_doctors_check(device, tmp_path):
    assert match_compiled(Job(tmp_path, device))["difference"] <= 1e-5 * (torch.device(device).type == "cuda")
