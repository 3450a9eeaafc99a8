"""Mechanics that no paper describes: flags, logs, checkpoints, compilation and capture."""

from .adam import Adam
from .args import RunArgs
from .collector import AsyncCollector
from .errors import RunError
from .execution import accelerate
from .flags import check_flags, parse_args
from .images import ImageLayout, ImageReader, StackCheck
from .language import LanguageModel
from .lookahead import Lookahead
from .process import launch
from .ranks import Ranks
from .run import Run
from .scale import half_if_it_fits, warn_if_unscaled
from .supports import Supports
from .tanh import FastTanh
from .teams import TeamCheck

__all__ = [
    "Adam",
    "AsyncCollector",
    "FastTanh",
    "ImageLayout",
    "ImageReader",
    "LanguageModel",
    "Lookahead",
    "Ranks",
    "Run",
    "RunArgs",
    "RunError",
    "StackCheck",
    "Supports",
    "TeamCheck",
    "accelerate",
    "check_flags",
    "half_if_it_fits",
    "launch",
    "parse_args",
    "warn_if_unscaled",
]
