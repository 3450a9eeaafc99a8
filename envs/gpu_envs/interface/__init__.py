"""What every environment offers, and the base classes that implement most of it."""

from .asynchronous import AsyncEnv
from .batched import BatchedEnv, State
from .env import Agents, Env, Goals, OwnSpaces, Start, Step, Surroundings
from .spaces.parts import Part

__all__ = [
    "Agents",
    "AsyncEnv",
    "BatchedEnv",
    "Env",
    "Goals",
    "OwnSpaces",
    "Part",
    "Start",
    "State",
    "Step",
    "Surroundings",
]
