"""Tests of an environment against the interface. Each names the fault that it finds, and its fix."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ..adapters.host.env import HostEnv
from ..adapters.isolation.context import Context
from ..adapters.on_device.env import OnDeviceEnv
from ..errors import EnvError
from ..interface import BatchedEnv, Env
from ..interface.spaces.action_layout import random_action
from ..interface.tensor_reader import in_words
from ..randomness import seed_globals
from ..wrappers.chunks import Chunks

COPIES = 7  # unlikely to equal the size of another axis
Make = Callable[[int], Env]
Outputs = dict[str, Tensor]


class Fault(EnvError):
    """An environment breaks the interface."""


def random_actions(env: Env, seed: int, latest: Outputs | None = None) -> Iterator[Tensor]:
    """From a generator of their own, so that drawing them disturbs no simulator. They obey any mask in `latest`."""
    random = np.random.default_rng(seed)
    while True:
        masks: Any = (
            latest["action_mask"].cpu().numpy() if latest and "action_mask" in latest else [None] * env.num_envs
        )
        yield torch.tensor(
            np.array([random_action(env.single_action_space, x, random) for x in masks]), device=env.device
        )


def play(env: Env, steps: int, seed: int = 1, disturb_last: bool = False) -> Iterator[Outputs]:
    """The outputs of a reset and of each step after it. `disturb_last` changes one environment's actions and ends."""
    obs, info = env.reset(seed=seed, options={"stagger": True})
    latest = dict(info)
    actions, others = random_actions(env, 0, latest), random_actions(env, 1, latest)
    yield {"obs": obs, **info}
    for step in range(steps):
        action = next(actions)
        if disturb_last:
            action[-1] = next(others)[-1]
            if step % 10 == 3:
                env._end_next_step(env.num_envs - 1)
        if not isinstance(env, BatchedEnv):
            reseed(env, 1000 * seed + step)  # what the last simulator draws must not move the others' next draws
        sent = action.clone()
        obs, reward, terminated, truncated, info = env.step(action)
        latest |= info
        if not same(action, sent):
            raise Fault("step() changed the action that it was given, which scripts store: work on a copy.")
        yield {"obs": obs, "reward": reward, "terminated": terminated, "truncated": truncated, **info}


def reseed(env: Env, seed: int) -> None:
    """The global generators, wherever an adapter keeps them for its simulators."""
    seed_globals(seed)
    if isinstance(env, OnDeviceEnv):
        env._seed_stream(seed)
    elif isinstance(env, HostEnv) and isinstance(env.simulators.context, Context):
        env.simulators.context.seed(seed)
    for inner in [env.env] if isinstance(env, Chunks) else getattr(env, "envs", ()):
        reseed(inner, seed)


def same(a: Tensor, b: Tensor) -> bool:
    return bool(((a == b) | ((a != a) & (b != b))).all())


def record(outputs: Iterator[Outputs]) -> list[Outputs]:
    return [{name: value.clone() for name, value in each.items()} for each in outputs]


def first_difference(a: list[Outputs], b: list[Outputs], rows: slice = slice(None)) -> str | None:
    for step, (ours, theirs) in enumerate(zip(a, b, strict=True)):
        for name, value in ours.items():
            if not same(value[rows], theirs[name][rows]):
                return f"{name} at step {step}"
    return None


@contextlib.contextmanager
def opened(make: Make, count: int = COPIES) -> Iterator[Any]:
    with contextlib.closing(make(count)) as env:
        yield env


def check_shapes(make: Make, steps: int) -> str:
    for count in (COPIES, 1):  # a bare squeeze() drops the axis of a single environment
        with opened(make, count) as env:
            space, keys = env.single_observation_space, None
            if not isinstance(space, spaces.Box):
                raise Fault(f"The observation space must be a Box, a Dict or a Tuple, not {space}: wrap it in one.")
            wanted = torch.from_numpy(np.zeros((count, *space.shape), dtype=space.dtype))
            for step, outputs in enumerate(play(env, steps if count > 1 else 3)):
                for name in ("obs", "final_obs"):
                    if in_words(outputs.get(name)) != in_words(wanted):
                        raise Fault(
                            f"{name} is {in_words(outputs.get(name))}, where the observation space and {count} "
                            f"environments call for {in_words(wanted)}: correct observe() or the space."
                        )
                if step and outputs.keys() != (keys := keys or outputs.keys()):
                    raise Fault(f"info has other keys at step {step} than before: give every key in every step.")
    return "outputs have the declared shapes and dtypes"


def check_bounds(make: Make, steps: int) -> str:
    with opened(make) as env:
        low, high = env.single_observation_space.low, env.single_observation_space.high
        for step, outputs in enumerate(play(env, steps)):
            for name in [name for name in ("final_obs", "obs", "reward") if name in outputs]:
                values = outputs[name].cpu().numpy()
                if not np.isfinite(values).all():
                    raise Fault(f"{name} is not finite at step {step}: guard divisions, logarithms and square roots.")
                if name != "reward" and (outside := np.argwhere((values < low) | (values > high))).size:
                    entry = tuple(outside[0, 1:].tolist())
                    raise Fault(
                        f"{name}{list(entry)} is {values[tuple(outside[0])]:g} at step {step}, outside its bounds of "
                        f"{low[entry]:g} to {high[entry]:g}: widen the observation space, or clamp the state."
                    )
    return "values are finite and within the observation space"


def check_seeding(make: Make, steps: int) -> str:
    with opened(make) as env, opened(make) as twin:
        first, other_seed = record(play(env, steps)), record(play(env, steps, seed=2))
        if where := first_difference(first, record(play(twin, steps))):
            source = "torch's default generator" if isinstance(env, BatchedEnv) else "self.np_random, seeded in reset()"
            raise Fault(
                f"Two environments with one seed differ in {where}: draw random numbers from {source}, "
                "and share nothing that changes between instances."
            )
        if where := first_difference(first, record(play(env, steps))):
            place = "the state" if isinstance(env, BatchedEnv) else "attributes that reset() sets"
            raise Fault(f"After a second reset with the same seed, {where} differs: keep what changes in {place}.")
        starts = [run[0]["obs"] for run in (first, other_seed)]
        if not same(*starts) and all(same(obs[:1], obs) for obs in starts):
            raise Fault(
                "Every environment starts from the same random draw: draw a value for each, as in rand(num_envs)."
            )
        if isinstance(env, BatchedEnv):
            require_separate_noise(env)
    return "a seed repeats exactly, and environments draw their own random numbers"


def require_separate_noise(env: BatchedEnv) -> None:
    action = next(random_actions(env, 0))[:1].repeat_interleave(env.num_envs, 0)
    results = []
    for seed in range(8):
        torch.manual_seed(seed)
        alike = {name: value[:1].repeat_interleave(env.num_envs, 0) for name, value in env.state.items()}
        state, reward, _ = env.transition(alike, env._as_declared(action.clone()))
        results.append({"the reward": reward, **{f"state[{name!r}]": value for name, value in state.items()}})
    for name, value in results[0].items():
        random = any(not same(value, each[name]) for each in results)
        if random and all(torch.allclose(each[name][:1].double(), each[name].double(), 1e-6) for each in results):
            raise Fault(f"One random draw for {name} serves all environments: draw one for each, as with randn_like.")


def check_aliasing(make: Make, steps: int) -> str:
    with opened(make) as env:
        kept = [(outputs, record(iter([outputs]))[0]) for outputs in play(env, min(steps, 20))]
        if where := first_difference([live for live, _ in kept], [copied for _, copied in kept]):
            raise Fault(f"A later step overwrote {where}: return new tensors, not ones that are kept on self.")
        if isinstance(env, BatchedEnv):
            state = {name: value.clone() for name, value in env.state.items()}
            env.observe(state)
            if where := first_difference([state], [env.state]):
                raise Fault(
                    f"observe() changed the state's {where.split(' at ')[0]}: use no in-place operations there."
                )
    return "nothing that was returned or passed in is overwritten"


def check_isolation(make: Make, steps: int) -> str:
    with opened(make) as env:
        calm, disturbed = record(play(env, steps)), record(play(env, steps, disturb_last=True))
    if where := first_difference(calm, disturbed, rows=slice(-1)):
        raise Fault(
            f"Other actions and resets in one environment changed the others' {where}: sum and average along the other "
            "axes only, never along the environments, and share nothing that changes between instances."
        )
    return "one environment's actions and resets leave the others alone"


def check_final_observations(make: Make, steps: int) -> str:
    with opened(make) as env:
        history = record(play(env, steps, disturb_last=True))[1:]
    ends = [outputs["terminated"] | outputs["truncated"] for outputs in history]
    restarted = []
    for step, (outputs, ended) in enumerate(zip(history, ends, strict=True), start=1):
        going_on = ~ended & outputs["alive"].all(1) if "alive" in outputs else ~ended
        if not same(outputs["final_obs"][going_on], outputs["obs"][going_on]):
            raise Fault(
                f"final_obs differs from obs at step {step}, within an episode. If observe() adds noise, draw that in "
                "transition() and initial_state(), and keep it in the state."
            )
        restarted += [not same(outputs["final_obs"][row], outputs["obs"][row]) for row in ended.nonzero()[:, 0]]
    if not restarted:
        return f"not checked, as no episode ended in {steps} steps: raise --steps, or set max_episode_steps"
    if not any(restarted) and any(not same(outputs["obs"], history[0]["obs"]) for outputs in history):
        raise Fault("final_obs is always the next episode's first observation: keep the one from before the reset.")
    return f"{len(restarted)} episodes ended with their observation from before the reset"


def check_goals(make: Make, steps: int) -> str:
    with opened(make) as env:
        if not (goals := env.goals):
            return "it declares none, so --her does not apply"
        history = record(play(env, steps))[1:]
        real = {name: torch.cat([outputs[name] for outputs in history]) for name in history[0]}
        given = [real["final_obs"][:, place].float() for place in (goals.achieved, goals.desired)]
        given += [real["goal_info"]] if "goal_info" in real else []
        if goals.review:
            arrivals = goals.review(real["reward"], real["terminated"], *given)
        else:
            reward, arrivals = goals.judge(*given)
            if (wrong := ~torch.isclose(reward.float(), real["reward"].float(), 1e-3, 1e-4)).any():
                raise Fault(
                    f"The goals' judge disagrees with the step's reward: it gives {reward[wrong][0]:g} for a step "
                    f"that paid {real['reward'][wrong][0]:g}. Make transition() use it."
                )
    ends = f"{int(arrivals.sum())} arrivals ended their episodes, as relabelled ones will"
    return f"hindsight pays what real steps do, and {ends if arrivals.any() else 'no arrival ended an episode'}"


CHECKS = {
    "shapes": check_shapes,
    "bounds": check_bounds,
    "aliasing": check_aliasing,
    "seeding": check_seeding,
    "isolation": check_isolation,
    "final observations": check_final_observations,
    "goals": check_goals,
}
