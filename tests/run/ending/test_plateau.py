"""A run with no budget: where it stops, how it cools down, and that it repeats and resumes."""

import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import read_json, rows, stop_at, train

from gpu_benchmark.commands.capture import identical
from gpu_benchmark.loading import load_runs
from gpu_buffers.run import Run
from gpu_buffers.run.ending.budget import Budget

pytestmark = pytest.mark.usefixtures("without_export")
SHORT = "--env-kwargs max_episode_steps=30 --total-timesteps 160000 --stop-at-plateau --num-envs 32 --num-steps 16"
SHORT += " --learning-rate 0.01 --execution auto"


def budget(**flags):
    return Budget(
        SimpleNamespace(
            **{"total_timesteps": 25_600, "stop_at_plateau": True, "plateau_above": None, "num_envs": 10} | flags
        )
    )


def stop_of(score, noise=0.0, **flags):
    """The first step at which a curve counts as flat."""
    made, generator = budget(**flags), torch.Generator().manual_seed(0)
    for step in range(100, 25_600, 100):
        made.note(step - 100, step, score(step) + noise * torch.randn((), generator=generator).item(), 10)
        if step % 400 == 0 and made.looks(step) and made.is_flat(step):
            return step
    return None


@pytest.mark.parametrize(
    ("score", "noise", "flags", "stop"),
    [
        (lambda step: min(step, 500), 0, {}, 1600),  # the first look
        (lambda step: min(step, 3000), 10, {}, 6800),
        (lambda step: 1e-9 * min(step, 3000), 1e-8, {}, 6800),
        (lambda step: step, 10, {}, None),
        (lambda step: -200, 0, {}, None),
        (lambda step: 0, 1, {}, None),
        (lambda step: -1e9 / step, 0, {}, None),  # a cost that still halves, though most of it is gone
        (lambda step: min(step, 500) - 600, 0, {"plateau_above": 0.0}, None),
        (lambda step: step * (not 4000 < step < 5500), 0, {}, None),  # a dip
    ],
)
def test_only_a_return_that_has_risen_and_stopped_is_a_plateau(score, noise, flags, stop):
    assert stop_of(score, noise, **flags) == stop


def test_the_first_episodes_to_end_do_not_stand_for_the_start():
    """One lucky copy ends early with 100, and the other nine with 0 at the time limit."""
    made = budget()
    made.note(0, 100, 100, 1)
    for step in range(200, 3000, 100):
        made.note(step - 100, step, 100 * (step > 200), 9)
    assert made.curve.first == 10 and made.is_flat(3000)


def test_schedules_by_hand():
    fixed, capped, cooling = budget(stop_at_plateau=False), budget(), budget()
    cooling.plateau_at = 6400
    assert (fixed.cooled(6400), fixed.progress(6400), fixed.end) == (0.25, 0.25, 25_600)
    assert [capped.cooled(step) for step in (6400, 20_480, 23_040)] == [0, 0, 0.5]
    assert (cooling.end, cooling.cooled(7200), cooling.progress(7200)) == (8000, 0.5, 0.625)
    assert [cooling.stopped_by(7999), cooling.stopped_by(8000)] == [None, "plateau"]


def state_of(run):
    return torch.load(f"{run}/checkpoint.pt")["state"]


def test_a_run_stops_at_the_same_step_with_other_rows_and_after_a_kill_in_its_cool_down(capsys):
    whole = train("ppo_gpu", f"{SHORT} --run-dir whole")
    assert (whole["stopped_by"], whole["eval_return"]) == ("plateau", 30) and whole["env_steps"] < 80_000
    assert state_of("whole")["optimizer"]["learning_rate"] < 0.01 / 4
    stop_at("ppo_gpu", whole["env_steps"] - 1024, f"{SHORT} --log-interval 7000 --run-dir killed")
    assert train("ppo_gpu", f"{SHORT} --log-interval 7000 --run-dir killed")["env_steps"] == whole["env_steps"]
    assert identical(state_of("whole"), state_of("killed"))
    assert train("ppo_gpu", f"{SHORT} --run-dir whole") == whole and load_runs("whole").runs[0]["state"] == "finished"
    longer = SHORT.replace("160000 --stop-at-plateau", str(more := whole["env_steps"] + 1024))
    assert train("ppo_gpu", f"{longer} --run-dir whole")["env_steps"] == more


def test_a_run_that_is_out_of_time_is_scored_and_goes_on_with_more():
    train("ppo_gpu", "--run-dir whole")
    with mock.patch("gpu_buffers.run.logs.clock.Clock.wall", lambda clock: 10 + reached["step"]):
        reached, usual = {"step": 0}, Run.end_iteration

        def end_iteration(run):
            reached["step"] = run.step
            usual(run)

        with mock.patch.object(Run, "end_iteration", end_iteration):
            early = train("ppo_gpu", "--max-minutes 5 --run-dir run")
            assert early["stopped_by"] == "max_minutes" and early["env_steps"] > 0 and early["wall_seconds"] <= 300
            assert math.isfinite(early["eval_return"]) and train("ppo_gpu", "--max-minutes 5 --run-dir run") == early
            assert train("ppo_gpu", "--max-minutes 500 --run-dir run")["stopped_by"] == "total_timesteps"
    assert identical(state_of("whole")["policy"], state_of("run")["policy"])
    assert rows("run")[-1]["step"] == read_json("run/result.json")["env_steps"] == 640
