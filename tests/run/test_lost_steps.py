"""The step that is made up for a crashed worker stays in no buffer."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, closed_over, set_up, train

import gpu_envs
from gpu_buffers import FrameReplayBuffer, HindsightReplayBuffer, PrioritizedReplayBuffer, ReplayBuffer, RolloutBuffer
from gpu_buffers.lost import pop_lost, without_lost_steps
from gpu_envs.adapters.workers.simulators import WorkerSimulators

SIM = f"{ROOT}/tests/crashing.py"


class Clocks:
    """Three environments that count. The first is lost at the given steps, and starts again from the next hundred."""

    def __init__(self, crashes):
        self.crashes, self.steps, self.lost = crashes, 0, np.zeros(3, dtype=bool)
        self.time = torch.tensor([0.0, 1000.0, 2000.0])

    def pop_lost(self):
        lost, self.lost = self.lost, np.zeros(3, dtype=bool)
        return lost

    def step(self):
        lost = torch.tensor([self.steps in self.crashes, False, False])
        obs, final = self.time, self.time + ~lost
        self.time, self.steps, self.lost = (
            torch.where(lost, (obs // 100 + 1) * 100, final),
            self.steps + 1,
            lost.numpy(),
        )
        ends = {"terminated": torch.zeros(3, dtype=torch.bool), "done": lost}
        return {"obs": obs[:, None], "next_obs": final[:, None], "reward": (~lost).float(), **ends}


def filled(make, crashes, calls):
    env = Clocks(crashes)
    store = make(Clocks(()).step())
    without_lost_steps(env, lambda once: lambda: store.add(**env.step()), calls)()
    return store


def judge(achieved, desired):
    return torch.ones(len(achieved)), torch.zeros(len(achieved), dtype=torch.bool)


REPLAYS = {
    "plain": lambda step: ReplayBuffer(30, step),
    "shared": lambda step: ReplayBuffer(30, step, successors={"obs": "next_obs"}),
    "prioritized": lambda step: PrioritizedReplayBuffer(30, step),
    "hindsight": lambda step: HindsightReplayBuffer(30, step, achieved=slice(1), desired=slice(1), judge=judge),
    "frames": lambda step: FrameReplayBuffer(30, step),
}


@pytest.mark.parametrize("kind", REPLAYS)
@pytest.mark.parametrize("crashes", [(0,), (0, 1, 3), (2, 3), (7,), (9, 10, 15)])
@pytest.mark.parametrize("calls", [8, 17])
def test_replay_gives_only_real_steps_and_joins_no_two_episodes(kind, crashes, calls):
    replay = filled(REPLAYS[kind], crashes, calls)
    for steps in (1, 3):
        batch = replay.sample_n_step(500, steps, 1.0)
        assert (batch["reward"] >= 1).all() and torch.equal(batch["next_obs"] - batch["obs"], batch["reward"][:, None])
    if kind == "hindsight":
        relabelled = replay.sample_relabelled(500, 1.0)["obs"]
        assert relabelled[relabelled < 1000].remainder(100).min() >= 1  # no goal is an episode's start
    assert {0, 1, 2} == set((batch["obs"] // 1000).flatten().tolist())


def test_a_rollout_ends_the_episode_at_its_last_real_step():
    rollout = filled(lambda step: RolloutBuffer(5, step), (0, 3), 5)
    assert rollout["obs"][:, :2, 0].T.tolist() == [[100, 101, 101, 200, 201], [1001, 1002, 1003, 1004, 1005]]
    assert rollout["done"][:, 0].tolist() == [False, True, True, False, False] and not rollout["done"][:, 1:].any()
    assert (rollout["reward"] == 1).all() and not rollout["terminated"].any()


def test_a_rollout_of_one_step_is_taken_again():
    assert filled(lambda step: RolloutBuffer(1, step), (0,), 1)["obs"][0, 0] == 100


@contextlib.contextmanager
def collecting(script, kwargs, flags=""):
    parts = set_up(script, f"--env-id {SIM}:Ticker --env-kwargs worker_processes=2 {kwargs} {flags}")
    with contextlib.closing(parts["env"]) as env:
        yield (
            without_lost_steps(env, lambda once: parts["collect"], 1),
            closed_over(parts["collect"].__wrapped__)["rollout"],
        )


def test_an_episode_that_is_cut_short_gets_the_value_of_where_it_stood():
    with collecting("ppo_pixels_gpu", "frames=True") as (collect, rollout):
        collect()
        Path("CRASH.1").touch()
        collect()
    lost = rollout["done"][0]
    assert lost.sum() == 4 and torch.equal(rollout["final_value"][1, lost], rollout["value"][1, ~lost])


def test_gigpo_compares_only_groups_whose_episodes_are_whole():
    with collecting("gigpo_gpu", "", "--num-steps 4") as (collect, rollout):
        for step in range(4):
            Path("CRASH.1" if step == 2 else "FINE").touch()
            collect()
    assert sorted(rollout["playing"].sum(0).tolist()) == [2] * 4 + [4] * 4
    assert rollout.replace_lost_episodes(4) and rollout["playing"].all() and (rollout["reward"] == 1).all()


def test_a_pool_that_is_stepped_in_lockstep_ends_a_lost_episode():
    with contextlib.closing(gpu_envs.make_async(f"{SIM}:Ticker", 2)) as pool:
        pool.reset(seed=1)
        Path("CRASH.1").touch()
        truncated = pool.step(torch.zeros(2, dtype=torch.int64))[3]
        assert truncated.sum() == 1 and torch.equal(pop_lost(pool), truncated) and not pop_lost(pool).any()


@pytest.mark.slow
@pytest.mark.usefixtures("without_export")
@pytest.mark.parametrize(
    ("script", "simulator", "sampler"),
    [("ppo_gpu", "Ticker", (RolloutBuffer, "shuffle")), ("qmix_gpu", "Tickers", (ReplayBuffer, "sample_sequences"))],
)
def test_a_run_learns_from_no_made_up_step(script, simulator, sampler, monkeypatch):
    least, steps, real_step, sample = [], [], WorkerSimulators.step, getattr(*sampler)

    def step(self, *given):
        steps.append(given)
        Path("CRASH.1" if least and len(steps) % 9 == 0 and len(least) < 30 else "FINE").touch()
        return real_step(self, *given)

    def noting(self, *given):
        batch = sample(self, *given)
        least.append(float((batch or self)["reward"].min()))
        return batch

    monkeypatch.setattr(WorkerSimulators, "step", step)
    monkeypatch.setattr(*sampler, noting)
    train(script, f"--env-id {SIM}:{simulator} --env-kwargs worker_processes=2 max_failures=99")
    assert set(least) == {1}


def test_the_branch_for_final_values_is_no_setback_in_any_mode(capsys, without_export):
    train("ppo_pixels_gpu", f"--env-id {SIM}:Ticker --env-kwargs frames=True --execution capture --total-timesteps 64")
    assert "slower" not in capsys.readouterr().err
