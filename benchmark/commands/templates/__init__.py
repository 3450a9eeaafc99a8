"""Simulators to start from, which `gatherrl copy` hands out."""
