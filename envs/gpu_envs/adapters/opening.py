"""The adapter for whatever a factory has made."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import gymnasium

from ..errors import EnvError, TextActions, close_all
from ..interface.reading import USUAL, Reading
from ..memory import build_copies
from .factory import Factory, Made
from .gymnasium import GymnasiumCopy
from .host.copies import OLD_INTERFACE, Copies
from .host.env import Simulators
from .host.wrapper_stack import refuse_normalisers
from .isolation.context import Context
from .isolation.independence import another
from .old_gym import refuse_lists, spaces_from_gym
from .pettingzoo import PettingZooCopy
from .scenario import ScenarioEnv
from .tuple_team import TupleTeam, is_team
from .turns import TurnCopy
from .vector import open_vector


def open_simulators(
    factory: Factory, kwargs: Mapping[str, Any], count: int, first: Made, group: Context, reading: Reading = USUAL
) -> Simulators:
    """`first` is what the factory gave when it was asked for `count`, inside `group`, whose generators they keep."""
    if isinstance(first.simulator, Simulators):
        reading.refuse_names(factory.env_id)
        return first.simulator
    made = [first]

    def make(size: int | None = None) -> Any:
        sizes = {"num_envs": size} if size else {}
        made.append(another(factory.env_id, partial(factory.make, kwargs, device="cpu", **sizes)))
        return made[-1].simulator

    def open_copy(index: int, like: Any = None) -> Any:
        simulator = make() if index else first.simulator
        with made[-1].context:
            return adapt(simulator, reading, like)

    with group:
        try:
            with first.context:
                refuse_normalisers(first.simulator)
            if isinstance(first.simulator, gymnasium.vector.VectorEnv):
                if "num_envs" not in factory.parameters:
                    raise EnvError(
                        f"{factory.env_id} makes a vector environment, so it must take the argument num_envs."
                    )
                simulators = open_vector(first.simulator, count, make, reading)
            else:
                with first.context:
                    adapt = adapter_for(first.simulator, factory.env_id)
                model = open_copy(0)
                copies = build_copies(lambda index: open_copy(index, model) if index else model, count)
                simulators = Copies(copies, reading, [each.context for each in made])
        except EnvError:
            for simulator, context in made:
                with context:
                    close_all([simulator] if hasattr(simulator, "close") else [])
            raise
    group.settings |= first.context.settings
    simulators.context = group
    if isinstance(simulators, Copies) and simulators.judge:
        simulators.judge.context = group
    return simulators


def adapter_for(simulator: Any, env_id: str) -> Any:
    if isinstance(simulator, gymnasium.Env):
        if isinstance(getattr(simulator, "action_space", None), gymnasium.spaces.Text):
            raise TextActions(f"The actions of {env_id} are Text: train it with grpo_lm_gpu.")
        refuse_lists(simulator)
        return team_copy if is_team(simulator) else GymnasiumCopy
    bases = {base.__name__: base.__module__ for base in type(simulator).__mro__}  # they may not be installed
    if "ParallelEnv" in bases or isinstance(simulator, ScenarioEnv):
        return PettingZooCopy
    if "AECEnv" in bases:
        return TurnCopy
    hint = ""
    if bases.get("Env") == "gym.core":
        spaces_from_gym(simulator)  # what FromGym would refuse is refused now
        hint = f" It is a gym.Env. {OLD_INTERFACE}"
    raise EnvError(
        f"{env_id} made a {type(simulator).__name__}, which derives from none of gpu_envs.BatchedEnv, "
        f"gymnasium.Env, gymnasium.vector.VectorEnv, pettingzoo.ParallelEnv and pettingzoo.AECEnv.{hint}"
    )


def team_copy(env: Any, reading: Reading = USUAL, like: PettingZooCopy | None = None) -> PettingZooCopy:
    return PettingZooCopy(TupleTeam(env), reading, like)
