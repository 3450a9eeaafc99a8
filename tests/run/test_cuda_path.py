"""What can be known of the CUDA path without a GPU: on `meta`, and with stand-ins for the card and its graphs."""

import contextlib
import gc
import warnings
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import SCRIPTS, module_of, set_up, train

import gpu_envs
from gpu_benchmark.commands.capture import call_on_meta
from gpu_buffers import ReplayBuffer
from gpu_buffers.run import Run, RunError, checkpoint, execution, hardware, parse_args, tf32
from gpu_benchmark.commands.doctor.op_counter import OpCounter
from gpu_envs.adapters.upload import in_one_copy, upload
from gpu_envs.evaluation import Episodes

CPU, CUDA, META = map(torch.device, ("cpu", "cuda:0", "meta"))


@pytest.fixture
def card(monkeypatch):
    """What torch says of a GPU. Its graphs only note what happens to them."""
    card = SimpleNamespace(capability=(9, 0), events=[])

    @contextlib.contextmanager
    def capturing(graph, stream, capture_error_mode):
        card.events.append("capture" + " while collecting" * gc.isenabled())
        yield

    class Graph:
        def replay(self):
            card.events.append("replay")

        def __del__(self):
            card.events.append("freed")

    answers = {"is_available": True, "current_device": 0, "device_count": 1, "get_device_name": "Test Card"}
    answers |= {"mem_get_info": (2**36, 2**36), "memory_reserved": 0, "memory_allocated": 0}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    for name in ("Stream", "stream", "current_stream", "set_device", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card.capability)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capturing)
    monkeypatch.setattr(hardware, "importlib", SimpleNamespace(util=SimpleNamespace(find_spec=lambda name: name)))
    return card


def run_on_the_card(script="ppo_gpu", flags="", flat=False):
    args = parse_args(module_of(script).Args, module_of(script).PRESETS, flags.split())
    with mock.patch.object(hardware, "has_kernels", lambda device: True):
        return Run(SimpleNamespace(**vars(args)) if flat else args, __file__)


@pytest.mark.parametrize(
    ("script", "flags", "mode"),
    [
        *((script, "", "capture") for script in SCRIPTS),
        ("ppo_gpu", "--num-envs 100 --total-timesteps 1e7", "graph"),
        ("ppo_gpu", "--num-envs 4096 --total-timesteps 1e8", "capture"),
        ("ppo_gpu", "--num-envs 65536 --total-timesteps 1e9", "graph"),
        ("sac_gpu", "--total-timesteps 8e5", "graph"),
    ],
)
def test_auto_compiles_only_a_long_run(card, script, flags, mode):
    assert run_on_the_card(script, flags).execution == mode
    assert run_on_the_card(script, flags, flat=True).execution == "graph"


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


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_convolutions_are_tuned_and_exact_in_fp32(precision):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=precision == "fp32"):
        hardware.choose_convolutions(CUDA, precision)
        assert torch.backends.cudnn.benchmark and torch.backends.cudnn.allow_tf32 == (precision == "tf32")


def test_a_closure_is_captured_without_the_collector_and_freed_with_the_run(card):
    run = run_on_the_card()
    with run:
        step = run.accelerate(lambda: card.events.append("python"))
        for _ in range(6):
            step()
        assert gc.isenabled()
    assert card.events == ["python"] * 3 + ["capture", "python"] + ["replay"] * 3 + ["freed"]


@pytest.mark.parametrize(("exchanges", "asked"), [(False, False), (True, False), (True, True)])
def test_an_exchange_between_ranks_is_captured_only_if_asked_for(card, exchanges, asked, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    count = torch.zeros(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        run = run_on_the_card(flags="--execution capture" * asked)
        run._group.alone = False
        step = run.accelerate(lambda: dist.all_reduce(count.add_(1)) if exchanges else count.add_(1))
        for _ in range(7):
            step()
    finally:
        dist.destroy_process_group()
    assert ("capture" in card.events) == (asked or not exchanges) and (count == 7) == (exchanges and not asked)


@pytest.mark.parametrize("reads", [False, True])
def test_each_evaluation_captures_its_step_unless_it_waits_for_the_device(card, reads, capsys):
    x, accelerator = torch.zeros(()), Run(module_of("ppo_gpu").Args(device="cpu"), __file__)._accelerator
    step = accelerator.capture_evaluation(lambda: x.item() if reads else x.add_(1))
    for _ in range(2):
        with accelerator.evaluation(10):
            for _ in range(10):
                step()
    assert card.events.count("capture") == card.events.count("freed") == 2 * (not reads)
    assert capsys.readouterr().err.count("Evaluation runs eagerly") == reads


@pytest.mark.parametrize("script", SCRIPTS)
def test_an_evaluation_step_could_be_captured(script):
    with mock.patch.object(gpu_envs, "evaluator") as evaluator:
        set_up(script)
    if not evaluator.called:
        pytest.skip("it evaluates in a pool of workers")
    policy, env_id, episodes, _, kwargs, _ = evaluator.call_args.args
    playing = Episodes(policy.to(META), gpu_envs.make(env_id, episodes, META, **kwargs), env_id, 1)
    with torch.no_grad():
        playing.start()
        call_on_meta(playing.step, "evaluation")
    assert playing.ask_every == 16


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


@pytest.mark.sampled
@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_tf32_takes_over_products_and_keeps_their_maths(script, without_export, monkeypatch):
    """A CPU has no TF32, so the run must end where one in fp32 does."""
    flags = "--total-timesteps 160"
    train(script, f"{flags} --run-dir fp32")

    @contextlib.contextmanager
    def products():
        with tf32_on_the_cpu(), tf32.tf32_products():
            yield

    monkeypatch.setattr(hardware, "capability", lambda device: (9, 0))
    monkeypatch.setattr("gpu_buffers.run.run.tf32_products", products)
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
