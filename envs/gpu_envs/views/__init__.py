"""One of our environments as a plain Gymnasium or PettingZoo environment, for other libraries to use."""

from typing import Any

from ..errors import import_extra
from .gymnasium import AsGymnasium
from .unbatched import UnbatchedEnv


def to_gymnasium(env_id: str, render_mode: str | None = None, **kwargs: Any) -> AsGymnasium:
    """A single-agent batched environment as a `gymnasium.Env`."""
    return AsGymnasium(UnbatchedEnv(env_id, render_mode, kwargs))


def to_pettingzoo(env_id: str, render_mode: str | None = None, **kwargs: Any) -> Any:
    """A multi-agent batched environment as a `pettingzoo.ParallelEnv`."""
    view = import_extra("gpu_envs.views.pettingzoo", "pettingzoo", "to_pettingzoo")
    return view.AsPettingZoo(UnbatchedEnv(env_id, render_mode, kwargs))
