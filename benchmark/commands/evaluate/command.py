"""`gatherrl eval`: score policies and controllers, in their own environment or in others."""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial
from json import dumps
from pathlib import Path
from typing import Any

import torch
import tyro

import gpu_envs
from gpu_buffers.run import RunError
from gpu_buffers.run.messages.errors import notify
from gpu_buffers.run.messages.numbers import digits
from gpu_buffers.run.messages.redaction import redacted
from gpu_buffers.run.startup.parsing import parse_env_kwargs, parse_pairs, parse_value
from gpu_buffers.run.store import folder
from gpu_buffers.run.store.settings import with_secrets
from gpu_buffers.run.store.upgrade import implied_kwargs, layout_as_stored, masks_as_stored, stored_env_kwargs
from gpu_envs.controllers import is_controller
from gpu_envs.data.datasets import require_new, write_minari
from gpu_envs.errors import closing
from gpu_envs.evaluation import EVALUATION_SEED, without_training_defaults
from gpu_envs.evaluation.video import write_video
from gpu_envs.opponents.seats import all_seats
from gpu_envs.player import extra_inputs
from gpu_envs.registry import BUILT_IN, argument_names, is_prompt_file

from ..hub import is_remote
from ..report.runs import find_runs
from ..trained import is_language_run, language_policy
from .language_policies import could_be_model, kwargs_of_run, named_model, score_recorded, score_tasks, takes_text
from .matches import matches, sides_for
from .printing import print_scores
from .recorded_steps import describe_scores
from .repeats import Repeats
from .stored_scores import describe, store
from .tasks import Policies, Task, copies_in_workers, player_for

MOST_TASKS = 10_000


def evaluate(
    run: str,
    /,
    env_id: str | None = None,
    env_kwargs: tuple[str, ...] = (),
    episodes: int | None = None,
    seed: int = EVALUATION_SEED,
    video: Path | None = None,
    video_episodes: int = 3,
    trust: bool = False,
    grid: tuple[str, ...] = (),
    checkpoint: str = "last",
    json: bool = False,
    more: tyro.conf.Positional[tuple[str, ...]] = (),
    against: str | None = None,
    team: str | None = None,
    recorded: Path | None = None,
    sample: bool = False,
    dataset: Path | None = None,
    reward: tuple[str, ...] = (),
    tools: tuple[str, ...] = (),
    system_prompt: str = "",
    max_new_tokens: int | None = None,
) -> None:
    """Play policies on the CPU, as exported. Print each mean return with a 95% interval, and store it for reports.

    Args:
        run: a run, a folder of them, hf://user/repo, my_file.py:act, random, or a language model's name or folder
        env_id: another environment with the same spaces, such as the gym: or pettingzoo: original
        env_kwargs: arguments for the environment, on top of those that training set
        grid: arguments with values to try in every combination, as in g=8,10,12
        episodes: by default, the run's --eval-episodes
        seed: of the episodes; by default, that of the run's own evaluations, or a fresh one for the best policy
        checkpoint: last, best, best-TEAM, a step that --keep-checkpoints kept, or base for a bare language model
        json: print the results as JSON
        video: a .gif file to draw episodes in
        video_episodes: episodes in the video
        trust: run the code of someone else's run, now and from now on
        more: further runs and controllers
        against: a run, RUN@best, a controller or random, for the other sides; these scores are not stored
        team: the side to play against it; by default, each in turn
        recorded: a .jsonl file of steps as multiple choice, to score a language policy on; these are not stored
        sample: draw each action from the policy's distribution, and not the likeliest
        dataset: a new folder, to keep the episodes in as a Minari dataset
        reward: for a file of prompts, as in grpo_lm_gpu; by default the run's
        tools: the same
        system_prompt: for a language model; by default the run's
        max_new_tokens: a language model's longest reply; by default the run's
    """
    # The best was chosen on the run's own episodes, which therefore flatter it.
    # Nor may a policy learn from the episodes that will score it.
    runs, seed = (run, *more), seed + (checkpoint.startswith("best") + 2 * bool(dataset)) * (seed == EVALUATION_SEED)
    if (episodes is not None and episodes < 1) or video_episodes < 1 or not 0 <= seed < 2**32:
        raise RunError("--episodes and --video-episodes must be 1 or more, and --seed from 0 to 4294967295.")
    if max_new_tokens is not None and max_new_tokens < 1:
        raise RunError("--max-new-tokens must be 1 or more.")
    of_text = {name: x for name, x in {"reward": reward, "tools": tools, "system_prompt": system_prompt}.items() if x}
    points = grid_points(parse_env_kwargs(env_kwargs) | of_text, parse_pairs(grid))
    models = [name for name in runs if (env_id or recorded) and could_be_model(name)]
    models = models if models and (recorded or takes_text(str(env_id), points[0])) else []
    controllers = [name for name in runs if name not in models and (is_controller(name) or is_scripted(name, env_id))]
    folders = [name for name in runs if name not in controllers + models]
    trained = list(dict.fromkeys(run for name in folders for run in runs_under(name)))
    if not (trained or models or (controllers and env_id)):
        raise RunError("Name a run, or a controller and its --env-id.")
    several = (len(trained) + len(models) + len(controllers)) * len(points) > 1
    if video and (several or (against and not team)):
        raise RunError("--video draws one policy in one environment" + ", as one --team" * bool(against) + ".")
    if video and video.suffix.lower() != ".gif":
        raise RunError(f"--video must name a .gif file, not {video}.")
    if dataset and (several or against or recorded):
        raise RunError("--dataset keeps the episodes of one policy in one environment.")
    if dataset:
        require_new(dataset)
    records: list[dict[str, Any]] = []
    if recorded:
        if any((controllers, env_id, env_kwargs, grid, episodes, video, against, sample, of_text, max_new_tokens)):
            raise RunError("--recorded plays no episodes, so it takes runs, --checkpoint, --trust and --json alone.")
        records = score_recorded(trained, models, recorded, trust, checkpoint)
        titled = (f"{each['run']}\n" * several + describe_scores(each) for each in records)
        return print(dumps(records, indent=2) if json else "\n\n".join(titled))

    def score(policy: Any, task: Task, about: dict[str, Any], place: Path | None, config: Any = None) -> None:
        own, flags = (config or {}).get("seats", ()), (config or {}).get("args", {})
        opponent = against
        if not opponent and (own or task.game.turn_players):  # which alone have no score
            opponent = (flags.get("env_id") == task.env_id and flags.get("eval_opponent")) or task.game.usual_opponent
        if not opponent:
            if team:
                raise RunError("--team names the side to play --against an opponent: add that flag.")
            return play(policy, task, about, place)
        if dataset:
            raise RunError("A Minari dataset has one agent, so a game's episodes cannot be kept.")
        sides = sides_for(task, own, team, about.get("run", ""))
        for side, seats, match in list(matches(policy, sides, opponent, task, seed, trust))[: 1 if video else None]:
            play(
                match, task, about | {"team": side, "against": opponent}, own=[x in seats for x in all_seats(task.game)]
            )

    def play(
        policy: Any, task: Task, about: dict[str, Any], place: Path | None = None, own: Sequence[bool] = ()
    ) -> None:
        if video:
            with folder.replacing(video) as file:
                write_video(file, policy, task.env_id, task.kwargs, video_episodes, seed)
            print(f"Wrote {video}")
        if sample:
            torch.manual_seed(seed)
        if dataset and task.agents:
            raise RunError("A Minari dataset has one agent, so a team's episodes cannot be kept.")
        recording = Repeats(keeps_steps=bool(dataset))
        scores = task.play(policy, seed, recording)
        about = about | ({"one_episode": True} if recording.are_one_episode else {})
        note(scores, task.record, task.kwargs, about, place, own)
        if dataset:
            made = {"algorithm_name": about.get("run") or about["controller"], "description": redacted(task.env_id)}
            write_minari(dataset, recording.episodes, task.spaces, **made)
            notify(f"Wrote {len(recording.episodes):,} episodes to {dataset}")

    def note(
        scores: Any,
        task: dict[str, Any],
        kwargs: Any,
        about: dict[str, Any],
        place: Path | None,
        own: Sequence[bool] = (),
    ) -> None:
        if count := int((~scores.returns.isfinite()).reshape(len(scores.lengths), -1).any(1).sum()):
            raise RunError(
                f"{count:,} of {len(scores.lengths):,} episodes of {task['env_id']} have a return that is not finite, "
                "so there is no score. `gatherrl check-env` looks for a fault in the simulator."
            )
        records.append({"format": folder.FORMAT, **about, **task, "seed": seed, "scores": scores.summary()})
        if place:
            store(place, records[-1], scores.transcripts)
        if not json:
            title = " ".join(
                [about.get("run") or about["controller"], *(f"{n}={kwargs[n]}" for n in parse_pairs(grid))]
            )
            title += f" as {about['team']}, against {about['against']}" if own else ""
            print(f"\n{title}\n" if several or own else "", end="")
            print_scores(scores, task["env_id"], "one_episode" in about, own)

    def converse(load: Any, where: str, own: dict[str, Any], count: int | None, about: Any, place: Path | None) -> None:
        label = "checkpoint" if "run" in about else "controller"
        if controllers or video or against or sample or dataset:
            refused = "takes no controller, --video, --against, --sample or --dataset"
            raise RunError(f"{about.get('run') or about[label]} is a language policy, which {refused}.")
        about |= {label: f"{about[label]}, {max_new_tokens} tokens"} if max_new_tokens else {}
        for scored in score_tasks(load, where, [own | point for point in points], count, seed, max_new_tokens):
            note(*scored, about, place)

    tasks: dict[str, Task] = {}
    for run in trained:
        uses_its_code = not env_id or is_prompt_file(env_id)  # another file of prompts keeps the run's rewards
        policies = Policies(run, trust, checkpoint, simulator=uses_its_code, sample=sample)
        config, path = policies.config, policies.path
        where, count = env_id or config["args"]["env_id"], episodes or config["args"]["eval_episodes"]
        result = folder.read_json(path / folder.RESULT, ("env_steps",)) if (path / folder.RESULT).exists() else {}
        about = {"run": run, "run_id": config["run_id"], "env_steps": result.get("env_steps"), "checkpoint": checkpoint}
        about |= {"checkpoint": f"{checkpoint}, sampled"} if sample else {}
        if is_language_run(config):
            load, kept_in = partial(language_policy, run, trust, checkpoint), None if is_remote(run) else path
            converse(load, where, kwargs_of_run(config, where), count, about, kept_in)
            continue
        if of_text or max_new_tokens:
            raise RunError(f"{run} is no language model, so it takes no --reward, --tools or the like.")
        own = [Task(where, with_secrets(carried_kwargs(config, where) | point), count) for point in points]
        fitting = [policies.fitting(task) for task in own]
        for task, policy in zip(own, fitting, strict=True):
            task.worker_copies = copies_in_workers(config, task)
            task.kwargs = masks_as_stored(config, "action_mask" in extra_inputs(policy)) | task.kwargs
            tasks.setdefault(repr(task.record), task)
            exact = {} if (found := policies.exploitability(task)) is None else {"exploitability": found}
            score(policy, task, about | exact, None if is_remote(run) else path, config)
            if exact and not json:
                print(f"\nexploitability: {digits(exact['exploitability'])}, which is exact")

    place = Path(next((name for name in folders if not is_remote(name)), "runs"))
    for name in models:
        described = {"controller": name, "controller_sha256": None}
        converse(partial(named_model, name, trust), str(env_id), {}, episodes, described, place)
    for task in list(tasks.values()) or [Task(str(env_id), point, episodes or 100) for point in points if controllers]:
        for name in controllers:
            score(player_for(name, task, seed, trust)[0], task, describe(name), place)
    if json:
        print(dumps(records, indent=2))


def is_scripted(name: str, env_id: str | None) -> bool:
    """Whether it names a policy that comes with the environment."""
    if not env_id or not name.isidentifier() or Path(name).exists():
        return False
    with closing(gpu_envs.make(env_id)) as env:
        return name in env.scripted_policies()


def grid_points(fixed: dict[str, Any], grid: Mapping[str, Any]) -> list[dict[str, Any]]:
    if twice := fixed.keys() & grid.keys():
        raise RunError(f"--env-kwargs and --grid both set {min(twice)}: keep one.")
    axes = [
        list(map(parse_value, x.split(","))) if isinstance(x, str) else x if isinstance(x, list | tuple) else [x]
        for x in grid.values()
    ]
    if not 0 < (count := math.prod(map(len, axes))) <= MOST_TASKS:
        raise RunError(f"--grid has {count:,} combinations, and takes from 1 to {MOST_TASKS:,}.")
    return [fixed | dict(zip(grid, values, strict=True)) for values in itertools.product(*axes)]


def runs_under(name: str) -> list[str]:
    """A run as it is. Of a folder of them, those that a report uses."""
    if is_remote(name) or not Path(name).is_dir() or (Path(name) / folder.CONFIG).exists():
        return [name]
    found = find_runs([Path(name)])
    for run in found.left_out:
        notify(f"Left out {run.place}: {run.state}.")
    if not found.records:
        raise RunError(f"{name} is no run folder, and has no finished run under it.")
    return [run.place for run in found.records]


def carried_kwargs(config: Mapping[str, Any], env_id: str) -> dict[str, Any]:
    """Training's arguments. Another environment gets those that were set, where it has their names."""
    trained_on, used = config["args"]["env_id"], config["env_kwargs"]
    defaults = gpu_envs.default_kwargs(trained_on)
    if env_id == trained_on:
        implied = {name: x for name, x in implied_kwargs(config).items() if name in argument_names(env_id)}
        return without_training_defaults(env_id, stored_env_kwargs(config) | implied)
    chosen = {n: v for n, v in used.items() if n in config["args"]["env_kwargs"] or v != defaults.get(n, v)}
    chosen.pop("worker_processes", None)
    known = argument_names(env_id)
    if trained_on in BUILT_IN and env_id not in BUILT_IN:  # only ours draw their physics from ranges
        known -= {name for name, value in chosen.items() if isinstance(value, list)}
    if left_out := [f"{name}={value}" for name, value in chosen.items() if name not in known]:
        notify(f"{env_id} has no argument for training's {' '.join(left_out)}. Set its own with --env-kwargs.")
    layout = layout_as_stored(config)
    return without_training_defaults(env_id, {name: x for name, x in chosen.items() if name in known}) | layout
