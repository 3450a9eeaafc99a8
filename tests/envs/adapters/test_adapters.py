"""Every outside simulator gives the same-step contract, and every space gives right results or a refusal."""

import contextlib
import sys
from pathlib import Path
from unittest import mock

import envpool
import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import ROOT, train

import gpu_envs
from gpu_algos import ppo_gpu
from gpu_benchmark.commands.capture import identical
from gpu_envs import EnvError
from gpu_envs.evaluation import episodes as evaluation

FILE = ROOT / "tests" / "simulators.py"
MODES = ["NEXT_STEP", "SAME_STEP", "DISABLED"]
COUNTERS = [
    ("Counter", {}),
    ("Counter", {"worker_processes": 2}),
    ("NativeVector", {}),
    ("Pair", {}),
    *(("vector", {"mode": mode, "kind": kind}) for mode in MODES for kind in ("sync", "async", "wrapped")),
]


def opened(name, count=3, **kwargs):
    return contextlib.closing(gpu_envs.make(name if ":" in name else f"{FILE}:{name}", count, **kwargs))


def no_action(env):
    return torch.zeros(env.num_envs, *env.single_action_space.shape, dtype=torch.int64)


def first_entries(obs):
    return obs.flatten(1)[:, 0]


@pytest.mark.parametrize("truncates", [False, True])
@pytest.mark.parametrize(("name", "kwargs"), COUNTERS, ids=str)
def test_no_reset_step_is_seen_and_no_final_observation_lost(name, kwargs, truncates):
    with opened(name, truncates=truncates, **kwargs) as env:
        (obs, info), kept = env.reset(seed=1), []
        for step in range(7):
            action = no_action(env)
            action[1] = step == 0  # ends one episode early, so that the others are out of step with it
            next_obs, reward, terminated, truncated, step_info = env.step(action)
            assert step_info.keys() == info.keys() and (reward == 1).all() and reward.dtype == torch.float32
            assert not (terminated if truncates else truncated).any()
            kept.append((obs, step_info["final_obs"], terminated | truncated))
            obs = next_obs
            if step == 0:
                assert env.pop_episode_statistics() == {"episodic_return": 1, "episodic_length": 1}
        assert env.pop_episode_statistics() == {"episodic_return": 3, "episodic_length": 3}
    seen = [[(first_entries(a)[row], first_entries(b)[row], end[row]) for a, b, end in kept] for row in range(3)]
    episode = [(0, 1, False), (1, 2, False), (2, 3, True)]
    assert seen[0] == seen[2] == [*episode, *episode, episode[0]]
    assert seen[1] == [(0, 1, True), *episode, *episode]


@pytest.mark.parametrize(("name", "kwargs"), [("Counter", {}), *(("vector", {"mode": mode}) for mode in MODES)])
def test_an_imposed_time_limit_and_staggering(name, kwargs):
    with opened(name, 64, end=100, max_episode_steps=4, **kwargs) as env:
        env.reset(seed=1, options={"stagger": True})
        steps = [env.step(no_action(env)) for _ in range(8)]
        assert env.pop_episode_statistics() == {"episodic_return": 4, "episodic_length": 4}
    cuts = torch.stack([step[3] for step in steps])
    assert cuts.any(1).all() and (cuts[:4].sum(0) == 1).all() and torch.equal(cuts[:4], cuts[4:])
    for obs, _, terminated, truncated, info in steps:
        assert not terminated.any() and (obs[truncated] == 0).all() and (info["final_obs"] > 0).all()


@pytest.mark.parametrize("make", [gpu_envs.make, gpu_envs.make_async])
@pytest.mark.parametrize(
    ("variables", "kwargs", "threads"),
    [
        ({}, {}, 3),
        ({"OMP_NUM_THREADS": "2"}, {}, 2),
        ({"SLURM_CPUS_PER_TASK": "1"}, {}, 1),
        ({}, {"num_threads": 5}, 5),
        ({"LOCAL_WORLD_SIZE": "1", "OMP_NUM_THREADS": "1"}, {}, 1),
    ],
)
def test_envpool_takes_the_runs_share_of_the_cores(make, variables, kwargs, threads, monkeypatch):
    monkeypatch.setattr("os.environ", variables)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 1, 2}, raising=False)
    with mock.patch.object(envpool, "make_gymnasium", wraps=envpool.make_gymnasium) as made:
        env = make("envpool:CartPole-v1", 8, **kwargs)
        env.reset(seed=1)
        env.close()
    assert made.call_args.kwargs["num_threads"] == threads


@pytest.mark.parametrize(
    ("variables", "threads"),
    [
        ({"OMP_NUM_THREADS": "1"}, 8),  # as torchrun leaves it
        ({"OMP_NUM_THREADS": "1", "SLURM_CPUS_PER_TASK": "12"}, 3),
        ({"OMP_NUM_THREADS": "1", "SLURM_CPUS_PER_TASK": "2"}, 1),
        ({"OMP_NUM_THREADS": "2"}, 2),
        ({"OMP_NUM_THREADS": "32"}, 8),
    ],
)
def test_four_ranks_share_the_cores_for_envpool(variables, threads, monkeypatch):
    monkeypatch.setattr("os.environ", {"LOCAL_WORLD_SIZE": "4", **variables})
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(32)), raising=False)
    assert gpu_envs.adapters.envpool.own_cores() == threads


def test_envpool_resets_in_the_same_step():
    with opened("envpool:CartPole-v1", 5, max_episode_steps=15) as env:
        port = gpu_envs.make("CartPole-v1", 5)
        obs, ends, lengths = env.reset(seed=1, options={"stagger": True})[0], [], torch.zeros(5)
        for _ in range(100):
            action = torch.randint(2, (5,))
            wanted, _, fallen = port.transition({"physics": obs}, action)
            obs, reward, terminated, truncated, info = env.step(action)
            torch.testing.assert_close(info["final_obs"], wanted["physics"])
            done, lengths = terminated | truncated, lengths + 1
            assert (reward == 1).all() and (obs[done].abs() <= 0.05).all() and lengths.max() <= 15
            assert torch.equal(terminated[lengths < 15], fallen[lengths < 15])
            ends.append((terminated.any(), truncated.any()))
            lengths[done] = 0
    assert torch.tensor(ends).any(0).all()


@pytest.mark.parametrize(
    ("name", "kwargs"), [("Noise", {}), ("Noise", {"worker_processes": 2}), ("envpool:CartPole-v1", {})]
)
def test_seeds_repeat_and_share_no_stream(name, kwargs):
    with opened(name, 8, **kwargs) as env:
        one, two, again = (env.reset(seed=seed)[0] for seed in (1, 2, 1))
    assert torch.equal(one, again) and len(torch.cat([one, two]).unique()) == 2 * one.numel()


def test_unlike_agents_masks_and_deaths():
    with opened("Hunt", 1) as env:
        assert env.agents == gpu_envs.Agents(("fox_0", "hare_0"), ("fox", "hare"), (2, 3), (2, 4))
        obs, info = env.reset()
        assert obs[0].tolist() == [[1, 9, 0], [1, 0, 0]]
        assert info["action_mask"][0].tolist() == [[0, 1, 0, 0], [1, 1, 0, 1]]
        obs, reward, terminated, truncated, info = env.step(torch.tensor([[1, 3]]))
        assert reward.tolist() == [[6, 3]] and not (terminated | truncated).any()
        assert obs[0, 1].tolist() == [0, 0, 0] and info["final_obs"][0, 1].tolist() == [0, 1, 0]
        assert info["alive"].tolist() == info["final_alive"].tolist() == [[True, False]]
        env.step(torch.tensor([[0, 3]]))
        obs, reward, terminated, truncated, info = env.step(torch.tensor([[1, 3]]))
        assert (reward.tolist(), terminated.item(), truncated.item()) == ([[6, 0]], False, True)
        assert info["alive"].tolist() == [[True, True]] and info["final_alive"].tolist() == [[True, False]]
        assert info["final_action_mask"][0, 0].tolist() == [1, 1, 0, 0] and info["final_obs"][0, 0, 0] == 4
        returns = {"episodic_return": 10, "episodic_return/fox": 17, "episodic_return/hare": 3}
        assert env.pop_episode_statistics() == {**returns, "episodic_length": 3}
    with pytest.raises(Exception, match="action masks"):
        train("maddpg_gpu", f"--env-id {FILE}:Hunt")


OBSERVATIONS = [
    spaces.Box(-1, 1, ()),
    spaces.Box(-1, 1, (2, 3), np.float64),
    spaces.Box(-1, 1, (2,), np.float16),
    spaces.Box(0, 255, (4, 4, 3), np.uint8),
    spaces.Box(60_000, 65_535, (2,), np.uint16),
    spaces.Box(2**24 + 1, 2**24 + 1, (1,), np.int64),
    spaces.Box(0, 1, (3,), bool),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[2, 3], [4, 2]]),
    spaces.MultiBinary([2, 2]),
    spaces.Dict({"b": spaces.Box(0, 1, (2,)), "a": spaces.Tuple([spaces.Discrete(2), spaces.Box(-5, 5, (2, 2))])}),
]
ACTIONS = [
    spaces.Discrete(3, start=-1),
    spaces.Discrete(1),
    spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, 5], [-2, 0]], dtype=np.int8),
    spaces.MultiBinary(3),
    spaces.Box(-1, 1, ()),
    spaces.Box(0.1, 0.3, (2, 2), np.float64),
    spaces.Box(np.float32([-np.inf, 5, -3e38, 2]), np.float32([np.inf, np.inf, 3e38, 2])),
]


@pytest.mark.parametrize("space", OBSERVATIONS, ids=str)
def test_observations_arrive_exactly(space):
    with opened("Echo", observation_space=space) as env:
        env.reset(seed=1)
        obs = env.step(no_action(env))[0]
        for row, simulator in zip(obs.numpy(), env.simulators.originals(), strict=True):
            assert np.array_equal(np.ravel(row), spaces.flatten(space, simulator.shown))
            assert env.single_observation_space.contains(np.asarray(row))
        if isinstance(space, spaces.Box):
            assert obs.shape[1:] == space.shape and (obs.numpy().dtype == space.dtype or space.dtype == np.uint16)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kwargs", [{"observation_space": space} for space in OBSERVATIONS] + [{"action_space": space} for space in ACTIONS]
)
def test_ppo_trains_and_exports_with_every_space(kwargs):
    sizes = {"total_timesteps": 32, "num_envs": 2, "num_steps": 8, "eval_episodes": 2}
    args = ppo_gpu.Args(env_id=f"{FILE}:Echo", env_kwargs=kwargs, device="cpu", run_dir="run", progress=False, **sizes)
    assert ppo_gpu.main(args)["eval_return"] == 4
    policy = torch.export.load("run/policy.pt2").module()
    assert gpu_envs.evaluate(policy, args.env_id, 3, env_kwargs=kwargs).returns.tolist() == [4, 4, 4]


def test_dict_observations_of_a_vector_environment():
    Path("mine.py").write_text(
        "import gymnasium\ndef make(num_envs):\n    return gymnasium.make_vec('Blackjack-v1', num_envs, 'sync')\n"
    )
    with opened("mine.py:make") as ours, opened("gym:Blackjack-v1") as plain:
        assert torch.equal(ours.reset(seed=3)[0], plain.reset(seed=3)[0])
        for _ in range(5):
            a, b = ours.step(no_action(ours) + 1), plain.step(no_action(plain) + 1)
            assert torch.equal(a[0], b[0]) and torch.equal(a[4]["final_obs"], b[4]["final_obs"])


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("Echo", {"observation_space": spaces.Text(5)}, "Text are not supported"),
        ("Echo", {"observation_space": spaces.Dict(a=spaces.Sequence(spaces.Discrete(2)))}, "Sequence are not"),
        ("Echo", {"observation_space": spaces.Box(0, 9, (1,), np.uint64)}, "uint64"),
        ("Echo", {"action_space": spaces.Tuple([spaces.Text(2)])}, "Actions of Tuple"),
        ("Echo", {"obs": np.zeros(2)}, r"shape \(2,\), but its space says \(1,\)"),
        ("Echo", {"observation_space": spaces.Box(0, 9, (1,), np.int32), "obs": [0.5]}, "int32 cannot hold"),
        ("Echo", {"observation_space": spaces.Discrete(3), "obs": -1}, "outside its space"),
        ("Countr", {}, "Did you mean Counter"),
        ("Counter", {"ends": 2}, "Did you mean end"),
        ("Counter", {"worker_processes": -1}, "worker_processes must be"),
        ("Fragile", {}, "needs the argument how"),
        ("Fragile", {"how": "old"}, "must return .observation, reward, terminated, truncated, info"),
        ("Fragile", {"how": "exit", "worker_processes": 1, "max_failures": 1}, "died with exit code 7"),
        ("Fragile", {"how": "old", "worker_processes": 1}, "^The simulator's step.. must return"),
        ("Counter", {"worker_processes": 1, "step_timeout": 0}, "step_timeout must be"),
        ("Counter", {"worker_processes": 1, "max_failures": 0}, "max_failures must be"),
        ("Echo", {"action_space": spaces.Text(5), "worker_processes": 1}, "in a worker. The actions of .* are Text"),
        ("fixed_vector", {}, "must take the argument num_envs"),
        ("vector", {"mode": "SAME_STEP", "kind": "wrapped", "max_episode_steps": 2}, "resets itself"),
        ("missing.py:Sim", {}, "no file"),
        ("missing.sim:make", {}, "no module 'missing'"),
        ("collections:OrderedDict", {}, "derives from none of"),
        ("gym:Cartpole-v1", {}, "Did you mean: `CartPole`"),
        ("gym:Pendulum-v1", {"gg": 1}, "Did you mean g"),
        ("envpool:HalfCheeta-v5", {}, "Did you mean HalfCheetah-v5"),
        ("envpool:CartPole-v1", {"batch_size": 2}, "waits for all"),
        ("envpool:CartPole-v1", {"max_episode_step": 2}, "Did you mean max_episode_steps"),
        ("envpool:CartPole-v1", {"worker_processes": 2}, "no argument 'worker_processes'"),
        ("vmas:navigation", {"seed": 2}, "the adapter sets it"),
        ("vmas:navigaton", {}, "Did you mean navigation"),
        ("vmas:navigation", {"n_agent": 2}, "n_agent"),
        ("pettingzoo:json", {}, "no function parallel_env"),
        ("pettingzoo:mpe2.simple_tag_v4", {"num_goods": 2}, "Did you mean num_good"),
    ],
)
def test_refusals(name, kwargs, message):
    with pytest.raises(EnvError, match=message), opened(name, **kwargs) as env:
        env.reset(seed=1)
        env.step(no_action(env))


def test_a_workers_error_keeps_its_traceback_and_leaves_no_process():
    with opened("Fragile", how="raise", worker_processes=2, max_failures=1) as env:
        env.reset()
        with pytest.raises(EnvError, match=r"(?s)simulators\.py.*the solver failed"):
            env.step(no_action(env))
    assert not any(worker.process.is_alive() for worker in env.simulators.supervisor.workers)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(EnvError, match="pip install envpool"):
        gpu_envs.make("envpool:CartPole-v1")


def test_a_users_files_import_their_neighbours_and_can_register_ids():
    Path("lab").mkdir()
    Path("lab/lab_constants.py").write_text("TASK = 'MountainCar-v0'\n")
    Path("lab/sim.py").write_text("import gymnasium, lab_constants\nmake = lambda: gymnasium.make(lab_constants.TASK)")
    env = gpu_envs.make("lab/sim.py:make", 2)
    assert env.max_episode_steps == 200 and env.source_file == str(Path("lab/sim.py").resolve())
    Path("lab_tasks.py").write_text(
        "import gymnasium\ngymnasium.register('Lab-v0', 'simulators:Counter', kwargs={'end': 2})"
    )
    assert gpu_envs.make("gym:lab_tasks:Lab-v0").kwargs == {"end": 2, "truncates": False, "max_episode_steps": None}
    del gymnasium.registry["Lab-v0"]


def test_evaluation_ends_endless_episodes_and_restores_every_generator(monkeypatch):
    monkeypatch.setattr(evaluation, "LONGEST_UNLIMITED_EPISODE", 6)
    np.random.seed(0)
    with pytest.warns(UserWarning, match="cut 2 episodes"):
        scores = gpu_envs.evaluate(lambda obs: torch.zeros(2, dtype=torch.int64), f"{FILE}:Noise", 2)
    assert scores.lengths.tolist() == [6, 6] and np.random.rand() == np.random.RandomState(0).rand()


def test_a_pettingzoo_state_arrives_with_its_final_twin():
    with opened("pettingzoo:mpe2.simple_spread_v4", max_cycles=1) as env:
        env.reset(seed=1)
        obs, *_, info = env.step(no_action(env))
    assert torch.equal(info["state"], obs.flatten(1)) and torch.equal(info["final_state"], info["final_obs"].flatten(1))


@pytest.mark.parametrize("continuous", [True, False])
def test_vmas_gives_its_own_numbers_and_resets_in_the_same_step(continuous):
    import vmas

    with opened("vmas:simple_tag", 4, max_steps=5, continuous_actions=continuous) as env:
        theirs = vmas.make_env("simple_tag", 4, continuous_actions=continuous)
        assert env.agents.teams == ("adversary",) * 3 + ("agent",) and env.agents.obs_sizes == (16, 16, 16, 14)
        env.reset(seed=3)
        theirs.reset(seed=3)
        env._end_next_step(1)
        for step in range(5):
            action = torch.rand(4, 4, 2) - 0.5 if continuous else torch.randint(9, (4, 4))
            obs, reward, _, truncated, info = env.step(action)
            their_obs, their_reward, *_ = theirs.step([own.reshape(4, -1) for own in action.unbind(1)])
            rows = [0, 2, 3] if step else [0, 1, 2, 3]
            torch.testing.assert_close(reward[rows], torch.stack(their_reward, 1)[rows])
            for agent, own in enumerate(their_obs):
                torch.testing.assert_close(info["final_obs"][rows, agent, : own.shape[1]], own[rows])
            assert truncated.tolist() == [step == 4, step == 0, step == 4, step == 4]
            assert torch.equal((obs != info["final_obs"]).any(2).any(1), truncated)


def test_vmas_trains_and_evaluation_does_not_reseed_it():
    flags = "--env-id vmas:navigation --env-kwargs n_agents=2 max_steps=3 --total-timesteps 120"
    train("mappo_gpu", f"{flags} --run-dir plain")
    train("mappo_gpu", f"{flags} --run-dir scored --eval-interval 40")
    assert identical(*(torch.load(f"{run}/checkpoint.pt")["state"] for run in ("plain", "scored")))


def test_maddpg_trains_on_mpe2_itself():
    flags = "--env-id pettingzoo:mpe2.simple_speaker_listener_v4 --env-kwargs continuous_actions=True max_cycles=5"
    assert train("maddpg_gpu", f"{flags} --total-timesteps 80")["eval_length"] == 5
