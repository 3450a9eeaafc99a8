"""The rows of a run: what goes into each, and where it is written."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..parallel.members import Members
from ..parallel.rank_group import RankGroup
from ..startup.randomness import keeping_random_state
from ..store.folder import METRICS
from .clock import Clock
from .metrics import MetricsFile, PendingMetrics, mean_of, weighted_mean_of
from .trackers import Trackers
from .transcripts import Transcript, TranscriptFiles


class Logger:
    """Every rank adds to a row. The first opens metrics.jsonl and the trackers, and writes it."""

    def __init__(self, pending: PendingMetrics, members: Members | None, clock: Clock, group: RankGroup) -> None:
        self.pending, self.members, self.clock, self.group = pending, members, clock, group
        self.episodes = 0
        """Those of the last row."""

    def open(self, folder: Path, config: Mapping[str, Any], step: int, keep_bytes: int) -> None:
        self.file = MetricsFile(folder / METRICS, keep_bytes)
        self.transcripts = TranscriptFiles(folder, step)
        with keeping_random_state(self.pending.device):
            self.trackers = Trackers(folder, config, step)

    def close(self, result: Mapping[str, Any] | None) -> None:
        self.trackers.close(result)
        self.file.close()

    def write_row(self, step: int, env: Any, scores: Sequence[Mapping[str, float]]) -> dict[str, float]:
        """Returns the row, which is empty on ranks other than the first."""
        means, self.episodes = self.pending.pop_means(), getattr(env, "count_finished_episodes", int)()
        each_episodes = env.pop_episode_statistics_by_group(len(self.members.names) if self.members else 1)
        episodes = mean_of(each_episodes)
        if not self.group.alone:
            all_means, all_episodes, counts = zip(*self.group.gather((means, episodes, self.episodes)), strict=True)
            if not self.group.ranks.first:
                return {}
            means, episodes = mean_of(all_means), weighted_mean_of(all_episodes, counts)
            self.episodes = sum(counts)
        row = {
            "step": step,
            "wall_seconds": round(self.clock.wall(), 4),
            "charts/SPS": round(step / self.clock.training(), 1),
            **{f"charts/{name}": value for name, value in episodes.items()},
            **means,
            **{f"eval/{name}": value for name, value in mean_of(scores).items() if name != "episodes"},
            **(self.members.pop_columns(each_episodes, scores) if self.members else {}),
        }
        self.file.write(row)
        self.trackers.write(row)
        return row

    def write_transcripts(self, kind: str, step: int, transcripts: Sequence[Transcript]) -> None:
        if transcripts and self.transcripts.write(kind, step, transcripts):
            self.trackers.note_transcripts(kind, step, transcripts)

    def sync(self) -> dict[str, Any]:
        """Put the rows on disk, and return what a checkpoint needs to go on from them."""
        self.pending.read()
        size = self.file.sync() if self.group.ranks.first else 0
        return {"metrics_bytes": size, "unwritten_metrics": self.pending.totals}
