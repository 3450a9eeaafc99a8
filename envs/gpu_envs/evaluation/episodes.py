"""Play a policy to the end of one episode in each environment, and sum up the results."""

import contextlib
import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import EnvError, warn
from ..interface import Env
from ..interface.reading import UNLISTED_SUCCESS
from ..interface.statistics import score_name, summarise_returns, summarise_scores
from ..player import Player
from ..randomness import draw_seeds
from .recording import Recording

LONGEST_UNLIMITED_EPISODE = 30_000
STEPS_BETWEEN_WAITS = 16
FIRST_REPORT_SECONDS, MOST_SECONDS_BETWEEN_REPORTS = 10.0, 60.0


@dataclass(frozen=True)
class Evaluation:
    """The returns, lengths and scores of the episodes that a policy played."""

    returns: Tensor
    """[episodes], or [episodes, agents]."""
    lengths: Tensor
    """[episodes]."""
    teams: tuple[str, ...] | None = None
    scores: Mapping[str, Tensor] = field(default_factory=dict)
    """The environment's own figures, such as `success`, each [episodes]. NaN where an episode has none."""
    cut_episodes: int = 0
    """How many had not ended when the evaluation did. Their returns and lengths are those up to then."""
    figures: Mapping[str, float] = field(default_factory=dict)
    """Further entries of the summary, which are no mean over these episodes."""
    transcripts: Sequence[Mapping[str, Any]] = ()
    """A language policy's: each episode's `return`, scores and `messages`."""

    def summary(self) -> dict[str, float]:
        """`episodic_return` (the mean over episodes and agents, and for each opposing team), length, scores, count."""
        returns = summarise_returns(self.returns.mean(0), self.teams)
        totals = {name: (x.double().sum().item(), len(x)) for name, x in self.defined_scores().items()}
        return {
            **returns,
            "episodic_length": self.lengths.double().mean().item(),
            **summarise_scores(totals, len(self.lengths)),
            **self.figures,
            "episodes": len(self.lengths),
            **({"cut_episodes": self.cut_episodes} if self.cut_episodes else {}),
        }

    def defined_scores(self) -> dict[str, Tensor]:
        """Each score in the episodes that have it. A time that never came may be NaN or infinite."""
        return {name: values[values.isfinite()] for name, values in self.scores.items()}


@contextlib.contextmanager
def evaluation_mode(policy: Callable[..., Any]) -> Iterator[None]:
    """As it ships: no dropout, and batch norm's running statistics. An exported program has that built in."""
    modes: list[tuple[nn.Module, bool]] = []
    if isinstance(policy, nn.Module) and not isinstance(policy, torch.fx.GraphModule):
        modes = [(module, module.training) for module in policy.modules()]
        policy.eval()
    try:
        with contextlib.ExitStack() as stack:
            for inner in getattr(policy, "inner_policies", ()):
                stack.enter_context(evaluation_mode(inner))
            yield
    finally:
        for module, training in modes:
            if module.training != training:
                module.train(training)


class Episodes:
    """One episode in each environment. All that changes is in tensors that stay in place, so `step` can be replayed."""

    def __init__(
        self,
        policy: Callable[..., Any],
        env: Env,
        env_id: str,
        seed: int,
        accelerate: Callable[[Callable[[], None]], Callable[[], None]] = lambda step: step,
        recording: Recording | None = None,
    ) -> None:
        env.evaluating, self.recording = True, recording
        self.env, self.env_id, self.seed, self.player = env, env_id, seed, Player(policy)
        self.playing = torch.ones(env.num_envs, dtype=torch.bool, device=env.device)
        self.returns = torch.zeros(env.num_envs, len(env.reward_teams) or 1, dtype=torch.float64, device=env.device)
        self.lengths = torch.zeros(env.num_envs, dtype=torch.int64, device=env.device)
        self.losses = torch.zeros_like(self.lengths)  # how often each episode's worker was restarted
        self.seen: dict[str, Tensor] = {}
        self.scores: dict[str, Tensor] = {}
        self.advance = accelerate(self.step)
        # Asking a GPU whether all have ended makes the host wait, and steps after the last end change no score.
        self.ask_every = STEPS_BETWEEN_WAITS if env.capturable and env.device.type != "cpu" else 1

    def start(self) -> None:
        obs, info = self.env.reset(seed=self.seed)
        if not self.seen:
            self.seen = {name: value.clone() for name, value in info.items() if name in self.player.inputs}
            self.seen["obs"] = obs.clone()
            self.scores = {name: torch.zeros_like(self.returns[:, 0]) for name in self.env._scores_in(info)}
            self.player.start(obs)
        self.see(obs, info)

    def clear(self) -> None:
        self.player.forget()
        getattr(self.player.policy, "forget", int)()  # a controller's state
        self.playing.fill_(True)
        for total in (self.returns, self.lengths, self.losses, *self.scores.values()):
            total.zero_()

    def see(self, obs: Tensor, info: Mapping[str, Tensor]) -> None:
        for name, value in self.seen.items():
            value.copy_(obs if name == "obs" else info[name])
        if self.recording:
            self.recording.see(obs, info)

    def step(self) -> None:
        playing = self.playing
        action = self.player(self.seen["obs"], self.seen)
        obs, reward, terminated, truncated, info = step = self.env.step(action)
        if self.recording:
            self.recording.add(playing, action, step)
        reward = info.get("chunk_return", reward)
        self.returns.add_(torch.where(playing[:, None], reward.reshape(len(playing), -1), 0.0))
        self.lengths.add_(playing * info["chunk_steps"] if "chunk_steps" in info else playing)
        ended = terminated | truncated
        if "restarted" in info:
            anew = playing & info["restarted"]
            self.returns[anew], self.lengths[anew], ended[anew] = 0.0, 0, False
            self.player.forget(anew)
            if anew.any() and self.losses.add_(anew).max() >= self.env.max_failures:
                raise EnvError(
                    f"Evaluation lost one episode of {self.env_id} {self.env.max_failures} times, as its worker failed "
                    "each time. Mend the cause in the warnings above, end episodes before it with max_episode_steps, "
                    "or allow more max_failures."
                )
        for name, value in self.env._scores_in(info).items():
            self.scores[name].copy_(torch.where(playing, value.to(playing.device), self.scores[name]))
        playing.logical_and_(~ended)
        self.see(obs, info)

    @torch.no_grad()
    def play(self, episodes: int = 0, in_a_row: bool = False) -> Evaluation:
        """If they outnumber the copies, these play in rounds. Each episode has the seed that its own copy would get.

        `in_a_row`, a single copy is reset only once, and each episode follows the one before.
        """
        count, episodes = self.env.num_envs, episodes or self.env.num_envs
        progress = Progress(self.env_id, episodes, self.playing, self.env.max_episode_steps)
        seeds = draw_seeds(np.random.default_rng(self.seed), episodes, 1) if episodes > count else []
        rounds: list[Evaluation] = []
        for progress.before in range(0, episodes, count):
            self.env._next_seeds = (
                [seeds[(progress.before + row) % episodes] for row in range(count)] if seeds else None
            )
            if not (in_a_row and rounds) or rounds[-1].cut_episodes:
                self.start()
            with evaluation_mode(self.player.policy):
                rounds.append(self.play_round(min(count, episodes - progress.before), progress))
        returns, lengths = torch.cat([x.returns for x in rounds]), torch.cat([x.lengths for x in rounds])
        scores = {name: torch.cat([x.scores[name] for x in rounds]) for name in rounds[0].scores}
        if UNLISTED_SUCCESS in self.scores and scores["success"].isnan().all():
            del scores["success"]
        return Evaluation(returns, lengths, rounds[0].teams, scores, sum(x.cut_episodes for x in rounds))

    def play_round(self, count: int, progress: "Progress") -> Evaluation:
        self.clear()
        self.playing[count:], steps, cut = False, 0, 0
        while (steps % self.ask_every and steps != self.env.max_episode_steps) or self.playing.any():
            if (steps := steps + 1) > LONGEST_UNLIMITED_EPISODE and self.env.max_episode_steps is None:
                cut = int(self.playing.sum())
                warnings.warn(
                    f"Evaluation cut {cut} episodes of {self.env_id} at {steps - 1:,} steps. "
                    "Give it a time limit of its own with max_episode_steps.",
                    stacklevel=5,
                )
                break
            if self.recording and self.recording.has_enough:
                self.recording = None
            self.step() if self.recording else self.advance()
            if time.monotonic() >= progress.due:
                progress.report(steps)
        if self.recording:
            self.recording.end_round()
        returns, lengths = self.returns[:count].to("cpu", copy=True), self.lengths[:count].to("cpu", copy=True)
        scores = {score_name(key): value[:count].to("cpu", copy=True) for key, value in self.scores.items()}
        if not self.env.reward_teams:
            return Evaluation(returns[:, 0], lengths, None, scores, cut)
        return Evaluation(returns, lengths, self.env.reward_teams, scores, cut)


class Progress:
    """Lines that tell how far a long evaluation has come, ever further apart. They suit a log, as a bar would not."""

    def __init__(self, env_id: str, episodes: int, playing: Tensor, limit: int | None) -> None:
        self.env_id, self.episodes, self.playing, self.limit = env_id, episodes, playing, limit
        self.before = 0  # the episodes of earlier rounds
        self.began, self.reported = time.monotonic(), False
        self.due = self.began + FIRST_REPORT_SECONDS

    def report(self, steps: int) -> None:
        now, count = time.monotonic(), len(self.playing)
        ended = min(self.before + count, self.episodes) - int(self.playing.sum())
        line = f"Evaluating {self.env_id}: {ended:,} of {self.episodes:,} episodes have ended"
        line += f" by step {steps:,} of at most {self.limit or LONGEST_UNLIMITED_EPISODE:,}."
        if not (self.limit or self.reported or self.before):
            most = LONGEST_UNLIMITED_EPISODE * math.ceil((self.episodes - self.before) / count)
            minutes = math.ceil((now - self.began) * (most - steps) / steps / 60)
            line += f" It has no known time limit, so they are cut there, within about {minutes:,} min."
            line += " If they never end, set max_episode_steps."
        warn(line)
        self.due, self.reported = now + min(now - self.began, MOST_SECONDS_BETWEEN_REPORTS), True
