"""The generated C and its runtime against eager, with no start-up check in between to catch a fault."""

import math
import os
import platform
import re
import shutil
import subprocess
import sys

import hypothesis
import pytest
import random_programs
import torch
from hypothesis import strategies as st
from support import ROOT, shell

from gpu_buffers.jit import Compiler
from gpu_buffers.jit.c import operations
from gpu_buffers.jit.c.compiler import HERE
from gpu_buffers.jit.check import Changes
from gpu_buffers.jit.program import Program
from gpu_buffers.jit.recorder import Recorder
from gpu_buffers.run.logs.metrics import PendingMetrics
from gpu_buffers.run.messages.errors import Diverged
from gpu_buffers.run.startup.hardware import cpu_info

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")
SEEDS = st.integers(0, 2**31)


@pytest.fixture(scope="module")
def compiler():
    return Compiler(random_programs.fail)


@pytest.fixture
def threads():
    yield torch.set_num_threads
    torch.set_num_threads(1)


def built(function, compiler, all_in_c=True):
    recorder = Recorder(function, Changes())
    recorder.record()
    assert not recorder.trace.problem
    program = Program(recorder.trace, compiler)
    assert program.loops_in_c == all_in_c
    return program


@hypothesis.settings(max_examples=10)
@hypothesis.given(SEEDS)
def test_random_programs(compiler, seed):
    hypothesis.assume(random_programs.compare(seed, compiler))


@hypothesis.settings(max_examples=12)
@hypothesis.given(SEEDS)
def test_random_programs_replayed_through_torch(seed):
    hypothesis.assume(random_programs.compare(seed, None))


@pytest.mark.slow
@pytest.mark.parametrize("command", [pytest.param("cc", marks=pytest.mark.exhaustive), "clang"])
def test_more_random_programs_with_each_compiler_and_three_threads(command, monkeypatch, threads):
    if not shutil.which(command):
        pytest.skip(f"needs {command}")
    monkeypatch.setenv("CC", command)
    monkeypatch.setattr("gpu_buffers.jit.c.source.SHARED_LOOP", 64)
    threads(3)
    compiler = Compiler(random_programs.fail)
    assert sum(random_programs.compare(seed, compiler) for seed in range(30)) > 10


@pytest.mark.slow
def test_the_random_programs_notice_a_wrong_row(compiler, monkeypatch):
    forgets_nan = operations.pointwise.pointwise("{self} > {other} ? {self} : {other}", operations.pointwise.ARITHMETIC)
    monkeypatch.setitem(operations.ROWS, "maximum", forgets_nan)
    monkeypatch.setattr(
        random_programs, "KINDS", [["x.flatten()"], ["torch.maximum(x, y)"], ["x.zero_()"], ["x.exp()"]]
    )
    with pytest.raises(AssertionError, match="Mismatched"):
        for seed in range(40):
            random_programs.compare(seed, compiler)


@pytest.mark.skipif(sys.platform != "linux", reason="preloads the sanitiser's library")
@pytest.mark.slow
def test_under_the_address_and_undefined_behaviour_sanitisers():
    """Each temporary gets a guarded allocation of its own there, so that a stray access cannot land in a neighbour."""
    libraries = [shell(["gcc", f"-print-file-name={name}"]).stdout.strip() for name in ("libasan.so", "libstdc++.so")]
    variables = os.environ | {
        "CC": "gcc -fsanitize=address,undefined -fno-sanitize-recover=all",
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONPATH": str(ROOT / "tests"),
    }
    done = shell([sys.executable, ROOT / "tests" / "under_sanitisers.py"], env=variables)
    assert "All agree" in done.stdout, done.stderr[-3000:]
    assert done.returncode and "heap-buffer-overflow" in done.stderr  # the fault that it plants last


def factor(shape, layout):
    """Whole numbers, whose sums are exact in any order."""
    wide = torch.randint(-3, 4, (shape[0], 2 * shape[1], 2 * shape[2])).float()
    return {
        "dense": wide[:, : shape[1], : shape[2]].contiguous(),
        "transposed": wide[:, : shape[1], : shape[2]].mT.contiguous().mT,
        "stepped": wide[:, ::2, 1::2],
        "shared": wide[:1, : shape[1], : shape[2]].expand(shape),
    }[layout]


SIDES = st.sampled_from([1, 2, 3, 5, 6, 8, 14, 16, 17, 33, 64, 69, 250, 300, 520])
LAYOUTS = st.sampled_from(["dense", "transposed", "stepped", "shared"])


@hypothesis.settings(max_examples=60, suppress_health_check=list(hypothesis.HealthCheck))
@hypothesis.example(2, 5, 48, 528, "dense", "transposed", 2)  # these two are made as dot products
@hypothesis.example(3, 320, 64, 1, "dense", "transposed", 1)
@hypothesis.given(st.integers(1, 3), SIDES, SIDES, SIDES, LAYOUTS, LAYOUTS, st.integers(1, 3))
def test_products_with_bias_and_activation(compiler, threads, batch, rows, depth, columns, left, right, count):
    threads(count)
    a, b, bias = factor((batch, rows, depth), left), factor((batch, depth, columns), right), torch.arange(columns) - 3.0
    program = built(lambda: torch.baddbmm(bias, a, b).relu(), compiler)
    assert torch.equal(program.run(), torch.baddbmm(bias, a, b).relu())
    assert len(program.plan[0]) == 1


def test_the_number_of_threads_changes_no_bit(compiler, threads):
    x, weights, results = torch.randn(2048, 69), torch.randn(69, 64), []

    def layer():
        hidden = (x @ weights).tanh()
        return hidden.T @ x, hidden.sum(0), hidden.square().sum(1), hidden.mean(), hidden.softmax(1)

    for count in (1, 2, 5):
        threads(count)
        results.append(built(layer, compiler).run())
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_large_products_go_to_torch_by_their_shape(compiler, monkeypatch):
    monkeypatch.setattr(operations.reductions, "LARGEST_PRODUCT", 32**3)
    small, large = torch.randn(32, 32), torch.randn(33, 32)
    built(lambda: small @ small, compiler)
    assert torch.equal(built(lambda: large @ small, compiler, all_in_c=False).run(), large @ small)


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sigmoid"])
def test_vector_functions_are_within_three_units_of_the_last_place(name, compiler):
    every_magnitude = torch.arange(-(2**31), 2**31, 4099).int().view(torch.float32)
    edges = torch.tensor([0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 88.72, 88.73, -103.9, 1e-45])
    x = torch.cat([every_magnitude, torch.linspace(-110, 110, 100_001), edges])
    ours, exact = built(lambda: getattr(x, name)(), compiler).run(), getattr(x.double(), name)().float()
    torch.testing.assert_close(ours, exact, rtol=3 * 2**-23, atol=1e-38 if name == "sigmoid" else 2e-45, equal_nan=True)


@pytest.mark.parametrize("shape", [(2**24 + 5, 1), (2**21, 8), (2**20 + 1, 16)])
def test_long_sums_stay_accurate(shape, compiler):
    """Added one by one in float32, these would be wrong by several percent."""
    x = torch.full(shape, 0.1)
    sums = built(lambda: (x.sum(0), x.mean(), x.cumsum(0)[-1].clone(), (x + 1000).std()), compiler).run()
    wanted = [shape[0] * 0.1, 0.1, shape[0] * 0.1, 0.0]
    for ours, right in zip(sums, wanted, strict=True):
        assert ours.flatten()[0].item() == pytest.approx(right, rel=1e-6, abs=1e-9)


def test_integers_overflow_and_divide_as_in_torch(compiler):
    a = torch.tensor([-(2**63), 2**63 - 1, -7, 7, -7, 0] * 3)
    b = torch.tensor([1, -1, 2, -2, -2, 5] * 3)

    def arithmetic():
        return a + a, a * b, a // b, a % b, a / b, -a, a.abs(), a.to(torch.int8) * 100, a.byte() - 9, a.sum()

    program = built(arithmetic, compiler)
    torch.testing.assert_close(program.run(), arithmetic(), rtol=0, atol=0)
    b[0] = -1  # the one quotient that does not fit, on which the processor traps
    assert [each[0].item() for each in program.run()[2:4]] == [-(2**63), 0]
    b[4] = 0
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        program.run()


@pytest.mark.parametrize("bad", [5, -6, 2**40, -(2**63)])
@pytest.mark.parametrize(
    "use",
    [
        lambda x, i: x[i],
        lambda x, i: x.index_select(0, i),
        lambda x, i: x.gather(0, i[:, None]),
        lambda x, i: x.index_copy_(0, i, x[:2] + 1),
        lambda x, i: x.index_add_(0, i, x[:2] + 1),
        lambda x, i: x.scatter_(0, i[:, None], 9.0),
        lambda x, i: x.index_put_((i,), x[0] + 1),
        lambda x, i: x.index_fill_(0, i, 9.0),
    ],
)
def test_an_index_out_of_range_is_an_error_with_its_line_and_writes_nothing(use, bad, compiler):
    x, index = torch.rand(5, 3), torch.tensor([0, 4])
    program, before = built(lambda: use(x, index), compiler), x.clone()
    index[1] = bad
    with pytest.raises(IndexError, match=r"out of range for an axis of size 5.*\n.*test_generated_code.py:\d+: lambda"):
        program.run()
    assert torch.equal(x, before)


@pytest.mark.parametrize("rows", [3, 2**17], ids=["small", "too large to keep whole"])
def test_filling_through_an_index_is_compiled_and_counts_from_the_end(rows, compiler):
    x, index = torch.zeros(rows, 4), torch.tensor([0, -1])

    def fill():
        x.index_fill_(0, index, 1.0).index_fill_(-1, index, 2)
        return x[:2].long().index_fill(0, index[1], index[1])

    program = built(fill, compiler)
    x.zero_()
    assert program.run().tolist() == [[2, 1, 1, 2], [-1] * 4]
    assert x[[0, 1, -1]].tolist() == [[2, 1, 1, 2], [2, 0, 0, 2], [2, 1, 1, 2]]


@pytest.mark.parametrize("other", [lambda: torch.rand(3), lambda: torch.randn(20).mul(torch.randint(9, (1,)))])
def test_calls_in_a_loop_draw_what_eager_calls_draw(other, compiler):
    total = torch.zeros(5, dtype=torch.float64)

    def step():
        total.mul_(0.5).add_(torch.rand(5)).add_(other()[:1])

    program, results = built(step, compiler), []
    for run in (lambda: [step() for _ in range(7)], lambda: program.run(7), lambda: (program.run(3), program.run(4))):
        torch.manual_seed(1)
        total.zero_()
        run()
        results.append((total.clone(), torch.get_rng_state()))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_temporaries_share_memory_and_a_large_arena_is_handed_back(compiler):
    x = torch.rand(2**22)

    def chain():
        y = x
        for _ in range(10):
            y = y - y.mean()
        return y.sum()

    program = built(chain, compiler)
    program.run()
    assert x.nbytes <= program.nbytes < 2.2 * x.nbytes and program.arena.nbytes() == 0


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names the instruction sets of x86 compilers")
@pytest.mark.parametrize(
    ("command", "instruction", "launcher"),
    [
        ("gcc -march=x86-64", "mulps", []),
        ("gcc -march=haswell", "vfmadd231ps.*ymm", [] if "avx2" in cpu_info() else None),
        ("gcc -march=skylake-avx512 -mprefer-vector-width=512", "vfmadd231ps.*zmm", None),
        ("clang -march=skylake-avx512 -mprefer-vector-width=512", "vfmadd231ps.*zmm", None),
        ("aarch64-linux-gnu-gcc -static", r"fmla.*\.4s", ["qemu-aarch64"]),
    ],
)
def test_the_c_is_portable_and_vectorises(command, instruction, launcher, tmp_path):
    """With a launcher, a product and the vector functions are also run, and held to the C library's."""
    if not all(map(shutil.which, [command.split()[0], *(launcher or [])])):
        pytest.skip(f"needs {command}")
    flags = [*command.split(), "-O2", "-fopenmp-simd", "-fno-trapping-math", "-fno-math-errno", "-ffp-contract=fast"]
    flags += [f"-I{HERE}", ROOT / "tests" / "portable.c"]
    assembly = shell([*flags, "-S", "-o", "-"]).stdout
    for function in ("blocks_full", "activate"):
        body = assembly.partition(f"\n{function}")[2].partition(".size")[0]
        assert re.search(instruction.replace("231", r"\d+"), body), function
    if launcher is not None:
        subprocess.run([*flags, "-pthread", "-lm", "-o", tmp_path / "portable"], check=True)
        assert shell([*launcher, tmp_path / "portable"]).stdout == "0 wrong\n"


def replays_as_eager(function, compiler, **tolerance):
    expected = function()
    torch.testing.assert_close(built(function, compiler).run(), expected, equal_nan=True, **tolerance)


@pytest.mark.skipif("amx" in cpu_info(), reason="torch then makes the larger products")
@hypothesis.settings(max_examples=15)
@hypothesis.given(st.sampled_from([1, 2]), SIDES, SIDES, SIDES, LAYOUTS, LAYOUTS, st.sampled_from([0, 1]))
def test_products_of_bfloat16(compiler, batch, rows, depth, columns, left, right, offset):
    """Of small whole numbers, whose sums are exact in any order. An odd offset splits every pair."""

    def whole(shape, layout):
        x = factor(shape, layout)
        memory = torch.randint(-3, 4, (x.untyped_storage().nbytes() // 4 + 1,)).bfloat16()
        return memory.as_strided(x.shape, x.stride(), x.storage_offset() + offset)

    x, y, bias = whole((batch, rows, depth), left), whole((batch, depth, columns), right), torch.ones(1).bfloat16()
    expected = (x.float() @ y.float() + 1).relu().bfloat16()
    assert torch.equal(built(lambda: torch.baddbmm(bias, x, y).relu(), compiler).run(), expected)


def test_rounding_to_bfloat16_is_torchs(compiler):
    x = torch.cat([torch.randn(999), torch.tensor([*random_programs.SPECIAL, 1 + 2**-8, 1 + 3 * 2**-8, 3.4e38])])
    x = torch.cat([x, torch.tensor([0x7F800001, -1], dtype=torch.int32).view(torch.float32)])
    kept = x.bfloat16()
    replays_as_eager(lambda: (x.bfloat16(), kept.float(), kept[:1].expand(3, 5) * kept[:5]), compiler, rtol=0, atol=0)


def test_a_network_under_autocast_is_all_in_c(compiler):
    layers = (
        torch.nn.Linear(5, 32),
        torch.nn.LayerNorm(32),
        torch.nn.ReLU(True),
        torch.nn.Linear(32, 32),
        torch.nn.Tanh(),
    )
    network, x = torch.nn.Sequential(*layers), torch.randn(48, 5)

    def gradients():
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            loss = (network(x).float() - x[:, :1]).square().mean()
        return torch.autograd.grad(loss, list(network.parameters()))

    for found, expected in zip(built(gradients, compiler).run(), gradients(), strict=True):
        assert (found - expected).norm() < 0.1 * expected.norm()  # a ReLU near 0 may flip


@pytest.mark.parametrize("name", ["gelu", "silu", "leaky_relu"])
def test_activations_and_their_gradients(name, compiler):
    x, function = torch.linspace(-9, 9, 1001, requires_grad=True), getattr(torch.nn.functional, name)
    replays_as_eager(
        lambda: (function(x).detach(), torch.autograd.grad(function(x).sum(), x)), compiler, atol=2e-6, rtol=1e-6
    )


@pytest.mark.parametrize("limit", ["none", "causal", "mask", "scale"])
@pytest.mark.parametrize(("heads", "queries", "keys"), [(1, 3, 3), (4, 12, 17)])
def test_attention_and_its_gradients(heads, queries, keys, limit, compiler):
    inputs = [torch.randn(5, length, heads, 8, requires_grad=True) for length in (queries, keys, keys)]
    mask, weights = torch.rand(5, 1, queries, keys) > 0.3, torch.randn(5, heads, queries, 8)
    mask[0, 0, 1] = False
    options = {"none": {}, "causal": {"is_causal": True}, "mask": {"attn_mask": mask}, "scale": {"scale": 2.0}}[limit]

    def attend():
        output = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in inputs), **options)
        return output.detach(), torch.autograd.grad((output * weights).sum(), inputs)

    replays_as_eager(attend, compiler, atol=3e-5, rtol=1e-4)


def test_gathered_outputs_are_logged_as_any_others(compiler):
    x = torch.arange(6.0)
    program = built(lambda: {"one": x.sum(), "many": (x * 2).view(2, 3).T}, compiler)
    pending, outputs = PendingMetrics(torch.device("cpu")), program.run()
    assert outputs["many"].tolist() == [[0, 6], [2, 8], [4, 10]] and outputs.is_as_cut()
    pending.add(outputs, 1, logged=True)
    outputs["one"].zero_()
    assert pending.pop_means() == {"one": 15, "many": 5}
    outputs["many"] = outputs["many"] + 1
    pending.add(outputs, 2, logged=True)
    assert pending.pop_means() == {"one": 0, "many": 6}
    x[:2] = torch.tensor([torch.inf, -torch.inf])
    pending.add(program.run(), 3, logged=False)
    with pytest.raises(Diverged, match="one"):
        pending.read()


@pytest.mark.parametrize("shape", [(7, 16), (5, 128), (3, 512), (2, 528), (3, 2, 48), (40, 256), (64,)])
def test_reductions_along_rows_that_fill_the_lanes(shape, compiler):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    holed = x.clone()
    holed.view(-1)[21] = torch.nan

    def work():
        outer = (0, -1) if x.dim() > 1 else -1
        return x.square().mean(-1), x.sum(outer), x.double().sum(-1), holed.amax(-1), holed.amin(outer), x.softmax(-1)

    torch.testing.assert_close(built(work, compiler).run(), work(), equal_nan=True)


def test_an_empty_tensor_does_not_interrupt_the_c(compiler):
    x = torch.ones(3, 2)
    assert built(lambda: torch.cat([x, torch.arange(0).float().expand(3, 0)], 1) + 1, compiler).run().sum() == 12
