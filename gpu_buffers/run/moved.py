"""Keeps the import paths of released code whose home or name has changed."""

import sys
from types import ModuleType

from . import checkpoint, metrics, randomness, rank_group

MOVED = {
    (checkpoint, "keeping_random_state"): randomness.keeping_random_state,
    (metrics, "Readings"): metrics.PendingMetrics,
    (metrics, "Waiting"): metrics.PendingValues,
    (ModuleType(f"{__package__}.link"), "Link"): rank_group.RankGroup,
}

for (module, name), value in MOVED.items():
    setattr(module, name, value)
    sys.modules[module.__name__] = module
    setattr(sys.modules[__package__], module.__name__.rpartition(".")[2], module)
