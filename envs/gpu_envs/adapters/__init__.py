"""Simulators that run on the host, behind the same interface as the built-in environments."""
