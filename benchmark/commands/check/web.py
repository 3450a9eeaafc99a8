"""`gatherrl check-env` for a folder of web tasks, and for an environment of text."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gpu_envs
from gpu_buffers.run import RunError
from gpu_buffers.run.store import folder
from gpu_envs.adapters.web.worlds import open_world
from gpu_envs.checking.web_tasks import judge_tasks
from gpu_envs.errors import closing
from gpu_envs.json_lines import read_json_lines
from gpu_envs.registry import factory_of


def check_web_tasks(env_id: str, kwargs: Mapping[str, Any], keep: Path | None) -> None:
    """Fails if it drops any, unless the rest are written to `keep`."""
    if keep and keep.exists():
        raise RunError(f"{keep} exists, and was left as it is: name another file for --keep.")
    factory = factory_of(env_id)
    with closing(open_world(env_id, 1, factory.defaults() | {"split": "all"} | factory.split(kwargs)[0])) as world:
        judged = list(judge_tasks(world))
    for task, fault in judged:
        if fault:
            print(f"{world.file}, line {task.line}: dropped, as {fault}.")
    kept = {task.line for task, fault in judged if not fault}
    print(f"{len(kept):,} of {len(judged):,} tasks give 0 at the start, 1 after their solution, and 0 after a reset.")
    if kept and all(task.split == "train" for task, fault in judged if not fault):
        print('None of them has "split": "test", so evaluations will play the training split.')
    if keep and kept and world.file:
        entries = read_json_lines(world.file, (), (), lambda line, entry: entry if line in kept else None)
        with folder.replacing(keep) as file:
            file.write("".join(json.dumps(entry) + "\n" for entry in entries if entry).encode())
        print(f"Wrote them to {keep}. Train on those with --env-kwargs tasks={keep}")
    elif len(kept) < len(judged):
        raise SystemExit("FAULT. Mend those tasks" + ", or write the others to a file with --keep FILE." * bool(kept))


def check_text_env(env_id: str, kwargs: Mapping[str, Any]) -> None:
    """A group needs copies that start alike from one seed, and answer alike."""
    with closing(gpu_envs.make_text(env_id, 4, **kwargs)) as env:
        episodes = env.reset([1, 1, 2, 3])
        while playing := env.playing:
            env.step([next(iter(episode[-1].admissible), "?") for episode in playing])
        if env.reset([1])[0][0].state != episodes[0][0].state:
            raise SystemExit("FAULT. One seed gave another task after an episode had been played.")
    alike = "alike" if [x.state for x in episodes[0]] == [x.state for x in episodes[1]] else "differently"
    print(f"text: one seed gives one task, and two copies of it answered the same actions {alike}.")
    print(f"Its first observation, with {len(episodes[0][0].admissible)} admissible actions:\n{episodes[0][0].text}")
    print(f"Found no fault in {env_id}.")
