"""A copy's random numbers against SciPy's distributions."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

import gpu_envs
from gpu_envs.compiled import draws

COUNT = 4000
CASES = [
    ("random", (), stats.uniform()),
    ("uniform", (-1, 3), stats.uniform(-1, 4)),
    ("normal", (2, 3), stats.norm(2, 3)),
    ("lognormal", (1, 0.5), stats.lognorm(0.5, scale=np.e)),
    ("exponential", (2,), stats.expon(scale=2)),
    ("expovariate", (2,), stats.expon(scale=0.5)),
    *(("gamma", (shape, 2), stats.gamma(shape, scale=2)) for shape in (0.3, 1, 9)),
    ("beta", (2, 0.5), stats.beta(2, 0.5)),
    *(("binomial", case, stats.binom(*case)) for case in [(5, 0.3), (1000, 0.02), (10**7, 0.5)]),
    *(("poisson", (mean,), stats.poisson(mean)) for mean in (0.5, 30, 1e6)),
    ("integers", (5,), stats.randint(0, 5)),
    ("integers", (-2, 2**40), stats.randint(-2, 2**40)),
    ("inclusive", (1, 6), stats.randint(1, 7)),
    ("choice", ((3, 4, 5, 6), (0.2, 0, 0.8, 0)), stats.rv_discrete(values=([3, 5], [0.2, 0.8]))),
]


def stream():
    return SimpleNamespace(_gpu_stream=np.random.default_rng(1).integers(draws.WORD, size=draws.WORDS))


@pytest.mark.parametrize(("name", "arguments", "wanted"), CASES, ids=[f"{case[0]}{case[1]}" for case in CASES])
def test_a_draw_has_its_distribution(name, arguments, wanted):
    copy = stream()
    drawn = np.sort([getattr(draws, name)(copy, *arguments) for _ in range(COUNT)])
    assert np.abs(np.searchsorted(drawn, drawn, "right") / COUNT - wanted.cdf(drawn)).max() < 0.03
    assert wanted.cdf(np.nextafter(drawn[0], -np.inf)) < 0.01


def test_every_order_is_as_likely():
    copy, orders = stream(), np.tile(np.arange(3), (COUNT, 1))
    for order in orders:
        draws.shuffle(copy, order)
    assert np.unique(orders, axis=0, return_counts=True)[1].tolist() == pytest.approx([COUNT / 6] * 6, rel=0.12)


class EveryDraw(gpu_envs.CompiledEnv):
    def __init__(self):
        self.observation_space, self.action_space = spaces.Box(-np.inf, np.inf, (8,)), spaces.Discrete(2)

    def reset(self):
        self.order = np.arange(5)
        np.random.shuffle(self.order)

    def step(self, action):
        return self.np_random.lognormal() + random.expovariate(2) + np.random.randn(2, 2).sum(), False

    def observe(self, obs):
        obs[:] = (
            self.np_random.poisson(lam=100),
            self.np_random.binomial(100, 0.2),
            self.np_random.choice(3, p=[0.0, 0.5, 0.5]),
            random.choice([2, 8]),
            random.randint(1, 2),
            np.random.randint(1, 2),
            random.gauss(mu=4, sigma=1),
            self.order[0],
        )


@pytest.mark.slow
def test_compiled_draws_go_by_each_librarys_names():
    means = gpu_envs.make(f"{__name__}:EveryDraw", 20_000).reset(seed=0)[0].mean(0)
    assert means.tolist() == pytest.approx([100, 20, 1.5, 5, 1.5, 1, 4, 2], rel=0.02)
