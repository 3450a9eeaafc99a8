"""A run's evaluations: of the policy, and at the end of the baselines for its verdict."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from gpu_envs.errors import closing
from gpu_envs.evaluation import without_training_defaults
from gpu_envs.evaluation.episodes import evaluation_mode
from gpu_envs.evaluation.video import drawable, write_video
from gpu_envs.player import Player
from gpu_envs.registry import for_evaluation

from .ending.verdict import Evidence, Score, verdict_of
from .logs.metrics import mean_of
from .logs.transcripts import EVALUATION
from .messages.errors import first_line, notify
from .networks.distributions import sampling
from .parallel.members import Members
from .startup.randomness import keeping_random_state
from .store.folder import BEST, VIDEOS, replacing
from .stream import Stream
from .tasks.random_play import RandomPolicy
from .tasks.rules import ASSUMED_LENGTH

if TYPE_CHECKING:
    from .run import Run

FEWEST_BASELINE_EPISODES, MOST_BASELINE_EPISODES = 10, 100
EXPORT_SECONDS = 4


class Scorer:
    """Calling it evaluates the policy, or each member of a population."""

    def __init__(
        self, stream: Stream, policy: Any, members: Members | None, episodes: int, accelerate: Callable[..., Any]
    ) -> None:
        self.stream, self.policy, self.members, self.episodes = stream, policy, members, episodes
        self.player = policy.member(0) if members else policy
        self.play = stream._evaluator(self.player, episodes, accelerate)

    def __call__(self) -> Any:
        return self.each_member(self.members) if self.members else self.play()

    def each_member(self, members: Members) -> Iterator[Any]:
        for number in range(len(members.names)):
            self.player.load_state_dict(self.policy.member(number).state_dict())
            yield self.play()

    def require_picture(self) -> None:
        """Before training, and not at the first evaluation."""
        stream = self.stream
        with (
            keeping_random_state(stream._device),
            closing(drawable(stream._env_id, self.kwargs, stream._device)) as env,
        ):
            env.reset(seed=0)
            env.render()

    def draw(self, path: Path) -> None:
        """One episode: of a game's first side, or of a population's last member."""
        stream, players = self.stream, list[Any]()

        def keep(player: Any, _: Any) -> Any:
            players.append(player)
            return self.play

        stream._sides.scoring(stream.env, self.player, keep)
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as file:
            write_video(file, players[0], stream._env_id, self.kwargs, device=stream._device)

    @property
    def kwargs(self) -> dict[str, Any]:
        stream = self.stream
        return for_evaluation(stream._env_id, without_training_defaults(stream._env_id, stream._env_kwargs))

    @property
    def can_judge(self) -> bool:
        """Against an opponent that learns too, training's returns say nothing of whether either has."""
        return len(set(self.stream.env.reward_teams)) < 2 and not getattr(self.stream.env, "opponent_changes", False)

    def baselines(self, affordable: float) -> tuple[Score, Score | None]:
        """A random policy's score, and that of sampled actions if the policy has a distribution."""
        episodes = int(min(self.episodes, MOST_BASELINE_EPISODES, max(affordable, FEWEST_BASELINE_EPISODES)))
        random = Score.of(self.stream._play(RandomPolicy(self.stream.env), episodes))
        with sampling() as has_drawn:
            return random, Score.of(self.stream._play(self.player, episodes)) if self.try_one(has_drawn) else None

    @torch.no_grad()
    def try_one(self, has_drawn: list[bool]) -> bool:
        """Whether an action of the policy's is drawn."""
        now = self.stream.now()
        device = next(self.player.parameters(), now["obs"]).device
        with evaluation_mode(self.player):
            Player(self.player)(now["obs"][:2].to(device), {name: x[:2].to(device) for name, x in now.items()})
        return bool(has_drawn) and not self.members


def can_score(run: "Run") -> bool:
    return getattr(run._env, "simulates", True)


def evaluate_now(run: "Run", given: Callable[[], Any] | None) -> list[dict[str, float]]:
    """One summary, or one for each member. None at all if a signal has stopped it, or there is no simulator."""
    if not can_score(run):
        return []
    if not (evaluate := given or run._scorer):
        raise TypeError("Give restore() a Stream, or give end_iteration() and finish() a function that evaluates.")
    run._pending.read()  # if training has diverged, name the cause rather than a bad score
    evaluations = 1 + run._args.total_timesteps // (run._args.eval_interval or math.inf)
    steps = evaluations * (run._env.max_episode_steps or 0)
    began = time.monotonic()
    with run._clock.charging("aside"), keeping_random_state(run.device), run._accelerator.evaluation(steps):
        played = run._signals.unless_stopped(lambda: list(evaluate() if run._members else [evaluate()]))
    if played is None:
        notify(f"The evaluation at step {run.step:,} was given up, to stop in time.")
        return []
    run._played, run._evaluation_seconds = played, time.monotonic() - began
    scores = [each.summary() for each in played]
    run._pending.add({f"eval/{name}": value for name, value in mean_of(scores).items()}, run.step, logged=False)
    run._pending.read()
    with run._clock.charging("aside"), keeping_random_state(run.device):
        run._kept.note(run._checkpointer.parts["policy"], run._checkpointer.header(run.step), scores)
    run._logger.write_transcripts(
        EVALUATION, run.step, [x for each in played for x in getattr(each, "transcripts", ())]
    )
    if run._args.capture_video and run._scorer:
        capture_video(run, run._scorer)
    run._observer.evaluated(scores)
    return scores


def capture_video(run: "Run", scorer: Scorer) -> None:
    """A failure costs only the video."""
    path = run.folder / VIDEOS / f"{run.step}.gif"
    try:
        with run._clock.charging("aside"), keeping_random_state(run.device):
            run._signals.unless_stopped(lambda: scorer.draw(path))
    except Exception as error:
        notify(f"There is no video of step {run.step:,} ({first_line(error)}). The run goes on.")
    if path.exists():
        run._logger.trackers.note_video(run.step, path)


def is_out_of_time(run: "Run") -> bool:
    """What is left must cover the export, and three evaluations: of the policy and of its two baselines."""
    episodes = run._args.eval_episodes or getattr(run._env, "held_out_count", 1)
    steps = episodes * (run._env.max_episode_steps or ASSUMED_LENGTH)
    each = run._evaluation_seconds or steps * run._clock.training() / run.step
    limit = 60 * run._args.max_minutes
    return run._clock.wall() + min(EXPORT_SECONDS + 3 * each, limit / 2) >= limit


def affordable_episodes(run: "Run") -> float:
    """For each of two baselines, in what is left of `--max-minutes` after the final evaluation."""
    if not run._args.max_minutes:
        return math.inf
    played = sum(len(each.lengths) for each in run._played)
    return (60 * run._args.max_minutes - run._clock.wall()) / 2 * played / max(run._evaluation_seconds, 1e-6)


def ending_of(run: "Run") -> dict[str, Any]:
    """Why the run has stopped, and its verdict."""
    cause = run._budget.stopped_by(run.step) or "total_timesteps"
    ending = {"stopped_by": cause} | ({"max_minutes": run._args.max_minutes} if cause == "max_minutes" else {})
    if not (run._args.verdict and run._scorer and run._scorer.can_judge):
        return ending
    baselines_in_time = partial(run._scorer.baselines, affordable_episodes(run))
    with run._clock.charging("aside"), keeping_random_state(run.device):
        if not (baselines := run._signals.unless_stopped(baselines_in_time)):
            return ending
    final = Score(*map(statistics.fmean, zip(*map(Score.of, run._played), strict=True)))
    best = final.mean if run._members else run._kept.best[run.folder / BEST][1]
    evidence = Evidence(final, *baselines, best, run._budget.curve, run.step, cause)
    return ending | verdict_of(evidence, run.folder)
