"""Environments batched in torch, behind Gymnasium's vector interface."""

from .actions import ActionMap, mask_inputs
from .base import Agents, BatchedEnv, Env, Goals, State
from .errors import EnvError
from .evaluation import Evaluation, evaluate, evaluator
from .pools import AsyncEnv, make_async
from .registry import default_kwargs, make
from .single import to_gymnasium, to_pettingzoo

__all__ = [
    "ActionMap",
    "Agents",
    "AsyncEnv",
    "BatchedEnv",
    "Env",
    "EnvError",
    "Evaluation",
    "Goals",
    "State",
    "default_kwargs",
    "evaluate",
    "evaluator",
    "make",
    "make_async",
    "mask_inputs",
    "to_gymnasium",
    "to_pettingzoo",
]
