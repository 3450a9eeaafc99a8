"""`gatherrl eval` for the runs of a language model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gpu_envs
from gpu_buffers.run import RunError
from gpu_buffers.run.store import folder
from gpu_envs.errors import closing
from gpu_envs.registry import for_evaluation

from ..hub import local_run
from ..trained import is_language_run, language_policy
from .recorded_steps import Question, read_questions, score_questions
from .stored_scores import task_record


def describe_task(env_id: str, kwargs: Mapping[str, Any], episodes: int) -> dict[str, Any]:
    with closing(gpu_envs.make_text(env_id, **for_evaluation(env_id, kwargs))) as env:
        return task_record(env_id, env.kwargs, env.source_file, episodes)


def score_recorded(runs: list[str], file: Path, trust: bool, checkpoint: str) -> list[dict[str, Any]]:
    questions, records = read_questions(file), []
    for run in runs:
        if not is_language_run(config := folder.read_config(local_run(run, trust, False, simulator=False))):
            raise RunError(f"--recorded asks questions in words, and {run} is no run of a language model.")
        policy = language_policy(run, trust, checkpoint)
        for question in questions:
            require_prompt(policy, question, file)
        about = {"format": folder.FORMAT, "run": run, "run_id": config["run_id"], "checkpoint": checkpoint}
        records.append(about | score_questions(policy, questions, file))
    return records


def require_prompt(policy: Any, question: Question, file: Path) -> None:
    turn = question.as_turn()
    try:
        policy.require_room(policy.prompt([("user", turn.text, turn.images)]), 1)
    except RunError as error:
        raise RunError(f"{file}, line {question.line}: {error}") from None
