"""`AsyncCollector`, on simulators that count their steps."""

import contextlib
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from support import ROOT

import gpu_envs
from gpu_buffers import RolloutBuffer
from gpu_buffers.run import AsyncCollector

SIM = f"{ROOT}/tests/simulators.py"


class Actor:
    """Takes action 0, stores the version that it acted with, and counts its calls' rows."""

    def __init__(self, env, batch_size=1, num_steps=2, queue_size=3, max_staleness=1):
        self.obs, self.sizes, self.error = env.reset(seed=1)[0], [], None
        number, obs = torch.zeros(batch_size), torch.zeros(batch_size, 1)
        example = {"obs": obs, "version": number.long(), "reward": number, "next_obs": obs}
        self.batch = RolloutBuffer(num_steps, example | {"terminated": number.bool(), "done": number.bool()})
        limits = {"queue_size": queue_size, "max_staleness": max_staleness}
        self.collector = AsyncCollector(env, {"obs": self.obs}, self.act, self.batch, **limits)

    def act(self, obs):
        if self.error:
            raise self.error
        self.sizes.append(len(obs))
        return torch.zeros(len(obs), dtype=torch.int64), {"version": self.collector.version.repeat(len(obs))}

    def fields(self, *names):
        return [self.batch[name].flatten().tolist() for name in names]

    def settles_at(self, steps):
        due = time.monotonic() + 30
        while sum(self.sizes) < steps and time.monotonic() < due:
            time.sleep(0.01)
        time.sleep(0.2)
        return sum(self.sizes) == steps


@pytest.fixture
def pool():
    with contextlib.ExitStack() as pools:
        yield lambda name="Counter", count=2, **kwargs: pools.enter_context(
            contextlib.closing(gpu_envs.make_async(f"{SIM}:{name}", count, **{"end": 1000} | kwargs))
        )


@pytest.mark.parametrize("threaded", [False, True])
@pytest.mark.parametrize("truncates", [False, True])
def test_trajectories_follow_one_another_and_hold_the_observation_before_a_reset(pool, threaded, truncates):
    actor = Actor(pool(count=1, end=3, truncates=truncates))
    with actor.collector as collector:
        if threaded:
            collector.start(1, 0.001)
        assert collector.fill() == 2
        assert actor.fields("obs", "next_obs", "reward", "done") == [[0, 1], [1, 2], [1, 1], [False, False]]
        collector.fill()
        assert actor.fields("obs", "next_obs", "done") == [[2, 0], [3, 1], [True, False]]
        assert actor.fields("terminated") == [[not truncates, False]]


def test_environments_that_only_step_together_stay_in_lockstep_and_keep_the_inputs_current(pool):
    actor = Actor(pool(worker_processes=0), batch_size=2, num_steps=3)
    with actor.collector as collector:
        collector.start(1, 0.001)
        assert collector.fill() == 6 and actor.settles_at(6)
    assert actor.sizes == [2, 2, 2] and actor.obs.tolist() == [[3], [3]]


@pytest.mark.parametrize("threaded", [False, True])
def test_a_crash_drops_the_partial_trajectory(pool, threaded):
    actor = Actor(pool("Unreliable", count=1 if threaded else 2))
    Path("TROUBLE.exit").touch()
    with actor.collector as collector:
        if threaded:
            collector.start(1, 0.001)
        for first in (0, 2) if threaded else (0, 0, 2):
            collector.fill()
            assert actor.fields("obs", "next_obs", "reward") == [[first, first + 1], [first + 1, first + 2], [1, 1]]
    assert not Path("TROUBLE.exit").exists()


def test_the_queue_is_bounded_and_stale_trajectories_are_dropped(pool):
    actor = Actor(pool())
    with actor.collector as collector:
        collector.start(1, 0.001)
        assert actor.settles_at(10) and set(actor.sizes) == {1}
        with collector.new_version():
            pass
        assert collector.fill() == 2 and actor.fields("version") == [[0, 0]] and actor.settles_at(12)
        with collector.new_version():
            pass
        assert collector.fill() == 10 and actor.fields("version") == [[1, 1]]
        with collector.paused() as metrics:
            assert metrics["charts/policy_lag"] == 1 and metrics["charts/dropped_share"] == pytest.approx(4 / 6)


def test_the_lag_counts_from_a_trajectorys_first_step(pool):
    class Learning(Actor):
        def act(self, obs):
            self.collector.version += 1
            return super().act(obs)

    actor = Learning(pool(worker_processes=0), num_steps=3, max_staleness=5)
    actor.collector.fill()
    with actor.collector.paused() as metrics:
        assert actor.fields("version") == [[1, 2, 3]] and metrics["charts/policy_lag"] == 2


def test_a_batch_may_be_larger_than_the_queue(pool):
    actor = Actor(pool(), batch_size=5, queue_size=0)
    with actor.collector as collector:
        collector.start(2, 0.001)
        assert collector.fill() == 10 and actor.settles_at(14)
    assert torch.equal(actor.batch["obs"] + 1, actor.batch["next_obs"])
    assert torch.equal(actor.batch["obs"][1], actor.batch["next_obs"][0])


@pytest.mark.parametrize("block", ["paused", "new_version"])
def test_nothing_acts_during_a_pause_or_a_change_of_weights(pool, block):
    actor = Actor(pool(), queue_size=10**6)
    with actor.collector as collector:
        collector.start(2, 0.001)
        collector.fill()
        with getattr(collector, block)():
            steps = sum(actor.sizes)
            assert actor.settles_at(steps)
        for _ in range(steps):
            collector.fill()
        assert sum(actor.sizes) >= 2 * steps


def test_a_pause_is_no_stages_idle_time(pool):
    collector = Actor(pool(worker_processes=0), batch_size=2, num_steps=50).collector
    with collector.paused():
        time.sleep(1)
    collector.fill()
    with collector.paused() as metrics:
        assert 0.5 < metrics["idle/learning"] <= 1 and metrics["charts/inference_batch"] == 2


def test_an_error_in_the_thread_is_raised_by_every_fill(pool):
    actor = Actor(pool())
    actor.error = ZeroDivisionError("the policy failed")
    with actor.collector as collector:
        collector.start(2, 0.001)
        for _ in range(2):
            with pytest.raises(ZeroDivisionError, match="the policy failed"):
                collector.fill()


@pytest.mark.slow
def test_ctrl_c_ends_a_wait_for_a_hung_simulator_and_the_thread_with_it(pool, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    actor = Actor(pool("Unreliable", count=1))
    Path("TROUBLE.hang").touch()
    threads = set(threading.enumerate())
    interrupt = threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt), actor.collector as collector:
        collector.start(1, 0.001)
        interrupt.start()
        collector.fill()
    interrupt.join()
    assert set(threading.enumerate()) <= threads
    with pytest.raises(RuntimeError, match="has been stopped"):
        collector.fill()


def test_refusals(pool):
    env = pool(worker_processes=0)
    for limit in ("queue_size", "max_staleness"):
        with pytest.raises(ValueError, match="must be 0 or more"):
            Actor(env, **{limit: -1})
    actor, batch = Actor(env), RolloutBuffer(2, {"value": torch.zeros(1)})
    with pytest.raises(KeyError, match="value"):
        AsyncCollector(env, {"obs": actor.obs}, actor.act, batch, queue_size=0, max_staleness=0).fill()
