"""What a run chooses on CUDA, what it asks of the device, and TF32."""

import contextlib
import os
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import SCRIPTS, module_of, shell, train

import gpu_envs
from gpu_benchmark.commands.doctor.op_counter import OpCounter
from gpu_buffers import ReplayBuffer
from gpu_buffers.run import Run, RunError, execution, parse_args
from gpu_buffers.run.networks import tf32
from gpu_buffers.run.startup import hardware
from gpu_buffers.run.store import checkpoint
from gpu_envs.adapters.host.upload import in_one_copy, upload
from gpu_envs.evaluation.episodes import Episodes

CPU, CUDA, META = map(torch.device, ("cpu", "cuda:0", "meta"))


@pytest.fixture
def card(monkeypatch):
    """What torch says of a GPU."""
    card = SimpleNamespace(capability=(9, 0))
    answers = {"is_available": True, "current_device": 0, "device_count": 1, "get_device_name": "Test Card"}
    answers |= {"mem_get_info": (2**36, 2**36), "memory_reserved": 0, "memory_allocated": 0}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    for name in ("set_device", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card.capability)
    monkeypatch.setattr(hardware, "importlib", SimpleNamespace(util=SimpleNamespace(find_spec=lambda name: name)))
    return card


def run_on_the_card(script="ppo_gpu", flags=""):
    short = ["--preset=short"] * ("short" in module_of(script).PRESETS)
    args = parse_args(module_of(script).Args, module_of(script).PRESETS, [*short, *flags.split()])
    with mock.patch.object(hardware, "has_kernels", lambda device: True):
        return Run(args, __file__)


@pytest.mark.parametrize(
    ("script", "flags", "mode"),
    [
        *((script, "", "capture") for script in SCRIPTS if script != "selfplay_gpu"),
        ("ppo_gpu", "--num-envs 100 --total-timesteps 1e7", "graph"),
        ("ppo_gpu", "--num-envs 4096 --total-timesteps 1e8", "capture"),
        ("ppo_gpu", "--num-envs 65536 --total-timesteps 1e9", "graph"),
        ("sac_gpu", "--total-timesteps 8e5", "graph"),
    ],
)
def test_auto_compiles_only_a_long_run(card, script, flags, mode):
    assert run_on_the_card(script, flags).execution == mode


def test_a_card_without_kernels_gets_one_sentence(card, capsys):
    error = RuntimeError("CUDA error: no kernel image is available for execution on the device")
    with mock.patch.object(torch, "ones", side_effect=error):
        assert hardware.choose_device("auto") == CPU
        with pytest.raises(RunError, match=r"no kernels for the Test Card.*--device cpu"):
            hardware.choose_device("cuda")
    assert capsys.readouterr().err.endswith("has no kernels for the Test Card, so this run is on the CPU.\n")


def test_an_old_card_or_a_missing_header_is_captured_without_compiling(card, monkeypatch, capsys):
    assert hardware.choose_execution("graph", CUDA) == "graph"
    card.capability = (6, 1)
    assert hardware.choose_execution("graph", CUDA) == "capture"
    card.capability = (7, 5)
    assert hardware.choose_precision("tf32", CUDA) == hardware.choose_precision("tf32", CPU) == "fp32"
    monkeypatch.setattr(hardware, "include_folders", lambda: ["."])
    assert hardware.choose_execution("graph", CUDA) == "capture"
    old, _, _, header = capsys.readouterr().err.splitlines()
    assert "Triton for the Test Card" in old and "Python.h" in header


SWITCHES = """
import torch
from gpu_buffers.run.networks import tf32
from gpu_buffers.run.startup import hardware
backends, x = torch.backends, torch.ones(1, 1, 2, 2)
exec(input())
tf32.product(x, x), tf32.convolution(x, x, [1, 1], [0, 0], [1, 1], 1)
hardware.choose_products(torch.device("cuda"))
tf32.product(x, x), tf32.convolution(x, x, [1, 1], [0, 0], [1, 1], 1)
print(backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32, backends.cudnn.benchmark)
print(*(each.fp32_precision for each in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "earlier",
    [
        "",
        "backends.cuda.matmul.fp32_precision = 'ieee'",
        "backends.fp32_precision = backends.cudnn.conv.fp32_precision = 'tf32'",
    ],
)
def test_float32_is_exact_whatever_was_set_before(earlier):
    variables = os.environ | {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"}
    done = shell([sys.executable, "-c", SWITCHES], input=f"{earlier}\n", env=variables)
    assert done.stdout == "False False True\nieee none none\n", done.stderr


def test_a_simulator_that_turns_tf32_on_leaves_the_learner_exact(monkeypatch, without_export):
    make = gpu_envs.make
    monkeypatch.setattr(
        gpu_envs, "make", lambda *a, **k: (torch.set_float32_matmul_precision("high"), make(*a, **k))[1]
    )
    train("ppo_gpu", "--total-timesteps 40")
    assert torch.backends.cuda.matmul.fp32_precision == "ieee"


@pytest.mark.parametrize(("limit", "steps"), [(500, 16), (11, 11)])
def test_asking_less_often_whether_all_have_ended_changes_no_score(limit, steps):
    scores = []
    for ask_every in (1, 16):
        env = gpu_envs.make("CartPole-v1", 9, max_episode_steps=limit)
        playing = Episodes(lambda obs: obs[:, 0].long() * 0, env, "CartPole-v1", 1, lambda step: mock.Mock(wraps=step))
        playing.ask_every = ask_every
        with OpCounter(CPU) as counter:
            scores.append(playing.play().returns)
    assert torch.equal(*scores) and playing.advance.call_count == steps and counter.waits == 2


@given(
    st.lists(arrays.arrays(st.sampled_from("? u1 f2 f4 f8 i8".split()), arrays.array_shapes(min_side=0)), min_size=1)
)
def test_packed_arrays_arrive_unchanged(values):
    tensors = {str(number): torch.from_numpy(value.T) for number, value in enumerate(values)}
    torch.testing.assert_close(in_one_copy(tensors, CPU), tensors, rtol=0, atol=0, equal_nan=True)


def test_a_simulators_step_is_one_copy_that_the_host_does_not_wait_for():
    step = {"obs": np.ones((3, 4), np.float32), "reward": np.ones(3), "terminated": np.ones(3, bool)}
    with OpCounter(META) as packed:
        assert all(value.is_meta for value in upload(step, META).values())
    with OpCounter(META) as plain:
        assert all(torch.from_numpy(value).to(META).is_meta for value in step.values())
    assert (packed.operations.total(), packed.waits, plain.waits) == (1, 0, 3)


@pytest.mark.parametrize(("steps", "ranks", "fits"), [(10**7, 1, False), (10**5, 1, True), (10**5, 8, False)])
def test_a_checkpoint_that_the_host_cannot_hold_is_refused_at_the_start(steps, ranks, fits, monkeypatch):
    """The buffer has 4 GB, of which the shorter run fills 0.4."""
    rows = ReplayBuffer(10**6, {"obs": torch.zeros(2, 1000)}, META)._blocks[torch.float32]
    monkeypatch.setattr(checkpoint, "free_bytes", lambda device: 2e9)
    with contextlib.nullcontext() if fits else pytest.raises(RunError, match=r"2\.0 GB is free.*--buffer-size"):
        checkpoint.require_host_memory({"replay": rows[:0], "on the host": torch.empty(10**9)}, steps, ranks)


@contextlib.contextmanager
def tf32_on_the_cpu():
    """torch allows autocast to float32 only on CUDA, but its switches take it anywhere."""
    with warnings.catch_warnings(), torch.autocast("cpu"):
        warnings.simplefilter("ignore")
        torch.set_autocast_dtype("cpu", torch.float32)
        yield


class Switches(torch.utils._python_dispatch.TorchDispatchMode):
    """The operands' shapes in each product that is made with TF32 on."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "gatherrl":
            self.shapes.append((*args[0].shape, args[1].shape[-1]))
        return func(*args, **(kwargs or {}))


def test_tf32_is_on_for_hidden_layers_and_their_gradients_alone():
    hidden, last, x = torch.nn.Linear(3, 5), torch.nn.Linear(5, 7), torch.randn(2, 1, 3)
    weights = [*hidden.parameters(), *last.parameters()]
    exact = torch.autograd.grad(last(hidden(x)).square().sum(), weights)
    with tf32_on_the_cpu(), Switches() as switches:
        with tf32.tf32_products():
            features = hidden(x)
            with torch.autocast("cpu", enabled=False):
                y = last(features)
        torch.testing.assert_close(torch.autograd.grad(y.square().sum(), weights), exact)
    assert switches.shapes == [(2, 3, 5), (3, 2, 5)]

    during, multiply = [], torch.Tensor.__matmul__
    switch = torch.backends.cuda.matmul
    with mock.patch.object(torch.Tensor, "__matmul__", lambda a, b: during.append(switch.allow_tf32) or multiply(a, b)):
        tf32.product(x, x.mT)
    assert during == [True] and not switch.allow_tf32


def test_tf32_is_on_for_convolutions_and_their_gradients_only_inside():
    layer, x = torch.nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2), torch.randn(2, 4, 7, 7, requires_grad=True)
    hardware.keep_float32_exact()
    exact, during, switch_on = (
        torch.autograd.grad(layer(x).square().sum(), [x, *layer.parameters()]),
        [],
        tf32.switched_on,
    )

    @contextlib.contextmanager
    def noting(switch, setting):
        with switch_on(switch, setting):
            during.append(torch.backends.cudnn.conv.fp32_precision)
            yield

    with tf32_on_the_cpu(), mock.patch.object(tf32, "switched_on", noting):
        with tf32.tf32_products():
            y = layer(x)
        layer(x)  # as in an evaluation or a bonus
        torch.testing.assert_close(torch.autograd.grad(y.square().sum(), [x, *layer.parameters()]), exact)
    assert during == ["tf32"] * 3 and not torch.backends.cudnn.allow_tf32


@pytest.mark.sampled
@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_tf32_takes_over_products_and_keeps_their_maths(script, without_export, monkeypatch):
    """A CPU has no TF32, so the run must end where one in fp32 does."""
    flags = "--total-timesteps 160"
    train(script, f"{flags} --run-dir fp32")

    @contextlib.contextmanager
    def products(real=tf32.tf32_products):
        with tf32_on_the_cpu(), real():
            yield

    monkeypatch.setattr(hardware, "capability", lambda device: (9, 0))
    monkeypatch.setattr(tf32, "tf32_products", products)
    with mock.patch.object(tf32, "product", wraps=tf32.product) as product:
        train(script, f"{flags} --precision tf32 --run-dir tf32")
    assert product.called
    exact, taken = (torch.load(f"{name}/checkpoint.pt")["state"]["policy"] for name in ("fp32", "tf32"))
    torch.testing.assert_close(taken, exact, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.compiles
def test_tf32_compiles_as_one_graph():
    layer, x, graphs = torch.nn.Linear(3, 5), torch.randn(2, 3), []

    def gradient():
        with tf32.tf32_products():
            y = layer(x)
        return torch.autograd.grad(y.square().sum(), layer.weight)

    with tf32_on_the_cpu(), torch._dynamo.config.patch(trace_autograd_ops=True):
        traced = torch.compile(gradient, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
        torch.testing.assert_close(traced(), gradient())
        torch.testing.assert_close(execution.accelerate(gradient, "compile", CPU)(), gradient())
    assert "tf32_product" in graphs[0]
