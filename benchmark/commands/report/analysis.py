"""Everything that a report shows, as numbers."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ..cross_play.ratings import Tournament
from . import statistics
from .evaluations import Evaluations
from .groups import Groups, method_traits
from .statistics import Estimate, estimate

AXES = {"steps": 0, "time": 1}
ALL_PAIRS_UP_TO = 5
FEW_SEEDS = 5


@dataclass
class Analysis:
    groups: Groups
    score: str
    """The key in result.json."""
    column: str
    """The key in metrics.jsonl."""
    methods: list[str]
    finals: dict[tuple[str, str], Estimate] = field(default_factory=dict)
    curves: dict[tuple[str, str, str], tuple[np.ndarray, Estimate]] = field(default_factory=dict)
    """By axis, environment and method."""
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The scores that count as 0 and 1, in each environment that the aggregates cover."""
    aggregates: dict[str, dict[str, Estimate]] = field(default_factory=dict)
    improvements: dict[tuple[str, str], Estimate] = field(default_factory=dict)
    profiles: dict[str, tuple[np.ndarray, Estimate]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    evaluations: Evaluations = field(default_factory=Evaluations)
    tournaments: list[Tournament] = field(default_factory=list)

    def caveats(self, environment: str, method: str) -> list[str]:
        """Why the final score is not simply that of whole episodes of a trained policy."""
        results = [run.result for run in self.groups[environment][method]]
        found = []
        if cut := sum(bool(result.get("eval_cut_episodes")) for result in results):
            found.append(f"episodes cut short in {cut} of {len(results)} runs")
        if untrained := sum(result.get("updates") == 0 for result in results):
            found.append(f"no update in {untrained} of {len(results)} runs")
        if (share := np.mean([result.get(f"{self.score}_share", 1) for result in results])) < 1:
            found.append(f"of the {100 * share:.3g}% of episodes that have it")
        return found

    def verdicts(self, environment: str, method: str) -> tuple[str, str] | None:
        """A random policy's return, and how many runs had each verdict."""
        judged = [run.result for run in self.groups[environment][method] if "verdict" in run.result]
        counts = Counter(result["verdict"] for result in judged).most_common()
        words = ", ".join(f"{count} {verdict}" for verdict, count in counts)
        return (f"{np.mean([result['random_return'] for result in judged]):.4g}", words) if judged else None

    def scores(self, environment: str, method: str) -> np.ndarray:
        return np.array([run.result[self.score] for run in self.groups[environment][method]], float)


def analyse(
    groups: Groups,
    score: str,
    column: str,
    ranges: Mapping[str, tuple[float, float]],
    lows_from: str | None = None,
    lower_is_better: bool = False,
) -> Analysis:
    """`column` is drawn. The curves of `lows_from` set the ranges that are not given."""
    recorded = {method: runs[0].recorded for methods in groups.values() for method, runs in methods.items()}
    analysis = Analysis(groups, score, column, sorted(recorded, key=recorded.__getitem__))
    for environment, methods in groups.items():
        for method, runs in methods.items():
            analysis.finals[environment, method] = estimate(statistics.mean, [analysis.scores(environment, method)])
            add_curves(analysis, environment, method)
            if len({run.result.get("eval_episodes") for run in runs}) > 1:
                analysis.notes.append(
                    f"The runs of {method} on {environment} were scored on unlike numbers of episodes."
                )
    if any(run.result.get("eval_cut_episodes") for each in groups.values() for runs in each.values() for run in runs):
        analysis.notes.append(
            "Episodes that had not ended were cut short, and count with what they had by then, in figures too. "
            "Set max_episode_steps to the time limit that you mean."
        )
    if any(run.history for each in groups.values() for runs in each.values() for run in runs):
        analysis.notes.append(
            "Runs that were extended, or resumed under other code, are methods of their own: "
            "they did not train as a fresh run of their last settings does."
        )
    if min(len(runs) for methods in groups.values() for runs in methods.values()) < FEW_SEEDS:
        analysis.notes.append(f"With under {FEW_SEEDS} seeds, bootstrap intervals are too narrow. One seed gives none.")

    # Aggregates are comparable only over the same environments, and recorded runs must not narrow the user's.
    own = [method for method in analysis.methods if not recorded[method]] or analysis.methods
    shared = [environment for environment, methods in groups.items() if all(method in methods for method in own)]
    covering = [method for method in analysis.methods if all(method in groups[each] for each in shared)]
    if not shared:
        analysis.notes.append("No environment has finished runs of every method, so there are no aggregates.")
        return analysis
    if missing := [name for name in (*groups, *analysis.methods) if name not in (*shared, *covering)]:
        analysis.notes.append(
            f"Aggregates need every method in every environment, and leave out: {', '.join(missing)}."
        )
    analysis.ranges = {
        name: ranges.get(name) or seen_range(analysis, name, lows_from or column, -1 if lower_is_better else 1)
        for name in shared
    }
    add_aggregates(analysis, covering)
    return analysis


def add_curves(analysis: Analysis, environment: str, method: str) -> None:
    runs = analysis.groups[environment][method]
    if without := [run.place for run in runs if analysis.column not in run.curves]:
        analysis.notes.append(f"{method} has no curve on {environment}: {without[0]} never logged {analysis.column}.")
        return
    for axis, row in AXES.items():
        curves = [(run.curves[analysis.column][row], run.curves[analysis.column][2]) for run in runs]
        _, band = analysis.curves[axis, environment, method] = statistics.mean_curve(curves)
        if not len(band.value):
            cause = "one of its runs ended before another logged its first point"
            analysis.notes.append(f"{method} has no curve against {axis} on {environment}: {cause}.")


def seen_range(analysis: Analysis, environment: str, column: str, sign: int) -> tuple[float, float]:
    """From the worst point of any run's curve, which is about an untrained policy's score, to the best final score."""
    runs = [run for runs in analysis.groups[environment].values() for run in runs]
    finals = [sign * run.result[analysis.score] for run in runs]
    lows = [sign * value for run in runs if column in run.curves for value in run.curves[column][2]]
    low, high = min(finals + lows), max(finals)
    return sign * (low if low < high else high - 1), sign * high


def add_aggregates(analysis: Analysis, methods: list[str]) -> None:
    normalised = {
        method: [(analysis.scores(name, method) - low) / (high - low) for name, (low, high) in analysis.ranges.items()]
        for method in methods
    }
    everything = np.concatenate([each for scores in normalised.values() for each in scores])
    thresholds = np.linspace(min(0, everything.min()), max(1, everything.max()), 201)
    for method, scores in normalised.items():
        analysis.aggregates[method] = {name: estimate(each, scores) for name, each in statistics.AGGREGATES.items()}
        analysis.profiles[method] = thresholds, estimate(statistics.profile(thresholds), scores, 2000)
        if len(set(map(len, scores))) > 1:
            analysis.notes.append(f"{method} has more seeds in some environments, which then weigh more in its IQM.")
        if len({repr(method_traits(analysis.groups[name][method][0])) for name in analysis.ranges}) > 1:
            analysis.notes.append(f"{method} has other settings or code in some environments than in others.")
    for other, method in itertools.combinations(methods, 2):
        if len(methods) <= ALL_PAIRS_UP_TO or other == methods[0]:
            both = normalised[method] + normalised[other]
            analysis.improvements[method, other] = estimate(statistics.probability_of_improvement, both)
