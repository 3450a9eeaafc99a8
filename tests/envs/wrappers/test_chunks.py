import dataclasses

import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from probe import probe_flags
from support import ROOT, SELF_CONTAINED, has_flag, module_of, read_json, rows, stop_at, train

import gpu_envs
from gpu_benchmark.cli import main as gatherrl
from gpu_buffers.run import RunError
from gpu_envs import EnvError

SIM = f"{ROOT}/tests/simulators.py"
pytestmark = pytest.mark.usefixtures("probe", "without_export")


class Walk(gpu_envs.BatchedEnv):
    """As `simulators.Counter`: each step counts and pays 1, and the action 1 ends the episode."""

    def __init__(self, num_envs, device, end=100, max_episode_steps=None):
        super().__init__(num_envs, device, spaces.Box(0, 1000, (1,)), spaces.Discrete(2), max_episode_steps)

    def initial_state(self):
        return {"count": torch.zeros(self.num_envs, 1, device=self.device)}

    def transition(self, state, action):
        return {"count": state["count"] + 1}, torch.ones(self.num_envs, device=self.device), action == 1

    def observe(self, state):
        return state["count"]


class OwnChunks(Walk):
    def __init__(self, num_envs, device, action_chunk=1):
        super().__init__(num_envs, device, max_episode_steps=5)


COUNTERS = [f"{__file__}:Walk", f"{SIM}:Counter"]


@pytest.mark.parametrize(
    ("env_id", "make", "more"),
    [
        *((env_id, gpu_envs.make, {}) for env_id in COUNTERS),
        pytest.param(COUNTERS[1], gpu_envs.make, {"worker_processes": 2}, marks=pytest.mark.slow),
        pytest.param(COUNTERS[1], gpu_envs.make_async, {}, marks=pytest.mark.slow),
    ],
)
def test_a_chunk_by_hand(env_id, make, more):
    """The second copy terminates at its chunk's second step. Its third action must not touch the next episode."""
    env = make(env_id, 2, action_chunk=3, chunk_gamma=0.5, end=100, max_episode_steps=6, **more)
    env.reset(seed=0)
    assert env.single_action_space == spaces.Discrete(8) and (env.max_episode_steps, env.action_chunk) == (2, 3)
    obs, reward, terminated, truncated, info = env.step(torch.tensor([0b000, 0b010]))
    assert reward.tolist() == [1.75, 1.5] and terminated.tolist() == [False, True] and not truncated.any()
    assert obs[:, 0].tolist() == [3, 0] and info["final_obs"][:, 0].tolist() == [3, 2]
    obs, reward, terminated, truncated, info = env.step(torch.tensor([0, 0]))
    assert truncated.tolist() == [True, False] and obs[:, 0].tolist() == [0, 3] and info["final_obs"][0] == 6
    assert env.pop_episode_statistics() == {"episodic_return": 4, "episodic_length": 4}
    env.close()


@pytest.mark.parametrize("env_id", COUNTERS)
@settings(max_examples=15)
@given(st.integers(2, 4), st.lists(st.integers(0, 15), min_size=1, max_size=12))
def test_chunks_are_the_steps_of_one_copy_taken_singly(env_id, size, chunks):
    kwargs = {"end": 100, "max_episode_steps": 2 * size}
    env, single = (
        gpu_envs.make(env_id, 2, action_chunk=size, chunk_gamma=0.5, **kwargs),
        gpu_envs.make(env_id, **kwargs),
    )
    env.reset(seed=0), single.reset(seed=0)
    for chunk in (each % 2**size for each in chunks):
        total = 0
        for number, digit in enumerate(f"{chunk:0{size}b}"):
            obs, reward, terminated, truncated, info = single.step(torch.tensor([int(digit)]))
            total += 0.5**number * reward.item()
            if terminated or truncated:
                break
        step = env.step(torch.tensor([chunk, 0]))
        wanted = [obs, total, terminated, truncated, info["final_obs"], number + 1]
        assert [x[0] for x in (*step[:4], step[4]["final_obs"], step[4]["chunk_steps"])] == wanted


@pytest.mark.parametrize("env_id", COUNTERS)
def test_staggered_time_limits_fall_at_the_end_of_a_chunk(env_id):
    env = gpu_envs.make(env_id, 50, action_chunk=4, end=100, max_episode_steps=12)
    env.reset(seed=0, options={"stagger": True})
    steps = [env.step(torch.zeros(50, dtype=torch.int64)) for _ in range(3)]
    assert all(step[3].any() and (step[4]["chunk_steps"] == 4).all() for step in steps)


def test_each_kind_of_space_takes_its_actions_in_order():
    for env_id, kwargs, size, actions, join in [
        ("Pendulum-v1", {}, 4, torch.randn(4, 3, 1), lambda x: x.transpose(0, 1)),
        ("MountainCar-v0", {}, 8, torch.randint(3, (8, 3)), lambda x: x.T),
        (
            "simple_speaker_listener",
            {"continuous_actions": True},
            5,
            torch.rand(5, 3, 2, 5),
            lambda x: x.movedim(0, 3).flatten(2),
        ),
        (
            "simple_spread",
            {"continuous_actions": False, "max_cycles": 4},
            2,
            torch.randint(5, (2, 3, 3)),
            lambda x: 5 * x[0] + x[1],
        ),
    ]:
        env, single = gpu_envs.make(env_id, 3, action_chunk=size, **kwargs), gpu_envs.make(env_id, 3, **kwargs)
        env.reset(seed=1), single.reset(seed=1)
        steps, step = [single.step(action) for action in actions], env.step(join(actions))
        torch.testing.assert_close(step[:2], (steps[-1][0], sum(each[1] for each in steps)))


def test_what_cannot_be_right_is_refused():
    for env_id, kwargs, cause in [
        ("Pendulum-v1", {"action_chunk": 3}, "must divide the time limit of Pendulum-v1, which is 200"),
        ("Pendulum-v1", {"action_chunk": 0}, "at least 1"),
        ("Pendulum-v1", {"action_chunk": 2, "chunk_gamma": 2}, "from 0 to 1"),
        ("envpool:CartPole-v1", {"action_chunk": 2}, "cannot hold one copy still"),
        ("probe", {"action_chunk": 2, "masks": True}, "A mask holds for one step"),
        ("simple_spread", {"action_chunk": 5, "continuous_actions": False}, "one choice of 256 at most"),
    ]:
        with pytest.raises(EnvError, match=cause):
            gpu_envs.make(env_id, 2, **kwargs).reset()


@pytest.mark.parametrize(
    "script",
    [
        s if s in ("ppo_gpu", "dqn_gpu") else pytest.param(s, marks=pytest.mark.slow)
        for s in SELF_CONTAINED
        if s != "selfplay_gpu"
    ],
)
def test_every_script_counts_and_scores_real_steps(script):
    flags = f"{probe_flags(script)} action_chunk=2 --gamma 0.5 --log-interval 1 --run-dir run"
    if script == "qmix_gpu":
        with pytest.raises(RunError, match="3 action chunks need --learning-starts of at least 64"):
            train(script, flags)
        flags += " --learning-starts 64"
    result = train(script, flags)
    assert (result["eval_return"], result["eval_length"], result["env_steps"]) == (2, 2, 640)
    logged = [row for row in rows("run") if "charts/episodic_return" in row]
    assert logged and {(row["charts/episodic_return"], row["charts/episodic_length"]) for row in logged} == {(2, 2)}
    assert not has_flag(script, "--buffer-size") or rows("run")[0]["step"] == 16
    assert read_json("run/config.json")["env_kwargs"]["chunk_gamma"] == 0.5


def test_values_are_those_of_single_steps():
    """A reward of 1 in every step is worth 2 at γ = 0.5. Discounting a chunk by γ would give 3."""
    flags = "--gamma 0.5 --no-norm-reward --learning-rate 0.01 --total-timesteps 8000 --log-interval 500 --run-dir run"
    train("ppo_gpu", f"{probe_flags('ppo_gpu')} action_chunk=2 {flags}")
    assert rows("run")[-1]["losses/values"] == pytest.approx(2, abs=0.2)  # no chunk starts from the last state


def test_the_same_args_can_run_twice_and_a_simulators_own_argument_is_its_own():
    module, common = (
        module_of("ppo_gpu"),
        {"total_timesteps": 1, "execution": "eager", "eval_episodes": 1, "num_envs": 4},
    )
    args = module.Args(gamma=0.5, env_kwargs={"action_chunk": 2}, run_dir="first", **common)
    module.main(args)
    assert (args.gamma, args.env_kwargs) == (0.5, {"action_chunk": 2})
    args.gamma, args.run_dir = 0.25, "second"
    module.main(args)
    module.main(dataclasses.replace(args, env_id=f"{__file__}:OwnChunks", run_dir="own"))
    stored = [read_json(f"{run}/config.json")["args"] for run in ("first", "second", "own")]
    assert [(x["gamma"], x["env_kwargs"].get("chunk_gamma")) for x in stored] == [
        (0.25, 0.5),
        (0.0625, 0.25),
        (0.25, None),
    ]


@pytest.mark.parametrize("env_id", ["Pendulum-v1", pytest.param("gym:CartPole-v1", marks=pytest.mark.slow)])
def test_chunks_replay_and_resume(env_id, capsys):
    flags = f"--env-id {env_id} --env-kwargs action_chunk=2 max_episode_steps=10"
    for name, execution in (("eager", "eager"), ("whole", "capture")):
        train("ppo_gpu", f"{flags} --execution {execution} --run-dir {name}")
    assert rows("eager", timeless=True) == rows("whole", timeless=True)
    stop_at("ppo_gpu", 300, f"{flags} --run-dir resumed")
    assert train("ppo_gpu", f"{flags} --run-dir resumed")["env_steps"] == 640
    assert env_id.startswith("gym:") or rows("resumed", timeless=True) == rows("whole", timeless=True)
    gatherrl(["check-env", env_id, "--env-kwargs", "action_chunk=2", "--steps", "30"])
    assert "Found no fault" in capsys.readouterr().out
