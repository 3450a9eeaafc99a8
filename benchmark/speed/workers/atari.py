"""Workers that train PPO on Pong, with the usual network and settings. A repeat is one rollout and its updates."""

from .script import time_script
from .timing import Trial, seconds_of

ENVS, STEPS, UNIT_STEPS = 8, 128, 1000


def ours(device: str) -> Trial:
    flags = (
        f"--preset atari --log-interval {ENVS * STEPS} "
        f"--eval-interval 0 --eval-episodes 1 --env-kwargs max_episode_steps=1000 num_threads=1 --device {device}"
    )
    return time_script("ppo_pixels_gpu", flags.split(), UNIT_STEPS, device, "auto")


def stable_baselines3() -> Trial:
    import ale_py
    import gymnasium
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    gymnasium.register_envs(ale_py)
    model = PPO(
        "CnnPolicy",
        VecFrameStack(make_atari_env("PongNoFrameskip-v4", ENVS, seed=1), 4),
        learning_rate=2.5e-4,
        n_steps=STEPS,
        batch_size=ENVS * STEPS // 4,
        n_epochs=4,
        clip_range=0.1,
        ent_coef=0.01,
        policy_kwargs={"optimizer_kwargs": {"eps": 1e-5, "fused": True}},
        device="cpu",
    )
    model.learn(steps := ENVS * STEPS)
    return Trial(lambda: seconds_of(lambda: model.learn(steps, reset_num_timesteps=False)) * UNIT_STEPS / steps)
