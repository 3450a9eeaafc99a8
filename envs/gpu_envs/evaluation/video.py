"""Episodes as an animated GIF."""

from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from ..errors import closing, import_extra, warn_once
from ..interface.env import Env
from ..player import Player
from ..registry import argument_names, make
from .episodes import evaluation_mode
from .scoring import EVALUATION_SEED

MAX_FRAMES = 3000


def drawable(env_id: str, kwargs: Mapping[str, Any], device: torch.device | str) -> Env:
    """One copy, in this process."""
    import_extra("PIL.Image", "pillow", "A video")
    kwargs = {name: value for name, value in kwargs.items() if name != "worker_processes"}
    if "render_mode" in argument_names(env_id) or env_id.startswith("gym:"):
        kwargs["render_mode"] = "rgb_array"
    return make(env_id, 1, device, **kwargs)


def write_video(
    file: IO[bytes],
    policy: Callable[[Tensor], Tensor],
    env_id: str,
    kwargs: Mapping[str, Any],
    episodes: int = 1,
    seed: int = EVALUATION_SEED,
    device: torch.device | str = "cpu",
) -> None:
    with closing(drawable(env_id, kwargs, device)) as env, evaluation_mode(policy):
        from PIL import Image

        pictures = (Image.fromarray(frame) for frame in frames(env, policy, episodes, seed))
        next(pictures).save(file, "GIF", save_all=True, append_images=pictures, duration=1000 / env.render_fps, loop=0)


@torch.no_grad()
def frames(env: Env, policy: Callable[[Tensor], Tensor], episodes: int, seed: int) -> Iterator[np.ndarray]:
    env.evaluating = True
    (obs, info), player = env.reset(seed=seed), Player(policy)
    for _ in range(MAX_FRAMES):
        yield env.render()
        obs, _, terminated, truncated, info = env.step(player(obs, info))
        if terminated or truncated:
            player.forget()
            if not (episodes := episodes - 1):
                return
    warn_once(f"A video stops at {MAX_FRAMES:,} frames.")
