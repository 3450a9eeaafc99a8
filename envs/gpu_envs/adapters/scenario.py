"""A particle `Scenario`, of mpe2 or of openai/multiagent-particle-envs (2017), with PettingZoo's parallel interface."""

import sys
from collections.abc import Mapping
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import spaces

from ..errors import EnvError, import_extra, require_bool, require_count, require_number
from .factory import Factory, parameters_of

ACCELERATION, OLD_PACKAGE = 5.0, "multiagent"


def is_scenario(found: Any) -> bool:
    return isinstance(found, type) and all(hasattr(found, name) for name in ("make_world", "reset_world"))


def defines(scenario: type, method: str) -> bool:
    """And does not only inherit mpe2's, which does nothing."""
    return not getattr(getattr(scenario, method, None), "__qualname__", "BaseScenario.").startswith("BaseScenario.")


def scenario_parameters(scenario: Any) -> dict[str, Any]:
    """Those of its constructor and of `make_world`, and the environment's own."""
    ours = {name: x for name, x in parameters_of(ScenarioEnv).items() if name not in ("scenario", "kwargs")}
    return parameters_of(scenario) | dict(list(parameters_of(scenario.make_world).items())[1:]) | ours


def scenario_factory(env_id: str, scenario: type, source_file: str | None) -> Factory:
    return Factory(env_id, partial(ScenarioEnv, scenario), scenario_parameters(scenario), source_file)


def supply_old_package() -> None:
    """For a scenario that imports it where it is not installed: mpe2's classes, in the 2017 order of a step."""
    core = import_extra("mpe2._mpe_utils.core", "mpe2", f"A scenario that imports {OLD_PACKAGE}")

    class World(core.World):  # type: ignore[name-defined]
        def integrate_state(self, p_force: Any) -> None:
            before = [(each.state, each.state.p_pos.copy()) for each in self.entities if each.movable]
            super().integrate_state(p_force)
            for state, position in before:
                state.p_pos[:] = position + state.p_vel * self.dt

    contents = {"core": vars(core) | {"World": World}, "scenario": {"BaseScenario": type("BaseScenario", (), {})}}
    package = sys.modules[OLD_PACKAGE] = ModuleType(OLD_PACKAGE)
    for name, content in contents.items():
        module = vars(package)[name] = sys.modules[f"{OLD_PACKAGE}.{name}"] = ModuleType(f"{OLD_PACKAGE}.{name}")
        vars(module).update({key: value for key, value in content.items() if not key.startswith("_")})


class ScenarioEnv:
    """The scenario's own world makes each step. One whose `reset_world` takes no generator is of 2017.

    There the first move of each pair is the positive one, and a `collaborative` world pays everyone the sum.
    """

    def __init__(
        self,
        scenario: Any,
        max_cycles: int = 25,
        continuous_actions: bool = False,
        local_ratio: float | None = None,
        **kwargs: Any,
    ) -> None:
        require_count("max_cycles", max_cycles)
        require_bool("continuous_actions", continuous_actions)
        for_constructor = {name: kwargs.pop(name) for name in parameters_of(scenario).keys() & kwargs.keys()}
        self.scenario, self.unwrapped, self.np_random = scenario(**for_constructor), self, np.random.default_rng(0)
        self.world = world = self.scenario.make_world(**kwargs)
        self.max_cycles, self.continuous_actions = max_cycles, continuous_actions
        second = list(parameters_of(self.scenario.reset_world).values())[1:2]
        self.is_of_2017 = not any(x.default is x.empty or "rand" in x.name or "rng" in x.name for x in second)
        self.sign = -1.0 if self.is_of_2017 else 1.0
        self.pays_the_sum = self.is_of_2017 and bool(getattr(world, "collaborative", False))
        has_global = defines(scenario, "global_reward")
        if not has_global and local_ratio is not None:
            raise EnvError(
                f"local_ratio mixes in the global_reward(world) of a scenario, and {scenario.__name__} has none."
            )
        self.local_ratio = 0.5 if has_global and local_ratio is None else local_ratio
        require_number("local_ratio", self.local_ratio or 0, 0, 1)

        self.players, self.moves = list(world.policy_agents), 2 * world.dim_p + 1
        self.possible_agents = names_of(self.players)
        self.sizes = {name: len(obs) for name, obs in self.reset()[0].items()}
        if mute := [name for name in self.possible_agents if not self.action_size(name)]:
            raise EnvError(f"{mute[0]} is not silent, so the world needs a dim_c above 0.")

    def observation_space(self, name: str) -> spaces.Box:
        return spaces.Box(-np.inf, np.inf, (self.sizes[name],))

    def action_size(self, name: str) -> int:
        agent = self.players[self.possible_agents.index(name)]
        parts = [self.moves] * agent.movable + [self.world.dim_c] * (not agent.silent)
        return sum(parts) if self.continuous_actions else int(np.prod(parts))

    def action_space(self, name: str) -> spaces.Space[Any]:
        size = self.action_size(name)
        return spaces.Box(0, 1, (size,)) if self.continuous_actions else spaces.Discrete(size)

    def reset(self, seed: int | None = None) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        self.np_random = self.np_random if seed is None else np.random.default_rng(seed)
        self.scenario.reset_world(self.world, *[self.np_random] * (not self.is_of_2017))
        for agent in self.world.agents:
            agent.action.u, agent.action.c = np.zeros(self.world.dim_p), np.zeros(self.world.dim_c)
        self.agents, self.cycles = list(self.possible_agents), 0
        return self.observations(), {}

    def observations(self) -> dict[str, np.ndarray]:
        seen = (np.asarray(self.scenario.observation(agent, self.world), np.float32) for agent in self.players)
        return dict(zip(self.possible_agents, seen, strict=True))

    def act(self, agent: Any, action: Any) -> None:
        """A discrete action of an agent that both moves and speaks is move + 5 · word."""
        moves, words = self.moves * agent.movable, self.world.dim_c * (not agent.silent)
        if self.continuous_actions:
            move, word = np.split(np.float64(action), [moves])
        else:
            move, word = np.arange(moves) == action % max(moves, 1), np.arange(words) == action // max(moves, 1)
        acceleration = self.sign * (ACCELERATION if agent.accel is None else agent.accel)
        agent.action.u = acceleration * (1.0 * move[2::2] - move[1::2]) if moves else np.zeros(self.world.dim_p)
        agent.action.c = 1.0 * word if words else np.zeros(self.world.dim_c)

    def step(self, actions: Mapping[str, Any]) -> tuple[Any, ...]:
        scenario, world, names = self.scenario, self.world, self.possible_agents
        for name, agent in zip(names, self.players, strict=True):
            self.act(agent, actions[name])
        world.step()
        if hasattr(scenario, "post_step"):
            scenario.post_step(world)
        rewards = np.array([scenario.reward(agent, world) for agent in self.players], float).reshape(len(names))
        if self.local_ratio is not None:
            rewards = self.local_ratio * rewards + (1 - self.local_ratio) * scenario.global_reward(world)
        rewards = np.full(len(names), rewards.sum()) if self.pays_the_sum else rewards
        terminated = hasattr(scenario, "is_terminal") and scenario.is_terminal(world)
        terminated |= hasattr(scenario, "done") and all(scenario.done(agent, world) for agent in self.players)
        self.cycles += 1
        truncated = self.cycles >= self.max_cycles and not terminated
        self.agents = [] if terminated or truncated else self.agents
        ends = dict.fromkeys(names, bool(terminated)), dict.fromkeys(names, truncated)
        return self.observations(), dict(zip(names, rewards.tolist(), strict=True)), *ends, {}

    def close(self) -> None:
        """It holds nothing."""


def names_of(agents: list[Any]) -> list[str]:
    """A team is a name without its number. In 2017 all have one name, and `adversary` tells the teams apart."""
    names = [str(agent.name).replace(" ", "_") for agent in agents]
    sides = [bool(getattr(agent, "adversary", False)) for agent in agents]
    if len(set(names)) == len(names) and (
        len(set(sides)) == 1 or len({name.rstrip("_0123456789") for name in names}) > 1
    ):
        return names
    return [f"{'adversary' if side else 'agent'}_{sides[:index].count(side)}" for index, side in enumerate(sides)]
