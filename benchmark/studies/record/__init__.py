"""Run the shipped sweeps, and turn their recorded results into the manual's tables and figures."""
