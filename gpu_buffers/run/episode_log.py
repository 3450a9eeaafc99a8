"""What is logged of a language model's rollouts: their means, their transcripts, and why they may teach nothing."""

import math
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpu_envs.text import Turn
from gpu_envs.text.transcripts import scores_of, transcript

from .logs.transcripts import TRAINING

if TYPE_CHECKING:
    from .run import Run

PATIENCE = 8
CANNOT_LEARN = (
    "every episode of a group got the same return{}, and only differences within a group teach anything. Read the "
    "replies in {}. If they are poor, give partial credit, raise --group-size or --temperature, or add "
    "--warm-start-rollouts."
)


class EpisodeLog:
    """`chooses` says that the policy picks among admissible actions, whose scores are then named as multiple choice."""

    def __init__(self, run: "Run", group_size: int, chooses: bool) -> None:
        self.run, self.group_size, self.chooses = run, group_size, chooses
        self.rollouts = self.equal_in_a_row = 0
        self.told_of_cuts = False

    def add(self, episodes: Sequence[Sequence[Turn]], cut: Sequence[bool]) -> None:
        """Every rank calls it, with its share of a rollout. `cut` marks the generated replies that did not end."""
        run, group = self.run, self.run._group
        chose = self.chooses and any(turn.admissible for episode in episodes for turn in episode)
        own = [(transcript(episode), scores_of(episode), len(episode) - 1) for episode in episodes]
        shares = group.gather((own, cut, chose))
        transcripts, scores, lengths = zip(*(each for share in shares for each in share[0]), strict=True)
        cut, chose = [each for share in shares for each in share[1]], any(share[2] for share in shares)
        returns, size = [each["return"] for each in transcripts], self.group_size
        equal = [len(set(returns[first : first + size])) == 1 for first in range(0, len(returns), size)]

        columns = {name: [each.get(name, math.nan) for each in scores] for row in scores for name in row}
        columns = {"multiple_choice_" * chose + name: x for name, x in ({"return": returns} | columns).items()}
        columns |= {"length": [*lengths], "cut_replies": [*cut], "equal_groups": [*equal]}
        for name, values in columns.items():
            if known := [value for value in values if not math.isnan(value)]:
                run.log({f"charts/{'episodic_' * (name in ('return', 'length'))}{name}": statistics.fmean(known)})
        if run.ranks.first and not run._observer.dry:
            grouped = [{"group": number // size, **each} for number, each in enumerate(transcripts)]
            run._logger.write_transcripts(TRAINING, run.step, grouped)

        self.rollouts, self.equal_in_a_row = self.rollouts + 1, (self.equal_in_a_row + 1) * all(equal)
        never = self.equal_in_a_row == self.rollouts
        if self.equal_in_a_row == PATIENCE or (never and (self.rollouts == 1 or not run.is_training)):
            when = "the first rollout" if self.rollouts == 1 else f"the last {self.equal_in_a_row:,} rollouts"
            value = f", {returns[0]:g} in the latest" * (len(set(returns)) == 1)
            start = "This run cannot learn as it is" if never else "This run has stopped learning"
            group.notify(f"{start}: in {when}, {CANNOT_LEARN.format(value, run.folder / 'transcripts')}")
        if 2 * sum(cut) > len(cut) and not self.told_of_cuts:
            self.told_of_cuts = True
            group.notify(
                f"{statistics.fmean(cut):.0%} of the replies were cut at --max-new-tokens, and scored as they stood."
            )
