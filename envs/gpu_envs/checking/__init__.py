"""Tests of a user's environment, for `gatherrl check-env`."""
