"""Train a script with its defaults until it is clearly past chance, and score its exported policy on the CPU."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import gpu_envs
from gpu_buffers.jit import MOST_RECORDINGS
from gpu_buffers.run.opponents.loading import built_in
from gpu_buffers.run.store import folder
from gpu_envs.opponents.seats import Match

from ..trained import load_program
from .watched import Watcher, watch
from .worker import Failed, Job, Skipped

EVALUATIONS = 40
# With the environment's default arguments. Each comment has the return without learning, and after a whole run.
THRESHOLDS = {
    "CartPole-v1": 300,  # 22 at random; 500
    "cartpole_no_velocity": 150,  # 44 with no memory; 499
    "foraging": 0.2,  # 0.001 at random; 0.5
    "MountainCar-v0": -180,  # -200; -97
    "Pendulum-v1": -700,  # -1,200 at random; -150
    "simple_spread": -21,  # -24 standing still; -9 to -16
    "tic_tac_toe": -0.1,  # against minimax: -0.9 at random; 0
}


class Learner(Watcher):
    def begin(self) -> None:
        if self.args.env_id not in THRESHOLDS or self.args.env_kwargs:
            raise Skipped(f"No threshold is known for this set-up of {self.args.env_id}.")
        self.threshold, self.best = THRESHOLDS[self.args.env_id], -math.inf
        count = EVALUATIONS * (4 if self.args.stop_at_plateau else 1)  # a cap is far off
        self.set_flags(eval_interval=self.args.total_timesteps // count, verdict=False)

    def evaluated(self, scores: Sequence[Mapping[str, float]]) -> None:
        if self.all_called(MOST_RECORDINGS + 2):  # before that, no graph has done any of the learning
            self.best = max(self.best, statistics.mean(each["episodic_return"] for each in scores))

    def end_iteration(self) -> None:
        self.job.show_life()
        if self.best >= self.threshold:
            self.set_flags(total_timesteps=self.run.step)

    def finish(self) -> None:
        """The run ends as any other, with its exported policy."""


def returns_on_cpu(policy: Any, env_id: str, episodes: int, kwargs: Mapping[str, Any]) -> Tensor:
    """In a turn-based game, from each seat against the game's own player."""
    if not (game := gpu_envs.make(env_id, **kwargs)).turn_players:
        return gpu_envs.evaluate(policy, env_id, episodes, "cpu", kwargs).returns.reshape(episodes, -1).mean(1)
    matches = (Match(policy, built_in(game.usual_opponent, game), game, (seat,)) for seat in game.turn_players)
    return torch.cat(
        [gpu_envs.evaluate(x, env_id, episodes, "cpu", kwargs).returns[:, n] for n, x in enumerate(matches)]
    )


def learn(job: Job, script: str) -> dict[str, Any]:
    learner = watch(Learner(job), script, "", repeatable=True)
    run, best, threshold = learner.run, learner.best, learner.threshold
    if best < threshold:
        raise Failed(f"Its best return in {run.step:,} steps was {best:.1f}, short of {threshold}.")
    config = folder.read_config(run.folder)
    one = run.folder / config.get("members", [""])[-1]
    on_device, args = folder.read_json(one / folder.RESULT, ())["eval_return"], config["args"]
    policy, episodes = load_program(one).module(), args["eval_episodes"]
    returns = returns_on_cpu(policy, args["env_id"], episodes, config["env_kwargs"])
    on_cpu, error = float(returns.mean()), float(returns.std(correction=0)) * math.sqrt(2 / episodes)
    # A GPU draws other first states than a CPU does from the same seed.
    if not abs(on_cpu - on_device) <= 4 * error + 0.02 * abs(on_device):
        raise Failed(f"It scored {on_device:.1f} on {run.device}, and its exported policy {on_cpu:.1f} on the CPU.")
    figures = {"return": best, "threshold": threshold, "steps": run.step, "exported_return": on_cpu}
    return {"execution": run.execution, **figures}
