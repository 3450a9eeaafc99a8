import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpu_buffers import RolloutBuffer


def step_of(ids):
    return {"id": ids, "image": ids.to(torch.uint8)[:, None, None].expand(-1, 2, 3), "odd": ids % 2 == 1}


@given(steps=st.integers(1, 6), envs=st.integers(1, 6), rollouts=st.integers(1, 3), data=st.data())
def test_every_epoch_deals_each_transition_of_the_latest_rollout_once(steps, envs, rollouts, data):
    size = steps * envs
    parts = data.draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
    ids = 2**24 + 1 + torch.arange(rollouts * size).view(-1, envs)
    rollout = RolloutBuffer(steps, step_of(ids[0]), num_minibatches=parts)
    for row in ids:
        rollout.add(**step_of(row))
    assert torch.equal(rollout["id"], ids[-steps:])
    for _ in range(2):
        rollout.shuffle()
        batches = [rollout.minibatch(negated=-rollout["id"]) for _ in range(parts)]
        assert torch.equal(torch.cat([batch["id"] for batch in batches]).sort().values, ids[-steps:].flatten())
        for batch in batches:
            torch.testing.assert_close(batch, {**step_of(batch["id"]), "negated": -batch["id"]}, atol=0, rtol=0)


def test_shuffles_mix_steps_and_environments_anew_and_batches_are_copies():
    rollout = RolloutBuffer(10, step_of(torch.arange(10)), num_minibatches=2)
    for row in torch.arange(100).view(10, 10):
        rollout.add(**step_of(row))
    rollout.shuffle()
    first = rollout.minibatch("id")
    kept = first["id"].clone()
    rollout.shuffle()
    assert set(rollout.minibatch("id")["id"].tolist()) != set(kept.tolist()) and list(first) == ["id"]
    assert len((kept // 10).unique()) > 5 and len((kept % 10).unique()) > 5
    rollout["id"].zero_()
    assert torch.equal(first["id"], kept)


def test_it_lists_its_fields_in_the_examples_order():
    assert list(RolloutBuffer(2, {"reward": torch.zeros(3), "obs": torch.zeros(3, 4)})) == ["reward", "obs"]


def test_refusals():
    example = {"reward": torch.zeros(3)}
    with pytest.raises(ValueError, match="divides 12"):
        RolloutBuffer(4, example, num_minibatches=5)
    with pytest.raises(ValueError, match="at least 1"):
        RolloutBuffer(0, example)
    with pytest.raises(ValueError, match="would fit: lower --num-envs"):
        RolloutBuffer(10**13, example)
    rollout = RolloutBuffer(4, example)
    with pytest.raises(ValueError, match="shape"):
        rollout.add(reward=torch.zeros(1))
    with pytest.raises(TypeError, match="float64"):
        rollout.add(reward=torch.zeros(3, dtype=torch.float64))
    with pytest.raises(ValueError, match=r"starts \(4, 3\)"):
        rollout.minibatch(advantage=torch.zeros(3, 4))
