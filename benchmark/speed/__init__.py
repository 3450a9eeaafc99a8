"""`gatherrl speed`: our sampling, environments and training, timed beside their peers in one run."""
