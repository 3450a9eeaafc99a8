"""`gatherrl eval`: score a run's policy, in its own environment or another."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gpu_envs
from gpu_buffers.run import RunError, folder
from gpu_buffers.run.errors import notify
from gpu_buffers.run.flags import parse_pairs
from gpu_buffers.run.migration import SAME_FOR_CRITICS, masks_as_stored, stored_env_kwargs
from gpu_envs.errors import closing
from gpu_envs.evaluation import EVALUATION_SEED
from gpu_envs.player import extra_inputs
from gpu_envs.registry import argument_names

from .hub import local_run
from .intervals import mean_with_interval
from .trained import load_program
from .video import write_video


def evaluate(
    run: str,
    /,
    env_id: str | None = None,
    env_kwargs: tuple[str, ...] = (),
    episodes: int | None = None,
    seed: int | None = None,
    video: Path | None = None,
    video_episodes: int = 3,
    trust: bool = False,
    checkpoint: str = "last",
) -> None:
    """Play a run's deterministic policy on the CPU, and print its mean return with a 95% interval.

    Args:
        run: a run folder, or hf://user/repo; opening one can run its code
        env_id: another environment with the same spaces, such as the gym: or pettingzoo: original
        env_kwargs: arguments for the environment, on top of those that training set
        episodes: by default, the run's --eval-episodes
        seed: of the episodes; by default, that of the run's own evaluations, or a fresh one for the best policy
        video: a .gif file to draw episodes in
        video_episodes: episodes in the video
        trust: allow a run from the Hub, and whatever code it brings
        checkpoint: last, best, or the step of a policy that --keep-checkpoints kept
    """
    path = local_run(run, trust, checkpoint=False)
    config = folder.read_config(path)
    folder.require_one_policy(path, config)
    episodes = config["args"]["eval_episodes"] if episodes is None else episodes
    if seed is None:  # the best was chosen on the run's own episodes, which therefore flatter it
        seed = EVALUATION_SEED + (checkpoint == "best")
    if episodes < 1 or video_episodes < 1 or not 0 <= seed < 2**32:
        raise RunError("--episodes and --video-episodes must be 1 or more, and --seed from 0 to 4294967295.")
    env_id = env_id or config["args"]["env_id"]
    kwargs = {**carried_kwargs(config, env_id), **parse_pairs(env_kwargs)}
    require_fit(config, env_id, kwargs)
    policy = load_program(path, lambda: local_run(run, trust, checkpoint), checkpoint).module()
    kwargs = masks_as_stored(config, "action_mask" in extra_inputs(policy)) | kwargs
    if video:
        write_video(video, policy, env_id, kwargs, video_episodes, seed)

    scores = gpu_envs.evaluate(policy, env_id, episodes, "cpu", kwargs, seed)
    returns = scores.returns.reshape(episodes, -1)
    print(f"{env_id}, {episodes:,} episodes of {scores.lengths.double().mean():.1f} steps on average")
    print(f"return: {mean_with_interval(returns.mean(1).tolist())}")
    if scores.cut_episodes:
        cut = f"{scores.cut_episodes:,} of them had not ended and were cut, so these are not whole episodes' figures"
        print(f"{cut}. Set max_episode_steps to the time limit that you mean.")
    for name, values in scores.defined_scores().items():
        if len(values):
            share = f", in the {len(values):,} episodes ({len(values) / episodes:.0%}) that have it"
            print(f"{name}: {mean_with_interval(values.tolist())}{share * (len(values) < episodes)}")
        else:
            print(f"{name}: no episode has it")
    teams = scores.teams or ()
    for team in dict.fromkeys(teams) if len(set(teams)) > 1 else ():
        members = [name == team for name in teams]
        print(f"return of {team}: {mean_with_interval(returns[:, members].mean(1).tolist())}")


def carried_kwargs(config: Mapping[str, Any], env_id: str) -> dict[str, Any]:
    """Training's arguments. Another environment gets those that were set, where it has their names."""
    trained_on, used = config["args"]["env_id"], config["env_kwargs"]
    defaults = gpu_envs.default_kwargs(trained_on)
    if env_id == trained_on:
        return stored_env_kwargs(config)
    chosen = {n: v for n, v in used.items() if n in config["args"]["env_kwargs"] or v != defaults.get(n, v)}
    chosen.pop("worker_processes", None)
    known = argument_names(env_id)
    if left_out := [f"{name}={value}" for name, value in chosen.items() if name not in known]:
        notify(f"{env_id} has no argument for training's {' '.join(left_out)}. Set its own with --env-kwargs.")
    layout = {} if config.get("privileged") else SAME_FOR_CRITICS
    return {name: value for name, value in chosen.items() if name in known} | layout


def require_fit(config: Mapping[str, Any], env_id: str, kwargs: Mapping[str, Any]) -> None:
    """Refuse an environment whose spaces are not those of training."""
    with closing(gpu_envs.make(env_id, **kwargs)) as env:
        if env_id == config["args"]["env_id"] and env.source_file:
            digest = hashlib.sha256(Path(env.source_file).read_bytes()).hexdigest()
            if digest != config["simulator_sha256"]:
                notify(f"{env.source_file} has changed since training.")
        outline = env.outline()
    for name, here in outline.items():
        if (trained := config["spaces"][name]) != here:
            raise RunError(f"The policy was trained for {name} of {trained}, and {env_id} has {here}.")
