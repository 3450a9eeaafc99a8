"""Episodes as an animated GIF."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import gpu_envs
from gpu_buffers.run import RunError
from gpu_buffers.run.messages.errors import notify
from gpu_buffers.run.store import folder
from gpu_envs.errors import closing, import_extra
from gpu_envs.player import Player
from gpu_envs.registry import argument_names

MAX_FRAMES = 3000


def write_video(
    path: Path, policy: Callable[[Tensor], Tensor], env_id: str, kwargs: Mapping[str, Any], episodes: int, seed: int
) -> None:
    if path.suffix.lower() != ".gif":
        raise RunError(f"--video must name a .gif file, not {path}.")
    image = import_extra("PIL.Image", "pillow", "--video")
    kwargs = {name: value for name, value in kwargs.items() if name != "worker_processes"}
    if "render_mode" in argument_names(env_id) or env_id.startswith("gym:"):
        kwargs["render_mode"] = "rgb_array"
    with closing(gpu_envs.make(env_id, **kwargs)) as env, folder.replacing(path) as file:
        pictures = (image.fromarray(frame) for frame in frames(env, policy, episodes, seed))
        next(pictures).save(file, "GIF", save_all=True, append_images=pictures, duration=1000 / env.render_fps, loop=0)
    print(f"Wrote {path}")


@torch.no_grad()
def frames(env: gpu_envs.Env, policy: Callable[[Tensor], Tensor], episodes: int, seed: int) -> Iterator[np.ndarray]:
    env.evaluating = True
    (obs, info), player = env.reset(seed=seed), Player(policy)
    for _ in range(MAX_FRAMES):
        yield env.render()
        obs, _, terminated, truncated, info = env.step(player(obs, info))
        if terminated or truncated:
            player.forget()
            if not (episodes := episodes - 1):
                return
    notify(f"The video stops at {MAX_FRAMES:,} frames.")
