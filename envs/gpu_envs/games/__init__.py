"""Multi-agent games of our own."""

from .tag_continuous import TagContinuous
from .tag_grid import TagGrid
from .two_step import TwoStep

__all__ = ["TagContinuous", "TagGrid", "TwoStep"]
