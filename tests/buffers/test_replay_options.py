"""Shared successors, half precision, sequences, and the NumPy buffer with openai/maddpg's methods."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpu_benchmark.speed.workers.compat import ListBuffer
from gpu_buffers import ReplayBuffer, compat

PAIR = {"obs": "next_obs"}


def episodes(envs, steps, end_chance):
    """Steps whose every observation is unique. A reset replaces the observation after it has been a successor."""
    fresh = iter(torch.arange(1.0, 10**4).view(-1, 1, 1).expand(-1, envs, 2) + torch.arange(envs)[:, None] / 8)
    obs = next(fresh)
    for step in range(steps):
        next_obs = next(fresh)
        yield {"number": step * envs + torch.arange(envs), "obs": obs, "next_obs": next_obs}
        obs = torch.where(torch.rand(envs, 1) < end_chance, next(fresh), next_obs)


def require_true_rows(batch, history):
    for name in history[0]:
        assert torch.equal(batch[name], torch.cat([step[name] for step in history])[batch["number"]])


@given(st.integers(1, 4), st.integers(4, 40), st.integers(1, 60), st.sampled_from([0, 0.3, 1]), st.integers(0, 59))
def test_shared_successors_are_never_wrong_even_after_a_reload(envs, capacity, steps, end_chance, reload_at):
    history = list(episodes(envs, steps, end_chance))
    replay = ReplayBuffer(capacity, history[0], successors=PAIR)
    for index, step in enumerate(history):
        if index == reload_at:
            saved, replay = replay.state_dict(), ReplayBuffer(capacity, history[0], successors=PAIR)
            replay.load_state_dict(saved)
        replay.add(**step)
        require_true_rows(replay.sample(100), history)
    added, most = envs * steps, min(capacity, envs * steps)
    assert set(replay.sample(1500)["number"].tolist()) == set(range(added - len(replay), added))
    assert len(replay) == most if end_chance == 0 else most // 2 <= len(replay) <= most


def test_the_successor_of_2_is_3_and_half_precision_with_sharing_takes_under_a_third():
    def stored_bytes(**options):
        example = dict.fromkeys(("obs", "next_obs"), torch.zeros(2, 500))
        replay = ReplayBuffer(1000, example, **options)
        for step in range(1500):
            obs = torch.full((2, 500), float(step % 25))
            replay.add(obs=obs, next_obs=obs + 1)
        batch = replay.sample(500)
        assert len(replay) == 1000 and torch.equal(batch["next_obs"], batch["obs"] + 1) and batch["obs"].max() == 24
        return sum(
            x.nbytes for x in torch.utils._pytree.tree_leaves(replay.state_dict()) if isinstance(x, torch.Tensor)
        )

    assert stored_bytes(successors=PAIR, storage_dtypes={"obs": torch.float16}) < 0.3 * stored_bytes()


@pytest.mark.parametrize("successors", [{}, PAIR])
def test_half_precision_rounds_only_the_named_fields_also_into_an_earlier_batch(successors):
    step = {name: torch.tensor([[1 + 2**-12, 1 + 2**-10]]) for name in ("obs", "next_obs", "reward")}
    replay = ReplayBuffer(1, step, successors=successors, storage_dtypes={"obs": torch.float16})
    replay.add(**{name: -value for name, value in step.items()})
    batch = replay.sample(1)
    kept = batch["obs"]
    replay.add(**step)
    assert replay.sample(1, out=batch) is batch and kept.tolist() == [[1, 1 + 2**-10]] and kept.dtype == torch.float32
    assert torch.equal(batch["reward"], step["reward"]) and torch.equal(
        batch["next_obs"], kept if successors else step["obs"]
    )


def test_windows_never_cross_the_write_head():
    replay = ReplayBuffer(7, {"step": torch.zeros(1, dtype=torch.int64)})
    for step in range(10):
        replay.add(step=torch.tensor([step]))
    assert set(replay.sample_sequences(500, 3)["step"][0].tolist()) == {3, 4, 5, 6, 7}


@given(st.integers(1, 4), st.integers(1, 4), st.integers(20, 40), st.integers(4, 30), st.booleans())
def test_a_sequence_follows_one_environment(envs, length, capacity, steps, shared):
    history = list(episodes(envs, steps, 0.1))
    replay = ReplayBuffer(capacity, history[0], successors=PAIR if shared else None)
    for step in history:
        replay.add(**step)
    batch = replay.sample_sequences(1000, length)
    require_true_rows(batch, history)
    assert batch["obs"].shape == (length, 1000, 2) and (batch["number"].diff(dim=0) == envs).all()
    assert (batch["number"].min(), batch["number"].max()) == (envs * steps - len(replay), envs * steps - 1)


def test_refusals():
    step = next(episodes(2, 1, 0))
    for options, message in [
        ({"successors": {"obs": "nxt"}}, "no field 'nxt'"),
        ({"successors": {"obs": "number"}}, "its shape and dtype"),
        ({"storage_dtypes": {"number": torch.float16}}, "Only floats"),
        ({"successors": PAIR, "storage_dtypes": {"next_obs": torch.float16}}, "give that one"),
    ]:
        with pytest.raises(ValueError, match=message):
            ReplayBuffer(10, step, **options)
    replay = ReplayBuffer(10, step)
    replay.add(**step)
    with pytest.raises(RuntimeError, match="too few steps"):
        replay.sample_sequences(1, 2)
    with pytest.raises(ValueError, match=r"capacity .* of 12"):
        replay.sample_sequences(1, 6)
    replay.add(**{name: value[:1] for name, value in step.items()})
    with pytest.raises(ValueError, match="all 2 environments"):
        replay.sample_sequences(1, 1)


@given(size=st.integers(1, 9), rewards=st.lists(st.integers(-3, 3) | st.floats(-3, 3), min_size=1, max_size=25))
def test_the_numpy_buffer_returns_what_a_list_would(size, rewards):
    ours, plain, obs = compat.ReplayBuffer(float(size)), ListBuffer(size), np.zeros(3)
    for number, reward in enumerate(rewards):
        obs += 1  # a simulator may reuse its array
        ours.add(obs, np.float32([number, 1]), reward, -obs, float(number % 2))
        plain.add(obs.copy(), np.float32([number, 1]), reward, -obs, float(number % 2))
    index = ours.make_index(300)
    assert len(ours) == len(plain.rows) and set(index) == set(range(len(ours)))
    for a, b in ((ours.sample_index(list(index)), index), (ours.collect(), range(len(ours)))):
        assert all(np.array_equal(x, y) for x, y in zip(a, plain.sample_index(b), strict=True))
    assert [array.dtype for array in ours.sample(2)[:2]] == [np.float64, np.float32]
    latest = ours.sample_index(ours.make_latest_index(count := min(3, len(ours))))[1][:, 0]
    assert sorted(latest) == list(range(len(rewards) - count, len(rewards)))
    with pytest.raises(IndexError):
        ours.sample_index([len(ours)])
    with pytest.raises(ValueError, match="obs_t has had the shape"):
        ours.add(0.0, np.zeros(2), 0, obs, 0)
    ours.clear()
    assert len(ours) == 0 and [len(array) for array in ours.collect()] == [0] * 5


@pytest.mark.parametrize("successors", [None, {"obs": "next_obs"}])
def test_a_saved_buffer_loads_into_one_that_lists_its_fields_in_another_order(successors):
    fields = {name: torch.randn(4, size) for name, size in {"obs": 2, "action": 3, "next_obs": 2, "reward": 1}.items()}
    fields |= {"action_index": torch.arange(4), "done": torch.arange(4) > 1, "terminated": torch.arange(4) > 2}
    saved, other = (ReplayBuffer(20, x, successors=successors) for x in (fields, dict(reversed(fields.items()))))
    saved.add(**fields)
    other.load_state_dict(saved.state_dict())
    batch = other.sample(30)
    assert all(torch.equal(batch[name], value[batch["action_index"]]) for name, value in fields.items())
