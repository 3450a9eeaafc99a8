"""From an id and arguments to a text environment."""

from pathlib import Path
from typing import Any

from ..adapters.factory import CHUNK_OPTIONS
from ..adapters.web.text import WebText
from ..adapters.web.worlds import is_web, open_world
from ..data.prompts import Settings
from ..errors import EnvError, close_all, require_count
from ..memory import build_copies
from ..registry import factory_of, is_prompt_file
from .dataset import Dataset
from .env import TextEnv
from .gymnasium import GymnasiumText, require_text


def make_text(env_id: str, num_envs: int = 1, **kwargs: Any) -> TextEnv:
    """Copies of `FILE.jsonl`, `tool_choice`, `web:FOLDER`, `miniwob:TASK`, or a Gymnasium environment with Text spaces.

    Any takes `system_prompt`. A Gymnasium one takes `concurrency`, the number of copies that step at once in threads.
    """
    require_count("num_envs", num_envs)
    factory = factory_of(env_id)
    ours = {
        name: kwargs[name] for name in ("system_prompt", "concurrency") if name in kwargs.keys() - factory.parameters
    }
    if not is_prompt_file(env_id) and (
        named := sorted(kwargs.keys() & {"reward", "tools"} - factory.parameters.keys())
    ):
        raise EnvError(f"--{named[0]} goes with a .jsonl file of prompts as --env-id, and not with {env_id}.")
    own, options = factory.split({name: value for name, value in kwargs.items() if name not in ours})
    require_count("concurrency", concurrency := ours.get("concurrency", 0), minimum=0)
    if not isinstance(system_prompt := ours.get("system_prompt", ""), str):
        raise EnvError(f"system_prompt must be a text, not {system_prompt!r}: give it as --system-prompt.")
    if refused := sorted(options.keys() - {"max_episode_steps"}):
        cause = "a reply is one step" if refused[0] in CHUNK_OPTIONS else "it is for environments of tensors"
        raise EnvError(f"A text environment takes no {refused[0]}, as {cause}.")
    if (limit := options.get("max_episode_steps")) is not None:
        require_count("max_episode_steps", limit)
    if is_prompt_file(env_id):
        defaults = factory.defaults()
        env: TextEnv = Dataset(Path(str(factory.source_file)), num_envs, Settings(**own), limit)
    elif is_web(env_id):
        if concurrency:
            raise EnvError(f"{env_id} takes no concurrency, as its pages always step at once.")
        defaults = factory.defaults() | {"actions": "all"} if "actions" in factory.parameters else factory.defaults()
        if own.get("actions", "all") != "all":
            raise EnvError(f"As text, {env_id} has actions=all, not {own['actions']!r}.")
        env = WebText(open_world(env_id, num_envs, defaults | own))
    else:
        defaults, first = factory.defaults(), None if factory.is_batched else factory(own, num_envs=1, device="cpu")
        try:
            require_text(first, env_id)
        except EnvError:
            close_all([first] if hasattr(first, "close") else [])
            raise
        copies = build_copies(lambda index: factory(own, device="cpu") if index else first, num_envs)
        env = GymnasiumText(copies, limit, concurrency)
    env.system_prompt = system_prompt
    env.kwargs, env.source_file = defaults | kwargs, env.source_file or factory.source_file
    return env
