"""Steps a second of each form, with fixed random actions, as a script's closure steps it.

python -m gpu_benchmark.studies.ladder
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import tyro

import gpu_envs
from gpu_buffers.run import accelerate
from gpu_envs.checking.checks import random_actions

from . import simulators

HERE, CALLS = simulators.__name__, 16
FORMS = {
    "CartPole": {"unchanged": "gym:CartPole-v1", "NumPy": f"{HERE}:NumpyCartPoles", "torch": "CartPole-v1"},
    "Shop": {"torch": f"{HERE}:Shops"},
    "Spread": {"unchanged": "pettingzoo:mpe2.simple_spread_v4", "torch": "simple_spread"},
}


def calls_a_second(call: Callable[[], object], seconds: float) -> float:
    """The best of three stretches."""
    rates = []
    for _ in range(3):
        began, count = time.perf_counter(), 0
        while (spent := time.perf_counter() - began) < seconds / 3:
            call()
            count += 1
        rates.append(count / spent)
    return max(rates)


def batched(env_id: str, copies: int, kwargs: dict[str, Any], seconds: float) -> float:
    env = gpu_envs.make(env_id, copies, **kwargs)
    env.reset(seed=1, options={"stagger": True})
    action = next(random_actions(env, 0))

    def step() -> Any:
        return env.step(action)

    calls = CALLS if env.capturable else 1
    fast = accelerate(step, "graph", env.device, calls) if env.capturable else step
    for _ in range(3):
        fast()
    return copies * calls * calls_a_second(fast, seconds)


def plain(simulator: Any, seconds: float) -> float:
    """The same class with no library around it."""
    agents = (len(simulator.agents),) if simulator.agents else ()
    obs, action = np.zeros((*agents, *simulator.observation_space.shape), np.float32), simulator.action_space.sample()
    action = np.full(agents, action) if agents else action

    def episode() -> None:
        simulator.reset()
        for _ in range(20):
            simulator.step(action)
            simulator.observe(obs)

    return 20 * calls_a_second(episode, seconds)


def main(copies: tuple[int, ...] = (128, 4096), seconds: float = 1.5) -> None:
    print(f"{torch.get_num_threads()} threads")
    for name, forms in FORMS.items():
        kwargs = {"N": 24} if name == "Spread" else {}
        began = time.perf_counter()
        gpu_envs.make(f"{HERE}:{name}")
        print(f"{name}: {time.perf_counter() - began:.1f} s to compile")
        print(f"  plain Python: {plain(getattr(simulators, name)(), seconds):,.0f}")
        for form, env_id in (forms | {"compiled": f"{HERE}:{name}"}).items():
            rates = [batched(env_id, count, kwargs, seconds) for count in ((8,) if form == "unchanged" else copies)]
            print(f"  {form}: {', '.join(f'{rate:,.0f}' for rate in rates)}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
