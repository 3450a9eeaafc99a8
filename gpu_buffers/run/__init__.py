"""`Run`, which joins the mechanics that no paper describes, and the names that scripts import."""

from .entry_point import launch
from .episode_log import EpisodeLog
from .execution import accelerate
from .language import LanguageModel
from .messages.errors import RunError
from .networks.adam import Adam
from .networks.images import ImageLayout, ImageReader, StackCheck
from .networks.tanh import FastTanh
from .parallel.collector import AsyncCollector
from .parallel.lookahead import Lookahead
from .parallel.ranks import Ranks
from .precision_checks import half_if_it_fits, warn_if_unscaled
from .run import Run
from .startup import flag
from .startup.args import RunArgs
from .startup.flag import check_flags
from .startup.parsing import parse_args
from .startup.supports import Supports
from .stream import PoolStream, Step, Stream
from .tasks import rules
from .team_check import TeamCheck

__all__ = [
    "Adam",
    "AsyncCollector",
    "EpisodeLog",
    "FastTanh",
    "ImageLayout",
    "ImageReader",
    "LanguageModel",
    "Lookahead",
    "PoolStream",
    "Ranks",
    "Run",
    "RunArgs",
    "RunError",
    "StackCheck",
    "Step",
    "Stream",
    "Supports",
    "TeamCheck",
    "accelerate",
    "check_flags",
    "flag",
    "half_if_it_fits",
    "launch",
    "parse_args",
    "rules",
    "warn_if_unscaled",
]
