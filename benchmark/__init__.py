"""The `gatherrl` command. `commands` is for users' own work; `speed` and `studies` measure GatherRL for its docs."""
