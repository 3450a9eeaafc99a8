"""The released name of `RankGroup`."""

from .rank_group import TIMEOUT_SECONDS, TIMEOUT_VARIABLE  # noqa: F401
from .rank_group import RankGroup as Link  # noqa: F401
