"""`gatherrl check-env`: does this environment keep the interface, and match its original?"""

import copy
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import gpu_envs
from gpu_buffers.run import RunError
from gpu_buffers.run.startup.parsing import parse_env_kwargs
from gpu_envs.checking.checks import CHECKS, COPIES, opened, random_actions
from gpu_envs.checking.comparison import compare
from gpu_envs.errors import TextActions
from gpu_envs.memory import most_bytes, require_memory

from ..capture import CaptureError, call_on_meta, identical, replayed
from .images import describe_images
from .reading import describe_reading
from .web import check_text_env, check_web_tasks


def check_env(
    env_id: str,
    /,
    env_kwargs: tuple[str, ...] = (),
    against: str | None = None,
    against_kwargs: tuple[str, ...] | None = None,
    steps: int = 300,
    tolerance: float = 1e-4,
    keep: Path | None = None,
) -> None:
    """Test an environment's shapes, bounds, seeding, aliasing, resets, final observations, goals and capture safety.

    Args:
        env_id: as for a script's --env-id, such as my_sim.py:MySim
        env_kwargs: its arguments, such as N=6
        against: the Gymnasium or PettingZoo simulator that it is a port of, to step beside it
        against_kwargs: the original's arguments, if they are not those of --env-kwargs
        steps: random steps in each test
        tolerance: the absolute and relative difference that --against allows
        keep: for web:FOLDER, a file to write the tasks that pass to
    """
    if steps < 1 or not tolerance >= 0:
        raise RunError("--steps must be 1 or more, and --tolerance 0 or more.")
    kwargs = parse_env_kwargs(env_kwargs)
    if (keep or against) and bool(keep) != env_id.startswith("web:"):
        raise RunError("--keep is for web:FOLDER, and --against for any other environment.")
    if env_id.startswith("web:"):
        return check_web_tasks(env_id, kwargs, keep)
    make: Callable[..., gpu_envs.Env] = partial(gpu_envs.make, env_id, **kwargs)
    try:
        (one := make(1)).close()  # a wrong id, argument or size is the caller's fault, not a finding
    except TextActions:
        if against:
            raise RunError(f"--against compares tensors, and the actions of {env_id} are text.") from None
        return check_text_env(env_id, kwargs)
    require_room(one, steps)
    for sentence in describe_images(one):
        print(f"images: {sentence}")

    tests: dict[str, Callable[[], str]] = {name: partial(test, make, steps) for name, test in CHECKS.items()}
    tests["capture"] = partial(check_capture, make)
    if against:
        their_kwargs = kwargs if against_kwargs is None else parse_env_kwargs(against_kwargs)
        make_original: Callable[..., gpu_envs.Env] = partial(gpu_envs.make, against, **their_kwargs)
        make_original(1).close()
        tests[f"against {against}"] = partial(compare, make, make_original, steps, tolerance)

    for name, test in tests.items():
        try:
            print(f"{name}: {test()}.", flush=True)
        except (gpu_envs.EnvError, CaptureError) as fault:
            # Each test relies on those before it, so later findings would be echoes of this one.
            raise SystemExit(f"{name}: FAULT. {fault}") from None
    for sentence in describe_reading(make, steps):
        print(sentence)
    print(f"Found no fault in {env_id}.")


def require_room(one: gpu_envs.Env, steps: int) -> None:
    """Some tests keep the observations of every step, among tensors that take a few hundred bytes each."""
    require_memory(COPIES, one.least_bytes_each)
    kept = steps * (4 * COPIES * math.prod(one.single_observation_space.shape or ()) + 3000)
    if kept > most_bytes(torch.device("cpu")):
        raise RunError(f"The tests would keep at least {kept / 1e9:,.1f} GB of steps, which do not fit. Lower --steps.")


def check_capture(make: Callable[..., gpu_envs.Env]) -> str:
    with opened(make) as env:
        if not env.capturable:
            return "does not apply: scripts call it from Python, and replay only the work around it"
        action = next(random_actions(env, 0))

        def step() -> Any:
            return env.step(action)

        def outputs(wrap: Callable[[Callable[[], Any]], Callable[[], Any]]) -> list[Any]:
            env.reset(seed=1, options={"stagger": True})
            wrapped = wrap(step)
            return [copy.deepcopy(wrapped()) for _ in range(30)]

        eager = outputs(lambda step: step)
        if not identical(eager, outputs(replayed)):
            raise CaptureError(
                "A replayed step gives other results than an eager one. Something changes in Python between steps, "
                "such as a counter or a random number: keep it in the state, as a tensor."
            )
        elsewhere, elsewhere_action = make(COPIES, "meta"), action.to("meta")
        call_on_meta(elsewhere.reset, "reset()")
        call_on_meta(lambda: elsewhere.step(elsewhere_action), "step()")
    return "no host reads or CPU tensors, and replay gives exactly the eager results"
