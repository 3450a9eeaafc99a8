"""Workers that train PPO on CartPole. A repeat is `rollouts` rollouts, each with its updates."""

from typing import Any

from .script import time_script, timing_flags
from .timing import Trial, seconds_of

UNIT_STEPS = 10_000
EPOCHS, MINIBATCHES, LEARNING_RATE = 4, 4, 2.5e-4


def script_flags(num_envs: int, num_steps: int, num_minibatches: int = MINIBATCHES) -> str:
    """The work that the peers do."""
    return (
        "--preset short "
        f"--num-envs {num_envs} --num-steps {num_steps} --num-minibatches {num_minibatches} --update-epochs {EPOCHS} "
        f"--hidden-size 64 --learning-rate {LEARNING_RATE} --ent-coef 0.01 --clip-vloss --no-norm-obs --no-norm-reward"
    )


def ours(
    num_envs: int,
    num_steps: int,
    rollouts: int,
    device: str,
    execution: str,
    num_minibatches: int = MINIBATCHES,
    with_memory: bool = False,
    members: int | None = None,
) -> Trial:
    # An eager run is many times slower, so its repeats are shorter.
    interval = num_envs * num_steps * (max(1, rollouts // 8) if execution == "eager" else rollouts)
    flags = f"{script_flags(num_envs, num_steps, num_minibatches)} {timing_flags(interval, device, execution)}"
    if members:
        flags += f" --num-seeds {members}"
        return time_script("ppo_population_gpu", flags.split(), UNIT_STEPS / members, device, execution)
    return time_script("ppo_gpu", flags.split(), UNIT_STEPS, device, execution, with_memory)


def rejax_ppo(num_envs: int, num_steps: int) -> Any:
    from rejax import PPO

    return PPO.create(
        env="CartPole-v1",
        num_envs=num_envs,
        num_steps=num_steps,
        num_epochs=EPOCHS,
        num_minibatches=MINIBATCHES,
        learning_rate=LEARNING_RATE,
        max_grad_norm=0.5,
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
    )


def rejax(num_envs: int, num_steps: int, rollouts: int) -> Trial:
    import jax

    algorithm = rejax_ppo(num_envs, num_steps)
    advance = jax.jit(lambda state: jax.lax.fori_loop(0, rollouts, lambda _, s: algorithm.train_iteration(s), state))
    latest: list[Any] = [algorithm.init_state(jax.random.PRNGKey(1))]

    def train() -> None:
        latest[0] = jax.block_until_ready(advance(latest[0]))

    seconds_of(train, calls=2)  # the second call compiles again if the first changed a dtype
    return Trial(lambda: seconds_of(train) * UNIT_STEPS / (num_envs * num_steps * rollouts))


def stable_baselines3_ppo(num_envs: int, num_steps: int, seed: int = 1) -> Any:
    import gymnasium
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv

    return PPO(
        "MlpPolicy",  # separate 64×64 tanh networks
        DummyVecEnv([lambda: gymnasium.make("CartPole-v1", disable_env_checker=True)] * num_envs),
        learning_rate=LEARNING_RATE,
        n_steps=num_steps,
        batch_size=num_envs * num_steps // MINIBATCHES,
        n_epochs=EPOCHS,
        ent_coef=0.01,
        clip_range_vf=0.2,
        policy_kwargs={"optimizer_kwargs": {"eps": 1e-5, "fused": True}},
        seed=seed,
        device="cpu",
    )


def stable_baselines3(num_envs: int, num_steps: int, rollouts: int) -> Trial:
    model, batch_size = stable_baselines3_ppo(num_envs, num_steps), num_envs * num_steps
    model.learn(batch_size)
    steps = batch_size * max(1, rollouts // 4)  # so that its repeats last about as long as the others'
    return Trial(lambda: seconds_of(lambda: model.learn(steps, reset_num_timesteps=False)) * UNIT_STEPS / steps)
