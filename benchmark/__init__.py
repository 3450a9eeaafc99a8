"""The `gatherrl` command."""
