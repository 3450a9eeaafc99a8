"""Moves a second of self-play training: selfplay_gpu beside PPO on Pgx, as one JAX program. Needs pgx and optax.

Both have selfplay_gpu's default networks, rollouts and minibatches. The peer has no magnet and no normaliser, and so
less to do. Run it on one core: OMP_NUM_THREADS=1 taskset -c 0 python -m gpu_benchmark.studies.beside_pgx
"""

import contextlib
import itertools
import tempfile
import time
from typing import Any

from gpu_algos import selfplay_gpu

GAMES = {
    "tic_tac_toe": ("tic_tac_toe", 64),
    "leduc_poker": ("leduc_holdem", 128),
    "connect_four": ("connect_four", 256),
}
"""Pgx's name for each, and selfplay_gpu's default width."""
NUM_ENVS, NUM_STEPS, MINIBATCHES, ROLLOUTS = 256, 32, 8, 250


def ours(game: str, width: int) -> float:
    sizes: Any = {"num_envs": NUM_ENVS, "num_steps": NUM_STEPS, "total_timesteps": NUM_ENVS * NUM_STEPS * ROLLOUTS}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        args = selfplay_gpu.Args(
            env_id=game, device="cpu", run_dir=folder, eval_interval=0, progress=False, hidden_size=width, **sizes
        )
        return selfplay_gpu.main(args)["steps_per_second"]


def theirs(game: str, width: int) -> float:
    import jax
    import jax.numpy as jnp
    import optax
    import pgx
    from pgx.experimental import auto_reset

    env, keys = pgx.make(game), iter(jax.random.split(jax.random.key(0), 16))
    state = jax.vmap(env.init)(jax.random.split(next(keys), NUM_ENVS))
    step, size = jax.vmap(auto_reset(env.step, env.init)), state.observation[0].size

    def layers(outputs: int) -> list[Any]:
        shapes = itertools.pairwise([size, width, width, outputs])
        return [(jax.random.normal(next(keys), (i, o)) * i**-0.5, jnp.zeros(o)) for i, o in shapes]

    def apply(network: list[Any], x: Any) -> Any:
        for weight, bias in network[:-1]:
            x = jax.nn.relu(x @ weight + bias)
        return x @ network[-1][0] + network[-1][1]

    def log_probs(weights: Any, obs: Any, mask: Any) -> Any:
        return jax.nn.log_softmax(jnp.where(mask, apply(weights[0], obs), -1e9))

    def loss(weights: Any, obs: Any, mask: Any, action: Any, old: Any, advantage: Any, target: Any) -> Any:
        every = log_probs(weights, obs, mask)
        ratio = jnp.exp(jnp.take_along_axis(every, action[:, None], 1)[:, 0] - old)
        gain = jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage).mean()
        error = jnp.square(apply(weights[1], obs)[:, 0] - target).mean()
        return 0.25 * error - gain + 0.1 * (jnp.exp(every) * every).sum(1).mean()

    def flat(state: Any) -> Any:
        return state.observation.reshape(NUM_ENVS, -1).astype(jnp.float32)

    def iteration(carry: Any, key: Any) -> Any:
        (weights, moments, state), (playing, shuffling) = carry, jax.random.split(key)

        def move(state: Any, key: Any) -> Any:
            obs, mask, mover, (drawing, dealing) = (
                flat(state),
                state.legal_action_mask,
                state.current_player,
                jax.random.split(key),
            )
            action = jax.random.categorical(drawing, every := log_probs(weights, obs, mask))
            state, rows = step(state, action, jax.random.split(dealing, NUM_ENVS)), jnp.arange(NUM_ENVS)
            sign = jnp.where(state.terminated, 0.0, jnp.where(state.current_player == mover, 1.0, -1.0))
            return state, (obs, mask, action, every[rows, action], state.rewards[rows, mover], sign)

        def back(ahead: Any, row: Any) -> Any:
            reward, sign, value = row
            return 0.1 * value + 0.9 * (target := reward + sign * ahead), target

        def update(carry: Any, index: Any) -> Any:
            changes, moments = optimizer.update(jax.grad(loss)(carry[0], *(x[index] for x in batch)), carry[1])
            return (optax.apply_updates(carry[0], changes), moments), None

        state, (*seen, reward, sign) = jax.lax.scan(move, state, jax.random.split(playing, NUM_STEPS))
        value, last = apply(weights[1], seen[0])[..., 0], apply(weights[1], flat(state))[:, 0]
        target = jax.lax.scan(back, last, (reward, sign, value), reverse=True)[1]
        batch = [x.reshape(-1, *x.shape[2:]) for x in (*seen, jax.nn.standardize(target - value, (0, 1)), target)]
        order = jax.random.permutation(shuffling, NUM_ENVS * NUM_STEPS).reshape(MINIBATCHES, -1)
        return (*jax.lax.scan(update, (weights, moments), order)[0], state), None

    weights = layers(env.num_actions), layers(1)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(3e-3, eps=1e-5))
    given = (weights, optimizer.init(weights), state), jax.random.split(next(keys), ROLLOUTS)
    train = jax.jit(lambda *given: jax.lax.scan(iteration, *given)).lower(*given).compile()
    began = time.perf_counter()
    jax.block_until_ready(train(*given))
    return NUM_ENVS * NUM_STEPS * ROLLOUTS / (time.perf_counter() - began)


if __name__ == "__main__":
    for name, (there, width) in GAMES.items():
        own, peer = ours(name, width), theirs(there, width)
        print(f"{name}: {own:,.0f} against {peer:,.0f} moves a second, {own / peer:.2f} times", flush=True)
