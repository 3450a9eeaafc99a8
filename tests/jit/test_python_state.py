"""No call uses a stale value, wherever Python keeps it, and what is safe stays fast."""

import array
import collections
import copy
import dataclasses
import enum
import functools
import io
import itertools
import logging
import multiprocessing
import os
import queue
import random
import sys
import threading
import time
import types
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gpu_benchmark.commands.capture import identical
from gpu_buffers.jit import RecordedClosure, on_host
from gpu_buffers.jit.python import sieve

X = torch.ones(4, 3)
SIZES = (1, 2, 70, 1500, 8760, 40_000, 200_000)


def beside_eager(make, calls=12, repeats=1):
    """`make` gives a closure, and perhaps what the driver does before each call. Returns it fast, and its problems."""
    problems, seen = [], []
    for fast in (False, True):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        function, *drivers = made if isinstance(made := make(), tuple) else (made,)
        closure = RecordedClosure(function, repeats, None, lambda problem: problems.append(str(problem)))
        closure.eager = not fast
        results = [([driver(call) for driver in drivers], closure()) for call in range(calls)]
        seen.append((results, torch.get_rng_state(), random.random(), np.random.rand()))
    assert identical(*seen), problems
    return closure, problems


# Each of these hides a value one level deeper. It returns the holder, and how to get and set the value in it.
HOLDERS = []


def holder(function):
    HOLDERS.append(function)
    return function


def by_key(key):
    return lambda held: held[key], lambda held, value: held.__setitem__(key, value)


def by_name(name):
    return lambda held: getattr(held, name), lambda held, value: setattr(held, name, value)


@holder
def in_a_sequence(value, rng):
    kind, size = rng.choice([list, collections.deque, type("Own", (list,), {})]), rng.choice(SIZES)
    items = [0.5] * size
    items[at := rng.randrange(size)] = value
    return kind(items), *by_key(at)


@holder
def in_a_mapping(value, rng):
    kinds = [dict, collections.OrderedDict, collections.UserDict, functools.partial(collections.defaultdict, float)]
    key = rng.choice(["rate", 7.5, (1, "a"), torch.float32])
    return rng.choice(kinds)({**dict.fromkeys(range(rng.choice(SIZES[:-1]))), key: value}), *by_key(key)


@holder
def in_an_attribute(value, rng):
    base = rng.choice([object, dict, nn.Module, types.SimpleNamespace])
    kind = type("Own", (base,), {"__slots__": ("level",)} if base is object and rng.random() < 0.5 else {})
    held = rng.choice([kind, kind, types.SimpleNamespace, lambda: types.ModuleType("own"), lambda: lambda: None])()
    held.level = value
    ways = [lambda x: x.level, lambda x: getattr(x, "".join(["le", "vel"])), lambda x: x.__getattribute__("level")]
    ways += [lambda x: vars(x)["level"]] * ("level" in getattr(held, "__dict__", ()))
    return held, rng.choice(ways), by_name("level")[1]


@holder
def in_a_class(value, rng):
    base = type("Base", (), {"level": staticmethod(value) if callable(value) else value})
    child = type("Child", (base,), {})
    target = rng.choice([base, child])  # setting it on the child hides the base's

    def put(held, new):
        target.level = staticmethod(new) if callable(new) else new

    return rng.choice([child, child()]), lambda held: held.level, put


@holder
def behind_a_property(value, rng):
    class Own:
        level = property(lambda self: self._level, lambda self, new: setattr(self, "_level", new))

    held = Own()
    held.level = value
    return held, *by_name("level")


@holder
def in_a_frozen_dataclass(value, rng):
    held = dataclasses.make_dataclass("Own", ["level"], frozen=True, slots=rng.random() < 0.5)(value)
    return held, lambda x: x.level, lambda x, new: object.__setattr__(x, "level", new)


@holder
def in_a_cell(value, rng):
    def put(held, new):
        nonlocal value
        value = new

    return lambda: value, lambda held: held(), put


@holder
def in_a_global(value, rng):
    space = {"LEVEL": value}
    exec(compile("def get(): return LEVEL\ndef put(new):\n global LEVEL\n LEVEL = new", __file__, "exec"), space)
    return (space["get"], space["put"]), lambda held: held[0](), lambda held, new: held[1](new)


@holder
def in_a_default(value, rng):
    def get(level=value):
        return level

    return get, lambda held: held(), lambda held, new: setattr(held, "__defaults__", (new,))


@holder
def behind_a_function(value, rng):
    box = [value]
    held = rng.choice([functools.cache(lambda: box), functools.partial(lambda x: x, box), {0: box}.copy().values])
    unwrap = (lambda x: x()) if not isinstance(held, types.BuiltinFunctionType) else lambda x: next(iter(x()))
    return held, lambda x: unwrap(x)[0], lambda x, new: unwrap(x).__setitem__(0, new)


@holder
def behind_a_weak_reference(value, rng):
    target = type("Own", (), {})()
    target.level = value
    return (weakref.ref(target), target), lambda x: x[0]().level, lambda x, new: setattr(x[0](), "level", new)


@holder
def on_a_tensor(value, rng):
    held = torch.zeros(1)
    held.level = value
    return held, *by_name("level")


@holder
def in_a_thread_local(value, rng):
    held = threading.local()
    held.level = value
    return held, *by_name("level")


def number_store(rng):
    """Something with a number in it, how to read that, and how to raise it by one."""
    size = rng.choice(SIZES)
    at = rng.randrange(size)

    def raise_item(held):
        held[at] += 1

    def raise_set(held):
        held.add(held.pop() + 1)

    def raise_variable(held):
        held["GATHERRL_TEST_LEVEL"] = str(int(held["GATHERRL_TEST_LEVEL"]) + 1)

    os.environ["GATHERRL_TEST_LEVEL"] = "1"
    return rng.choice(
        [
            lambda: (np.ones(size), lambda x: float(x[at]), raise_item),
            lambda: (np.ones(size, int), lambda x: float(x.sum()), raise_item),
            lambda: (array.array("d", [1.0] * size), lambda x: x[at], raise_item),
            lambda: (bytearray(size), lambda x: x[at], raise_item),
            lambda: (pd.Series(np.ones(size)), lambda x: float(x.sum()), raise_item),
            lambda: (collections.deque(range(size + 1)), lambda x: x[0], lambda x: x.rotate(-1)),
            lambda: ([], len, lambda x: x.append(None)),
            lambda: ({1}, max, raise_set),
            lambda: ({"a": 0, "bb": 0}, lambda x: len(next(iter(x))), lambda x: x.update({min(x): x.pop(min(x))})),
            lambda: (os.environ, lambda x: int(x["GATHERRL_TEST_LEVEL"]), raise_variable),
            lambda: (io.StringIO(), lambda x: x.tell(), lambda x: x.write("a")),
            lambda: (queue.SimpleQueue(), lambda x: x.qsize(), lambda x: x.put(0)),
            lambda: (itertools.count(), next, next),
            lambda: ((n * n for n in itertools.count()), next, next),
            lambda: (random.Random(0), lambda x: x.random() < 0.2, lambda x: x.seed(5)),
            lambda: (np.random.default_rng(0), lambda x: x.random() < 0.2, lambda x: x.random()),
            lambda: (torch.Generator(), lambda x: torch.rand((), generator=x), lambda x: x.manual_seed(5)),
            lambda: (torch.Generator(), lambda x: x.initial_seed() % 7, lambda x: x.manual_seed(5)),
            lambda: (torch.ones(9), len, lambda x: setattr(x, "data", x.data[: max(len(x) - 1, 1)])),
            lambda: (nn.Identity(), lambda x: x(X), lambda x: x.register_forward_hook(lambda *a: a[-1] + 1)),
        ]
    )()


def planted(seed):
    """A number up to four holders deep, which the closure or the driver changes at some calls."""
    rng = random.Random(seed)
    if rng.random() < 0.5:
        root, read, change = number_store(rng)
    else:
        root, read, put = rng.choice(HOLDERS)(1.0, rng)
        change = lambda held, get=read: put(held, get(held) + 1)  # noqa: E731
    for _ in range(rng.randrange(4)):
        root, get, _ = rng.choice(HOLDERS)(root, rng)
        read, change = (functools.partial(lambda f, get, held: f(get(held)), f, get) for f in (read, change))
    who, calls, layer = rng.choice(["closure", "driver", "driver"]), rng.sample(range(12), 2), nn.Tanh()

    def work(x=X):
        if who == "closure":
            change(root)
        return x * read(root)

    layer.register_forward_hook(lambda module, inputs, output: work(output))
    weights = X.clone().requires_grad_()
    weights.register_hook(work)
    closure = rng.choice([work, lambda: layer(X), lambda: torch.autograd.grad(weights.sum(), weights)[0]])
    return closure, lambda call: bool(who == "driver" and call in calls and [change(root)])


@pytest.fixture(autouse=True)
def variable(monkeypatch):
    monkeypatch.setenv("GATHERRL_TEST_LEVEL", "1")


@pytest.mark.parametrize("first", range(0, 400, 50))
def test_state_that_is_planted_anywhere_gives_eager_results(first):
    for seed in range(first, first + 50):
        try:
            beside_eager(functools.partial(planted, seed), repeats=1 + seed % 2)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error


def test_the_planted_state_would_fool_a_replay_without_guards(monkeypatch):
    monkeypatch.setattr("gpu_buffers.jit.python.guards.Guards.changed", lambda self: None)
    fooled = 0
    for seed in range(30):
        try:
            beside_eager(functools.partial(planted, seed))
        except AssertionError:
            fooled += 1
    assert fooled >= 10


@pytest.mark.parametrize("make", HOLDERS[:-1])
def test_a_value_that_stays_is_replayed_from_any_holder(make):
    for seed in range(10):
        rng = random.Random(seed)
        rng.choice = lambda options, choose=rng.choice: choose(options[:5] if options[0] == 1 else options)
        held, read, _ = make(2.0, rng)
        closure, problems = beside_eager(lambda: lambda: X * read(held))  # noqa: B023
        assert not problems and closure.recordings <= 2, seed


def test_without_versions_every_entry_is_compared(monkeypatch):
    monkeypatch.setattr(sieve, "dict_version", lambda table: 0)
    monkeypatch.setattr(sieve, "version_reader", sieve.version_reader.__wrapped__)
    rates = {"rate": 1.0}
    assert beside_eager(lambda: (lambda: X * rates["rate"], lambda call: rates.update(rate=call // 5)))[1]


def at_call_5(change):
    return lambda call: bool(call == 5 and [change()])


def reads_a_file():
    Path("level").write_text("1")
    return lambda: X * float(Path("level").read_text()), at_call_5(lambda: Path("level").write_text("2"))


def loads_an_array():
    np.save("level.npy", 1.0)
    return lambda: X * float(np.load("level.npy")), at_call_5(lambda: np.save("level.npy", 2.0))


def reads_the_clock():
    deadline = [time.monotonic() + 1e6]
    return lambda: X * (time.monotonic() > deadline[0])


def prints():
    return lambda: (print("a call"), X + 1)[1]


def shares_a_value_between_processes():
    level = multiprocessing.Value("d", 1.0)
    return lambda: X * level.value, at_call_5(lambda: setattr(level, "value", 2.0))


def reseeds():
    def layout():
        with torch.random.fork_rng():
            torch.manual_seed(3)
            fixed = torch.rand(3)
        return fixed + torch.rand(3)

    return layout


def makes_a_generator():
    return lambda: torch.rand(3, generator=torch.Generator())


def imports():
    module = sys.modules["own_settings"] = types.ModuleType("own_settings")
    module.LEVEL = 1.0

    def step():
        from own_settings import LEVEL

        return X * LEVEL

    return step, at_call_5(lambda: setattr(module, "LEVEL", 2.0))


def keeps_an_activation():
    layer, seen, x = nn.Tanh(), {}, X.clone()
    layer.register_forward_hook(lambda module, inputs, output: seen.update(last=output))
    return lambda: layer(x.add_(0.1)) * 0, lambda call: seen.get("last", X).clone()


def sets_a_flag_that_the_driver_clears():
    own = type("Own", (), {})()
    own.ran = True

    def driver(call):
        ran, own.ran = own.ran, call < 5
        return ran

    return lambda: (setattr(own, "ran", True), X + 1)[1], driver


def toggles_a_flag():
    own = type("Own", (), {"on": False})()

    def step():
        own.on = not own.on
        return X * own.on

    return step


def gets_a_hook_for_every_module():
    layer, hooks = nn.Tanh(), []

    def driver(call):
        if call == 5:
            hooks.append(nn.modules.module.register_module_forward_hook(lambda module, inputs, output: 2 * output))
        if call == 8:
            hooks[0].remove()

    return lambda: layer(X), driver


def has_a_method_replaced():
    kind = type("Own", (), {"level": lambda self: 1.0})
    own = kind()
    return lambda: X * own.level(), at_call_5(lambda: setattr(kind, "level", lambda self: 2.0))


def steps_a_scheduler():
    layer = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 6, 0.1)

    def update():
        optimizer.zero_grad(), layer(X).sum().backward(), optimizer.step(), scheduler.step()
        return layer.weight.detach().clone()

    return update


def counts_in_a_backward_pass():
    class Own(torch.autograd.Function):
        calls = 0
        forward = staticmethod(lambda context, x: x.clone())

        @staticmethod
        def backward(context, gradient):
            Own.calls += 1
            return gradient * (Own.calls > 6)

    weights = X.clone().requires_grad_()
    return lambda: torch.autograd.grad(Own.apply(weights).sum(), weights)[0]


def has_a_large_table():
    prices = np.ones(10**6)
    return lambda: X * float(prices[-1]), at_call_5(lambda: prices.fill(2))


def reads_what_its_simulator_seldom_changes():
    shared = {"phase": 1.0}
    steps = itertools.count()

    @on_host
    def simulate(x):
        if next(steps) == 6:
            shared["phase"] = 2.0
        return x + 1

    return lambda: simulate(X) * shared["phase"]


def rebinds_data():
    weights = torch.ones(3)

    def shrink():
        weights.data = weights.data * 0.5
        return weights + 0

    return shrink


def with_changing(step):
    def make():
        x = torch.zeros(3)
        return lambda: step(x.uniform_())

    return make


def catches_an_error():
    scale = torch.ones(())

    def factor():
        try:
            return torch.linalg.cholesky(scale * torch.eye(2))
        except KeyError:
            raise
        except RuntimeError:
            return torch.zeros(2, 2)

    return factor, at_call_5(scale.neg_)


def reads_a_tensor_through_numpy():
    count, flag = torch.zeros(1), torch.zeros(1)
    seen = flag.numpy()
    return lambda: flag.copy_(count.add_(1) == 6) + (5 if seen[0] else 1)


def sets_a_flag_around_its_simulator():
    mode = type("Own", (), {"scale": 1})()
    simulate = on_host(lambda x: x * mode.scale)

    def step():
        mode.scale = 2
        result = simulate(X)
        del mode.scale
        return result

    return step


def reads_a_class_that_its_simulator_changes():
    curriculum, steps = type("Curriculum", (), {"level": 1.0}), itertools.count()

    @on_host
    def simulate(x):
        if next(steps) == 6:
            curriculum.level = 2.0
        return x + 1

    return lambda: simulate(X) * curriculum.level


def under_autocast():
    simulate = on_host(lambda x: (x @ x.T / 7).float())
    return torch.autocast("cpu")(lambda: simulate(X * 1.001))


@pytest.mark.parametrize(
    ("make", "cause", "line"),
    [
        (reads_a_file, "no guard can follow", "read_text()"),
        (loads_an_array, "no guard can follow", "np.load"),
        (reads_the_clock, "through time.monotonic", "time.monotonic()"),
        (prints, "through print", "print("),
        (shares_a_value_between_processes, "no guard can follow", "level.value"),
        (reseeds, "seeds or sets a random generator", "fork_rng"),
        (makes_a_generator, "seeds or sets a random generator", "torch.Generator()"),
        (imports, "reads own_settings.LEVEL", "import LEVEL"),
        (keeps_an_activation, "changes seen['last']", "seen.update"),
        (sets_a_flag_that_the_driver_clears, "own.ran", "setattr"),
        (toggles_a_flag, "changes own.on", "not own.on"),
        (gets_a_hook_for_every_module, "_global_forward_hooks", "layer(X)"),
        (has_a_method_replaced, "level", "own.level()"),
        (steps_a_scheduler, "changes scheduler.", "scheduler.step()"),
        (counts_in_a_backward_pass, "changes Own.calls", "Own."),
        (has_a_large_table, "too large to compare before every call: make it a tensor", "prices[-1]"),
        (reads_what_its_simulator_seldom_changes, "reads shared, which the simulator may change", "simulate(X)"),
        (reads_a_class_that_its_simulator_changes, "reads Curriculum, which the simulator may change", "simulate(X)"),
        (sets_a_flag_around_its_simulator, "changes mode.scale around the simulator's step", "mode.scale = 2"),
        (under_autocast, "under autocast", "simulate(X"),
        (rebinds_data, "through `.data`: use copy_()", "weights.data = "),
        (catches_an_error, "has an `except`", "cholesky"),
        (reads_a_tensor_through_numpy, "shares its memory with a tensor", "seen[0]"),
        (with_changing(lambda x: x[None][:, [x.argmax(), x.argmin()]]), "to index with a list", "x.argmax()"),
        (with_changing(lambda x: torch.Tensor([x[0], x[1]])), "reads a tensor's value", "torch.Tensor("),
        (with_changing(lambda x: torch.tensor(data=collections.deque(x))), "with tensor()", "deque(x)"),
        (with_changing(lambda x: x.tensor_split(x.argmax()[None])[1][0]), "with tensor_split()", "tensor_split"),
        (with_changing(lambda x: copy.deepcopy(x)), "works on a tensor's storage", "deepcopy"),
        (with_changing(lambda x: x + threading.get_ident() % 2), "through threading.get_ident", "get_ident"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_what_is_not_safe_is_eager_with_its_cause_and_line(make, cause, line):
    _, (problem,) = beside_eager(make)
    assert cause in problem.splitlines()[0] and f"{__file__}:" in problem and line in problem.partition("\n")[2]


def test_a_print_happens_at_every_call(capsys):
    beside_eager(prints, calls=9)
    assert capsys.readouterr().out.count("a call") == 2 * 9


def holds_what_it_does_not_use():
    own = type("Own", (), {})()
    own.rate, own.rng, own.lock, own.table = 2.0, np.random.default_rng(), threading.Lock(), np.ones(10**6)
    return lambda: X * own.rate, lambda call: setattr(own, "count", call)


def would_print_only_if_asked():
    verbose, log = False, logging.getLogger("own")

    def step():
        if verbose:
            print(time.time())
        log.debug("a call")
        return X + 1

    return step


def sets_up_in_its_first_call():
    Path("level").write_text("2")
    kept = {}

    def step():
        if not kept:
            kept["level"] = torch.tensor(float(Path("level").read_text()))
        return X * kept["level"]

    return step


def switches_modes_and_back():
    network = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.BatchNorm1d(3)).requires_grad_(False)
    return lambda: network.eval()(X) + network.train()(torch.rand(4, 3))


def calculates_in_python():
    kind, pair = enum.Enum("Kind", "A B"), collections.namedtuple("Pair", "low high")
    settings, prices = dataclasses.make_dataclass("Own", ["rate"])(0.5), np.linspace(0, 1, 8760)

    def step():
        scale = float(np.clip(prices.mean(), *pair(0, 1))) * dataclasses.asdict(copy.copy(settings))["rate"]
        return sum(X * scale * each.value for each in kind) + X[:, [0, 2, 1]]

    return step


def draws_from_its_own_generator():
    generator = torch.Generator().manual_seed(1)
    return lambda: torch.randn(3, generator=generator), at_call_5(lambda: generator.manual_seed(2))


def gets_an_equal_number_each_time():
    rates = {"rate": 0.5}
    return lambda: X * rates["rate"], lambda call: rates.update(rate=(call + 1) / (2 * call + 2))


def keeps_each_calls_gradient():
    layer, kept = nn.Linear(3, 1), []
    return lambda: (layer.zero_grad(), layer(torch.rand(3)).backward())[
        0
    ], lambda _: kept.append(layer.weight.grad) or kept


def maps_over_an_ensemble():
    layer = nn.Linear(3, 1)
    weights, _ = torch.func.stack_module_state([layer, nn.Linear(3, 1)])
    return lambda: torch.vmap(lambda own: torch.func.functional_call(layer, own, X))(weights).detach()


def recomputes_in_its_backward_pass():
    layer = nn.Linear(3, 1)
    forward = functools.partial(checkpoint, layer, X, use_reentrant=False, preserve_rng_state=False)
    return lambda: torch.autograd.grad(forward().tanh().sum(), layer.weight)[0]


def takes_per_sample_gradients():
    layer = nn.Linear(3, 1)
    weights = {name: value.detach() for name, value in layer.named_parameters()}
    gradient = torch.func.grad(lambda own, row: torch.func.functional_call(layer, own, row).sum())
    return lambda: torch.vmap(gradient, (None, 0))(weights, torch.rand(4, 3))


def steps_through_data_and_catches_only_a_missing_key():
    weights, rates = torch.ones(3), {}

    def step():
        try:
            weights.data -= rates["rate"]
        except KeyError:
            weights.data -= 0.1
        finally:
            result = weights + 0
        return result

    return step


def remembers_without_gradients():
    return torch.no_grad()(lambda memory=nn.LSTM(3, 2): memory(torch.rand(4, 1, 3))[0])  # noqa: B008


def calls_another_fast_closure():
    x = X.clone()
    inner = RecordedClosure(lambda: x.add_(1) * 2, 2, None, pytest.fail)
    return lambda: inner() + 1


@pytest.mark.parametrize(
    "make",
    [
        holds_what_it_does_not_use,
        would_print_only_if_asked,
        sets_up_in_its_first_call,
        switches_modes_and_back,
        calculates_in_python,
        draws_from_its_own_generator,
        gets_an_equal_number_each_time,
        keeps_each_calls_gradient,
        maps_over_an_ensemble,
        recomputes_in_its_backward_pass,
        takes_per_sample_gradients,
        steps_through_data_and_catches_only_a_missing_key,
        remembers_without_gradients,
        calls_another_fast_closure,
    ],
)
def test_what_is_safe_stays_fast(make, monkeypatch):
    monkeypatch.setattr(copy, "dispatch_table", {})  # other tests' libraries register native reducers there
    closure, problems = beside_eager(make)
    assert not problems and closure.guards and closure.recordings <= 3


def test_jitter_does_not_excuse_a_trace_that_is_itself_wrong(monkeypatch):
    monkeypatch.setattr("gpu_buffers.jit.unseen.DATA", None)

    def make():
        weights, other = torch.ones(3), torch.full((3,), 2.0)

        def swap():
            kept, weights.data = weights.data, other
            result, weights.data = weights * 1, kept
            return result

        return swap

    assert "gives other results" in beside_eager(make)[1][0]


def test_a_custom_operators_python_runs_once_a_call():
    calls = []

    @torch.library.custom_op("own::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x * (len(calls) % 12)

    closure, problems = beside_eager(lambda: lambda: counted(X) + 1)
    assert not problems and closure.guards and len(calls) == 24


@pytest.mark.parametrize("fails", [False, True])
def test_a_recording_leaves_classes_modules_and_the_tracer_as_they_were(fails):
    layer = nn.Linear(3, 3).requires_grad_(False)
    before = dict(vars(nn.Linear)), sys.gettrace()
    closure = RecordedClosure(lambda: torch.tanh(layer(X[:, : 3 - fails])), 1, None, pytest.fail)
    with pytest.raises(RuntimeError, match="shapes") if fails else torch.no_grad():
        closure()
    assert (dict(vars(nn.Linear)), sys.gettrace()) == before and type(torch) is types.ModuleType
