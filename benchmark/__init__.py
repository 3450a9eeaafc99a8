"""The `gatherrl` command. `commands` is for users' own work; `speed` and `studies` measure GatherRL for its docs."""

import sys

from .old_paths import OldPathImporter

# First, or a module inside a moved package would be loaded a second time under its old name.
sys.meta_path.insert(0, OldPathImporter())
