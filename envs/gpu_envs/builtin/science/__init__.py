"""Simulators driven by a user's data."""

from .epidemic_economy import EpidemicEconomy
from .reaction_path import ReactionPath

__all__ = ["EpidemicEconomy", "ReactionPath"]
