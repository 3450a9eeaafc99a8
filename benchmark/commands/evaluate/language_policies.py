"""`gatherrl eval` for the runs of a language model."""

import hashlib
from collections.abc import Mapping
from json import dumps, loads
from pathlib import Path
from typing import Any

import gpu_envs
from gpu_algos.parts.stored import stored_policy
from gpu_buffers.run import RunError
from gpu_buffers.run.messages.redaction import redacted
from gpu_buffers.run.store import folder
from gpu_envs.errors import closing
from gpu_envs.registry import for_evaluation

from ..hub import local_run
from .recorded_steps import Question, read_questions, score_questions


def is_language_run(config: Mapping[str, Any]) -> bool:
    return config["spaces"].get("actions") == "text"


def language_policy(run: str, trust: bool, checkpoint: str) -> Any:
    """`base` is the pretrained model with no adapter, under the run's own prompts and flags."""
    kept = "last" if checkpoint == "base" else checkpoint
    policy, _ = stored_policy(local_run(run, trust, kept, simulator=False), kept)
    for weights in policy.parameters() if checkpoint == "base" else ():
        weights.detach().zero_()
    return policy


def describe_task(env_id: str, kwargs: Mapping[str, Any], episodes: int) -> dict[str, Any]:
    with closing(gpu_envs.make_text(env_id, **for_evaluation(env_id, kwargs))) as env:
        digest = env.source_file and hashlib.sha256(Path(env.source_file).read_bytes()).hexdigest()
    record = {"env_id": env_id, "env_kwargs": env.kwargs, "simulator_sha256": digest, "episodes": episodes}
    return redacted(loads(dumps(record, default=str)))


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
