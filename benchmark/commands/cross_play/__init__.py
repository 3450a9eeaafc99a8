"""`gatherrl cross-play`: every policy against every other, and their ratings."""
