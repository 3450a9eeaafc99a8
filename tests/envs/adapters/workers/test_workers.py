"""`make(..., worker_processes=N)`: how work is shared out, and when a worker crashes or hangs."""

import contextlib
import os
from pathlib import Path

import pytest
import torch
from support import ROOT, module_of, read_json, rows, train

import gpu_envs
from gpu_benchmark.cli import main as gatherrl
from gpu_buffers.run import Run, parse_args
from gpu_buffers.run.tasks import settling
from gpu_envs import EnvError
from gpu_envs.adapters.workers.simulators import WorkerSimulators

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


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_workers_that_fill_the_cores_keep_to_one_each_and_others_are_free():
    def cores_of(env):
        return [os.sched_getaffinity(worker.process.pid) for worker in env.simulators.groups]

    everything = os.sched_getaffinity(0)
    with opened("Unreliable", 3, worker_processes=1) as env:
        assert cores_of(env) == [everything]
    os.sched_setaffinity(0, two := sorted(everything)[:2])
    try:
        with opened("Unreliable", 4, worker_processes=2) as env:
            env.reset(seed=1), step(env)
            Path("TROUBLE.exit").touch()
            assert step(env)[4]["restarted"].any() and cores_of(env) == [{core} for core in two]
    finally:
        os.sched_setaffinity(0, everything)


@pytest.mark.parametrize(("copies", "at_once"), [(8, 6), pytest.param(2, 2, marks=pytest.mark.slow)])
def test_workers_evaluate_as_many_copies_as_they_train_and_with_the_scores_of_one_process(copies, at_once, monkeypatch):
    counts, usual = [], WorkerSimulators.__init__

    def note_count(self, env_id, open_group, count, *rest):
        counts.append(count)
        usual(self, env_id, open_group, count, *rest)

    monkeypatch.setattr(WorkerSimulators, "__init__", note_count)
    flags = f"--env-id gym:CartPole-v1 --num-envs {copies} --eval-episodes 12 --eval-interval 0 --no-verdict"
    alone = train("ppo_gpu", f"{flags} --run-dir alone")
    shared = train("ppo_gpu", f"{flags} --run-dir shared --env-kwargs worker_processes=2")
    assert counts[-2:] == [copies, at_once] and shared["eval_return"] == alone["eval_return"]
    counts.clear()
    gatherrl(["eval", "shared"])
    (stored,) = Path("shared/evaluations").glob("*.json")
    assert counts[-1] == at_once and read_json(stored)["scores"]["episodic_return"] == alone["eval_return"]
    gatherrl(["eval", "shared", "--env-kwargs", "max_episode_steps=5"])
    assert counts[-1] == 2


@pytest.mark.parametrize(
    ("seconds", "cores", "flags", "advised"),
    [(1e-3, 4, "", 4), (1e-3, 64, "", 16), (1e-3, 1, "", 0), (1e-5, 4, "", 0), (1e-3, 4, "worker_processes=0", 0)],
)
def test_a_slow_simulator_is_told_of_workers(seconds, cores, flags, advised, monkeypatch, capsys):
    def examine(env, steps, note_step):
        return usual(env, steps, lambda env, _: note_step(env, seconds * env.num_envs))

    usual = settling.examine
    monkeypatch.setattr(settling, "examine", examine)
    monkeypatch.setattr("gpu_buffers.run.stream_setup.own_cores", lambda: cores)
    module = module_of("ppo_gpu")
    flags = f"--env-id {SIM}:Counter --num-envs 16 --env-kwargs end=4 {flags}"
    Run(parse_args(module.Args, module.PRESETS, flags.split()), module.__file__).open(module.SUPPORTS)
    advice = f"16 copies takes 16 ms on one core. To share them among cores, add worker_processes={advised} to"
    said = capsys.readouterr().err
    assert advice in said if advised else "worker_processes" not in said
