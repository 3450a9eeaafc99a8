"""`gatherrl eval` for language models: those of runs, and any other by its name."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gpu_envs
from gpu_buffers.run import RunError
from gpu_buffers.run.messages.errors import notify
from gpu_buffers.run.store import folder
from gpu_buffers.run.store.settings import with_secrets
from gpu_envs.adapters.web.worlds import is_web
from gpu_envs.controllers import is_controller
from gpu_envs.errors import TextActions, closing
from gpu_envs.evaluation import without_training_defaults
from gpu_envs.registry import for_evaluation, is_prompt_file
from gpu_envs.text.dataset import Dataset

from ..hub import is_remote, local_run
from ..trained import is_language_run, language_policy
from .recorded_steps import Question, read_questions, score_questions
from .stored_scores import task_record

Scored = tuple[gpu_envs.Evaluation, dict[str, Any], dict[str, Any]]
"""The scores, the task's record, and its arguments."""


def could_be_model(name: str) -> bool:
    """Whether it is a model's folder, or nothing on this disk."""
    if is_remote(name) or is_controller(name):
        return False
    config = Path(name).expanduser() / folder.CONFIG
    return "model_type" in folder.read_json(config, ()) if config.is_file() else not config.parent.exists()


def takes_text(env_id: str, kwargs: Mapping[str, Any]) -> bool:
    if is_prompt_file(env_id) or is_web(env_id):
        return True
    try:
        gpu_envs.make(env_id, **{name: x for name, x in kwargs.items() if name != "system_prompt"}).close()
    except TextActions:
        return True
    return False


def named_model(name: str, trust: bool) -> Any:
    """As `grpo_lm_gpu` would start from it."""
    from gpu_algos.grpo_lm_gpu import Args, Policy

    return Policy(None, Args(model=name, trust_remote_code=trust))


def kwargs_of_run(config: Mapping[str, Any], env_id: str) -> dict[str, Any]:
    """Another file of prompts keeps the run's rewards and tools, and any environment its system prompt."""
    trained_on, used = config["args"]["env_id"], config["env_kwargs"]
    if env_id == trained_on:
        return without_training_defaults(env_id, used)
    if is_prompt_file(env_id) and is_prompt_file(trained_on):
        return {name: value for name, value in used.items() if name not in ("split", "held_out")}
    return {name: value for name, value in used.items() if name == "system_prompt"}


def score_tasks(
    load: Any, env_id: str, points: Sequence[Mapping[str, Any]], episodes: int | None, seed: int, tokens: int | None
) -> Iterator[Scored]:
    """`load()` gives the policy, once the tasks are known to be sound."""
    each, records = [for_evaluation(env_id, with_secrets(point)) for point in points], []
    for kwargs in each:
        with closing(gpu_envs.make_text(env_id, **kwargs)) as env:
            records.append(task_record(env_id, env.kwargs, env.source_file, 0))
        if isinstance(env, Dataset) and kwargs["split"] == "test":
            held = f"{len(env.rows):,} of the {env.rows_in_file:,} rows of {env_id} are held out"
            notify(f"{held}. To score the others too, add --env-kwargs split=all.")
    flags = (policy := load()).args
    flags.max_new_tokens = tokens or getattr(flags, "max_new_tokens", None) or env.reply_tokens
    for kwargs, record in zip(each, records, strict=True):
        chooses = getattr(flags, "score_actions", False)
        scores = gpu_envs.evaluate_text(policy, env_id, episodes, kwargs, seed, multiple_choice=chooses)
        yield scores, record | {"episodes": len(scores.lengths)}, kwargs


def score_recorded(
    runs: list[str], models: list[str], file: Path, trust: bool, checkpoint: str
) -> list[dict[str, Any]]:
    questions, records = read_questions(file), []
    for run in runs + models:
        about: dict[str, Any] = {"format": folder.FORMAT, "run": run}
        if run in runs:
            if not is_language_run(config := folder.read_config(local_run(run, trust, False, simulator=False))):
                raise RunError(f"--recorded asks questions in words, and {run} is no run of a language model.")
            about |= {"run_id": config["run_id"], "checkpoint": checkpoint}
        policy = language_policy(run, trust, checkpoint) if run in runs else named_model(run, trust)
        for question in questions:
            require_prompt(policy, question, file)
        records.append(about | score_questions(policy, questions, file))
    return records


def require_prompt(policy: Any, question: Question, file: Path) -> None:
    turn = question.as_turn()
    try:
        policy.require_room(policy.prompt([("user", turn.text, turn.images)]), 1)
    except RunError as error:
        raise RunError(f"{file}, line {question.line}: {error}") from None
