"""Workers that step a batch of simple_spread environments with continuous actions, resets included."""

from typing import Any

from .script import select_device
from .timing import REPEAT_SECONDS, Trial, repeated, seconds_of, torch_wait

EPISODE_STEPS = 25


def ours(agents: int, num_envs: int, device: str, execution: str) -> Trial:
    """`gpu_envs`, which resets inside the step."""
    import torch

    import gpu_envs
    from gpu_buffers.run import accelerate

    select_device(device, execution)
    env = gpu_envs.make("simple_spread", num_envs=num_envs, device=device, N=agents, continuous_actions=True)
    env.reset(seed=1)
    action = torch.rand(num_envs, agents, 5, device=device)
    step = accelerate(lambda: env.step(action), "graph" if execution == "auto" else execution, torch.device(device))
    return repeated(step, torch_wait(device), multiple=EPISODE_STEPS)


def vmas(agents: int, num_envs: int) -> Trial:
    """VMAS, with its cheapest reset: all environments at once, at the end of each episode."""
    import torch
    from vmas import make_env

    torch.set_grad_enabled(False)
    env = make_env("simple_spread", num_envs=num_envs, continuous_actions=True, seed=1, n_agents=agents)
    actions = list(torch.rand(agents, num_envs, 2) * 2 - 1)
    # A whole episode takes most of a minute at 48 agents, so a repeat may time only its first steps.
    steps = min(EPISODE_STEPS, max(1, round(3 * REPEAT_SECONDS / seconds_of(lambda: env.step(actions)))))
    return Trial(lambda: seconds_of(env.reset) / EPISODE_STEPS + seconds_of(lambda: env.step(actions), steps))


def jaxmarl(agents: int, num_envs: int) -> Trial:
    """JaxMARL's self-resetting step under `jit` and `vmap`."""
    import jax
    from jaxmarl import make

    env = make("MPE_simple_spread_v3", num_agents=agents, num_landmarks=agents, action_type="Continuous")
    key, reset_key, action_key = jax.random.split(jax.random.key(1), 3)
    actions = dict(zip(env.agents, jax.random.uniform(action_key, (agents, num_envs, 5)), strict=True))
    _, state = jax.jit(jax.vmap(env.reset))(jax.random.split(reset_key, num_envs))

    def advance(carried: dict[str, Any], actions: dict[str, Any]) -> dict[str, Any]:
        keys = jax.random.split(carried["key"], num_envs + 1)
        obs, state, reward, done, _ = jax.vmap(env.step)(keys[1:], carried["state"], actions)
        # XLA drops whatever is not returned, so the observations and rewards are.
        return {"key": keys[0], "state": state, "obs": obs, "reward": reward, "done": done}

    compiled = jax.jit(advance)
    latest = {"key": key, "state": state}

    def step() -> None:
        latest.update(compiled({"key": latest["key"], "state": latest["state"]}, actions))

    return repeated(step, lambda: jax.block_until_ready(latest), multiple=EPISODE_STEPS)
