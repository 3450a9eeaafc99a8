"""Refuse sizes that cannot fit in memory, and name the flags that set them.

Each check counts only what a run is sure to hold at one time, so that it refuses no size that fits. An allocation that
fails all the same is explained in the same words.
"""

import contextlib
import dataclasses
import errno
import functools
import inspect
import re
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...memory import free_bytes
from ..messages.errors import RunError, notify
from .flag import USUAL, Role, Roles, declared_roles, spell
from .parsing import check_numbers, parse_pairs

# Whole numbers that set a duration, a limit or a divisor. Any other may be a size.
DURATIONS = ("seed", "total_timesteps", "log_interval", "eval_interval")
NO_SIZE = (Role.WARM_UP, Role.UPDATE_PERIOD, Role.UPDATE_DELAY, Role.MINIBATCHES)
ENV_LIMIT = re.compile(r"max_.*|.*_(timeout|day|hold|level)|seed|repeats|threads|version|sight")
TOO_LARGE = re.compile(
    r"DefaultCPUAllocator|std::bad_alloc|size calculation overflowed|integer multiplication overflow"
    r"|Overflow when unpacking long|array is too big|Maximum allowed dimension exceeded|index-sized integer"
)
IN_A_LIBRARY = re.compile(r"-packages[/\\](torch|numpy|gymnasium)[/\\]|gpu_buffers[/\\]jit[/\\]")
LARGE_LAYER, ALWAYS_FITS, NARROW = 2**20, 2**25, 64
# The true peak is several times what is counted here, and the system may then end the process without a word.
WARNING_SHARE = 0.125


class Sizes(NamedTuple):
    """The flags of a script or a command, and their defaults."""

    given: Mapping[str, Any]
    defaults: Mapping[str, Any]

    @classmethod
    def of(cls, args: Any) -> "Sizes":
        fields = dataclasses.fields(args) if dataclasses.is_dataclass(args) else ()
        given = {field.name: getattr(args, field.name, None) for field in fields} or vars(args)
        others = {name for role in NO_SIZE for name in declared_roles(args).get(role, ())}
        defaults = {field.name: field.metadata.get(USUAL, field.default) for field in fields}
        return cls({name: x for name, x in given.items() if name not in others}, defaults)

    def raised(self, *only: str) -> dict[str, int]:
        """The sizes above their defaults, as they are typed, with the furthest first."""
        found, given = [], {name: x for name, x in self.given.items() if name in (only or self.given)}
        for name, value in given.items():
            value = max((x for x in value if type(x) is int), default=0) if isinstance(value, tuple) else value
            if type(value) is int and name not in DURATIONS:
                default = self.defaults.get(name)
                found.append((value / max(default, 1) if type(default) is int else value, f"{spell(name)} ", value))
        kwargs = given.get("env_kwargs")
        for name, value in (parse_pairs(kwargs) if isinstance(kwargs, tuple) else kwargs or {}).items():
            if type(value) is int and not ENV_LIMIT.fullmatch(name):
                found.append((value / 4, f"--env-kwargs {name}=", value))  # a guess at a default, for the order alone
        return {f"{flag}{value:_}": value for ratio, flag, value in sorted(found, reverse=True) if ratio > 1}

    def remedy(self, *only: str) -> str:
        """Those above their defaults, and in any case the first of `only`."""
        flags = [*self.raised(*only)][:3]
        usual = only[:1] or (() if flags else ("num_envs", "eval_episodes"))
        flags += [spell(name) for name in usual if name in self.given and not self.raised(name)]
        return f"Lower {' or '.join(flags)}." if flags else "Give it more memory."


class SizeCheck:
    """What a run can tell from its flags alone, from each layer as it is made, and from its first observations."""

    def __init__(self, roles: Roles, device: torch.device, precision: str, ranks: int, members: int = 1) -> None:
        self.roles, self.sizes, self.device, self.copies = roles, Sizes.of(roles.args), device, members / ranks
        self.number_bytes = 2 if precision == "bf16" else 4
        self.batches = [*roles.names(Role.BATCH_SIZE), *roles.names(Role.ROLLOUT_STEPS)]
        self._require_rows(inputs=0)
        self._layers: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        others = self.sizes.raised(*(self.sizes.given.keys() - {"num_envs", "eval_episodes", *self.batches}))
        # A small count, as of epochs, divides most widths by chance.
        self._widths = {flag: size for flag, size in others.items() if size >= NARROW} | self.sizes.raised("env_kwargs")
        self._stop_watching = self._watch_layers() if self._widths else lambda: None

    def finish(self, env: Any, obs: Tensor) -> None:
        """Call it once all is made."""
        self._stop_watching()
        state = env.state_dict() if hasattr(env, "state_dict") else {}
        state_bytes = sum(x.nbytes for x in state.values() if isinstance(x, Tensor)) // len(obs)
        self._require_rows(obs[0].numel(), max(state_bytes, getattr(env, "least_bytes_each", 0)), warn=True)

    def _require_rows(self, inputs: int, env_bytes: int = 0, warn: bool = False) -> None:
        """A row passes through a network as its inputs, a hidden layer's output, and the next output or a gradient."""
        args, value = self.roles.args, self.roles.value
        row_bytes = self.number_bytes * (inputs + 2 * (value(Role.WIDTH) or 1))
        batch, steps = value(Role.BATCH_SIZE) or 0, value(Role.ROLLOUT_STEPS)
        rows = min(batch or args.num_envs, args.num_envs) * steps if steps else batch
        envs, rows = int(args.num_envs * self.copies), int(rows * self.copies / (value(Role.MINIBATCHES) or 1))
        # Which flag counts a population's members is the script's own business.
        widths = (
            [*self.sizes.given] if self.copies > 1 else self.roles.names(Role.WIDTH) + ["env_kwargs"] * bool(inputs)
        )
        episodes = args.eval_episodes or 1  # a language model's may be left to its task
        for what, needed, flags in (
            (f"Acting in {envs:,} environments", envs * row_bytes, ["num_envs"]),
            (f"An update on {rows:,} transitions", rows * row_bytes, ["num_envs"] * bool(steps) + self.batches),
            (
                f"An evaluation of {episodes:,} episodes at once",
                episodes * max(row_bytes, env_bytes),
                ["eval_episodes"],
            ),
        ):
            if needed > ALWAYS_FITS:
                free, remedy = free_bytes(self.device), self.sizes.remedy(*flags, *widths)
                if needed > free:
                    raise RunError(f"{shortfall(what, needed, free, self.device)} {remedy}")
                if warn and needed > WARNING_SHARE * free and self.device.type == "cpu":
                    notify(f"{shortfall(what, needed, free, self.device)} That may prove too little. {remedy}")
                    warn = False

    def _watch_layers(self) -> Any:
        """torch tells of a parameter before it fills it, which for a wide layer takes minutes."""
        self._free = free_bytes(self.device)
        count = weakref.WeakMethod(self._count_layer)
        handle = nn.modules.module.register_module_parameter_registration_hook(
            lambda module, name, weights: (method := count()) and method(weights)
        )
        return weakref.finalize(self, handle.remove)

    def _count_layer(self, weights: Tensor) -> None:
        if nn.parameter.is_lazy(weights) or weights.nbytes < LARGE_LAYER or weights.is_meta:
            return
        flags = [flag for flag, width in self._widths.items() if any(size % width == 0 for size in weights.shape)]
        if not flags:  # it may be a simulator's own, or pretrained and frozen
            return
        self._layers[id(weights)] = weights
        layers = [layer.nbytes for layer in self._layers.values() if layer.requires_grad]
        if (needed := 3 * sum(layers) + max(layers, default=0)) > self._free:  # Adam's two moments, and a gradient
            self._stop_watching()
            what = f"Training a layer of {' × '.join(f'{size:,}' for size in weights.shape)} weights"
            raise RunError(f"{shortfall(what, needed, self._free, self.device)} Lower {' or '.join(flags)}.")


def shortfall(what: str, needed: float, free: float, device: torch.device) -> str:
    return f"{what} needs at least {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free on {device}."


@contextlib.contextmanager
def explaining_sizes(sizes: Sizes) -> Iterator[None]:
    """Turn a want of memory into a refusal that names the flags. An environment's own refusal knows none of them."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)  # they hold what has filled the memory
        problem = str(error) if getattr(error, "is_refusal", False) else describe_failure(error)
        raise RunError(f"{problem} {sizes.remedy()}") from error


def checking_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """For a function whose arguments are the flags of a command."""
    signature = inspect.signature(command)

    @functools.wraps(command)
    def checked(*args: Any, **kwargs: Any) -> Any:
        defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
        check_numbers(*(sizes := Sizes(signature.bind(*args, **kwargs).arguments, defaults)))
        with explaining_sizes(sizes):
            return command(*args, **kwargs)

    return checked


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    worded = not getattr(error, "is_refusal", False) and TOO_LARGE.search(str(error))
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(worded)


def describe_failure(error: BaseException) -> str:
    """With the line that asked, since the cause may be a bug in a user's file rather than a flag."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((each for each in reversed(frames) if not IN_A_LIBRARY.search(each.filename)), frames[-1])
    memory = "The GPU's memory" if isinstance(error, torch.OutOfMemoryError) else "Memory"
    found = re.search(r"allocate (?:(\d+) bytes|([\d.]+ \wiB))", str(error))
    amount = "" if not found else f", which asked for {found[2] or f'{int(found[1]) / 1e9:,.2f} GB'} more"
    return f"{memory} ran out at {Path(frame.filename).name}:{frame.lineno}{amount}."
