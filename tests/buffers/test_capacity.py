"""The work of a step must not grow with a buffer's capacity, in any mode. Nothing here is timed."""

import re

import pytest
import torch
from support import set_up
from torch._inductor.utils import run_and_get_code
from torch.profiler import ProfilerActivity, profile

from gpu_buffers import FrameReplayBuffer, HindsightReplayBuffer, PrioritizedReplayBuffer, ReplayBuffer
from gpu_buffers.run import accelerate

ENVS, BATCH, CAPACITY = 4, 8, 200_000
SHARED = {"successors": {"obs": "next_obs"}}
GOALS = {"achieved": slice(1), "desired": slice(1, 2), "judge": lambda a, b: ((a - b).sum(1), (a == b).all(1))}


def prioritised(replay):
    batch = replay.sample_n_step(BATCH, 3, 0.9)
    replay.update_priorities(batch["index"], batch["reward"])
    return batch


BUFFERS = {
    "uniform": (ReplayBuffer, {}, lambda replay: replay.sample_n_step(BATCH, 3, 0.9)),
    "successors": (ReplayBuffer, SHARED, lambda replay: replay.sample(BATCH)),
    "half": (ReplayBuffer, SHARED | {"storage_dtypes": {"obs": torch.half}}, lambda r: r.sample_sequences(BATCH, 1)),
    "prioritised": (PrioritizedReplayBuffer, {}, prioritised),
    "hindsight": (HindsightReplayBuffer, GOALS, lambda replay: replay.sample_relabelled(BATCH)),
    "frames": (FrameReplayBuffer, {}, lambda replay: replay.sample_n_step(BATCH, 3, 0.9)),
}
MODES = ["eager", "capture", "graph", pytest.param("compile", marks=[pytest.mark.compiles, pytest.mark.exhaustive])]


def temporary_bytes(function, execution):
    """The most that one operation allocates, or the arena of a recording. To scan a buffer takes a result as long."""
    fast = accelerate(function, execution, torch.device("cpu"))
    # The profiler sees none of inductor's own memory, so there it is the longest loop or temporary in the code.
    code = "".join(run_and_get_code(fast)[1]) if execution == "compile" else ""
    lengths = re.findall(r"(?:x\d+<static_cast<int64_t>\(|empty_strided_cpu\(\()(\d+)", code)
    for _ in range(3):
        fast()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        fast()
    arena = fast.program.nbytes if execution in ("capture", "graph") else 0
    return max([arena, *map(int, lengths), *(event.cpu_memory_usage for event in profiler.events())])


@pytest.mark.parametrize("execution", MODES)
@pytest.mark.parametrize("name", BUFFERS)
def test_no_temporary_is_as_long_as_the_buffer(name, execution):
    kind, options, sample = BUFFERS[name]
    obs, flag = torch.rand(ENVS, 2), torch.zeros(ENVS, dtype=torch.bool)
    replay = kind(
        CAPACITY, {"obs": obs, "next_obs": obs, "reward": obs[:, 0], "terminated": flag, "done": flag}, **options
    )

    def collect():
        next_obs = torch.rand_like(obs)
        done = next_obs[:, 0] > 0.9
        replay.add(obs=obs, next_obs=next_obs, reward=next_obs.sum(1), terminated=done, done=done)
        obs.copy_(next_obs)

    collect()
    assert temporary_bytes(collect, execution) < CAPACITY / 2
    assert temporary_bytes(lambda: dict(sample(replay)), execution) < CAPACITY / 2


@pytest.mark.parametrize("execution", MODES)
def test_maddpg_does_not_copy_its_observations_at_every_step(execution):
    """With inductor's reordering for locality it did, twice."""
    collect = set_up("maddpg_gpu", f"--buffer-size {CAPACITY}")["collect"]
    collect()
    assert temporary_bytes(collect, execution) < CAPACITY / 2


@pytest.mark.parametrize("execution", MODES)
def test_a_scan_of_the_buffer_would_be_noticed(execution):
    ring = torch.ones(CAPACITY, dtype=torch.int64)
    assert temporary_bytes(lambda: ring + 1, execution) >= CAPACITY
