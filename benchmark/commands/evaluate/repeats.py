"""Whether an evaluation's episodes were all the same, as those of two deterministic players are."""

from collections.abc import Mapping

import torch
from torch import Tensor

from gpu_envs.evaluation.recording import Recording
from gpu_envs.interface import Step


class Repeats(Recording):
    """It keeps a fingerprint of each episode, and with `keeps_steps` all that a recording does."""

    def __init__(self, keeps_steps: bool = False) -> None:
        super().__init__()
        self.keeps_steps, self.prints, self.running = keeps_steps, list[float](), list[Tensor]()
        self.differ = False

    @property
    def are_one_episode(self) -> bool:
        return not self.differ and len(self.prints) > 1 and len(set(self.prints)) == 1

    def see(self, obs: Tensor, info: Mapping[str, Tensor]) -> None:
        self.obs = obs
        if self.keeps_steps:
            super().see(obs, info)

    def add(self, playing: Tensor, action: Tensor, step: Step) -> None:
        if self.keeps_steps:
            super().add(playing, action, step)
        if not self.differ:
            scores = [x.double().nan_to_num(torch.pi) for name, x in step[4].items() if name.startswith("score_")]
            columns = self.obs, action, *step[1:4], *scores
            rows = torch.cat([x.reshape(len(x), -1).double() for x in columns], dim=1)[playing]
            self.differ = bool((rows != rows[:1]).any())
            self.has_enough = self.differ and not self.keeps_steps
            self.running.append(rows[0].clone())
            self.count = len(rows)

    def end_round(self) -> None:
        if self.keeps_steps:
            super().end_round()
        self.prints += [hash(torch.cat(self.running).numpy().tobytes())] * self.count if not self.differ else []
        self.running = []
