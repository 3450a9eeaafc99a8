import math
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from support import closed_over, set_up, train

import gpu_envs
from gpu_algos import drqv2_gpu, ppo_pixels_gpu
from gpu_algos.ppo_pixels_gpu import drac_loss
from gpu_buffers import FrameReplayBuffer
from gpu_buffers.run import RunError
from gpu_buffers.run.networks import Categorical
from gpu_envs import registry

pytestmark = pytest.mark.usefixtures("without_export")


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_pixels_change_only_what_is_seen(env_id):
    histories = []
    for pixels in (False, True):
        env = gpu_envs.make(env_id, 3, pixels=pixels, image_size=24, max_episode_steps=4)
        first = env.reset(seed=1)[0]
        action = torch.tensor(np.ones((3, *env.single_action_space.shape), env.single_action_space.dtype))
        histories.append([env.step(action) for _ in range(5)])
    assert all(torch.equal(a[1], b[1]) and torch.equal(a[3], b[3]) for a, b in zip(*histories, strict=True))
    assert first.dtype == torch.uint8 and first.shape == (3, 3, 24, 24)
    third, fourth = histories[1][2:4]
    for fresh in (first, fourth[0]):
        assert (fresh == fresh[:, :1]).all()
    assert torch.equal(fourth[4]["final_obs"][:, :2], third[0][:, 1:]) and not torch.equal(third[0][:, 2], first[:, 2])


def test_the_pendulums_picture_has_its_area_and_its_angle():
    env = gpu_envs.make("Pendulum-v1", pixels=True)
    angles = torch.tensor([0.0, 0.3, 2.0, -1.0])
    light = env.picture(env.camera, torch.stack([angles, angles], dim=1))
    assert light.sum((1, 2)).tolist() == pytest.approx([0.85 * 0.2 * 42**2] * 4, rel=0.02)
    x, y = ((light * axis).sum((1, 2)) for axis in (env.camera.x, env.camera.y))
    torch.testing.assert_close(torch.atan2(-x, y), angles, atol=0.005, rtol=0)


def example(envs, *obs_shape):
    obs, flag = torch.zeros(envs, *obs_shape, dtype=torch.uint8), torch.zeros(envs, dtype=torch.bool)
    return {"obs": obs, "next_obs": obs, "reward": flag.float(), "terminated": flag, "done": flag}


@given(st.lists(st.lists(st.sampled_from([0, 0, 0, 1, 2]), min_size=2, max_size=2), min_size=1, max_size=30), st.data())
def test_frame_replay_gives_the_stacks_and_returns_that_a_list_would(ends, data):
    """Every frame is a new number. An end of 1 is a time limit, and 2 a termination."""
    stack, slots, n = (data.draw(st.integers(*bounds)) for bounds in ((1, 3), (5, 12), (1, 3)))
    replay, numbers = FrameReplayBuffer(2 * slots, example(2, stack, 1)), iter(range(256))
    frames = [[next(numbers)] for _ in range(2)]
    obs, steps = [own * stack for own in frames], [[], []]
    copy, saved_at = FrameReplayBuffer(2 * slots, example(2, stack, 1)), data.draw(st.integers(0, len(ends) - 1))
    for step, row in enumerate(ends):
        following = [[*own[1:], next(numbers)] for own in obs]
        as_bytes = [torch.tensor(x, dtype=torch.uint8)[..., None] for x in (obs, following)]
        end, reward = torch.tensor(row), as_bytes[1][:, -1, 0].float()
        for buffer in (replay, copy) if step > saved_at else (replay,):
            buffer.add(obs=as_bytes[0], next_obs=as_bytes[1], reward=reward, terminated=end == 2, done=end > 0)
        if step == saved_at:
            copy.load_state_dict(replay.state_dict())
        for env in range(2):
            frames[env] += obs[env][-1:] * (obs[env][-1] not in frames[env]) + following[env][-1:]
            steps[env].append((obs[env], following[env], row[env]))
            obs[env] = [next(numbers)] * stack if row[env] else following[env]

    wanted = set()
    for own, kept in zip(steps, frames, strict=True):
        for t in (t for t, step in enumerate(own) if set(step[0]) <= set(kept[-slots:])):
            span = own[t : t + n]
            span = span[: next((i + 1 for i, step in enumerate(span) if step[2]), n)]
            reward = sum(step[1][-1] * 0.5**i for i, step in enumerate(span))
            wanted.add((*span[0][0], *span[-1][1], reward, 0.5 ** len(span), span[-1][2] == 2))
    drawn = []
    for buffer in (replay, copy):
        torch.manual_seed(0)
        batch, names = buffer.sample_n_step(600, n, 0.5), ("obs", "next_obs", "reward", "discount", "terminated")
        drawn.append(torch.cat([batch[name].reshape(600, -1).float() for name in names], dim=1).tolist())
    assert set(map(tuple, drawn[0])) == wanted and drawn[0] == drawn[1]


def test_frame_replay_refuses_what_it_would_get_wrong():
    fields = example(2, 3, 1)
    for wrong in ({"reward": torch.zeros(2, 2)}, {"next_obs": fields["obs"][:, :1]}, {"done": torch.zeros(2)}):
        with pytest.raises(ValueError, match="like stacks"):
            FrameReplayBuffer(100, fields | wrong)
    with pytest.raises(ValueError, match="at least 1 step"):
        FrameReplayBuffer(100, fields).sample_n_step(4, 0, 0.9)


def test_100_000_steps_of_84_by_84_take_under_800_mb():
    """In episodes of 200 steps, with a slot for each one's first frame."""
    replay = FrameReplayBuffer(100_504, example(8, 4, 84, 84), "meta")
    tensors = [x for x in (*vars(replay).values(), *replay._fields.values()) if isinstance(x, torch.Tensor)]
    assert 100_500 * 84 * 84 < sum(tensor.nbytes for tensor in tensors) < 0.72e9


def test_drac_by_hand():
    logits, value = torch.tensor([[0.0, 0.0]], requires_grad=True), torch.tensor([1.0], requires_grad=True)
    augmented = Categorical(torch.tensor([[[0.0, math.log(3)]]], requires_grad=True))
    loss = drac_loss(Categorical(logits[:, None]), value, augmented, torch.tensor([3.0]))
    assert loss.item() == pytest.approx(0.5 * math.log(2) + 0.5 * math.log(2 / 3) + 4)
    loss.backward()
    assert logits.grad is None and value.grad is None


def test_drqs_noise_is_clipped_and_passes_the_gradient():
    action = torch.full((1000, 1), 0.9, requires_grad=True)
    noisy = drqv2_gpu.add_noise_straight_through(action, torch.tensor(1.0), limit=0.3)
    noisy.sum().backward()
    assert (noisy.min().item(), noisy.max().item()) == pytest.approx((0.6, 1)) and (action.grad == 1).all()


class Spot(gpu_envs.BatchedEnv):
    """One step, in colour: say which half is lit."""

    def __init__(self, num_envs, device, continuous=False):
        actions = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        super().__init__(num_envs, device, spaces.Box(0, 255, (2, 16, 18, 3), np.uint8), actions, 1)

    def initial_state(self):
        return {"lower": torch.rand(self.num_envs) < 0.5}

    def transition(self, state, action):
        return state, ((action.flatten() > 0) == state["lower"]).float(), torch.ones_like(state["lower"])

    def observe(self, state):
        lit = (torch.arange(16) >= 8) == state["lower"][:, None]
        return (255 * lit).byte()[:, None, :, None, None].expand(-1, 2, -1, 18, 3).clone()


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("ppo_pixels_gpu", "--total-timesteps 2000 --learning-rate 3e-3 --augment --augmentation jitter"),
        ("drqv2_gpu", "--total-timesteps 1600 --learning-starts 200 --batch-size 32 --env-kwargs continuous=True"),
        ("ppg_gpu", "--total-timesteps 800 --env-kwargs continuous=True"),
        ("daac_gpu", "--total-timesteps 600 --augmentation cutout"),
        ("ppo_explore_gpu", "--total-timesteps 600 --encoder nature --learning-rate 2e-3"),
    ],
)
def test_it_learns_from_what_it_sees(script, flags, monkeypatch):
    monkeypatch.setitem(registry.BUILT_IN, "spot", Spot)
    assert train(script, f"--env-id spot --channels 8 --eval-episodes 50 {flags}")["eval_return"] == 1


@pytest.mark.parametrize("script", ["ppo_pixels_gpu", "drqv2_gpu"])
def test_a_pixel_script_refuses_vectors(script):
    with pytest.raises(RunError, match="needs bytes of shape"):
        train(script, "--env-id reach")


def test_atari_scores_are_whole_games_while_learning_sees_lives_and_signs():
    """In Space Invaders a hit is worth 5 or more."""
    parts = set_up("ppo_pixels_gpu", "--preset atari --env-id envpool:SpaceInvaders-v5 --num-envs 1 --num-steps 1200")
    env, rollout = parts["env"], closed_over(parts["update"])["rollout"]
    assert env.reset(seed=1)[0].shape == (1, 4, 84, 84)
    steps = 0
    while not (game := env.pop_episode_statistics()):
        parts["collect"]()
        steps += 1
    assert game["episodic_length"] == steps and rollout["terminated"].sum() >= 3 and rollout["reward"].max() == 1
    assert game["episodic_return"] >= 5 * rollout["reward"].sum() > 0
    for name in ("reward_clip", "episodic_life"):
        with pytest.raises(gpu_envs.EnvError, match="scores would be"):
            gpu_envs.make("envpool:Pong-v5", **{name: True})


@pytest.mark.slow
@pytest.mark.usefixtures("without_export")
@pytest.mark.parametrize(
    ("flags", "augments"), [("", 0), ("--augmentation crop", 1), ("--augmentation crop --no-augment", 0)]
)
def test_a_chosen_augmentation_is_used(flags, augments, monkeypatch):
    monkeypatch.setattr(ppo_pixels_gpu, "drac_loss", spy := mock.Mock(wraps=ppo_pixels_gpu.drac_loss))
    train("ppo_pixels_gpu", f"{flags} --total-timesteps 40 --execution eager")
    assert spy.called == augments
