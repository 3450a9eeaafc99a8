"""What a recorded closure promises: eager's results, nothing stale in silence, and no trace of its checks."""

import gc
import itertools
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from gpu_benchmark.commands.capture import identical
from gpu_buffers.jit import Compiler, RecordedClosure, on_host
from gpu_buffers.jit.c import operations
from gpu_buffers.jit.check import excess
from gpu_buffers.run import RunError, accelerate

CPU = torch.device("cpu")
SCALE = 1.0


@pytest.fixture(scope="module")
def compiler():
    return Compiler(pytest.fail)


def beside_eager(make, compiler, calls=20, exact=False):
    """`make` gives a closure, its state, and perhaps what the driver does before each call. Returns the problems."""
    problems, seen = [], []
    for wrap in (lambda f: f, lambda f: RecordedClosure(f, 1, compiler, lambda p: problems.append(str(p)))):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        function, state, *drivers = make()
        function, outputs = wrap(function), []
        for call in range(calls):
            [driver(call) for driver in drivers]
            outputs.append(function())
        seen.append((outputs, state.state_dict() if isinstance(state, nn.Module) else state, torch.get_rng_state()))
    tolerance = {"rtol": 0, "atol": 0} if exact else {"rtol": 1e-3, "atol": 1e-4}
    torch.testing.assert_close(seen[1], seen[0], **tolerance)
    return problems


def training(network, shape, optimiser=lambda weights: torch.optim.SGD(weights, 0.05, momentum=0.9)):
    def make():
        model = network()
        optimizer = optimiser(model.parameters())

        def update():
            output = model(torch.randn(shape))
            loss = (output[0] if isinstance(output, tuple) else output).sub(0.5).square().mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            return loss.detach()

        return update, model

    return make


LAYERS = {
    "norms": (lambda: nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.GELU(), nn.LayerNorm(8), nn.Mish()), (6, 5)),
    "dropout": (lambda: nn.Sequential(nn.Linear(5, 8), nn.Dropout(0.3), nn.PReLU(), nn.RMSNorm(8)), (6, 5)),
    "convolution": (lambda: nn.Sequential(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.MaxPool2d(2)), (3, 2, 8, 8)),
    "gru": (lambda: nn.GRU(5, 4), (3, 2, 5)),
    "lstm": (lambda: nn.LSTM(5, 4), (3, 2, 5)),
    "attention": (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), (3, 2, 8)),
    "spectral": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(5, 4)), (6, 5)),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in ("norms", "gru"))) for x in LAYERS]
)
def test_other_layers_with_torch_optim_and_backward(name, compiler):
    assert beside_eager(training(*LAYERS[name]), compiler) == []
    assert beside_eager(training(*LAYERS[name]), None, exact=True) == []


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop])
@pytest.mark.parametrize("fused", [False, True])
def test_torch_optimisers_work_or_name_their_line(kind, fused, compiler):
    options = {"fused": True} if fused and kind is not torch.optim.RMSprop else {}
    problems = beside_eager(training(lambda: nn.Linear(5, 3), (6, 5), lambda w: kind(w, 0.01, **options)), compiler)
    if options or kind is torch.optim.RMSprop:
        assert problems == []
    else:  # these read their step count on the host
        assert "optimizer.step()" in problems[0] and "fused=True" in problems[0]


def test_the_driver_may_read_gradients_or_own_the_optimiser(compiler):
    def make(steps_outside):
        model, norms = nn.Linear(3, 2), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def backward():
            if not steps_outside:
                optimizer.zero_grad()
            model(torch.randn(4, 3)).square().sum().backward()

        def driver(call):
            norms.extend([model.weight.grad.norm()] if call else [])
            if steps_outside:
                optimizer.step(), optimizer.zero_grad()

        return backward, (list(model.parameters()), norms), driver

    assert beside_eager(lambda: make(False), compiler) == []
    assert "weight.grad in Python" in beside_eager(lambda: make(True), compiler)[0]


@pytest.mark.parametrize("validates", [False, True])
def test_distributions_work_or_name_their_line(validates, compiler):
    def make():
        mean = torch.randn(4, 3)

        def act():
            normal = torch.distributions.Normal(mean, mean.exp(), validate_args=validates)
            choice = torch.distributions.Categorical(logits=mean, validate_args=validates)
            return (
                normal.log_prob(normal.sample()),
                normal.rsample(),
                choice.log_prob(choice.sample()),
                choice.entropy(),
            )

        return act, mean

    problems = beside_eager(make, compiler)
    assert len(problems) == validates
    assert all("normal = torch.distributions.Normal(" in each and "validate_args=False" in each for each in problems)


def counter():
    x, count = torch.zeros(3), 0

    def step():
        nonlocal count
        count += 1
        x.add_(1 if count % 7 else 100)

    return step, x


def attribute_counter():
    own = SimpleNamespace(x=torch.zeros(3), inner=SimpleNamespace(count=0))

    def step():
        own.inner.count += 1
        own.x.add_(1 if own.inner.count % 7 else 100)

    return step, own.x


def iterator():
    x, counts = torch.zeros(3), itertools.count(1)
    return lambda: x.add_(1 if next(counts) % 7 else 100).clone(), x


def rebinding():
    x = torch.zeros(3)

    def step():
        nonlocal x
        x = x + 1
        return x

    return step, ()


def history():
    x, kept = torch.zeros(3), []
    return lambda: kept.append(x.add_(1) * 2), kept


def schedule():
    x, args = torch.zeros(3), SimpleNamespace(rate=1.0)
    return lambda: x.add_(args.rate).clone(), x, lambda call: setattr(args, "rate", 1.0 if call < 9 else 0.5)


def global_schedule():
    x = torch.zeros(3)
    return lambda: x.add_(SCALE).clone(), x, lambda call: globals().update(SCALE=1.0 if call < 9 else 0.5)


def learning_rate():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def update():
        model(torch.ones(2)).backward()
        optimizer.step(), optimizer.zero_grad()

    return update, model, lambda call: optimizer.param_groups[0].update(lr=0.1 if call < 9 else 0.0)


def evaluation_mode():
    model = nn.Sequential(nn.Dropout())
    return lambda: model(torch.ones(9)), (), lambda call: model.train(call < 9)


def new_hook():
    model = nn.Sequential(nn.Tanh())
    doubles = lambda module, inputs, output: 2 * output  # noqa: E731
    return lambda: model(torch.ones(2)), (), lambda call: call == 9 and model[0].register_forward_hook(doubles)


def replaced_data():
    x = torch.zeros(3)
    return lambda: x + 1, (), lambda call: call == 9 and setattr(x, "data", torch.ones(3))


def array_item():
    x, rates = torch.zeros(3), np.ones(2)
    return lambda: x + float(rates[0]), (), lambda call: rates.fill(call // 9)


def array_as_tensor():
    rates = np.ones(2)
    return lambda: torch.from_numpy(rates) + 1, (), lambda call: rates.fill(call // 9)


def with_x(step):
    def make():
        x = torch.zeros(3)
        return lambda: step(x.add_(0.3)), x

    return make


@pytest.mark.parametrize(
    ("make", "cause", "line"),
    [
        (counter, "changes count in Python", "count += 1"),
        (attribute_counter, "changes own.inner.count", "own.inner.count += 1"),
        (iterator, "takes values from counts", "next(counts)"),
        (rebinding, "changes x in Python", "x = x + 1"),
        (history, "changes kept in Python", "kept.append"),
        (schedule, "reads args.rate, which changes", "args.rate"),
        (global_schedule, "reads SCALE", "SCALE"),
        (learning_rate, "reads optimizer.param_groups[0]['lr']", "optimizer.step()"),
        (evaluation_mode, "training", "model("),
        (new_hook, "model.0._forward_hooks", "model("),
        (replaced_data, "the memory, shape or requires_grad of x", "x + 1"),
        (array_item, "reads rates", "rates[0]"),
        (array_as_tensor, "NumPy array", "from_numpy"),
        (with_x(lambda x: x * 2 if x.sum() > 9 else x + 0), "reads a tensor's value", "if x.sum() > 9"),
        (with_x(lambda x: x * x[0].item()), "reads a tensor's value", ".item()"),
        (with_x(lambda x: x * x.tolist()[0]), "tolist()", ".tolist()"),
        (with_x(lambda x: x * float(np.sum(x.numpy()))), "numpy()", ".numpy()"),
        (with_x(lambda x: torch.tensor([x[0], x[1]])), "tensor()", "torch.tensor("),
        (with_x(lambda x: x[x > 3].sum()), "shape depends on values", "x[x > 3]"),
        (with_x(lambda x: x * (2 if random.random() < 0.1 else 1)), "random numbers", "random.random()"),
        (with_x(lambda x: x * (2 if np.random.rand() < 0.1 else 1)), "random numbers", "np.random.rand()"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_what_changes_in_python_is_named_before_any_stale_call(make, cause, line):
    (problem,) = beside_eager(make, None, exact=True)
    assert cause in problem.splitlines()[0]
    assert f"{__file__}:" in problem and line in problem.splitlines()[1]


def test_a_change_that_makes_no_difference_costs_one_recording():
    def make():
        x, args = torch.zeros(3), SimpleNamespace(limit=5)
        return lambda: x.add_(args.limit > 0).clone(), x, lambda call: setattr(args, "limit", 5 + call // 12)

    assert beside_eager(make, None) == []


def test_a_safe_closure_is_recorded_once(compiler):
    x = torch.zeros(())
    step = RecordedClosure(lambda: x.add_(1), 100, compiler, pytest.fail)
    for _ in range(50):
        step()
    assert x == 5000 and step.recordings == 1 and step.program.loops_in_c


def test_the_garbage_collectors_python_is_not_the_closures():
    x, callback = torch.zeros(3), eval("lambda *_: seen.append(1)", {"seen": []})
    gc.callbacks.append(callback)
    try:
        step = RecordedClosure(lambda: ([[] for _ in range(5000)], x.add_(1))[1], 20, None, pytest.fail)
        assert step()[0] == 20
    finally:
        gc.callbacks.remove(callback)


def test_an_explicit_mode_stops_with_the_message():
    step = accelerate(counter()[0], "graph", CPU, calls=5)
    with pytest.raises(RunError, match=r"(?s)graph mode cannot replay step\(\), which changes count.*count \+= 1"):
        step()


def test_outputs_are_the_callers_to_keep(compiler):
    x = torch.zeros(2)
    step = RecordedClosure(lambda: {"twice": 2 * x.add_(1), "name": "text"}, 1, compiler, pytest.fail)
    assert [each["twice"][0].item() for each in [step() for _ in range(5)]] == [2, 4, 6, 8, 10]


def test_a_loss_that_the_driver_differentiates_keeps_its_gradient():
    problems, weight = [], torch.ones(2, requires_grad=True)
    step = RecordedClosure(lambda: (3 * weight).sum(), 1, None, problems.append)
    sum(step() for _ in range(4)).backward()
    assert weight.grad.tolist() == [12, 12] and "gradient" in problems[0].cause


def learner(size):
    weights, ring, at = torch.randn(9, 9), torch.zeros(size, 9), torch.zeros(1, dtype=torch.int64)

    def step():
        row = (torch.randn(1, 9) @ weights).tanh()
        ring.index_copy_(0, at, row)
        ring[at + 1] += row.exp()
        weights.lerp_(row.T * row, 0.1)
        at.add_(2).remainder_(size)

    return step, (weights, ring)


@pytest.mark.parametrize("size", [10, 100_000], ids=["kept whole", "kept by rows"])
@pytest.mark.parametrize("kept_bytes", [0, 2**24], ids=["large", "small"])
def test_checks_leave_no_trace_whenever_they_fall(size, kept_bytes, compiler, monkeypatch):
    monkeypatch.setattr("gpu_buffers.jit.program.KEPT_BYTES", kept_bytes)
    seen = []
    for interval, calls in ((40, 1), (2, 4), (1, 1)):
        torch.manual_seed(0)
        function, state = learner(size)
        step = RecordedClosure(function, calls, compiler, pytest.fail)
        for call in range(40 // calls):
            step.guards = step.guards if call % interval else None
            step.fingerprints = step.fingerprints if call % 4 else []  # so that some build and check anew
            step()
        seen.append((state, torch.get_rng_state(), step.recordings))
    assert identical(seen[0][:2], seen[1][:2]) and identical(seen[0][:2], seen[2][:2])
    assert [each[2] for each in seen] == [1, 5, 40]


@pytest.mark.parametrize("size", [10, 100_000], ids=["kept whole", "kept by rows"])
@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("exp", "exp_{T}({self}) * 1.001f"),
        ("tanh", "{self} > 1 ? NAN : tanh_{T}({self})"),
        ("lerp", "{self} + 0 * {end} * {weight}"),
    ],
)
def test_wrong_code_fails_its_check_and_eager_results_stand(name, wrong, size, compiler, monkeypatch):
    monkeypatch.setitem(operations.ROWS, name, operations.pointwise.pointwise(wrong, operations.pointwise.REAL))
    (problem,) = beside_eager(lambda: learner(size), compiler, exact=True)
    assert "gives other results when it is replayed" in problem and f"{__file__}:" in problem


def test_rounding_that_decides_a_tie_does_not_fail_the_check(compiler):
    x = torch.rand(5000) + 0.5
    step = RecordedClosure(lambda: (x.exp().log() > x, (x - x.mean()).sum().sign()), 1, compiler, pytest.fail)
    assert not torch.equal(step()[0], x.exp().log() > x)


def test_a_call_on_the_host_happens_once_a_call_between_compiled_stretches(compiler):
    def make():
        received, x = [], torch.zeros(3)

        @on_host
        def simulate(action):
            received.append(action.sum().item() + random.random())
            return {"obs": torch.rand(3) + len(received)}

        return lambda: x.copy_(simulate(x * 2 + torch.rand(3))["obs"] - torch.rand(3)).clone(), received

    assert beside_eager(make, compiler, exact=True) == []


@pytest.mark.parametrize("obstacle", ["", "counter", "read", "mask", "simulator"])
def test_an_exchange_happens_once_a_call_even_when_recording_gives_up(obstacle, compiler):
    def make():
        sent, x, untouched_so_far, count = [], torch.ones(3), torch.zeros(3), 0
        simulate = on_host(lambda rows: (sent.append(rows.tolist()), rows + 1)[1])
        exchange = on_host(lambda rows: (sent.append(rows.tolist()), rows + 1)[1], stand_in=torch.clone)

        def step():
            nonlocal count
            count += obstacle == "counter"
            x.add_(exchange(x * 0.5) + count)
            {"read": x.sum().item, "mask": x.nonzero, "simulator": lambda: simulate(x)}.get(obstacle, list)()
            untouched_so_far.add_(x)

        return step, (x, untouched_so_far, sent)

    assert len(beside_eager(make, compiler, exact=True)) == bool(obstacle)


def test_a_closure_declared_uncapturable_keeps_its_python(capsys):
    x = torch.zeros(())
    step = RecordedClosure(lambda: (print("ran"), x.add_(1))[1], 9, None, pytest.fail, needs_host_call=True)
    assert step() == 9 and capsys.readouterr().out.count("ran") == 9


@pytest.mark.parametrize(
    ("value", "wanted", "before", "beyond"),
    [
        (100.0005, 100, 0, 0),
        (100.003, 100, 0, 0.002),
        (math.nan, math.nan, 0, 0.001),
        (math.inf, math.inf, math.inf, 0.001),
        (math.nan, 1, 0, math.inf),
        (-math.inf, math.inf, 0, math.inf),
        (1e9, 1e9, 1e9, 0.001),  # neither wrote it, so it allows nothing
        (1e9, 1e9, math.nan, 0),
    ],
)
def test_a_difference_is_judged_on_the_scale_of_what_was_written(value, wanted, before, beyond):
    """Far from the last entry, the first differs by 0.001."""
    tensors = torch.zeros(3, 200_000, dtype=torch.float64)
    tensors[0, 0], tensors[:, -1] = 0.001, torch.tensor([value, wanted, before], dtype=torch.float64)
    assert excess(*tensors) == pytest.approx(beyond, abs=1e-9)
