import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch
from support import ROOT, command

import gpu_envs
from gpu_envs import EnvError

SIM = f"{ROOT}/tests/simulators.py"


@pytest.fixture
def pool():
    opened = []

    def make(env_id, num_envs, **kwargs):
        opened.append(gpu_envs.make_async(env_id if ":" in env_id else f"{SIM}:{env_id}", num_envs, **kwargs))
        opened[-1].reset(seed=1)
        return opened[-1]

    yield make
    for env in opened:
        env.close()


def send(env, ids, actions=None):
    env.send(torch.tensor(ids), torch.tensor(actions or [0] * len(ids)))


@pytest.mark.parametrize("processes", [0, 2])
@pytest.mark.parametrize("truncates", [False, True])
def test_a_counter_shows_no_reset_step(pool, processes, truncates):
    env = pool("Counter", 3, truncates=truncates, worker_processes=processes)
    steps = [env.step(torch.zeros(3, dtype=torch.int64)) for _ in range(6)]
    assert [(step[0][2].item(), step[4]["final_obs"][2].item()) for step in steps] == [(1, 1), (2, 2), (0, 3)] * 2
    assert [step[2 + truncates].all() for step in steps] == [False, False, True] * 2
    assert not any(step[3 - truncates].any() for step in steps)
    assert env.pop_episode_statistics() == {"episodic_return": 3, "episodic_length": 3}


@pytest.mark.parametrize("env_id", ["gym:CartPole-v1", "envpool:CartPole-v1", "pettingzoo:mpe2.simple_tag_v4"])
def test_in_any_order_each_environment_takes_its_lockstep_course(pool, env_id):
    plain, env = gpu_envs.make(env_id, 3), pool(env_id, 3)
    assert torch.equal(plain.reset(seed=5)[0], env.reset(seed=5)[0]) and env.kwargs == plain.kwargs
    actions = torch.randint(2, (60, 3, *env.single_action_space.shape))
    wanted, counts = [plain.step(action) for action in actions], [0, 0, 0]
    env.send(torch.arange(3), actions[0])
    while len((results := env.receive(1))["id"]):
        (row,) = results["id"].tolist()
        obs, reward, terminated, truncated, info = wanted[counts[row]]
        for name, value in dict(info, obs=obs, reward=reward, terminated=terminated, truncated=truncated).items():
            assert torch.equal(results[name][0], value[row]), name
        counts[row] += 1
        if counts[row] < 60:
            env.send(results["id"], actions[counts[row], row][None])
    assert counts == [60] * 3 and env.pop_episode_statistics() == pytest.approx(plain.pop_episode_statistics())


def test_nobody_waits_for_a_slow_environment(pool):
    env = pool("Sleeper", 3)
    send(env, [0, 1, 2], [0, 1, 0])
    assert env.receive(2)["id"].tolist() == [0, 2]
    send(env, [2])
    assert env.receive(2, max_wait=0.01)["id"].tolist() == [2]
    assert env.receive(timeout=0.01)["obs"].shape == (0, 1)
    for ids in ([1], [0, 0], [3], [-1]):
        with pytest.raises(EnvError, match="once for each receive"):
            send(env, ids)
    Path("WAKE").touch()
    assert env.receive()["id"].tolist() == [1]


@pytest.mark.parametrize("trouble", ["exit", "hang", "raise"])
def test_a_failed_worker_is_restarted_and_its_episodes_forgotten(pool, trouble, caplog):
    """One process has both environments, and the second is not stepping when it fails."""
    env = pool("Unreliable", 2, worker_processes=1, step_timeout=1 if trouble == "hang" else 60)
    env.step(torch.zeros(2, dtype=torch.int64))
    Path(f"TROUBLE.{trouble}").touch()
    for row in (0, 1):
        send(env, [row])
        results = env.receive()
        assert [results[name].item() for name in ("id", "restarted", "obs", "reward")] == [row, True, 0, 0]
    for _ in range(3):
        assert not env.step(torch.zeros(2, dtype=torch.int64))[4]["restarted"].any()
    assert env.pop_episode_statistics() == {"episodic_return": 3, "episodic_length": 3}
    assert {"exit": "exit code 7", "hang": "no answer in time", "raise": "the solver failed"}[trouble] in caplog.text


def test_repeated_failure_ends_with_the_workers_own_error(pool):
    env = pool("Fragile", 1, how="raise", max_failures=3)
    for _ in range(2):
        assert env.step(torch.tensor([0]))[4]["restarted"]
    with pytest.raises(EnvError, match=r"(?s)failed 3 times.*simulators.py.*ZeroDivisionError: the solver failed"):
        env.step(torch.tensor([0]))
    with pytest.raises(EnvError, match="no argument 'ende'"):
        pool("Counter", 1, ende=3)


def test_evaluation_plays_a_lost_episode_again():
    Path("TROUBLE.exit").touch()

    def make(env_id, num_envs, device):
        return gpu_envs.make_async(env_id, num_envs)

    scores = gpu_envs.evaluate(lambda obs: obs[:, 0].long() * 0, f"{SIM}:Unreliable", 2, make=make)
    assert scores.returns.tolist() == scores.lengths.tolist() == [3, 3] and not Path("TROUBLE.exit").exists()


@pytest.mark.slow
@pytest.mark.parametrize("script", ["impala_gpu", "ppo_gpu"])
def test_no_process_outlives_a_killed_run(script):
    """Not a hung worker, and not what its simulator started."""
    Path("TROUBLE.hang").touch()
    flags = f"--env-id {SIM}:Unreliable --env-kwargs helper=True worker_processes=1 --total-timesteps 1e9"
    with subprocess.Popen(command(script, flags)) as run:
        while Path("TROUBLE.hang").exists():
            assert run.poll() is None
            time.sleep(0.05)
        family = psutil.Process(run.pid).children(recursive=True)
        assert sum(process.name() == "sleep" for process in family) == 8
        run.kill()

    def gone(process):
        return process not in psutil.process_iter() or process.status() == psutil.STATUS_ZOMBIE

    due = time.monotonic() + 30
    while not all(map(gone, family)):
        assert time.monotonic() < due, [process for process in family if not gone(process)]
        time.sleep(0.05)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "gym:CartPole-v1", "envpool:CartPole-v1", "simple_spread"])
@pytest.mark.parametrize("make", [gpu_envs.make, gpu_envs.make_async], ids=["plain", "pool"])
def test_groups_start_from_one_task_and_each_reset_from_a_new_one(make, env_id):
    env = make(env_id, 4)
    first, second = (env.reset(seed=seed, options={"group_size": 2})[0] for seed in (1, None))
    for obs in (first, second):
        assert torch.equal(obs[0], obs[1]) and torch.equal(obs[2], obs[3]) and not torch.equal(obs[0], obs[2])
    assert not torch.equal(first, second)
    with pytest.raises(EnvError, match="groups of 3"):
        env.reset(options={"group_size": 3})
    env.close()


def test_a_simulator_that_ignores_its_seed_cannot_form_groups():
    with pytest.raises(EnvError, match="use the seed"):
        gpu_envs.make(f"{ROOT}/tests/process_habits.py:OnlyUnseeded", 64).reset(seed=1, options={"group_size": 2})
