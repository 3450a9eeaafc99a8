"""A checkpoint holds whatever a batched simulator changes on `self`, and nothing that it must not."""

import copy
import dataclasses
import itertools
import pickle
import random
import threading
from collections import deque
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.spaces import Box
from support import resumes_with_the_same_bits, rows, train
from torch import nn

import gpu_envs
from gpu_benchmark.commands.capture import identical
from gpu_envs.interface.packing import Unpacker


@dataclasses.dataclass
class Market:
    price: float = 1.0


def bump(owner, name):
    setattr(owner, name, getattr(owner, name) + 1)
    return getattr(owner, name)


def lines():
    Path("prices").write_text("".join(f"{number}\n" for number in range(999)))
    return Path("prices").open()


def rebound(env):
    env.x = env.x + 1
    return env.x


def made_late(env):
    env.late = getattr(env, "late", Market())
    return bump(env.late, "price")


def in_a_table(env):
    env.x.iloc[0, 0] += 1
    return float(env.x.iloc[0, 0])


# What the constructor makes as `self.x`, and a step's reward, which changes it.
KINDS = {
    "tensor": (lambda: torch.zeros(()), lambda env: env.x.add_(1)),
    "rebound tensor": (lambda: torch.zeros((), dtype=torch.bfloat16), rebound),
    "number": (int, lambda env: bump(env, "x")),
    "array": (lambda: np.zeros(3), lambda env: float(np.add(env.x, 1, out=env.x)[0])),
    "deque": (lambda: deque(range(50)), lambda env: env.x.rotate() or env.x[0]),
    "growing list": (list, lambda env: env.x.append(torch.ones(2)) or len(env.x)),
    "growing dict": (dict, lambda env: env.x.setdefault(len(env.x), len(env.x))),
    "object": (Market, lambda env: bump(env.x, "price")),
    "objects in a dict": (lambda: {"a": [Market()]}, lambda env: bump(env.x["a"][0], "price")),
    "late object": (int, made_late),
    "module": (lambda: nn.BatchNorm1d(1), lambda env: (env.x(torch.rand(5, 1)), env.x.running_mean)[1]),
    "numpy generator": (lambda: np.random.default_rng(0), lambda env: env.x.random()),
    "old numpy generator": (lambda: np.random.RandomState(0), lambda env: env.x.rand()),
    "python generator": (lambda: random.Random(0), lambda env: env.x.random()),
    "torch generator": (torch.Generator, lambda env: torch.rand((), generator=env.x)),
    "iterator": (lambda: itertools.cycle(range(7)), lambda env: next(env.x)),
    "generator": (lambda: (n * n for n in itertools.count()), lambda env: next(env.x)),
    "file": (lines, lambda env: float(next(env.x)) + float(env.x.readline())),
    "table": (lambda: pd.DataFrame({"price": [1.0, 2.0]}), in_a_table),
}


class Keeps(gpu_envs.BatchedEnv):
    def __init__(self, num_envs, device="cpu", kind="tensor", level=1.0):
        super().__init__(num_envs, device, Box(-9, 9, (1,)), Box(-1, 1, (1,)), max_episode_steps=10)
        self.kind, self.level, self.lock, self.x = kind, level, threading.Lock(), KINDS[kind][0]()

    def initial_state(self):
        return {"at": torch.rand(self.num_envs)}

    def observe(self, state):
        return state["at"][:, None]

    def transition(self, state, action):
        return state, action[:, 0] + self.level * KINDS[self.kind][1](self), state["at"] > 9


def started(kind=Keeps, **kwargs):
    env = kind(2, **kwargs)
    env.reset(seed=0)
    return env


def rewards(env, steps=4):
    torch.manual_seed(1)
    return [env.step(torch.zeros(2, 1))[1] for _ in range(steps)]


def through_a_file(state):
    torch.save(state, "state.pt")
    return torch.load("state.pt", weights_only=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_simulator_goes_on_from_the_saved_one(kind):
    env = Keeps(2, kind=kind)
    env.reset(seed=0)
    first, saved = rewards(env), through_a_file(env.state_dict())
    (new := Keeps(2, kind=kind)).load_state_dict(saved)
    assert identical(later := rewards(env), rewards(new)) and not identical(later, first)


def test_an_earlier_state_takes_a_simulator_back():
    saved = copy.deepcopy((env := started()).state_dict())
    first = rewards(env)
    env.load_state_dict(saved)
    assert identical(rewards(env), first)


def test_constants_are_the_constructors_and_secrets_stay_out():
    class Connected(Keeps):
        def transition(self, state, action):
            self.session = {"token": f"abc{float(self.x)}", "calls": float(self.x)}
            self.refresh_token = f"abc{float(self.x)}"
            return super().transition(state, action)

    env = Connected(2)
    env.session, env.table = {"token": "abc", "calls": 0.0}, np.ones(10**6)
    env.reset(seed=0), rewards(env)
    saved = env.state_dict()
    assert [key for key in saved if key.startswith("own.")] == ["own.x", "own.session.calls"]
    (edited := Connected(2, level=2.0)).session = {"token": "new", "calls": 0.0}
    edited.load_state_dict(saved)
    assert (edited.level, edited.session) == (2.0, {"token": "new", "calls": 3.0})


def test_a_plain_attribute_can_be_set_and_is_saved():
    (env := started()).set_attr("level", 5.0)
    (new := Keeps(2)).load_state_dict(env.state_dict())
    assert rewards(new, 1)[0].tolist() == [5, 5]


def test_saved_bytes_cannot_name_a_function():
    for value in (print, Path.unlink, np.memmap, threading.Thread, pd.read_pickle):
        with pytest.raises(pickle.UnpicklingError):
            Unpacker(pickle.dumps(value), __name__, torch.device("cpu")).load()


@pytest.mark.parametrize("kind", ["tensor", "deque", pytest.param("generator", marks=pytest.mark.slow)])
def test_a_resumed_run_goes_on_bit_for_bit(kind, monkeypatch, without_export):
    monkeypatch.setitem(gpu_envs.registry.BUILT_IN, "keeps", Keeps)
    assert resumes_with_the_same_bits("ppo_gpu", 200, f"--env-id keeps --env-kwargs kind={kind} --execution auto")
    assert rows("whole", timeless=True) == rows("resumed", timeless=True)


def test_what_cannot_be_saved_is_refused_in_the_first_iteration(monkeypatch, without_export):
    class Reconnects(Keeps):
        def transition(self, state, action):
            self.connection = threading.Lock()
            return super().transition(state, action)

    monkeypatch.setitem(gpu_envs.registry.BUILT_IN, "own", Reconnects)
    with pytest.raises(gpu_envs.EnvError, match=r"changes self.connection.*unsaved_attributes = \('connection',\)"):
        train("ppo_gpu", "--env-id own --total-timesteps 1e9")
    Reconnects.unsaved_attributes = ("connection",)
    assert resumes_with_the_same_bits("ppo_gpu", 200, "--env-id own")


def test_autograd_is_on_as_in_plain_python():
    class Force(Keeps):
        def transition(self, state, action):
            at = state["at"].requires_grad_()
            (at**2 / 2).sum().backward()
            return {"at": at + 0}, at.grad, at > 9

    with torch.no_grad():
        obs, reward, *_ = started(Force).step(torch.zeros(2, 1))
    assert torch.equal(reward, obs[:, 0]) and not obs.requires_grad


@pytest.mark.parametrize("seed", [0, 42])
def test_seeding_torch_is_refused_and_the_remedy_leaves_the_learners_numbers(seed):
    class Seeds(Keeps):
        def initial_state(self):
            torch.manual_seed(seed)
            return super().initial_state()

    class Forks(Seeds):
        def initial_state(self):
            with torch.random.fork_rng():
                return super().initial_state()

    with pytest.raises(gpu_envs.EnvError, match="fork_rng"):
        started(Seeds)
    rewards(started(Forks))
    assert torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(1).get_state())
