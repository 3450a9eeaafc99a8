"""The steps of the episodes that an evaluation plays."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ..interface import Step

SEEN = ("obs", "action_mask", "state")


class Recording:
    has_enough = False
    """Once it is true, the evaluation goes on without it."""

    def __init__(self) -> None:
        self.episodes: list[dict[str, np.ndarray]] = []
        """Each has `action`, `reward`, `terminated` and `truncated`, and one row more of whatever is `SEEN`."""
        self.steps: list[dict[str, Tensor]] = []

    def see(self, obs: Tensor, info: Mapping[str, Tensor]) -> None:
        self.now = {name: x.to("cpu", copy=True) for name, x in {**info, "obs": obs}.items() if name in SEEN}

    def add(self, playing: Tensor, action: Tensor, step: Step) -> None:
        _, reward, terminated, truncated, info = step
        row = {"playing": playing, "action": action, "reward": reward, "terminated": terminated, "truncated": truncated}
        row |= {f"final_{name}": info[f"final_{name}"] for name in self.now}
        if "restarted" in info:  # that episode is played anew
            row["playing"] = playing & ~info["restarted"]
            for earlier in self.steps if (lost := (playing & info["restarted"]).cpu()).any() else ():
                earlier["playing"] &= ~lost
        self.steps.append(self.now | {name: value.to("cpu", copy=True) for name, value in row.items()})

    def end_round(self) -> None:
        rows = {name: torch.stack([step[name] for step in self.steps], 1).numpy() for name in self.steps[0]}
        for copy, playing in enumerate(rows.pop("playing")):
            if playing.any():
                episode = {name: values[copy, playing] for name, values in rows.items()}
                episode |= {
                    name: np.concatenate([episode[name], episode.pop(f"final_{name}")[-1:]]) for name in self.now
                }
                episode["truncated"][-1] |= not episode["terminated"][-1]  # one that the evaluation has cut
                self.episodes.append(episode)
        self.steps.clear()

    def transitions(self) -> dict[str, Tensor]:
        """As `read_transitions` gives them."""
        rows = []
        for episode in self.episodes:
            rows.append({name: episode[name] for name in ("action", "reward", "terminated")})
            rows[-1]["done"] = episode["terminated"] | episode["truncated"]
            for name in self.now:
                rows[-1] |= {
                    name: episode[name][:-1],
                    "next_obs" if name == "obs" else f"final_{name}": episode[name][1:],
                }
        return {name: torch.from_numpy(np.concatenate([row[name] for row in rows])) for name in rows[0]}
