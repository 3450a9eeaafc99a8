"""From an id and arguments to a text environment."""

from typing import Any

from ..adapters.factory import CHUNK_OPTIONS
from ..adapters.web.text import WebText
from ..adapters.web.worlds import is_web, open_world
from ..errors import EnvError, close_all, require_count
from ..memory import build_copies
from ..registry import factory_of
from .env import TextEnv
from .gymnasium import GymnasiumText, require_text


def make_text(env_id: str, num_envs: int = 1, **kwargs: Any) -> TextEnv:
    """Copies of `tool_choice`, `web:FOLDER`, `miniwob:TASK`, or a Gymnasium environment with Text spaces."""
    require_count("num_envs", num_envs)
    factory = factory_of(env_id)
    own, options = factory.split(kwargs)
    if refused := sorted(options.keys() - {"max_episode_steps"}):
        cause = "a reply is one step" if refused[0] in CHUNK_OPTIONS else "it is for environments of tensors"
        raise EnvError(f"A text environment takes no {refused[0]}, as {cause}.")
    if (limit := options.get("max_episode_steps")) is not None:
        require_count("max_episode_steps", limit)
    if is_web(env_id):
        defaults = factory.defaults() | {"actions": "all"} if "actions" in factory.parameters else factory.defaults()
        if own.get("actions", "all") != "all":
            raise EnvError(f"As text, {env_id} has actions=all, not {own['actions']!r}.")
        env: TextEnv = WebText(open_world(env_id, num_envs, defaults | own))
    else:
        defaults, first = factory.defaults(), None if factory.is_batched else factory(own, num_envs=1, device="cpu")
        try:
            require_text(first, env_id)
        except EnvError:
            close_all([first] if hasattr(first, "close") else [])
            raise
        env = GymnasiumText(build_copies(lambda index: factory(own, device="cpu") if index else first, num_envs), limit)
    env.kwargs, env.source_file = defaults | kwargs, env.source_file or factory.source_file
    return env
