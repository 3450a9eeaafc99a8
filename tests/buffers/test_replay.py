import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpu_benchmark.commands.capture import call_on_meta, replayed
from gpu_buffers import ReplayBuffer, memory


def numbered(start, count, device="cpu"):
    """Transitions whose every field gives away their number."""
    number = torch.arange(start, start + count, device=device)
    return {
        "number": number,
        "obs": number[:, None, None] + torch.arange(6, device=device).view(3, 2) / 8,
        "reward": -number.float(),
        "done": number % 2 == 0,
        "pixel": (number % 256).to(torch.uint8),
    }


@given(capacity=st.integers(1, 12), counts=st.lists(st.integers(1, 12), min_size=1, max_size=8))
def test_samples_are_whole_rows_from_the_latest_capacity(capacity, counts):
    torch.manual_seed(0)
    replay, added = ReplayBuffer(capacity, numbered(0, 1)), 0
    for count in counts:
        replay.add(**numbered(added, min(count, capacity)))
        added += min(count, capacity)
    batch = replay.sample(400)
    assert len(replay) == min(added, capacity)
    assert set(batch["number"].tolist()) == set(range(max(0, added - capacity), added))
    for name, values in numbered(0, added).items():
        assert batch[name].dtype == values.dtype
        assert torch.equal(batch[name], values[batch["number"]])


def test_sampling_is_uniform_over_the_filled_part():
    replay = ReplayBuffer(500, numbered(0, 1))
    replay.add(**numbered(0, 100))
    counts = replay.sample(200_000)["number"].bincount()
    assert len(counts) == 100
    assert ((counts - 2000) ** 2 / 2000).sum() < 150  # χ² with 99 degrees of freedom: p < 0.001


def test_dtypes_are_kept_exactly():
    example = {"big": torch.tensor([2**24 + 1]), "pixels": torch.full((1, 100), 7, dtype=torch.uint8)}
    replay = ReplayBuffer(10, example)
    replay.add(**example)
    assert replay.sample(1)["big"].item() == 2**24 + 1
    assert sum(block.nbytes for block in replay.state_dict()["blocks"].values()) == 8 + 100
    with pytest.raises(TypeError, match=r"'big' is stored as torch\.int64"):
        replay.add(big=torch.tensor([0.5]), pixels=example["pixels"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"a": torch.zeros(2, 3)}, "stores"),
        ({"a": torch.zeros(2, 3), "b": torch.zeros(2), "c": torch.zeros(2)}, "stores"),
        ({"a": torch.zeros(2, 1), "b": torch.zeros(2)}, "'a' should have shape"),
        ({"a": torch.zeros(2, 3), "b": torch.zeros(1)}, "'b' should have shape"),
        ({"a": torch.zeros(9, 3), "b": torch.zeros(9)}, "does not fit"),
    ],
)
def test_a_bad_add_is_refused_and_stores_nothing(fields, message):
    replay = ReplayBuffer(8, {"a": torch.zeros(2, 3), "b": torch.zeros(2)})
    with pytest.raises(ValueError, match=message):
        replay.add(**fields)
    assert len(replay) == 0
    with pytest.raises(ValueError, match="empty"):
        replay.sample(1)


def test_nothing_is_shared_with_the_caller():
    counter = torch.zeros(1, requires_grad=True)
    replay = ReplayBuffer(3, {"x": counter})
    for _ in range(3):
        replay.add(x=counter)
        counter.data += 1
    batch = replay.sample(100)
    kept = batch["x"].clone()
    assert set(kept.tolist()) == {0, 1, 2} and not kept.requires_grad
    replay.add(x=torch.full((3,), 9.0))
    replay.sample(100)
    assert torch.equal(batch["x"], kept)


def test_out_is_refilled_with_the_same_draw():
    replay = ReplayBuffer(50, numbered(0, 1))
    replay.add(**numbered(0, 50))
    batch = replay.sample(16)
    address = batch["obs"].data_ptr()
    torch.manual_seed(3)
    expected = replay.sample(16)
    torch.manual_seed(3)
    assert replay.sample(16, out=batch) is batch and batch["obs"].data_ptr() == address
    assert all(torch.equal(batch[name], expected[name]) for name in expected)
    with pytest.raises(ValueError, match="earlier batch of 17"):
        replay.sample(17, out=batch)


def test_state_holds_the_filled_part_and_the_cursor():
    replay, copy = ReplayBuffer(7, numbered(0, 1)), ReplayBuffer(7, numbered(0, 1))
    replay.add(**numbered(0, 5))
    assert {len(block) for block in replay.state_dict()["blocks"].values()} == {5}
    copy.load_state_dict(replay.state_dict())
    copy.add(**numbered(5, 4))
    assert set(copy.sample(200)["number"].tolist()) == set(range(2, 9))
    with pytest.raises(ValueError, match="capacity"):
        ReplayBuffer(8, numbered(0, 1)).load_state_dict(replay.state_dict())


def test_a_buffer_too_large_is_refused_with_a_size_that_fits(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2_000_000)
    example = {"obs": torch.zeros(1, 250)}
    with pytest.raises(ValueError, match=r"needs 1,000\.0 GB.* About 1,800 would fit"):
        ReplayBuffer(10**9, example)
    assert ReplayBuffer(1800, example).capacity == 1800


@pytest.mark.parametrize(
    ("own", "file"),
    [("0::/slurm/job/step", "slurm/job/memory.max"), ("4:memory:/job\n3:cpu:/", "memory/job/memory.limit_in_bytes")],
)
def test_a_job_memory_limit_counts(tmp_path, monkeypatch, own, file):
    (tmp_path / "own").write_text(own)
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("1000\n")
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    with pytest.raises(ValueError, match=r"0\.0 GB is free"):
        ReplayBuffer(1000, numbered(0, 1))


def test_rows_added_after_capture_get_sampled():
    replay = ReplayBuffer(100, numbered(0, 1))
    replay.add(**numbered(0, 1))
    sample = replayed(lambda: dict(replay.sample(300)))
    for _ in range(5):
        assert set(sample()["number"].tolist()) == {0}
    replay.add(**numbered(1, 4))
    assert set(sample()["number"].tolist()) == set(range(5))


def test_adding_and_sampling_read_nothing_on_the_host():
    fields = numbered(0, 4, "meta")
    replay = ReplayBuffer(10, fields, "meta")
    batch = call_on_meta(lambda: replay.add(**fields) or replay.sample(5), "replay")
    assert batch["obs"].shape == (5, 3, 2)


@pytest.mark.cuda
def test_storage_on_the_cpu_serves_a_gpu():
    replay = ReplayBuffer(10, numbered(0, 4, "cuda"), "cuda", storage_device="cpu")
    replay.add(**numbered(0, 4, "cuda"))
    batch = replay.sample(100, out=replay.sample(100))
    assert batch["obs"].is_cuda and torch.equal(batch["reward"], -batch["number"].float())
