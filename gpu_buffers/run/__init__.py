"""Mechanics that no paper describes: flags, logs, checkpoints, compilation and capture."""

from .adam import Adam
from .args import RunArgs
from .collector import AsyncCollector
from .distributions import Categorical, Normal, gumbel_noise
from .errors import RunError
from .execution import accelerate
from .flags import check_flags, parse_args
from .layers import OutputLinear, StackedLinear, StackedOutputLinear
from .process import launch
from .ranks import Ranks
from .run import Run
from .supports import Supports
from .tanh import FastTanh
from .updates import clip_gradients, soft_update

__all__ = [
    "Adam",
    "AsyncCollector",
    "Categorical",
    "FastTanh",
    "Normal",
    "OutputLinear",
    "Ranks",
    "Run",
    "RunArgs",
    "RunError",
    "StackedLinear",
    "StackedOutputLinear",
    "Supports",
    "accelerate",
    "check_flags",
    "clip_gradients",
    "gumbel_noise",
    "launch",
    "parse_args",
    "soft_update",
]
