"""What the adapters add to a simulator's own step, and the quadrotor's speed."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
import tyro

import gpu_envs
from gpu_algos.ppo_gpu import Args
from gpu_buffers.run import Run

from ..speed.workers.timing import repeated

COPIES = 256
Work = Callable[[], object]


def through_adapter(env: gpu_envs.Env) -> Work:
    """As a script steps it: recorded, around the call of the simulator."""
    env.reset(seed=0)
    space = env.single_action_space
    action = torch.zeros(env.num_envs, *(space.shape or ()), dtype=torch.int64 if hasattr(space, "n") else None)
    return Run(Args(device="cpu", preset="short"), __file__).accelerate(
        lambda: env.step(action)[1], capturable=env.capturable
    )


def in_a_loop(step: Callable[[Any], Any], carry: Any) -> Work:
    import jax

    compiled = jax.jit(step)

    def work() -> None:
        nonlocal carry
        carry = jax.block_until_ready(compiled(carry))

    return work


def own_gymnax(name: str, copies: int) -> Work:
    import gymnax
    import jax

    env, params = gymnax.make(name)
    keys = jax.random.split(jax.random.PRNGKey(0), copies)

    def step(carry: Any) -> Any:
        following, key = jax.random.split(carry[0])
        obs, state, *outcome = env.step(key, carry[1], 0, params)
        return following, state, obs, outcome

    return in_a_loop(jax.vmap(step), jax.vmap(step)((keys, jax.vmap(lambda key: env.reset(key, params)[1])(keys))))


def own_gymnasium(env: Any) -> Work:
    env.reset(seed=0)
    simulators = [copy.env for copy in env.simulators.copies]

    def work() -> None:
        for simulator in simulators:
            if any(simulator.step(0)[2:4]):
                simulator.reset()

    return work


def own_playground(name: str, copies: int) -> Work:
    import jax
    from mujoco_playground import registry, wrapper

    env = wrapper.wrap_for_brax_training(registry.load(name, config_overrides={"impl": "jax"}))
    first = jax.jit(env.reset)(jax.random.split(jax.random.PRNGKey(0), copies))
    return in_a_loop(lambda state: env.step(state, jax.numpy.zeros((copies, env.action_size))), first)


def main(
    env_ids: tuple[str, ...] = (
        "gym:MountainCar-v0",
        "gymnax:Breakout-MinAtar",
        "playground:CartpoleBalance",
        "mjlab:Mjlab-Cartpole-Balance",
    ),
    /,
    copies: int = COPIES,
) -> None:
    """Print the medians of seven repeats, taken in turn. It needs the simulators' extras."""
    quadrotor = repeated(through_adapter(gpu_envs.make("quadrotor", 1024)))
    print(f"quadrotor: {1024 / statistics.median(quadrotor.repeat() for _ in range(7)):,.0f} steps a second")
    for env_id in env_ids:
        kind, _, name = env_id.partition(":")
        # mjlab's own step does not reset here, so no episode may end.
        endless: dict[str, Any] = {"episode_length_s": 1e4} if kind == "mjlab" else {}
        env: Any = gpu_envs.make(env_id, copies, **endless)
        if kind == "gym":
            own: Work = own_gymnasium(gpu_envs.make(env_id, copies))
        elif kind == "mjlab":
            own = functools.partial(env.simulator.step, torch.zeros(copies, *env.single_action_space.shape))
        else:
            own = (own_gymnax if kind == "gymnax" else own_playground)(name, copies)
        trials = repeated(through_adapter(env)), repeated(own)
        pairs = [[trial.repeat() for trial in trials] for _ in range(7)]
        ours, theirs = (statistics.median(seconds) for seconds in zip(*pairs, strict=True))
        print(
            f"{env_id}: {1e6 * theirs:,.0f} µs its own, {1e6 * ours:,.0f} µs adapted, {ours / theirs - 1:+.0%}", end=""
        )
        print(f", {1e6 * (ours - theirs) / copies:.2f} µs a copy")


if __name__ == "__main__":
    tyro.cli(main)
