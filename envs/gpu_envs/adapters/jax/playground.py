"""MuJoCo Playground's tasks, without its wrappers, which lose final observations and reuse one first state."""

import contextlib
import io
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from ...errors import EnvError, require_bool, require_count, suggest
from ...interface.reading import Reading, score_key
from ..factory import Factory, keywords, parameters_of
from .batch import Arrays, Simulator, import_beside_jax, jax_factory

REFUSED = {"impl": "the adapter steps MJX in JAX", "vision": "its cameras need MuJoCo Warp"}
RANDOMISE, MODELS = "domain_randomization", 8192  # as many as Playground trains its robots on


def playground_factory(env_id: str, name: str) -> Factory:
    with contextlib.redirect_stdout(io.StringIO()):  # MJX prints what it fails to import
        registry = import_beside_jax("mujoco_playground", "playground", env_id).registry
    if name not in registry.ALL_ENVS:
        raise EnvError(f"MuJoCo Playground has no task {name!r}. {suggest(name, registry.ALL_ENVS)}")
    with contextlib.redirect_stdout(io.StringIO()):
        randomiser = registry.get_domain_randomizer(name)

    def simulator(kwargs: Mapping[str, Any], reading: Reading) -> Simulator:
        reading.refuse_names(env_id)
        config = registry.get_default_config(name)
        for key in kwargs.keys() - defaults.keys():
            raise EnvError(f"{env_id} has no argument {key!r}. {suggest(key, defaults)}")
        own = dict(kwargs)
        require_bool(RANDOMISE, randomises := own.pop(RANDOMISE, True))
        try:
            config.update_from_flattened_dict({**own, "impl": "jax"})
        except TypeError as error:
            raise EnvError(f"{env_id}: {error}") from None
        return Playground(registry.load(name, config), config, reading, randomiser if randomises else None)

    defaults = {key: x for key, x in dotted(registry.get_default_config(name).to_dict()).items() if key not in REFUSED}
    defaults |= {RANDOMISE: True} if randomiser else {}
    parameters = keywords({key: x for key, x in defaults.items() if "." not in key})
    return jax_factory(env_id, simulator, parameters | parameters_of(lambda **nested: None), REFUSED)


def dotted(config: Mapping[str, Any]) -> dict[str, Any]:
    """Nested entries under keys such as `reward_config.scales.pose`."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= {f"{key}.{n}": x for n, x in dotted(value).items()} if isinstance(value, Mapping) else {key: value}
    return flat


class RandomModels:
    """What a task's domain randomiser makes of its model. It is called once, outside `jit`, as Playground calls it."""

    def __init__(self, env: Any, randomiser: Any) -> None:
        import jax

        self.env = env
        models, axes = randomiser(env.mjx_model, jax.random.split(jax.random.PRNGKey(0), MODELS))
        self.structure: Any
        self.leaves, self.structure = jax.tree.flatten(models)
        self.varies = [axis is not None for axis in self.structure.flatten_up_to(axes)]

    @contextlib.contextmanager
    def using(self, number: Any) -> Iterator[None]:
        leaves = [x[number] if varies else x for x, varies in zip(self.leaves, self.varies, strict=True)]
        nominal, self.env._mjx_model = self.env._mjx_model, self.structure.unflatten(leaves)
        try:
            yield
        finally:
            self.env._mjx_model = nominal


class Playground(Simulator):
    """A state is the task's own, the steps so far, the sums of its metrics over them, and any random model's number."""

    def __init__(self, env: Any, config: Any, reading: Reading, randomiser: Any = None) -> None:
        import jax

        self.models = RandomModels(env, randomiser) if randomiser else None
        require_count("episode_length", config.episode_length)
        require_count("action_repeat", config.action_repeat)
        self.env, self.repeat, self.actor_sees_all = env, config.action_repeat, reading.privileged_keys is None
        self.max_episode_steps = self.limit = -(-config.episode_length // self.repeat)
        self.action_space = spaces.Box(-1, 1, (env.action_size,))
        self.observation_space = spaces.Box(
            -np.inf, np.inf, jax.eval_shape(self.start, jax.random.PRNGKey(0))[1]["obs"].shape
        )

    def start(self, key: Any) -> tuple[Any, Arrays]:
        import jax
        import jax.numpy as jnp

        model = jax.random.randint(jax.random.fold_in(key, MODELS), (), 0, MODELS) if self.models else None
        with self.using(model):
            state = self.env.reset(key)
        return (state, jnp.int32(0), dict.fromkeys(state.metrics, jnp.float32(0)), model), self.see(state.obs)

    def advance(self, key: Any, state: Any, action: Any) -> tuple[Any, Arrays, Arrays]:
        import jax.numpy as jnp

        (state, steps, sums, model), reward, terminated = state, jnp.float32(0), jnp.bool(False)
        for _ in range(self.repeat):  # what follows the task's end counts for nothing
            with self.using(model):
                state = self.env.step(state, action)
            sums = {name: x + jnp.where(terminated, 0, jnp.sum(state.metrics[name])) for name, x in sums.items()}
            reward, terminated = reward + jnp.where(terminated, 0, state.reward), terminated | (state.done > 0)
        scores = {score_key(name.replace("/", "_")): x for name, x in sums.items()}
        scores |= {"score_success": sums["success"] > 0} if "success" in sums else {}
        outcome = {"reward": reward, "terminated": terminated, "truncated": steps + 1 >= self.limit}
        return (state, steps + 1, sums, model), self.see(state.obs), outcome | scores

    def using(self, model: Any) -> contextlib.AbstractContextManager[None]:
        return self.models.using(model) if self.models else contextlib.nullcontext()

    def see(self, obs: Any) -> Arrays:
        """A task with several entries has `state` for the actor, and `privileged_state` for the critic."""
        import jax.numpy as jnp

        if not isinstance(obs, Mapping):
            return {"obs": obs.astype("float32")}
        if unknown := obs.keys() - {"state", "privileged_state"}:
            raise EnvError(f"The task observes {min(unknown)!r}, and playground: takes state and privileged_state.")
        if self.actor_sees_all or len(obs) == 1:
            return {"obs": jnp.concatenate([obs[name] for name in sorted(obs)]).astype("float32")}
        return {"obs": obs["state"].astype("float32"), "state": obs["privileged_state"].astype("float32")}
