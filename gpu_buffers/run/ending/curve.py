"""A run's training returns by step, and whether they have stopped rising."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

# Of the gain so far: what a doubling of the steps must add for the run to count as improving.
SMALLEST_GAIN = 0.05
DEVIATIONS = 4


class Point(NamedTuple):
    step: int
    total: float
    """Of the returns of the episodes that have ended since the last point."""
    episodes: float


class Curve:
    def __init__(self, points: Sequence[Sequence[float]] = ()) -> None:
        self.points = [Point(int(step), total, episodes) for step, total, episodes in points]

    def add(self, step: int, mean: float, episodes: float, joins_last: bool = False) -> None:
        total = mean * episodes
        if joins_last:
            last = self.points.pop()
            total, episodes = total + last.total, episodes + last.episodes
        self.points.append(Point(step, total, episodes))

    @property
    def first(self) -> float:
        return self.points[0].total / self.points[0].episodes

    def window(self, step: float) -> list[Point]:
        """The last quarter of the steps up to the last point that is not after this one."""
        earlier = [point for point in self.points if point.step <= step]
        return [point for point in earlier if point.step > 0.75 * earlier[-1].step]

    def level(self, step: float) -> float:
        window = self.window(step)
        return sum(point.total for point in window) / sum(point.episodes for point in window)

    def best(self, step: float) -> float:
        """The highest level up to that step, so that a dip is not taken for a plateau."""
        return max(self.level(point.step) for point in self.points if point.step <= max(step, self.points[0].step))

    def has_risen(self, step: float) -> bool:
        """Clearly, beside the scatter at its best."""
        steps = [point.step for point in self.points if point.step <= step and len(self.window(point.step)) > 2]
        peak = max(steps, key=self.level, default=0)
        means = [point.total / point.episodes for point in self.window(peak)]
        return bool(means) and self.level(peak) - self.first > DEVIATIONS * statistics.stdev(means)

    def improves(self, earlier: float, step: float) -> bool:
        """A cost that nears 0 is judged beside what is left of it, which may be a small part of the gain."""
        best = self.best(step)
        return best - self.best(earlier) > SMALLEST_GAIN * min(best - self.first, abs(best))

    def is_flat(self, step: int) -> bool:
        """A run that has not begun to learn is not at a plateau."""
        return self.has_risen(step) and not self.improves(step / 2, step)
