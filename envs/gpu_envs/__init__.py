"""Environments batched in torch, behind Gymnasium's vector interface."""

from .base import Agents, BatchedEnv, Env, Goals, State
from .errors import EnvError
from .evaluation import Evaluation, evaluate
from .registry import default_kwargs, make
from .single import to_gymnasium, to_pettingzoo

__all__ = [
    "Agents",
    "BatchedEnv",
    "Env",
    "EnvError",
    "Evaluation",
    "Goals",
    "State",
    "default_kwargs",
    "evaluate",
    "make",
    "to_gymnasium",
    "to_pettingzoo",
]
