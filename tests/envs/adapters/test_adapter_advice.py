"""Each remedy that an adapter's refusal gives is followed, and works."""

import contextlib
import itertools

import gymnasium
import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces
from support import ROOT, train

import gpu_envs
from gpu_benchmark.cli import main as gatherrl
from gpu_envs import EnvError, FromGym, memory, registry, sources
from gpu_envs.adapters.factory import factory_from
from gpu_envs.building import make_from
from gpu_envs.checking.checks import play

habits = sources.import_file(ROOT / "tests" / "habits.py")
Doors, Halls, Team = habits.Doors, habits.Halls, habits.Team
SAME_STEP = gymnasium.vector.AutoresetMode.SAME_STEP


def played(source, **kwargs):
    """`source` is an id, or what one would name."""
    factory = registry.factory_of(source) if isinstance(source, str) else factory_from("sim.py:make", source)
    with contextlib.closing(make_from(factory, 2, "cpu", kwargs)) as env:
        return list(itertools.islice(play(env, 12), 13))


def doors_with(**attributes):
    return type("Changed", (Doors,), attributes)


def own_vector(mode=SAME_STEP, gives_final=True):
    class Own(gymnasium.vector.VectorWrapper):
        metadata = {"autoreset_mode": mode} if mode else {}
        unwrapped = property(lambda self: self)
        spec = None

        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed=seed)

        def step(self, actions):
            *results, info = self.env.step(actions)
            return *results, info if gives_final else {}

    return lambda num_envs: Own(habits.vector(num_envs, "Doors", "SAME_STEP"))


class Unseedable(Team):
    def reset(self):
        return super().reset()


class Unsized(Halls):
    def __init__(self):
        super().__init__(2)


ONE = Doors()
# What is refused and its arguments, the remedy in the message, and the same after following it.
REMEDIES = [
    ("Taxi-v4", {}, "use gym:Taxi-v4", "gym:Taxi-v4", {}),
    (habits.__file__, {}, r"as in .*habits.py:MySim", f"{habits.__file__}:Doors", {}),
    ("CartPol-v1", {}, "Did you mean CartPole-v1", "CartPole-v1", {}),
    ("CartPole-v1", {"dtype": "float64"}, "torch.float64, set from Python", "CartPole-v1", {"dtype": torch.float64}),
    (habits.Locked, {}, "add --env-kwargs place=VALUE", habits.Locked, {"place": "info"}),
    (Unsized, {}, "must take num_envs and device", Halls, {}),
    (lambda: Halls(1), {}, "take and pass on every size", lambda num_envs: Halls(num_envs), {}),
    (lambda: ONE, {}, "make a new one in each call", lambda: Doors(), {}),
    (habits.Old, {}, r"FromGym\(simulator\)", lambda: FromGym(habits.Old()), {}),
    (Unseedable, {}, "takes no seed. Add that argument", Team, {}),
    (lambda: type("Nameless", (Team,), {"possible_agents": ()})(), {}, "list every agent", Team, {}),
    (lambda: own_vector()(2), {}, "must take the argument num_envs", own_vector(), {}),
    (own_vector(mode=None), {}, 'set its metadata."autoreset_mode"', own_vector(), {}),
    (own_vector(gives_final=False), {}, 'must give info."final_obs"', own_vector(), {}),
    (
        own_vector(),
        {"max_episode_steps": 3},
        "apply max_episode_steps itself",
        lambda num_envs, max_episode_steps: own_vector()(num_envs),
        {"max_episode_steps": 3},
    ),
    (habits.Locked, {"place": "late"}, r"Give one in reset\(\) too", habits.Locked, {"place": "info"}),
    (
        doors_with(action_masks=lambda self: [0, 0, 0]),
        {},
        "allow one that does nothing",
        doors_with(action_masks=lambda self: [1, 0, 0]),
        {},
    ),
    (
        habits.Rounded,
        {},
        "correct its observation space",
        type("Exact", (habits.Rounded,), {"observation_space": spaces.Dict(inner=spaces.Dict(doors=habits.DOORS))}),
        {},
    ),
    (
        doors_with(observation_space=spaces.Box(0, 1, (3,), np.uint64)),
        {},
        "declare another dtype",
        doors_with(observation_space=spaces.Box(0, 1, (3,), np.int64)),
        {},
    ),
    ("gym:CartPole-v1", {"action_chunk": 3}, "must divide the time limit", "gym:CartPole-v1", {"action_chunk": 4}),
    ("mixture", {"tasks": "quadrotor"}, '"quadrotor", {"mass": 1}', "mixture", {"tasks": [["quadrotor", {"mass": 1}]]}),
]


@pytest.mark.parametrize(
    ("refused", "kwargs", "remedy", "mended", "new_kwargs"), REMEDIES, ids=[x[2] for x in REMEDIES]
)
def test_following_the_advice_succeeds(refused, kwargs, remedy, mended, new_kwargs):
    with pytest.raises(EnvError, match=remedy):
        played(refused, **kwargs)
    assert len(played(mended, **new_kwargs)) == 13


def test_an_aec_environment_takes_turns_until_it_is_converted():
    spread = pytest.importorskip("mpe2.simple_spread_v4")
    assert played(lambda: spread.env())[-1]["obs"].shape == (2, 18)
    assert played(lambda: pettingzoo.utils.aec_to_parallel(spread.env()))[-1]["obs"].shape == (2, 3, 18)


def test_from_gym_is_advised_only_where_it_works():
    base = type("Env", (), {"__module__": "gym.core"})
    methods = {"reset": lambda self: 0, "step": lambda self, action: (0, 1.0, True, {})}
    one, several = (
        type("Old", (base,), methods | {"observation_space": space, "action_space": space})
        for space in (spaces.Discrete(2), [spaces.Discrete(2)] * 2)
    )
    with pytest.raises(EnvError, match="FromGym"):
        played(one)
    assert played(lambda: FromGym(one()))[-1]["terminated"].all()
    for refused in (several, lambda: FromGym(several()), doors_with(action_space=several.action_space)):
        with pytest.raises(EnvError, match=r"Write a pettingzoo\.ParallelEnv") as refusal:
            played(refused)
        assert "FromGym" not in str(refusal.value)
    assert played(Team)[-1]["reward"].shape == (2, 2)


def test_text_actions_are_sent_to_the_interface_that_the_script_for_language_uses():
    with pytest.raises(EnvError, match="grpo_lm_gpu"):
        gpu_envs.make("tool_choice")
    assert gpu_envs.make_text("tool_choice").reset([1])


def test_each_view_names_the_other():
    for wrong, right, env_id in (
        ("to_gymnasium", "to_pettingzoo", "simple_spread"),
        ("to_pettingzoo", "to_gymnasium", "reach"),
    ):
        with pytest.raises(EnvError, match=f"use {right}"):
            getattr(gpu_envs, wrong)(env_id)
        assert len(getattr(gpu_envs, right)(env_id).reset(seed=0)) == 2


@pytest.mark.filterwarnings("ignore:.*render")
def test_a_picture_needs_a_render_mode():
    def drawn(render_mode=None):
        return doors_with(render=lambda self: np.zeros((2, 2, 3), np.uint8) if render_mode else None)()

    with pytest.raises(EnvError, match="render_mode=rgb_array"):
        make_from(factory_from("sim.py:drawn", drawn), 1, "cpu", {}).render()
    assert make_from(factory_from("sim.py:drawn", drawn), 1, "cpu", {"render_mode": "rgb_array"}).render().ndim == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kwargs", "remedy", "count", "new_kwargs"),
    [
        ("Doors", {"worker_processes": 3}, "smaller worker_processes", 3, {"worker_processes": 2}),
        ("InClass", {}, "ask for fewer copies", 2, {}),
    ],
)
def test_fewer_processes_fit(name, kwargs, remedy, count, new_kwargs, monkeypatch):
    monkeypatch.setattr(memory, "machine_bytes", lambda: 2 * memory.WORKER_BYTES)
    with pytest.raises(EnvError, match=remedy):
        gpu_envs.make(f"{habits.__file__}:{name}", 3, **kwargs)
    with contextlib.closing(gpu_envs.make(f"{habits.__file__}:{name}", count, **new_kwargs)) as env:
        assert len(env.reset(seed=1)[0]) == count


def test_check_env_fits_with_fewer_steps(capsys):
    with pytest.raises(SystemExit, match="Lower --steps"):
        gatherrl(["check-env", "gym:FrozenLake-v1", "--steps", str(10**12)])
    gatherrl(["check-env", "gym:FrozenLake-v1", "--steps", "10"])
    assert "no fault" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("argument", "flag"), [("reward_clip", "--clip-reward"), ("episodic_life", "--life-ends-episode")]
)
def test_the_script_does_what_envpool_may_not(argument, flag, without_export):
    pytest.importorskip("envpool")
    with pytest.raises(EnvError, match=f"ppo_pixels_gpu has {flag}"):
        gpu_envs.make("envpool:Breakout-v5", **{argument: True})
    flags = f"--env-id envpool:Breakout-v5 --env-kwargs max_episode_steps=8 {flag} --num-envs 2 --total-timesteps 32"
    assert "eval_return" in train("ppo_pixels_gpu", flags)
