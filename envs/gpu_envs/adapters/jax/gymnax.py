"""gymnax's environments."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from ...errors import EnvError, require_count, suggest
from ...interface.reading import Reading
from ...interface.spaces.plain_data import box_like
from ..factory import Factory, keywords, parameters_of
from .batch import Arrays, Simulator, import_beside_jax, jax_factory


def gymnax_factory(env_id: str, name: str) -> Factory:
    gymnax = import_beside_jax("gymnax", "gymnax", env_id)
    if name not in gymnax.registered_envs:
        raise EnvError(f"gymnax has no environment {name!r}. {suggest(name, gymnax.registered_envs)}")
    env, params = gymnax.make(name)
    own = {n: p.default for n, p in parameters_of(type(env)).items() if p.kind == p.POSITIONAL_OR_KEYWORD}
    fields = [field.name for field in dataclasses.fields(params)]

    def simulator(kwargs: Mapping[str, Any], reading: Reading) -> Simulator:
        env, params = gymnax.make(name, **{key: value for key, value in kwargs.items() if key in own})
        return Gymnax(env_id, env, params.replace(**{key: x for key, x in kwargs.items() if key in fields}), reading)

    # Some defaults depend on the constructor's arguments or on the id, so a run records only what it was given.
    return jax_factory(env_id, simulator, keywords(dict.fromkeys([*own, *fields], ...)))


class Gymnax(Simulator):
    def __init__(self, env_id: str, env: Any, params: Any, reading: Reading) -> None:
        import jax

        self.env, self.params, self.seen = env, params, env.observation_space(params)
        require_count("max_steps_in_episode", limit := params.max_steps_in_episode)
        acted, key = env.action_space(params), jax.random.PRNGKey(0)
        if not hasattr(acted, "n") and not hasattr(acted, "low"):
            raise EnvError(f"{env_id} has {type(acted).__name__} actions, and gymnax: takes Discrete and Box.")
        self.action_space = spaces.Discrete(int(acted.n)) if hasattr(acted, "n") else box_like(acted)
        obs, state = jax.eval_shape(env.reset_env, key, params)
        self.observation_space = spaces.Box(-np.inf, np.inf, jax.eval_shape(self.see, obs)["obs"].shape)
        self.max_episode_steps = limit
        info = jax.eval_shape(env.step_env, key, state, acted.sample(key), params)[4]
        reading.require_found((), (), ())
        for name in set(reading.info_scores) - info.keys():
            raise EnvError(f"info_scores names {name!r}, which is not in the info. {suggest(name, info)}")
        self.scores = {name: score for name, score in reading.score_names.items() if name in info}

    def start(self, key: Any) -> tuple[Any, Arrays]:
        obs, state = self.env.reset_env(key, self.params)
        return state, self.see(obs)

    def advance(self, key: Any, state: Any, action: Any) -> tuple[Any, Arrays, Arrays]:
        import jax.numpy as jnp

        obs, state, reward, terminated, info = self.env.step_env(key, state, action, self.params)
        ends = {"terminated": terminated, "truncated": self.env.is_truncated(state, self.params)}
        numbers = {"reward": reward} | {score: info[name] for name, score in self.scores.items()}
        outcome = {name: jnp.reshape(x, ()).astype(bool) for name, x in ends.items()}
        return (
            state,
            self.see(obs),
            outcome | {name: jnp.reshape(x, ()).astype("float32") for name, x in numbers.items()},
        )

    def see(self, obs: Any) -> Arrays:
        import jax

        if hasattr(self.seen, "n"):
            return {"obs": jax.nn.one_hot(obs, self.seen.n).ravel()}
        return {"obs": jax.numpy.atleast_1d(obs).astype("float32")}
