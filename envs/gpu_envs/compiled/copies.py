"""The batched environment around a `CompiledEnv`."""

import copy
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ..adapters.pettingzoo import joint_action_space, team_of
from ..errors import EnvError, import_extra
from ..interface import Agents, BatchedEnv, State
from . import draws
from .fields import BLOCKS
from .kernels import cpu_kernel
from .simulator import IDLE, LOOK, RESET, STEP, CompiledEnv, overrides
from .trial import Trial


def spaces_of(simulator: CompiledEnv) -> tuple[spaces.Box, Any, Agents | None]:
    """Those of all its agents together."""
    name, names = type(simulator).__name__, tuple(simulator.agents)
    seen, done = getattr(simulator, "observation_space", None), cast(Any, getattr(simulator, "action_space", None))
    choices = (spaces.Discrete,) if names else (spaces.Discrete, spaces.MultiDiscrete)
    if not (isinstance(seen, spaces.Box) and seen.shape and type(done) in (spaces.Box, *choices)):
        raise EnvError(
            f"The constructor of {name} must set self.observation_space to a Box with a shape, and self.action_space "
            "to a Box or a Discrete, or for one agent a MultiDiscrete."
        )
    if not names:
        return seen, done, None
    if len(seen.shape) > 1 or len(done.shape or ()) > 1 or vars(done).get("start"):
        raise EnvError(f"The spaces of {name} are one agent's: give them one axis, and choices that start at 0.")
    actions, sizes = joint_action_space([done] * len(names))
    low, high = (np.tile(bound, (len(names), 1)) for bound in (seen.low, seen.high))
    agents = Agents(names, tuple(map(team_of, names)), seen.shape * len(names), sizes)
    return spaces.Box(low, high, dtype=low.dtype.type), actions, agents


class CompiledCopies(BatchedEnv):
    """The state is the four blocks of a `Layout`, which the kernel changes in place."""

    def __init__(self, simulator: CompiledEnv, num_envs: int, device: torch.device | str, limit: int | None) -> None:
        for listing in ("agents", "scores", "settable"):
            if isinstance(names := getattr(simulator, listing), str) or not all(isinstance(x, str) for x in names):
                raise EnvError(
                    f"In a CompiledEnv, self.{listing} is a list of names. Give any other value another name."
                )
        seen, actions, agents = spaces_of(simulator)
        super().__init__(num_envs, device, seen, actions, limit or simulator.max_episode_steps, agents)
        is_real, count = isinstance(actions, spaces.Box) and np.dtype(actions.dtype).kind == "f", len(agents or ())
        fixed = {
            **{
                "_gpu_task": IDLE,
                "_gpu_line": 0,
                "_gpu_terminated": False,
                "_gpu_stream": np.zeros(draws.WORDS, np.int64),
            },
            "_gpu_action": np.zeros(actions.shape, np.float64 if is_real else np.int64),
            "_gpu_reward": np.zeros((count,) if count else ()),
            "_gpu_obs": np.zeros(seen.shape, seen.dtype),
        }
        self.extras = [name for name in ("action_mask", "alive") if overrides(simulator, name)]
        if ("action_mask" in self.extras and isinstance(actions, spaces.Box)) or ("alive" in self.extras and not count):
            raise EnvError("action_mask() is for discrete actions, and alive() for several agents.")
        if "action_mask" in self.extras:
            most = int(np.max(actions.nvec if actions.shape else actions.n))
            fixed["_gpu_action_mask"] = np.ones((*actions.shape, most), bool)
        fixed |= {"_gpu_alive": np.ones(count, bool)} if "alive" in self.extras else {}
        self.simulator = simulator = copy.copy(simulator)
        vars(simulator).update({f"_gpu_has_{name}": name in self.extras for name in ("action_mask", "alive")})

        trial = Trial(simulator, fixed, actions)
        kernel: Any = cpu_kernel(trial, seen.dtype)
        if self._on_a_gpu():
            import_extra("numba_cuda", "'numba-cuda[cu13]' (or cu12, as torch is built)", "A CompiledEnv on a GPU")
            from .cuda import CudaKernel

            kernel = CudaKernel.of(trial, seen.dtype, self.device)
        self.kernel_number, self.grain, self.layout = kernel.number, kernel.grain, kernel.layout
        self.places = {name: (BLOCKS[x.block], self.layout.columns(name), x.shape) for name, x in trial.fields.items()}
        self.first = {name: x.to(self.device) for name, x in zip(BLOCKS, self.layout.pack([trial.first]), strict=True)}
        self._require_memory(num_envs, 2 * sum(x.nbytes for x in self.first.values()), device)
        self.score_names = tuple(simulator.scores)

    def _on_a_gpu(self) -> bool:
        return self.device.type == "cuda"

    def attribute(self, name: str, state: State | None = None) -> Tensor:
        """A view of that attribute in every copy."""
        block, columns, shape = self.places[name]
        return (state or self.state)[block][:, columns].view(-1, *shape)

    def _work(self, state: State, task: Tensor | int) -> State:
        tasks = self.attribute("_gpu_task", state)
        tasks.copy_(task) if isinstance(task, Tensor) else tasks.fill_(task)
        torch.ops.gatherrl.over_rows(self.kernel_number, [state[name] for name in BLOCKS], self.grain)
        return state

    def initial_state(self) -> State:
        state = {name: row.repeat(self.num_envs, 1) for name, row in self.first.items()}
        self.attribute("_gpu_stream", state).copy_(
            torch.randint(draws.WORD, (self.num_envs, draws.WORDS), device=self.device)
        )
        for name in self.simulator.settable if self._state else ():
            self.attribute(name, state).copy_(self.attribute(name))
        return self._work(state, RESET)

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        self.attribute("_gpu_action", state).copy_(action)
        self._work(state, STEP)
        reward = self.attribute("_gpu_reward", state).to(
            torch.float32, memory_format=torch.contiguous_format, copy=True
        )
        return state, reward, self.attribute("_gpu_terminated", state) != 0

    def observe(self, state: State) -> Tensor:
        return self.attribute("_gpu_obs", state).clone()

    def info(self, state: State) -> dict[str, Tensor]:
        return {name: self.attribute(f"_gpu_{name}", state) != 0 for name in self.extras}

    def scores(self, state: State) -> dict[str, Tensor]:
        return {name: self.attribute(name, state).to(torch.float32, copy=True) for name in self.score_names}

    def _to_step(self) -> State:
        return self.state

    def _restart(self, state: State, done: Tensor) -> State:
        return self._work(state, done * RESET)

    def _copy_from(self, originals: list[Any]) -> bool:
        """Attributes go by name, unless the simulator has a `copy_from(original)` of its own."""
        for row, original in enumerate(originals):
            source = original
            if hasattr(self.simulator, "copy_from"):
                (source := self._as_python(row)).copy_from(original)  # type: ignore[attr-defined]
            for name in self._own_names():
                own, value = self.attribute(name)[row], getattr(source, name, None)
                if value is not None and np.size(value) == own.numel():
                    own.copy_(torch.tensor(np.array(value)).view_as(own))
        self._work(self.state, LOOK)
        return True

    def _own_names(self) -> list[str]:
        return [name for name in self.places if not name.startswith("_gpu_")]

    def _as_python(self, row: int) -> CompiledEnv:
        """A simulator with that copy's state."""
        rows = {name: self.attribute(name)[row].cpu().numpy() for name in self._own_names()}
        values = {name: x.astype(bool if x.dtype == np.uint8 else x.dtype)[()] for name, x in rows.items()}
        vars(simulator := copy.copy(self.simulator)).update(values)
        return simulator

    def render(self) -> np.ndarray:
        if not hasattr(self.simulator, "render"):
            raise EnvError(
                f"{type(self.simulator).__name__} cannot be drawn: give it a render() that returns an RGB array."
            )
        return self._as_python(0).render()  # type: ignore[attr-defined]

    def set_attr(self, name: str, value: Any) -> None:
        if name not in self._own_names():
            raise EnvError(f"{name} is compiled as a constant, or is not there. List it in the class's `settable`.")
        own, new = self.attribute(name), torch.as_tensor(value, dtype=torch.float64)
        if not (own.is_floating_point() or new.equal(new.round())):
            raise EnvError(f"{name} is a whole number, which cannot hold {value!r}: start it as a float.")
        own.copy_(new)
