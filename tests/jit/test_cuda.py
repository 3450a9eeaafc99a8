"""CUDA graphs of recorded programs, on a pretend GPU, which first shows that it catches what a real one would."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from pretend_gpu import pretend_gpu
from torch import nn

from gpu_benchmark.commands.capture import identical
from gpu_buffers.jit import RecordedClosure, cuda, inductor, on_host
from gpu_buffers.run import RunError, accelerate

CUDA = torch.device("cuda", 0)


@pytest.fixture
def gpu():
    with pretend_gpu() as gpu:
        yield gpu


def graph_of_the_python(function):
    """The plain way to use a CUDA graph."""
    graph, outputs = cuda.capture(function, cuda.side_stream(function))
    return lambda: (graph.replay(), outputs.clone())[1]


def beside_eager(make, calls=8, **options):
    """Returns the closure, and all that it has said."""
    said, seen = [], []
    for fast in (False, True):
        torch.manual_seed(0)
        function, *drivers = made if isinstance(made := make(), tuple) else (made,)
        closure = RecordedClosure(function, 2, None, said.append, slower=said.append, **options)
        closure.eager = not fast
        results = [([driver(call) for driver in drivers], closure()) for call in range(calls)]
        seen.append((results, torch.get_rng_state(), torch.cuda.get_rng_state()))
    assert identical(*seen), said
    return closure, [str(each) for each in said]


def with_x(step):
    def make():
        x, index = torch.randn(4, 3, device=CUDA), torch.tensor([1, 3], device=CUDA)
        return lambda: step(x.add_(0.1).clone(), index)

    return make


def assigned(x, index, value):
    x[index] = value
    return x


def learner(keeps_an_output=False, fused=False):
    layer = nn.Linear(3, 2).to(CUDA)
    kept = layer(torch.ones(3, device=CUDA)) if keeps_an_output else None
    optimizer = torch.optim.Adam(layer.parameters(), fused=True) if fused else None

    def update(kept=kept):
        loss = layer(torch.randn(4, 3, device=CUDA)).square().mean()
        if optimizer:
            optimizer.zero_grad(), loss.backward(), optimizer.step()
        else:
            layer.weight.data.sub_(0.1 * torch.autograd.grad(loss, layer.weight)[0])
        return loss.detach()

    return update


UNFIT_FOR_A_PLAIN_GRAPH = {
    "an old autograd node": lambda: learner(keeps_an_output=True),
    "a normal draw": with_x(lambda x, i: torch.distributions.Normal(x, x.exp(), validate_args=False).sample()),
    "a list of indices": with_x(lambda x, i: x[:, [0, 2]]),
    # On two axes, since newer releases of torch make a number through one index an index_fill, which any graph takes.
    "a number through an index": with_x(lambda x, i: assigned(x, (i, i - 1), 0.0)),
    "a number through a list": with_x(lambda x, i: assigned(x, ([0, 2], [1, 2]), 0.0)),
    "new_tensor": with_x(lambda x, i: x + x.new_tensor([1.0, 2.0, 3.0])),
    "a constant that is moved": with_x(lambda x, i: x * torch.arange(3.0).square().to(x.device)),
    "a constant that is changed": with_x(lambda x, i: torch.tensor([1.0, 2.0, 3.0], device=CUDA).add_(x[0])),
}


@pytest.mark.parametrize("name", UNFIT_FOR_A_PLAIN_GRAPH)
def test_what_a_plain_graph_refuses_is_one_graph_here(name, gpu):
    with pytest.raises(RuntimeError, match="not permitted when the stream is capturing"):
        graph_of_the_python(UNFIT_FOR_A_PLAIN_GRAPH[name]())
    closure, said = beside_eager(UNFIT_FOR_A_PLAIN_GRAPH[name])
    assert not said and len(closure.program.steps) == 1 and gpu.replays >= 16


def test_a_plain_graph_takes_a_closure_without_such_a_fault(gpu):
    step = graph_of_the_python(learner())
    assert step() != step() and not gpu.failures


def test_torchs_fused_adam_needs_no_capturable(gpu):
    monkeypatch = pytest.MonkeyPatch()
    stream = SimpleNamespace(is_capturing=lambda: gpu.thread.graph is not None)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: CUDA)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda: stream)
    with pytest.raises(RuntimeError, match="capturable is False"):
        graph_of_the_python(learner(fused=True))
    monkeypatch.undo()
    closure, said = beside_eager(lambda: learner(fused=True))
    assert not said and len(closure.program.steps) == 1


@pytest.mark.parametrize("through", ["mask", "index"])
def test_a_number_through_a_mask_or_one_index_is_one_graph(through, gpu):
    closure, said = beside_eager(with_x(lambda x, i: assigned(x, x > 0 if through == "mask" else i, 2.0)))
    assert not said and len(closure.program.steps) == 1


def rate_on_the_cpu():
    x, rate = torch.ones(3, device=CUDA), torch.ones(())
    return lambda: (x + 1) * rate + 1, lambda call: rate.fill_(call).item()


def test_a_plain_graph_freezes_a_cpus_number(gpu):
    function, driver = rate_on_the_cpu()
    step = graph_of_the_python(function)
    driver(5)
    assert step().tolist() == [3] * 3 and function().tolist() == [11] * 3


def simulated():
    x, steps = torch.ones(3, device=CUDA), itertools.count()
    simulate = on_host(lambda action: (action.cpu() * next(steps)).to(CUDA))
    return lambda: simulate(x * 2) + torch.rand_like(x)


@pytest.mark.parametrize(
    "make",
    [
        rate_on_the_cpu,
        simulated,
        with_x(lambda x, i: x + torch.rand(3).to(CUDA)),
        with_x(lambda x, i: x.cpu().sum().to(CUDA) + x),
        with_x(lambda x, i: x.masked_fill(x > 0, x.mean()) + 1),
        with_x(lambda x, i: assigned(x, x > 0, x.mean()) + 1),
        with_x(lambda x, i: torch.linalg.cholesky(x.T @ x + torch.eye(3, device=CUDA)) + 1),
    ],
)
def test_what_needs_the_host_runs_between_graphs(make, gpu):
    closure, said = beside_eager(make)
    assert not (said or gpu.failures) and gpu.captures == 2 and closure.guards


def test_a_failed_capture_costs_only_speed(gpu):
    gpu.unfit.add("sort")
    closure, (said,) = beside_eager(with_x(lambda x, i: (x + torch.rand_like(x)).sort().values))
    assert "without a CUDA graph" in said and "waiting for the device in sort" in said and ".sort()" in said
    assert gpu.failures == 1 and closure.guards and gpu.thread.stream == "default"


def test_a_graph_that_gives_other_results_fails_the_check(gpu, monkeypatch):
    monkeypatch.setattr("pretend_gpu.Graph.replay", lambda graph: None)
    closure, (said,) = beside_eager(learner)
    assert closure.eager and "gives other results when it is replayed" in said


def scheduled(device):
    x, args = torch.zeros(3, device=device), SimpleNamespace(rate=1.0)
    return lambda: x.add_(args.rate).clone(), lambda call: setattr(args, "rate", 1.0 + call // 5)


@pytest.fixture
def compiled(monkeypatch):
    """The closures that would have gone to torch.compile, which cannot make kernels for this card."""
    functions = []
    monkeypatch.setattr(inductor, "compile_whole", lambda function, device: functions.append(function) or function)
    monkeypatch.setattr("gpu_buffers.run.execution.missing_compiler", lambda device: None)
    return functions


@pytest.mark.parametrize("with_inductor", [False, True])
def test_graphs_are_guarded(with_inductor, gpu, compiled):
    closure, (said,) = beside_eager(lambda: scheduled(CUDA), inductor=with_inductor)
    assert "reads args.rate" in said and closure.eager and gpu.replays >= 10 and len(compiled) == with_inductor


@pytest.mark.parametrize("execution", ["capture", "graph"])
def test_an_explicit_mode_stops(execution, gpu, compiled):
    function, driver = scheduled(CUDA)
    step = accelerate(function, execution, CUDA)
    step(), driver(9)
    with pytest.raises(RunError, match=f"{execution} mode cannot replay.*args.rate"):
        step()


def test_compile_mode_on_a_cpu_is_guarded(compiled, capsys):
    function, driver = scheduled("cpu")
    step = accelerate(function, "compile", torch.device("cpu"))
    assert [(driver(call), step())[1][0].item() for call in range(3, 7)] == [1, 2, 4, 6] and compiled == [function]
    assert "runs eagerly, which is slower, because it reads args.rate" in capsys.readouterr().err


def test_a_compiled_closure_that_cannot_be_captured_falls_back_to_the_program(gpu, compiled):
    closure, (said,) = beside_eager(lambda: learner(keeps_an_output=True), inductor=True)
    assert "runs without torch.compile" in said and isinstance(closure.program, cuda.CudaProgram) and gpu.failures == 1


def test_outputs_are_the_callers_to_keep(gpu):
    x = torch.zeros((), device=CUDA)
    step = accelerate(lambda: {"count": x.add_(1) * 1}, "capture", CUDA)
    assert [each["count"].item() for each in [step() for _ in range(4)]] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: x + torch.ones(3), "same device"),
        (lambda x: torch.ones(()).add_(x.sum()), "same device"),
        (lambda x: torch.ones(3)[x.long()], "same device"),
        (lambda x: x.numpy(), "can't convert cuda"),
        (lambda x: x.uniform_(generator=torch.Generator()), "generator"),
        (lambda x: x.long() @ x.long(), "integers"),
    ],
)
def test_the_pretend_gpu_refuses_what_a_real_one_does(fault, message, gpu):
    with pytest.raises((RuntimeError, TypeError), match=message):
        fault(torch.ones(3, device=CUDA))
