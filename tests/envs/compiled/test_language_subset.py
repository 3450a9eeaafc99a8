"""The Python that a `CompiledEnv` may use, and the line and the remedy for what it may not."""

import textwrap
from pathlib import Path

import pytest
import torch

import gpu_envs
from gpu_buffers.run import accelerate

HEAD = """
import dataclasses, math, random
from random import gauss
import numpy as np
from gymnasium import spaces
import gpu_envs

TABLE, LIMITS = np.arange(6.0), {"high": 2.0}

@dataclasses.dataclass
class Config:
    mass: float = 4.0
    def weight(self): return self.mass

def doubled(x, by=2):
    return by * x

def pair(x):
    both = np.zeros(2)
    both[:] = x, -x
    return both

def euler(slope, y, config, rng):
    return y + slope(y) * config.mass + 0 * rng.random()

def deeper(x):
    return deeper(x - 1) if x > 0 else 0

class Base(gpu_envs.CompiledEnv):
    def __init__(self):
        self.observation_space, self.action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(2)
        self.config, self.mode, self.prices, self.table = Config(), "fast", [1, 2.5, 4], np.arange(3.0)
        self.cells, self.names, self.sizes, self.weather = [(0, 1), (1, 1)], ["a", "b"], (1, 0.5), None
        self.rng, self.queue = np.random.default_rng(5), [0.0]
    def reset(self):
        self.x, self.count, self.v = 1.0, 0, np.array([1.0, 2.0])
        self.w, self.grid, self.on, self._reward = np.zeros(2), np.zeros((2, 3)), np.True_, 7.0
    def step(self, action):
        self.count += 1
        return 0.5, False
    def observe(self, obs):
        obs[:] = self.x, self.count
    def _obs(self, y):
        return 2 * y
    def move(self):
        self.v = self.v + 1
    @property
    def square(self):
        return self.x**2

class Sim(Base):
"""


def made(step, method="step(self, action)", tail="return 0.0, False"):
    body = textwrap.indent(f"{textwrap.dedent(step)}\n{tail}", " " * 8)
    Path("sim.py").write_text(f"{HEAD}    def {method}:\n{body}\n")
    env = gpu_envs.make("sim.py:Sim", 3)
    env.reset(seed=0)
    return env


def test_what_compiles_gives_pythons_numbers():
    env = made(
        """
        reward, _ = super().step(action)
        if self.mode == "slow":
            reward = 9.0
        first, second = pair(1.0), pair(5.0)
        old = self.v.copy()
        self.v = self.v[::-1] * LIMITS["high"]
        self.x, self.count = doubled(self.square) + self.config.mass, self.count + 10
        self.x += sum(price for price in self.prices) + TABLE[self.count % 6] + first[0] + old[0] + self.v[0]
        self.x = np.clip(self.x, 0, 100) + second[1] + 0 * (gauss(0, 1) + self.rng.normal(size=(2, 2)).sum())
        """,
        tail="return reward, self.count > 20",
    )
    obs, reward, terminated, *_ = env.step(torch.zeros(3, dtype=torch.long))
    assert obs[0].tolist() == [6 + 7.5 + 5 + 1 + 1 + 4 - 5, 11] and reward[0] == 0.5 and not terminated.any()
    assert env.step(torch.zeros(3, dtype=torch.long))[2].all()


def test_a_whole_number_that_gets_a_fraction_becomes_a_real_one():
    assert made("self.count += 0.25").step(torch.zeros(3, dtype=torch.long))[0][0, 1] == 0.25


@pytest.mark.parametrize(
    ("lines", "value"),
    [
        ("self.grid[self.cells[self.count % 1]] = 1.0; self.x = self.grid.sum() + 2 * ((1, 1) in self.cells)", 3),
        (
            "self.on = True; _v = self.x; self.x = _v + (self.on is True) + 2 ** (70 - self.count) + self._reward - _v",
            8.5,
        ),
        ("self.grid[:] = 1.0; self.grid[0, 1:] += self.grid[0, :-1]; self.x = self.grid[0, 2] + len(self.names)", 4),
        ("self.v = np.array([2.5, 0.5], dtype=int); n, w = self.sizes; self.x = self.v[0] + w * self.table[n]", 2.5),
        ("self.x = euler(self._obs, 1.0, self.config, self.rng) + euler(doubled, 2.0, self.config, self.rng)", 27),
        ("self.x = np.clip(-1.0, 0, None) + any(v > 1 for v in self.v) + 0 * random.choice([0, 0.5])", 1),
        ("assert self.x, f'{self.x:.2f}'; self.x = 5.0 if self.weather is None else self.weather[self.count]", 5),
    ],
)
@pytest.mark.slow
def test_a_branch_that_the_trial_never_takes_means_what_it_does_in_python(lines, value):
    env = made(f"self.count += 1\nif self.count == 71:\n    {lines}")
    assert [env.step(torch.zeros(3, dtype=torch.long))[0] for _ in range(71)][-1][0, 0] == value


RARELY = "if self.x > 1e9:\n    "


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("self.queue.append(self.x)", "NumPy array of numbers, and not a list"),
        ("self.v = np.ones(self.count + 3)", "has the shapes"),
        ("self.late = 1.0", r"give self.late a value in reset\(\)"),
        (f"{RARELY}self.count = self.x / 2", "self.count starts as a whole number.*0.0"),
        (f"{RARELY}alias = self.table; alias[0] = 1.0", "writes to a constant"),
        (f"{RARELY}self.x = LIMITS[self.mode + 'x']", "LIMITS is a dict"),
        (f"{RARELY}old = self.v; self.v = self.v + 1; self.v = old", r"self.v is assigned anew.*\.copy\(\)"),
        (f"{RARELY}row = self.v[:1]; self.move(); self.x = row[0]", "self.v is assigned anew"),
        (f"{RARELY}self.v, self.w = self.w, self.v", "self.w is assigned anew"),
        (f"{RARELY}self.x = (self.prices + self.prices)[0]", "A list is compiled as an array"),
        (f"{RARELY}self.x = ~self.on", "write `not`"),
        ("self.config.mass += 1", "Every copy would share self.config.mass"),
        ("global TABLE", "keep it on self"),
        ("self.x = {1: 2.0}[1]", "numbers, tuples or arrays"),
        ("self.x = self.config.weight()", "method of another object"),
        ("self.x = np.random.weibull(2.0)", r"cannot draw with weibull\(\)"),
        ("self.v = self.rng.uniform(self.v, self.v + 1)", "Draw in a loop"),
        ("self.v = self.rng.choice(self.table, 2, replace=False)", "takes only a, p"),
        ("self.x = np.random.default_rng().random()", "Numba cannot compile Sim"),
        ("self.x = np.percentile(self.v, 50, method='lower')", "Numba cannot compile Sim.*percentile"),
    ],
)
def test_a_refusal_has_the_users_line_and_what_to_change(line, message):
    with pytest.raises(gpu_envs.EnvError, match=message) as refusal:
        made(line)
    cause, place = str(refusal.value).split("\n")
    assert "sim.py:" in place and place.endswith(line.split("\n")[-1].strip()) and len(cause) < 450


def test_recursion_is_refused():
    with pytest.raises(gpu_envs.EnvError, match="deeper calls itself"):
        made("self.x = deeper(3)")


def test_a_kernel_that_differs_from_python_is_refused():
    with pytest.raises(gpu_envs.EnvError, match=r"makes w 1, and Python makes it 2.*never share"):
        made("self.w = self.v\nself.v[0] += 1\nself.x = self.w[0] - 1")


@pytest.mark.parametrize(
    ("method", "tail", "message"),
    [
        ("observe(self)", "return np.zeros(2)", "must fill the array"),
        ("observe(self, obs)", "obs = np.ones(2)", "must fill the array"),
        ("observe(self, obs)", "return np.ones(2)", "must fill the array"),
        ("step(self, action)", "return self.v, 0.0, False, False, {}", "returns a reward and whether"),
        ("step(self, action)", "return self.v, False", r"shape \(2,\), not \(\)"),
    ],
)
def test_gymnasiums_habits_are_refused(method, tail, message):
    with pytest.raises(gpu_envs.EnvError, match=message):
        made("", method, tail)


@pytest.mark.parametrize("execution", ["eager", "graph"])
@pytest.mark.parametrize("line", ["self.x = self.table[self.count // 30]", "self.x = 1 / (self.count - 90)"])
def test_an_error_in_a_late_step_names_its_line(execution, line):
    env, action = made(f"self.count += 1\n{line}\nself.v[0] = abs(self.x)"), torch.zeros(3, dtype=torch.long)
    step = accelerate(lambda: env.step(action), execution, torch.device("cpu"), calls=20)
    with pytest.raises(gpu_envs.EnvError, match="A copy of Sim failed") as failure:
        for _ in range(5):
            step()
    assert str(failure.value).endswith(line)
