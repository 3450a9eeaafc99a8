"""The ids `web:` and `miniwob:`, and their arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...errors import EnvError, closing
from ..factory import Factory, factory_from
from ..host.env import Simulators
from .page_features import require_rows
from .rows import ActionRows, ClickRows, most_actions
from .tasks import TASKS, find_folder, miniwob_page, read_tasks, tasks_file
from .worlds import open_world


class WebFactory(Factory):
    def for_evaluation(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Where no task is held out, a score is recorded as one of the training split."""
        chosen = super().for_evaluation(kwargs)
        if chosen.get("split") == "test" and kwargs.get("split") != "test":
            folder = find_folder(self.env_id.partition(":")[2])
            if all(task.split == "train" for task in read_tasks(folder, tasks_file(folder, kwargs.get("tasks")))):
                return chosen | {"split": "train"}
        return chosen


def miniwob_factory(env_id: str, task: str) -> Factory:
    miniwob_page(task)  # refuses a task that is not there

    def build(
        num_envs: int,
        max_elements: int = 24,
        max_episode_steps: int = 10,
        actions: str = "click",
        observation: str | None = None,
    ) -> Simulators:
        if actions not in ("click", "all") or (actions == "click" and observation not in (None, "rows")):
            raise EnvError(f"actions is click or all, and an observation other than rows needs all: not {actions!r}.")
        settings = {"max_elements": max_elements, "max_episode_steps": max_episode_steps, "observation": observation}
        return (ClickRows if actions == "click" else ActionRows)(open_world(env_id, num_envs, settings))

    return factory_from(env_id, build)


def web_factory(env_id: str, name: str) -> Factory:
    def build(
        num_envs: int,
        tasks: str | None = None,
        split: str | None = None,
        observation: str | None = None,
        max_elements: int = 48,
        max_episode_steps: int = 10,
        width: int = 480,
        height: int = 360,
        settle_ms: float = 10,
        all_forms: bool = False,
        origins: str | Sequence[str] | None = None,
        copies: str | Sequence[str | int] | None = None,
        timeout: float = 30,
    ) -> Simulators:
        settings: dict[str, Any] = {"tasks": tasks, "split": split, "observation": observation, "settle_ms": settle_ms}
        settings |= {"max_elements": max_elements, "max_episode_steps": max_episode_steps}
        settings |= {"width": width, "height": height, "all_forms": all_forms}
        settings |= {"origins": origins, "copies": copies, "timeout": timeout}
        simulators = ActionRows(open_world(env_id, num_envs, settings))
        try:
            if split != "test":  # now, and not when an episode or the last evaluation comes to a crowded page
                with closing(open_world(env_id, 1, settings | {"split": "all"})) as world:
                    require_rows(most_actions(world), max_elements, "actions")
        except BaseException:
            simulators.close()
            raise
        return simulators

    file = find_folder(name) / TASKS
    factory = factory_from(env_id, build, str(file) if file.exists() else None)
    return WebFactory(**vars(replace(factory, evaluation_kwargs={"split": "test"})))
