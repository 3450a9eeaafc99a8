"""`gatherrl check` and `gatherrl check-env`: find the faults of a script or an environment before it trains."""
