"""What a finished run's scores say: whether it learned and was done, and the one thing to do next."""

import math
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from ..messages.numbers import digits
from .curve import Curve

STANDARD_ERRORS = 2
# Of the gain over a random policy.
CLEARLY = 0.1


class Score(NamedTuple):
    mean: float
    error: float = 0.0
    """The standard error."""

    @classmethod
    def of(cls, evaluation: Any) -> "Score":
        returns = evaluation.returns.reshape(len(evaluation.returns), -1).mean(1)
        return cls(float(returns.mean()), float(returns.std() / len(returns) ** 0.5) if len(returns) > 1 else 0.0)

    def beats(self, other: "Score") -> bool:
        return self.mean - other.mean > STANDARD_ERRORS * math.hypot(self.error, other.error)


class Evidence(NamedTuple):
    final: Score
    random: Score
    sampled: Score | None
    best: float
    """Of all evaluations."""
    curve: Curve
    step: int
    stopped_by: str


def verdict_of(evidence: Evidence, run: Path) -> dict[str, Any]:
    """For result.json."""
    _, random, sampled, *_ = evidence
    verdict, next_step = judge(evidence, shlex.quote(str(run)))
    scores = {"random_return": random.mean} | ({"sampled_return": sampled.mean} if sampled else {})
    return {**scores, "verdict": verdict, "next_step": next_step}


def judge(evidence: Evidence, run: str) -> tuple[str, str]:
    final, random, sampled, best, curve, step, stopped_by = evidence
    gain = (sampled or final).mean - random.mean
    draws = sampled and sampled.beats(final) and sampled.beats(random) and sampled.mean - final.mean > CLEARLY * gain
    score = sampled if sampled and draws else final
    longer = "a larger --max-minutes" if stopped_by == "max_minutes" else f"--total-timesteps {2 * step:_}"
    go_on = f"Go on: run the same command with --run-dir {run} and {longer}"

    peak = Score(best, 2 * final.error)  # the best of many is lucky
    if peak.beats(random) and peak.beats(score) and best - score.mean > (best - random.mean) / 2:
        return "collapsed", f"Its best policy scored {digits(best)}: gatherrl export {run} --checkpoint best"
    if curve.has_risen(step) and curve.best(step) - curve.level(step) > (curve.best(step) - curve.first) / 2:
        return "collapsed", f"Training peaked at {digits(curve.best(step))}. Train anew with a lower --learning-rate"
    if not score.beats(random):
        if stopped_by == "max_minutes":
            return "did not learn", go_on
        if len({point.total / point.episodes for point in curve.points}) == 1 < len(curve.points):
            return "did not learn", "Every episode had the same return. Give the task a reward for progress"
        return "did not learn", f"If the task's rewards and observations are right, it needs more steps. {go_on}"
    improving = stopped_by != "plateau" and (len(curve.points) < 2 or curve.improves(0.75 * step, step))
    verdict = "still improving" if improving else "converged"
    if sampled and draws:
        return verdict, f"Sampled actions score {digits(sampled.mean)}, so ship those: gatherrl export {run} --sample"
    if stopped_by == "max_minutes" and not improving:
        return verdict, f"The return had levelled off when time ran out, and may yet rise. {go_on}"
    return verdict, go_on if improving else f"Score it on more episodes: gatherrl eval {run} --episodes 500"
