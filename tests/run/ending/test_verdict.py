"""What a run says of itself at the end, on planted runs of each kind."""

import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from gymnasium import spaces
from support import read_json, train

import gpu_envs
from gpu_benchmark.cli import main as gatherrl
from gpu_buffers.run.ending.curve import Curve
from gpu_buffers.run.ending.verdict import Evidence, Score, verdict_of
from gpu_buffers.run.messages.numbers import digits
from gpu_envs.evaluation.episodes import Episodes

LEARNS = "--env-kwargs max_episode_steps=60 --eval-episodes 20"


class Corridor(gpu_envs.BatchedEnv):
    """Left and right look the same. Each step pays if its action differs from the last, so only chance scores."""

    def __init__(self, num_envs, device):
        super().__init__(num_envs, device, spaces.Box(0, 1, (1,)), spaces.Discrete(6), 20)

    def initial_state(self):
        return {"last": torch.zeros(self.num_envs, dtype=torch.int64)}

    def transition(self, state, action):
        return {"last": action}, ((action != state["last"]) & (action < 2)).float() - (action >= 2).float(), action < 0

    def observe(self, state):
        return torch.zeros(self.num_envs, 1)


def judged(score, final, best=None, stopped_by="total_timesteps"):
    curve = Curve([(step, score(step), 1) for step in range(10, 1001, 10)])
    evidence = Evidence(Score(final, 1), Score(10, 1), None, best or final, curve, 1000, stopped_by)
    found = verdict_of(evidence, Path("my run"))
    return found["verdict"], found["next_step"]


@pytest.mark.parametrize(
    ("score", "final", "more", "verdict", "advice"),
    [
        (lambda step: min(step, 100), 100, {}, "converged", "gatherrl eval 'my run'"),
        (lambda step: step / 10, 100, {}, "still improving", "--total-timesteps 2_000"),
        (lambda step: step / 10, 100, {"stopped_by": "max_minutes"}, "still improving", "larger --max-minutes"),
        (lambda step: min(step / 2, 100), 100, {"stopped_by": "max_minutes"}, "converged", "time ran out"),
        (lambda step: min(step, 100), 30, {"best": 100}, "collapsed", "--checkpoint best"),
        (lambda step: min(step, 100) if step < 600 else 12, 12, {}, "collapsed", "lower --learning-rate"),
        (lambda step: 10 + step % 20 / 10, 12, {}, "did not learn", "--total-timesteps 2_000"),
        (lambda step: 10, 10, {}, "did not learn", "a reward for progress"),
        (lambda step: 10 + step % 20 / 10, -50, {}, "did not learn", "rewards and observations"),
    ],
)
def test_planted_curves(score, final, more, verdict, advice):
    found, next_step = judged(score, final, **more)
    assert found == verdict and advice in next_step


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [
        ("--total-timesteps 3e5", "converged"),
        ("--total-timesteps 2e4", "still improving"),
        ("--total-timesteps 2e4 --learning-rate 0 --seed 2", "did not learn"),
    ],
)
def test_real_runs_and_their_report(flags, verdict, capsys, without_export):
    result = train("ppo_gpu", f"{LEARNS} {flags} --run-dir runs/a", quick=False)
    assert result == read_json("runs/a/result.json") and result["verdict"] == verdict
    assert 15 < result["random_return"] < 30 and f"{verdict.capitalize()}. A random policy" in capsys.readouterr().out
    if verdict == "did not learn":
        gatherrl(["report", "runs"])
        assert "1 did not learn" in capsys.readouterr().out


def test_a_policy_that_needs_chance_is_told_so_and_can_be_shipped(capsys):
    result = train("ppo_gpu", f"--env-id {__file__}:Corridor --total-timesteps 1e5 --run-dir run", quick=False)
    assert result["eval_return"] <= 1 and result["sampled_return"] > 8
    gatherrl(shlex.split(result["next_step"].partition(": gatherrl ")[2]))
    actions = torch.export.load("run/policy-sampled.pt2").module()(torch.zeros(2000, 1))
    assert 0.35 < (actions == 0).float().mean() < 0.65 and (actions < 2).float().mean() > 0.9
    capsys.readouterr()
    gatherrl(["eval", "run", "--sample"])
    assert float(capsys.readouterr().out.split("return: ")[1].split()[0]) > 8


@pytest.mark.slow
def test_a_policy_with_no_distribution_cannot_be_sampled():
    assert "sampled_return" not in train("td3_gpu", "--verdict --run-dir run")
    with pytest.raises(SystemExit, match="no distribution to draw from"):
        gatherrl(["export", "run", "--sample"])


@pytest.mark.parametrize(
    ("value", "like", "text"),
    [
        (500, 0, "500.00"),
        (0.00096, 0, "0.00096"),
        (0, 0, "0.00"),
        (1000.0004, 0.0003, "1000.00040"),
        (3e-12, 0, "3e-12"),
    ],
)
def test_a_score_is_printed_with_its_digits(value, like, text):
    assert digits(value, like) == text


@pytest.mark.usefixtures("without_export")
@pytest.mark.parametrize(("minutes", "episodes"), [(None, 50), (10, 50), (3, 30), (1, 10)])
def test_the_baselines_play_only_as_many_episodes_as_the_time_left_allows(minutes, episodes, monkeypatch):
    """Training takes 70 s, and an episode takes one."""
    now, played, usual = [0.0], [], Episodes.play

    def play(self, count=0, **options):
        played.append(len((scores := usual(self, count, **options)).lengths))
        now[0] += played[-1]
        return scores

    monkeypatch.setattr(Episodes, "play", play)
    monkeypatch.setattr("gpu_buffers.run.logs.clock.Clock.wall", lambda clock: 70 + now[0])
    monkeypatch.setattr("gpu_buffers.run.logs.clock.Clock.training", lambda clock: 70)
    monkeypatch.setattr("gpu_buffers.run.scoring.time", SimpleNamespace(monotonic=lambda: now[0]))
    flags = "--verdict --eval-episodes 50 --eval-interval 0" + f" --max-minutes {minutes}" * bool(minutes)
    assert "verdict" in train("ppo_gpu", flags) and played == [50, episodes, episodes]
