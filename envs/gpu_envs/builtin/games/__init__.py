"""Games and tasks of our own."""

from .maze import KeyMaze
from .reach import Reach
from .tag_continuous import TagContinuous
from .tag_grid import TagGrid
from .two_step import TwoStep

__all__ = ["KeyMaze", "Reach", "TagContinuous", "TagGrid", "TwoStep"]
