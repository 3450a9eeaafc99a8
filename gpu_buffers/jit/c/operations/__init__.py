"""torch's operations as statements. Importing a module adds its rows to the table."""

from . import attention, copies, indexing, pointwise, reductions
from .table import ROWS, lower

__all__ = ["ROWS", "attention", "copies", "indexing", "lower", "pointwise", "reductions"]
