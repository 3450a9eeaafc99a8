"""`gatherrl sweep`: from a file to many runs, here or on Slurm."""
