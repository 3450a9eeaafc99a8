"""`make(..., worker_processes=N)` when a worker crashes or hangs."""

import contextlib
from pathlib import Path

import pytest
import torch
from support import ROOT, rows, train

import gpu_envs
from gpu_envs import EnvError

SIM = f"{ROOT}/tests/simulators.py"


def opened(name, count, **kwargs):
    return contextlib.closing(gpu_envs.make(f"{SIM}:{name}", count, **kwargs))


def step(env):
    return env.step(torch.zeros(env.num_envs, *env.single_action_space.shape, dtype=torch.int64))


@pytest.mark.parametrize("trouble", ["exit", "hang", "raise"])
def test_a_lost_step_is_marked_and_joins_no_two_episodes(trouble, caplog):
    """The counters stand at 1 when one of the two workers fails."""
    with opened("Unreliable", 4, worker_processes=2, step_timeout=1 if trouble == "hang" else 60) as env:
        first_info = env.reset(seed=1)[1]
        assert not first_info["restarted"].any() and not step(env)[4]["restarted"].any()
        Path(f"TROUBLE.{trouble}").touch()
        obs, reward, terminated, truncated, info = step(env)
        lost = info["restarted"]
        assert lost.tolist() in ([True, True, False, False], [False, False, True, True])
        assert info.keys() == first_info.keys() and not terminated.any() and torch.equal(truncated, lost)
        seen = torch.stack([obs[:, 0], info["final_obs"][:, 0], reward], dim=1)
        assert seen[lost].tolist() == [[0, 1, 0]] * 2 and seen[~lost].tolist() == [[2, 2, 1]] * 2
        assert env.count_finished_episodes() == 0
        assert not any(step(env)[4]["restarted"].any() for _ in range(3))
        assert env.count_finished_episodes() == 4
        assert env.pop_episode_statistics() == {"episodic_return": 3, "episodic_length": 3}
    assert {"exit": "exit code 7", "hang": "no answer in time", "raise": "the solver failed"}[trouble] in caplog.text
    assert "its episodes are lost" in caplog.text


def test_a_lost_step_of_several_agents_ends_nobody():
    with opened("UnreliablePair", 1, worker_processes=1) as env:
        env.reset(seed=1)
        before = step(env)
        Path("TROUBLE.exit").touch()
        obs, reward, _, truncated, info = step(env)
    assert reward.tolist() == [[0, 0]] and truncated and (obs == 0).all() and info["final_alive"].all()
    assert torch.equal(info["final_obs"], before[0]) and list(info) == list(before[4])


def test_a_crash_in_a_reset_changes_no_episode(caplog):
    with opened("BadStarter", 4, worker_processes=2) as env:
        wanted = env.reset(seed=1)[0]
        Path("TROUBLE.reset").touch()
        obs, info = env.reset(seed=1)
    assert torch.equal(obs, wanted) and not info["restarted"].any() and "exit code 7" in caplog.text


def test_repeated_failure_ends_with_the_workers_own_error():
    with opened("Fragile", 1, how="raise", worker_processes=1) as env:
        env.reset(seed=1)
        assert all(step(env)[4]["restarted"] for _ in range(4))
        with pytest.raises(EnvError, match=r"(?s)failed 5 times.*ZeroDivisionError: the solver failed"):
            step(env)


def test_ended_workers_are_not_started_again():
    with opened("Counter", 2, worker_processes=2, step_timeout=1e12) as env:
        env.reset(seed=1)
    with pytest.raises(EnvError, match="make a new one"):
        step(env)


def test_after_a_refusal_no_reply_is_left_for_the_next_call():
    Path("picky.py").write_text(f"""
from gpu_envs.sources import find
class Picky(find({SIM + ":Counter"!r})[0]):
    def step(self, action):
        return None if action else super().step(action)
""")
    with contextlib.closing(gpu_envs.make("picky.py:Picky", 2, worker_processes=2)) as env:
        first = env.reset(seed=1)[0]
        with pytest.raises(EnvError, match="must return"):
            env.step(torch.tensor([1, 0]))
        assert torch.equal(env.reset(seed=1)[0], first)


def test_without_workers_a_simulator_keeps_a_step_timeout_of_its_own():
    Path("robot.py").write_text(f"""
from gpu_envs.sources import find
def make(**kwargs):
    return find({SIM + ":Counter"!r})[0](end=kwargs.get("step_timeout", 1))
""")
    for more, ends in (({}, False), ({"worker_processes": 0}, True)):
        env = gpu_envs.make("robot.py:make", step_timeout=7, **more)
        env.reset()
        assert step(env)[2].item() == ends
    with opened("Counter", 1, step_timeout=7) as env:  # it cannot be the simulator's
        assert env.reset()[0].shape == (1, 1)


def test_evaluation_plays_a_lost_episode_again():
    Path("TROUBLE.exit").touch()
    kwargs = {"worker_processes": 1}
    scores = gpu_envs.evaluate(lambda obs: obs[:, 0].long() * 0, f"{SIM}:Unreliable", 2, env_kwargs=kwargs)
    assert scores.returns.tolist() == scores.lengths.tolist() == [3, 3] and not Path("TROUBLE.exit").exists()


def test_without_a_seed_workers_share_no_stream():
    with opened("Noise", 3, worker_processes=3) as env:
        assert len(env.reset()[0].unique()) == 6


@pytest.mark.parametrize("execution", ["eager", "graph"])
def test_training_goes_on_and_its_statistics_leave_out_lost_episodes(execution, without_export, monkeypatch):
    ordered, real_step = [], gpu_envs.adapters.workers.simulators.WorkerSimulators.step

    def step_with_trouble(self, actions, cut):
        ordered.append(actions)
        if len(ordered) == 60:  # by now, the step is replayed
            Path("TROUBLE.exit").touch()
        return real_step(self, actions, cut)

    monkeypatch.setattr("gpu_envs.adapters.workers.simulators.WorkerSimulators.step", step_with_trouble)
    flags = f"--env-id {SIM}:Unreliable --env-kwargs worker_processes=1 --execution {execution} --run-dir run"
    assert train("ppo_gpu", flags)["eval_return"] == 3 and not Path("TROUBLE.exit").exists()
    assert {row["charts/episodic_length"] for row in rows("run") if "charts/episodic_length" in row} == {3}


@pytest.mark.usefixtures("without_export")
def test_a_run_resumes_with_other_limits_on_failures():
    flags = f"--env-id {SIM}:Counter --run-dir run --env-kwargs worker_processes=1"
    train("ppo_gpu", f"{flags} step_timeout=50 --total-timesteps 40")
    assert train("ppo_gpu", f"{flags} step_timeout=90 max_failures=2 --total-timesteps 80")["env_steps"] == 80
