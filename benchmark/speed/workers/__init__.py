"""The work that is timed. A peer's environment has no GatherRL, so libraries are imported only inside functions."""
