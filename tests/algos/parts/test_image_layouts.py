"""Images of every layout, alone and beside other entries: how they are read, stored, learned from and exported."""

from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import SCRIPTS, closed_over, module_of, rows, set_up, stop_at, train

import gpu_envs
from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.capture import identical
from gpu_buffers import FrameReplayBuffer
from gpu_buffers.run import ImageReader, RunError, StackCheck, Supports
from gpu_envs import registry
from gpu_envs.interface.spaces.parts import lay_out, leaves

BOTH = ("ppo_pixels_gpu", "drqv2_gpu")
LEVER = spaces.Box(-1, 1, (1,), np.float32)
LARGEST = np.finfo(np.float32).max


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


RIG = spaces.Dict(
    arm=spaces.Dict(angles=spaces.Box(-9, 9, (2,), np.float32), wrist=image(16, 20)),
    front=image(18, 16, 3),
    gear=spaces.Discrete(3),
)


class Noise(gymnasium.Env):
    """Shows random members of a space, and keeps them."""

    def __init__(self, seen, actions=LEVER):
        self.observation_space, self.action_space, self.shown = seen, actions, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.see(), {}

    def step(self, action):
        assert self.action_space.contains(action) and np.isfinite(action).all()
        self.time += 1
        return self.see(), 1.0, False, self.time == 4, {}

    def see(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.shown.append(self.observation_space.sample())
        return self.shown[-1]


class GreyAtFirst(Noise):
    def see(self):
        return super().see() * np.uint8(self.time > 0)


class TwoLamps(gymnasium.Env):
    """One step: push if exactly one of two signs is on. They are a camera's colour, and a dial or a second camera."""

    action_space = LEVER

    def __init__(self, second):
        sign = spaces.Box(1e5, 2e5, (1,), np.float32) if second == "dial" else image(16, 16)
        self.observation_space = spaces.Dict(a=spaces.Dict(camera=image(16, 16, 3)), b=sign)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.signs, sign = self.np_random.integers(2, size=2), self.observation_space["b"]
        camera = np.zeros((16, 16, 3), np.uint8)
        camera[..., self.signs[0]] = 255
        self.obs = {"a": {"camera": camera}, "b": (sign.high if self.signs[1] else sign.low).copy()}
        return self.obs, {}

    def step(self, action):
        return self.obs, float((action[0] > 0) == (self.signs.sum() == 1)), True, False, {}


class Windfall(gpu_envs.BatchedEnv):
    """Pays a number that only `state` tells. Its colour image never changes."""

    def __init__(self, num_envs, device):
        super().__init__(num_envs, device, image(3, 16, 16), LEVER, 3)

    def initial_state(self):
        return {"due": 2 * torch.rand(self.num_envs, 1, device=self.device) - 1}

    def transition(self, state, action):
        return self.initial_state(), state["due"][:, 0], torch.zeros_like(action[:, 0], dtype=torch.bool)

    def observe(self, state):
        return torch.arange(3, dtype=torch.uint8, device=self.device)[:, None, None].repeat(self.num_envs, 1, 16, 16)

    def info(self, state):
        return {"state": 1000 * state["due"]}


@pytest.fixture
def simulator(monkeypatch):
    """Registers what makes a Gymnasium simulator, and returns the flag that names it."""

    def register(make):
        spec = gymnasium.envs.registration.EnvSpec("Own-v0", lambda: make(), order_enforce=False)
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        return "--env-id gym:Own-v0"

    return register


@pytest.fixture
def windfall(monkeypatch):
    monkeypatch.setitem(registry.BUILT_IN, "windfall", Windfall)
    return "--env-id windfall"


def reader_of(space, layout="auto"):
    parts = () if isinstance(space, spaces.Box) else lay_out(dict(leaves(space)))
    return ImageReader(SimpleNamespace(single_observation_space=space, observation_parts=parts), layout)


@pytest.mark.parametrize(
    ("shape", "layout", "axes", "colours"),
    [
        ((16, 20), "auto", "hw", 1),
        ((16, 20, 1), "auto", "hwc", 1),
        ((1, 16, 20), "auto", "chw", 1),
        ((16, 20, 3), "auto", "hwc", 3),
        ((16, 20, 3), "HWF", "hwf", 1),
        ((16, 20, 4), "auto", "hwf", 1),
        ((3, 16, 20), "CHW", "chw", 3),
        ((4, 16, 20), "auto", "fhw", 1),
        ((16, 20, 20), "auto", "fhw", 1),
        ((20, 20, 16), "auto", "hwf", 1),
        ((16, 20, 24), "HWC", "hwc", 24),
        ((2, 16, 20, 3), "auto", "fhwc", 3),
        ((2, 3, 16, 20), "auto", "fchw", 3),
    ],
)
def test_every_layout_becomes_frames_of_colours_of_rows(shape, layout, axes, colours):
    reader, obs = reader_of(image(*shape), layout), torch.randint(256, (5, *shape), dtype=torch.uint8)
    wanted = np.einsum(f"b{axes}->b{''.join(axis for axis in 'fchw' if axis in axes)}", obs.numpy())
    (planes,) = reader.planes(reader.split(obs)["obs"])
    assert np.array_equal((255 * planes).round(), wanted.reshape(5, -1, *wanted.shape[-2:]))
    assert (reader.images[0].colours, reader.vector_size) == (colours, 0)


def test_a_nested_dict_is_taken_apart_into_bytes_and_a_vector():
    reader, obs = reader_of(RIG), RIG.sample()
    seen = reader.split(torch.from_numpy(spaces.flatten(RIG, obs))[None])
    wrist, front = ((255 * planes[0]).round() for planes in reader.planes(seen["obs"]))
    assert seen["obs"].dtype == torch.uint8 and seen["obs"].numel() == 16 * 20 + 18 * 16 * 3
    assert np.array_equal(wrist[0], obs["arm"]["wrist"]) and np.array_equal(front.permute(1, 2, 0), obs["front"])
    assert seen["vector"][0].tolist() == [*obs["arm"]["angles"], *np.eye(3)[obs["gear"]]]


@pytest.mark.parametrize(
    ("script", "seen", "flags", "message", "answer"),
    [
        ("drqv2_gpu", image(16, 20, 24), "", "Which axes.*--image-layout CHW", "--image-layout CHW"),
        (
            "ppo_pixels_gpu",
            image(3, 16, 16),
            "--augment --augmentation jitter",
            "3 colours or 3 frames",
            "--no-augment",
        ),
        ("ppo_pixels_gpu", image(3, 16, 16), "--augment --augmentation convolution", "FHW", "--image-layout CHW"),
        ("ppo_pixels_gpu", image(3, 16, 16), "--image-layout HWC", r"fits none of \(3, 16", "--image-layout CHW"),
        ("ppo_pixels_gpu", spaces.Box(0, 1, (16, 16, 3)), "", "as float32.*uint8", None),
        ("drqv2_gpu", image(7, 7, 3), "", "no image.*use ppo_gpu", None),
    ],
)
def test_a_doubt_is_a_question_that_names_its_answer(script, seen, flags, message, answer, simulator):
    flags = f"{simulator(lambda: Noise(seen))} {flags}"
    with pytest.raises(RunError, match=message):
        set_up(script, flags)
    assert not answer or "update" in set_up(script, f"{flags} {answer}")


def stacked(space, **padding):
    return gymnasium.wrappers.FrameStackObservation(Noise(space), 3, **padding)


@pytest.mark.parametrize(
    ("make", "flags", "stored_shape"),
    [
        (lambda: Noise(image(3, 16, 16)), "", (3, 16, 16)),
        (lambda: Noise(image(16, 16, 3)), "", (16, 16, 3)),
        (lambda: Noise(image(16, 16)), "", (16, 16)),
        (lambda: Noise(RIG), "", (16 * 20 + 18 * 16 * 3,)),
        (lambda: GreyAtFirst(image(3, 16, 16)), "--no-share-frames", (3, 16, 16)),
        (lambda: GreyAtFirst(image(3, 16, 16)), "--image-layout CHW", (3, 16, 16)),
        (lambda: stacked(image(16, 16), padding_type="zero"), "", (3, 16, 16)),
        (lambda: stacked(image(16, 16)), "", (16, 16)),
        (lambda: stacked(image(3, 16, 16)), "", (3, 16, 16)),
        (lambda: stacked(spaces.Dict(camera=image(16, 16, 3), lever=LEVER)), "", (16, 16, 3)),
    ],
)
def test_replay_gives_back_what_was_seen_and_shares_only_real_frames(make, flags, stored_shape, simulator):
    found = set_up("drqv2_gpu", f"{simulator(make)} --num-envs 2 {flags}")
    env, obs, replay, reader = found["env"], found["obs"], found["replay"], found["policy"].reader
    steps, step = [], env.step

    def as_bytes(seen, prefix=""):
        return [seen[prefix + name] for name in ("obs", "vector") if prefix + name in seen]

    def transitions(*fields):
        return {b"".join(x.numpy().tobytes() for x in row) for row in zip(*fields, strict=True)}

    def noting(action):
        result = step(action)
        steps.append(transitions(*as_bytes(reader.split(obs)), *as_bytes(reader.split(result[4]["final_obs"]))))
        return result

    env.step = noting
    for _ in range(9):
        found["collect"]()
    closed_over(found["collect"].__wrapped__)["stacks"].confirm(may_wait=True)
    batch, frames = replay.sample_n_step(400, 1, 0.9), replay.state_dict()["frames"]
    assert transitions(*as_bytes(batch), *as_bytes(batch, "next_")) == set().union(*steps)
    assert (frames.dtype, frames.shape[2:]) == (torch.uint8, stored_shape)


class ZerosAfterFirstEpisode(gymnasium.wrappers.FrameStackObservation):
    def reset(self, *, seed=None, options=None):
        self.padding_type, self.padding_value = "zero" if seed is None else "reset", np.zeros((16, 16), np.uint8)
        return super().reset(seed=seed)


@pytest.mark.parametrize(
    "make", [lambda: GreyAtFirst(image(3, 16, 16)), lambda: ZerosAfterFirstEpisode(Noise(image(16, 16)), 3)]
)
def test_what_only_starts_like_a_stack_stops_the_run_before_any_checkpoint(make, simulator):
    with pytest.raises(RunError, match=r"taken for a stack of frames.*--no-share-frames"):
        train("drqv2_gpu", f"{simulator(make)} --run-dir run")
    assert not Path("run/checkpoint.pt").exists()


def test_a_step_lost_with_its_worker_is_no_fault_of_the_stack_but_a_frozen_one_is():
    env = SimpleNamespace(stacks_frames=False, capturable=False)
    first, stack = torch.zeros(1, 2, 16, 16, dtype=torch.uint8), torch.randint(256, (1, 2, 16, 16), dtype=torch.uint8)
    check = StackCheck(env, reader_of(image(2, 16, 16)), first)
    check.note(stack, stack, first, done=torch.tensor([True]))
    check.confirm(may_wait=True)
    check.note(stack, stack, stack, done=torch.tensor([False]))
    with pytest.raises(RunError, match="--no-share-frames"):
        check.confirm(may_wait=True)


def test_frame_replay_takes_next_fields_from_the_last_step_that_is_spanned():
    def fields(step):
        frame, number, flag = torch.zeros(1, 1, 1), torch.tensor([float(step)]), torch.tensor([step == 2])
        ends = {"reward": number, "terminated": flag, "done": flag}
        return {"obs": frame, "next_obs": frame, "state": number, "next_state": number + 1, **ends}

    replay = FrameReplayBuffer(20, fields(0))
    for step in range(6):
        replay.add(**fields(step))
    batch = replay.sample_n_step(200, 2, 0.9)
    pairs = set(zip(batch["state"].tolist(), batch["next_state"].tolist(), strict=True))
    assert pairs == {(0, 2), (1, 3), (2, 3), (3, 5), (4, 6), (5, 6)}


def test_ppos_rollout_holds_images_as_bytes(simulator):
    rollout = closed_over(set_up("ppo_pixels_gpu", simulator(lambda: Noise(RIG)))["update"])["rollout"]
    assert (rollout["obs"].dtype, rollout["obs"].shape[2:], rollout["vector"].shape[2:]) == (torch.uint8, (1184,), (5,))


LEARNING = {
    "ppo_pixels_gpu": "--total-timesteps 4000 --num-steps 20 --update-epochs 4",
    "drqv2_gpu": "--total-timesteps 2000 --learning-starts 200 --batch-size 32 --buffer-size 2000",
}


@pytest.mark.slow
@pytest.mark.parametrize("second", ["dial", pytest.param("camera", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("script", BOTH)
def test_it_learns_what_needs_two_entries_together(script, second, simulator, without_export):
    flags = f"{simulator(lambda: TwoLamps(second))} {LEARNING[script]} --hidden-size 128 --channels 8"
    assert train(script, f"{flags} --eval-episodes 40")["eval_return"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(("script", "loss"), [("ppo_pixels_gpu", "value_loss"), ("drqv2_gpu", "qf_loss")])
def test_the_critic_learns_what_only_the_state_tells(script, loss, windfall, without_export):
    """A blind critic's squared error is the reward's variance, 1/3. PPO logs half of it."""
    flags = f"{windfall} --gamma 0 --learning-rate 0.01 --total-timesteps 1200 --run-dir run"
    train(script, flags + " --no-norm-reward" * (script == "ppo_pixels_gpu"))
    assert rows("run")[-1][f"losses/{loss}"] < 0.02


@pytest.mark.parametrize("script", BOTH)
def test_the_state_changes_the_critic_alone_and_survives_a_resume(script, windfall, without_export):
    flags = f"{windfall} --total-timesteps 160"
    train(script, f"{flags} --run-dir whole")
    stop_at(script, 80, f"{flags} --run-dir resumed")
    train(script, f"{flags} --run-dir resumed")
    whole, resumed = (torch.load(f"{run}/checkpoint.pt")["state"] for run in ("whole", "resumed"))
    assert identical(whole, resumed) and whole["state_moments"]["count"] == 160
    blind = set_up(script, f"{flags} --env-kwargs privileged_keys=None")
    critic = "critics" if "critics" in blind else "critic"

    def size(state):
        return sum(tensor.numel() for tensor in state.values())

    assert size(whole["policy"]) == size(blind["policy"].state_dict())
    assert size(whole[critic]) > size(blind[critic].state_dict())


@pytest.mark.parametrize(("low", "high"), [(-np.inf, np.inf), (2, np.inf), (-np.inf, -3), (-LARGEST, LARGEST)])
def test_actions_without_bounds_are_finite_and_in_the_space_or_refused(low, high, simulator, without_export):
    flags = simulator(lambda: Noise(image(16, 16), spaces.Box(low, high, (2,), np.float32))) + " --total-timesteps 40"
    assert train("ppo_pixels_gpu", flags)["eval_return"] == 4
    with pytest.raises(RunError, match=r"bounded Box.*use ppo_pixels_gpu"):
        train("drqv2_gpu", flags)


@pytest.mark.parametrize("script", BOTH)
def test_a_number_that_is_not_finite_beside_an_image_stops_the_run(script, simulator):
    class Broken(gymnasium.ObservationWrapper):
        def observation(self, obs):
            return obs | ({"dial": np.float32([np.nan])} if self.unwrapped.time == 2 else {})

    class Lenient(Noise):
        def step(self, action):
            return super().step(np.nan_to_num(action))

    flags = simulator(lambda: Broken(Lenient(spaces.Dict(camera=image(16, 16), dial=LEVER))))
    with pytest.raises(RunError, match=r"observation|vector"):
        train(script, flags)


SLOW = pytest.mark.slow
EXHAUSTIVE = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("script", "seen"),
    [
        ("ppo_pixels_gpu", RIG),
        pytest.param("drqv2_gpu", RIG, marks=SLOW),
        pytest.param("ppo_pixels_gpu", image(16, 20, 3), marks=SLOW),
        pytest.param("drqv2_gpu", image(16, 20), marks=SLOW),
        *(
            pytest.param(script, image(*shape), marks=EXHAUSTIVE)
            for script in BOTH
            for shape in [(16, 20, 1), (1, 16, 20), (3, 16, 20), (2, 16, 20, 3), (2, 3, 16, 20)]
        ),
    ],
)
def test_the_exported_policy_takes_the_simulators_own_observation(script, seen, simulator):
    """As docs/pixels.md says: a Box as it is, and a Dict as `gymnasium.spaces.flatten` gives it."""
    flags = f"{simulator(lambda: Noise(seen))} --total-timesteps 80"
    train(script, f"{flags} --run-dir run")
    trained = set_up(script, flags)["policy"]
    trained.load_state_dict(torch.load("run/checkpoint.pt")["state"]["policy"])
    shown = [seen.sample() for _ in range(3)]
    obs = torch.from_numpy(np.stack([spaces.flatten(seen, x) if seen is RIG else x for x in shown]))
    programs = [torch.export.load("run/policy.pt2")]
    if script == "drqv2_gpu":
        gatherrl(["export", "run", "--to", "rebuilt.pt2"])
        programs.append(torch.export.load("rebuilt.pt2"))
    for program in programs:
        (example,), action = program.example_inputs[0], program.module()(obs)
        assert (example.shape[1:], example.dtype) == (obs.shape[1:], obs.dtype)
        assert len(action.unique()) > 1 and all(LEVER.contains(row) for row in action.numpy())
        torch.testing.assert_close(action, trained(obs))


@pytest.mark.slow
@pytest.mark.parametrize("script", BOTH)
def test_a_critics_state_is_safe_to_capture(script, windfall, capsys):
    flags = "--total-timesteps 1e6 --num-envs 4 --channels 2 --hidden-size 8"
    flags += " --num-steps 2" if script == "ppo_pixels_gpu" else " --learning-starts 8 --batch-size 4 --buffer-size 99"
    gatherrl(["check", script, *windfall.split(), *flags.split()])
    assert "exactly the eager results" in capsys.readouterr().out


@pytest.mark.parametrize("seen", [image(16, 16, 3), RIG])
def test_every_other_script_points_to_those_with_convolutions(seen, simulator, capsys):
    simulator(lambda: Noise(seen, spaces.MultiDiscrete([2, 2])))
    for supports in [module_of(script).SUPPORTS for script in SCRIPTS if script not in BOTH]:
        env = gpu_envs.make("gym:Own-v0")
        env.reset()
        try:
            supports.check(env, "Own", lacks_encoder=supports.optional_images)
        except RunError as refusal:
            assert "use ppo_pixels_gpu" in str(refusal)
        else:
            remedy = "--encoder nature gives it" if supports.optional_images else "ppo_pixels_gpu and drqv2_gpu have"
            assert f"{remedy} convolutions" in capsys.readouterr().err


@pytest.mark.parametrize("seen", [image(16, 16, 3), image(16, 16), image(2, 3, 16, 16), RIG])
def test_a_script_that_needs_stacks_still_refuses_other_layouts(seen, simulator):
    simulator(lambda: Noise(seen))
    with pytest.raises(RunError, match=r"needs bytes of shape \(frames"):
        Supports(actions=(spaces.Box,), images=True).check(gpu_envs.make("gym:Own-v0"), "Own")


@pytest.mark.parametrize(
    ("seen", "sentences"),
    [
        (RIG, ["'front' of shape (18, 16, 3) is read as 3 colours, 18 high and 16 wide", "a vector of 5 numbers"]),
        (image(3, 16, 16), ["3 planes", "--image-layout", "ppo_pixels_gpu takes it", "drqv2_gpu refuses it"]),
        (image(16, 20, 24), ["Which axes"]),
        (spaces.Box(0, 1, (16, 16)), ["is float32, so it is flattened"]),
    ],
)
def test_check_env_says_how_images_are_read(seen, sentences, simulator, capsys):
    simulator(lambda: Noise(seen, spaces.Discrete(2)))
    gatherrl(["check-env", "gym:Own-v0", "--steps", "5"])
    output = capsys.readouterr().out
    assert [sentence for sentence in [*sentences, "Found no fault"] if sentence not in output] == []
