"""Returns, lengths and scores of finished episodes, summed on the device until someone asks."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor


def score_name(key: str) -> str:
    """Of an entry such as `score_success`."""
    return key.partition("_")[2]


def summarise_returns(returns: Tensor, teams: tuple[str, ...] | None) -> dict[str, float]:
    """From one return per agent (or a single one): their mean, and each team's if there are several."""
    summary = {"episodic_return": returns.mean().item()}
    if teams and len(set(teams)) > 1:
        for team in dict.fromkeys(teams):
            members = [agent for agent, name in enumerate(teams) if name == team]
            summary[f"episodic_return/{team}"] = returns[members].mean().item()
    return summary


def summarise_scores(totals: Mapping[str, tuple[float, float]], episodes: float) -> dict[str, float]:
    """From each score's sum and the number of episodes that have it: its mean, and their share unless all have it."""
    summary: dict[str, float] = {}
    for name, (total, count) in totals.items():
        summary |= {name: total / count} if count else {}
        summary |= {f"{name}_share": count / episodes} if count < episodes and (count or name != "success") else {}
    return summary


class EpisodeStatistics:
    def __init__(self, num_envs: int, teams: tuple[str, ...] | None, device: torch.device) -> None:
        self.teams = teams
        # Columns: each agent's return, the length, and a constant 1 that counts the episode once it is finished.
        width = len(teams or [None]) + 2
        self.running = torch.zeros(num_envs, width, dtype=torch.float64, device=device)
        self.finished = torch.zeros_like(self.running)
        self.counted = torch.ones(num_envs, 1, dtype=torch.bool, device=device)
        self.start = torch.tensor([0.0] * (width - 1) + [1.0], dtype=torch.float64, device=device)
        self.tick = torch.tensor([1.0, 0.0], device=device).repeat(num_envs, 1)
        self.score_names: list[str] = []
        self.scores = self.running.new_zeros(num_envs, 0)

    def follow(self, names: Sequence[str]) -> None:
        """These entries of `info` are scores. Columns: the sum of each, then the number of episodes that have each."""
        if list(names) != self.score_names:
            self.score_names, self.scores = list(names), self.running.new_zeros(len(self.running), 2 * len(names))

    def reset(self, count_first_episodes: bool) -> None:
        """Episodes cut short by staggering would bias the mean, so they are left out."""
        self.running.copy_(self.start)
        self.finished.zero_()
        self.scores.zero_()
        self.counted.fill_(count_first_episodes)

    def record_scores(self, done: Tensor, info: Mapping[str, Tensor]) -> None:
        """Before `record`. An episode whose score is not finite has none."""
        if self.score_names:
            values = torch.stack([info[name].double() for name in self.score_names], dim=1)
            known = done[:, None] & self.counted & (values.abs() < math.inf)
            self.scores.add_(torch.cat([torch.where(known, values, 0.0), known.double()], dim=1))

    def record(self, reward: Tensor, done: Tensor, steps: Tensor | None = None) -> None:
        done, tick = done[:, None], self.tick if steps is None else self.tick * steps[:, None]
        running = self.running + torch.cat([reward.reshape(len(done), -1), tick], dim=1)
        self.finished.add_(torch.where(done & self.counted, running, 0.0))
        self.running.copy_(torch.where(done, self.start, running))
        self.counted.logical_or_(done)

    def record_some(
        self, rows: Tensor, reward: Tensor, done: Tensor, lost: Tensor, info: Mapping[str, Tensor] | None = None
    ) -> None:
        """For those rows only, on the CPU. A `lost` episode is forgotten. NumPy's indexing is several times faster."""
        running, finished, counted = self.running.numpy(), self.finished.numpy(), self.counted.numpy()[:, 0]
        stepped, ended, over = rows.numpy(), rows.numpy()[done.numpy()], rows.numpy()[(done | lost).numpy()]
        steps: np.ndarray | int = 1
        if info and "chunk_return" in info:
            reward, steps = info["chunk_return"], info["chunk_steps"].numpy()
        running[stepped, :-2] += reward.numpy().reshape(len(stepped), running.shape[1] - 2)
        running[stepped, -2] += steps
        finished[ended[counted[ended]]] += running[ended[counted[ended]]]
        if self.score_names and info and len(ended):
            values = np.stack([info[name].numpy()[done.numpy()] for name in self.score_names], axis=1)
            known = counted[ended, None] & np.isfinite(values)
            self.scores.numpy()[ended] += np.hstack([np.where(known, values, 0.0), known])
        running[over], counted[over] = self.start.numpy(), True

    def pop(self, groups: int) -> list[dict[str, float]]:
        both = torch.cat([self.finished, self.scores], dim=1).unflatten(0, (groups, -1)).sum(1).cpu()
        self.finished.zero_()
        self.scores.zero_()
        return [self._summary(*row.tensor_split([self.finished.shape[1]])) for row in both]

    def _summary(self, totals: Tensor, scores: Tensor) -> dict[str, float]:
        if not (count := totals[-1].item()):
            return {}
        pairs = zip(self.score_names, scores.numpy().reshape(2, len(self.score_names)).T.tolist(), strict=True)
        own = summarise_scores({score_name(name): (total, known) for name, (total, known) in pairs}, count)
        returns = summarise_returns(totals[:-2] / count, self.teams)
        return {**returns, "episodic_length": totals[-2].item() / count, **own}

    def state_dict(self, prefix: str = "statistics") -> dict[str, Tensor]:
        names = "running", "finished", "counted", *(["scores"] if self.score_names else [])
        return {f"{prefix}.{name}": getattr(self, name) for name in names}

    def load_state_dict(self, saved: Mapping[str, Tensor], prefix: str = "statistics") -> None:
        for name, value in self.state_dict(prefix).items():
            value.copy_(saved[name])
