"""Workers for DQN on CartPole and for TD3 and SAC on Pendulum: the time to a score, and the time of an update."""

import itertools
import sys
import time
from typing import Any

from .script import run_script, time_script, timing_flags
from .timing import Trial, repeated, seconds_of

TASKS = {"dqn": ("CartPole-v1", 475), "td3": ("Pendulum-v1", -165), "sac": ("Pendulum-v1", -165)}
EPISODES, EVALUATION_SEED = 100, 2**31 - 1
OUR_STEPS_BETWEEN_SCORES, THEIR_STEPS_BETWEEN_SCORES = 2000, 512
BATCH_SIZE, HIDDEN_SIZE, UPDATES = 256, 256, 256
# From RL Baselines3 Zoo 2.9.2: the steps, and the settings that are not Stable-Baselines3's defaults.
ZOO: dict[str, tuple[int, dict[str, Any]]] = {
    "dqn": (
        50_000,
        {
            "learning_rate": 2.3e-3,
            "batch_size": 64,
            "buffer_size": 100_000,
            "learning_starts": 1000,
            "target_update_interval": 10,
            "train_freq": 256,
            "gradient_steps": 128,
            "exploration_fraction": 0.16,
            "exploration_final_eps": 0.04,
            "net_arch": [256, 256],
        },
    ),
    "td3": (20_000, {"gamma": 0.98, "buffer_size": 200_000, "learning_starts": 10_000, "net_arch": [400, 300]}),
    "sac": (20_000, {"learning_rate": 1e-3, "net_arch": [256, 256]}),
}


def ours_to_score(algorithm: str, repeats: int, device: str) -> Trial:
    """With the settings that are tuned for the task, as theirs are. Each repeat is another seed."""
    seconds, startups = [], []
    for seed in range(1, repeats + 1):
        flags = f"--seed {seed} --device {device} --eval-interval {OUR_STEPS_BETWEEN_SCORES} --eval-episodes {EPISODES}"
        rows, result = run_script(f"{algorithm}_gpu", ["--preset=short", *flags.split()])
        reached = [row for row in rows if row.get("eval/episodic_return", -1e9) >= TASKS[algorithm][1]]
        if not reached:
            raise RuntimeError(f"seed {seed} never reached {TASKS[algorithm][1]}")
        seconds.append(reached[0]["step"] / reached[0]["charts/SPS"])
        startups.append(result["startup_seconds"])
    return Trial(iter(seconds).__next__, max(startups))


def our_update(algorithm: str, device: str, execution: str) -> Trial:
    flags = (
        "--preset short "
        f"--batch-size {BATCH_SIZE} --hidden-size {HIDDEN_SIZE} --num-envs {UPDATES} --steps-per-update 1 "
        f"--learning-starts 0 --learning-rate 3e-4 --no-norm-obs {timing_flags(UPDATES, device, execution)}"
    ) + " --no-double --no-dueling --n-step 1" * (algorithm == "dqn")
    return time_script(f"{algorithm}_gpu", flags.split(), 1, device, execution)


def their_model(algorithm: str, seed: int, net_arch: list[int], **settings: Any) -> Any:
    import gymnasium
    import numpy as np
    import stable_baselines3
    from stable_baselines3.common.noise import NormalActionNoise

    if algorithm == "td3":
        settings["action_noise"] = NormalActionNoise(np.zeros(1), np.full(1, 0.1))
    env = gymnasium.make(TASKS[algorithm][0], disable_env_checker=True)
    networks = {"net_arch": net_arch, "optimizer_kwargs": {"fused": True}}
    kind = getattr(stable_baselines3, algorithm.upper())
    return kind("MlpPolicy", env, policy_kwargs=networks, seed=seed, device="cpu", **settings)


def first_states(env_id: str) -> Any:
    """Those of our scripts' evaluations on a CPU. Pendulum's return depends much on where it starts."""
    import torch

    reach = torch.tensor([0.05] * 4 if env_id == "CartPole-v1" else [torch.pi, 1.0])
    uniform = torch.rand(EPISODES, len(reach), generator=torch.Generator().manual_seed(EVALUATION_SEED))
    return (reach * (2 * uniform - 1)).double().numpy()


def their_score(model: Any, env_id: str) -> float:
    import gymnasium
    import numpy as np

    envs: list[Any] = [gymnasium.make(env_id, disable_env_checker=True) for _ in range(EPISODES)]
    playing, total = [], 0.0
    for env, state in zip(envs, first_states(env_id), strict=True):
        env.reset(seed=0)
        env.unwrapped.state = state
        playing.append((env, np.float32(state) if env_id == "CartPole-v1" else env.unwrapped._get_obs()))
    while playing:
        actions = model.predict(np.stack([obs for _, obs in playing]), deterministic=True)[0]
        steps = [(env, *env.step(action)[:4]) for (env, _), action in zip(playing, actions, strict=True)]
        total += sum(reward for _, _, reward, _, _ in steps)
        playing = [(env, obs) for env, obs, _, terminated, truncated in steps if not (terminated or truncated)]
    return total / EPISODES


def theirs_to_score(algorithm: str, repeats: int) -> Trial:
    """A seed that never gets there counts as if it had at its last step."""
    (steps, settings), (env_id, target), seeds = ZOO[algorithm], TASKS[algorithm], itertools.count(1)
    their_model(algorithm, 0, **settings).learn(10)

    def repeat() -> float:
        model, aside, score = their_model(algorithm, next(seeds), **settings), 0.0, -1e9

        def go_on(*_: Any) -> bool:
            nonlocal aside, score
            # One step after each multiple, and so right after DQN's burst of updates.
            if model.num_timesteps % THEIR_STEPS_BETWEEN_SCORES == 1 and model.num_timesteps > model.learning_starts:
                began = time.perf_counter()
                score = their_score(model, env_id)
                aside += time.perf_counter() - began
            return score < target

        seconds = seconds_of(lambda: model.learn(steps, callback=go_on)) - aside
        print(f"Seed {model.seed}: {score:.1f} after {model.num_timesteps} steps", file=sys.stderr)
        return seconds

    return Trial(repeat)


def their_update(algorithm: str) -> Trial:
    model = their_model(algorithm, 1, [HIDDEN_SIZE] * 2, learning_rate=3e-4, learning_starts=1000)
    model.learn(1000)
    trial = repeated(lambda: model.train(gradient_steps=16, batch_size=BATCH_SIZE))
    return Trial(lambda: trial.repeat() / 16)
