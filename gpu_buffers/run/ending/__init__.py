"""When a run ends, and what its scores then say."""
