from types import SimpleNamespace

import pytest
import torch
from torch.torch_version import TorchVersion

from gpu_algos.ppo_gpu import PRESETS, Args, RunningMoments
from gpu_benchmark.commands.capture import replayed
from gpu_buffers import PrioritizedReplayBuffer, ReplayBuffer
from gpu_buffers.run import Adam, Run, RunError, accelerate
from gpu_buffers.run.startup import hardware

CPU = torch.device("cpu")


def quadratic(device="cpu"):
    torch.manual_seed(0)
    weights = [torch.randn(3, 4).to(device).requires_grad_(), torch.randn(5).to(device).requires_grad_()]
    return weights, lambda: (weights[0].T.sin() * 3).square().sum() + weights[1].pow(4).sum()


@pytest.mark.parametrize(
    ("execution", "device"),
    [
        ("eager", "cpu"),
        ("capture", "cpu"),
        ("graph", "cpu"),
        pytest.param("compile", "cpu", marks=[pytest.mark.compiles, pytest.mark.slow]),
        pytest.param("graph", "cuda", marks=pytest.mark.cuda),
    ],
)
def test_adam_gives_the_numbers_of_torch_with_a_changing_learning_rate(execution, device):
    (ours, our_loss), (theirs, their_loss) = quadratic(device), quadratic(device)
    adam, reference = Adam(ours, 0.1, eps=1e-5), torch.optim.Adam(theirs, 0.1, eps=1e-5)
    step = accelerate(lambda: adam.step(adam.gradients(our_loss())), execution, torch.device(device))
    for iteration in range(1, 20):
        adam.learning_rate.fill_(0.1 / iteration)
        reference.param_groups[0]["lr"] = 0.1 / iteration
        step()
        reference.zero_grad()
        their_loss().backward()
        reference.step()
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_capture_freezes_neither_the_learning_rate_nor_the_noise(device):
    weights, loss = quadratic(device)
    adam = Adam(weights, 0.1)

    def update():
        adam.step(adam.gradients(loss()))
        return torch.randn(4, device=device)

    step = replayed(update) if device == "cpu" else accelerate(update, "graph", torch.device(device))
    history = [(step().clone(), weights[0].detach().clone()) for _ in range(7)]
    assert not torch.equal(history[-1][0], history[-2][0]) and not torch.equal(history[-1][1], history[-2][1])
    adam.learning_rate.zero_()
    step()
    assert torch.equal(weights[0], history[-1][1])


def test_auto_on_a_cpu_is_graph_and_flat_args_get_the_upgrade_step():
    args = Args(device="cpu", **PRESETS["short"])
    assert Run(args, __file__).execution == "graph"
    with pytest.raises(RunError, match=r"write `class Args\(RunArgs\)`"):
        Run(SimpleNamespace(**vars(args)), __file__)


def test_an_older_torch_does_not_compile_for_the_cpu(monkeypatch, capsys):
    """With 2.11, compiled PPO took Pendulum's reward from a state that it had already overwritten."""
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.11.0+cu130"))
    assert hardware.choose_execution("compile", CPU) == "eager"
    assert "torch 2.11.0+cu130 (2.13 has one), so this run is eager" in capsys.readouterr().err
    with pytest.raises(RunError, match="no reliable CPU compiler"):
        accelerate(lambda: None, "compile", CPU)
    assert "CPU" not in (hardware.missing_compiler(torch.device("cuda")) or "")
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.13.0+cpu"))
    assert hardware.choose_execution("compile", CPU) == "compile"


def test_a_missing_compiler_gets_one_line(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert hardware.choose_execution("compile", CPU) == "eager"
    (line,) = capsys.readouterr().err.splitlines()
    assert "no C++ compiler" in line and "eager" in line


def test_a_missing_gpu_gets_one_sentence(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert hardware.choose_device("auto") == CPU
    with pytest.raises(RunError, match="use --device cpu"):
        hardware.choose_device("cuda:1")
    with pytest.raises(RunError, match="auto, cpu, cuda or cuda:N"):
        hardware.choose_device("gpu")


@pytest.mark.parametrize(("flags", "expected"), [("avx512f", "fp32"), ("avx512f avx512_bf16", "bf16")])
def test_auto_precision_follows_the_cpu(monkeypatch, flags, expected):
    monkeypatch.setattr(hardware, "cpu_info", lambda: f"flags : {flags}\n")
    assert hardware.choose_precision("auto", CPU) == expected


COMPILED = ["graph", pytest.param("compile", marks=[pytest.mark.compiles, pytest.mark.slow])]


@pytest.mark.parametrize("execution", COMPILED)
def test_float64_statistics_move_in_compiled_code(execution):
    """Left to itself, torch.compile drops the updates of these moments, which have no axes."""
    moments, values = RunningMoments(), torch.arange(64.0)
    replay = PrioritizedReplayBuffer(8, {"x": values[:4]}, alpha=1.0)
    replay.add(x=values[:4])

    def step():
        moments.update(values)
        replay.update_priorities(torch.arange(4), 10 * values[:4])

    accelerate(step, execution, CPU)()
    assert (moments.mean.item(), moments.variance.item()) == pytest.approx((31.5, (64**2 - 1) / 12))
    assert replay.state_dict()["largest"].item() == pytest.approx(30, rel=1e-4)


@pytest.mark.parametrize("execution", COMPILED)
def test_compiled_replay_in_half_precision_holds_its_whole_capacity(execution):
    obs = torch.rand(4, 3)
    options = {"successors": {"obs": "next_obs"}, "storage_dtypes": {"obs": torch.float16}}
    replay = ReplayBuffer(200, {"obs": obs, "next_obs": obs}, **options)

    def step():
        replay.add(obs=obs, next_obs=obs + 0.1)
        obs.add_(0.1)

    step()
    accelerate(step, execution, CPU, calls=60)()
    assert len(replay) == 200


@pytest.mark.compiles
@pytest.mark.parametrize(("steps", "compiled"), [(8, 1), (32, 0)])
def test_inductor_is_not_given_a_long_loop_over_steps(steps, compiled, monkeypatch):
    """It took a minute for GAE over 128 steps."""
    graphs, sums = [], torch.ones(steps, 2)
    monkeypatch.setattr("torch._inductor.compile", lambda graph, *_: graphs.append(graph) or graph.forward)

    def add_up():
        for t in reversed(range(steps - 1)):
            sums[t] += sums[t + 1]

    accelerate(add_up, "compile", CPU)()
    assert sums[:, 0].tolist() == list(range(steps, 0, -1)) and len(graphs) == compiled
