"""Environments batched in torch, behind Gymnasium's vector interface."""

from .adapters.old_gym import FromGym
from .builtin.particle.port import ParticlePort
from .compiled import CompiledEnv
from .errors import EnvError
from .evaluation import Evaluation, evaluate, evaluator, without_training_defaults
from .interface import Agents, AsyncEnv, BatchedEnv, Env, Goals, State, Surroundings
from .interface.env import state_size
from .interface.spaces.action_map import ActionMap, mask_inputs
from .registry import default_kwargs, make, make_async
from .text import TextEnv, Turn, conversation, evaluate_text, make_text
from .views import to_gymnasium, to_pettingzoo

__all__ = [
    "ActionMap",
    "Agents",
    "AsyncEnv",
    "BatchedEnv",
    "CompiledEnv",
    "Env",
    "EnvError",
    "Evaluation",
    "FromGym",
    "Goals",
    "ParticlePort",
    "State",
    "Surroundings",
    "TextEnv",
    "Turn",
    "conversation",
    "default_kwargs",
    "evaluate",
    "evaluate_text",
    "evaluator",
    "make",
    "make_async",
    "make_text",
    "mask_inputs",
    "state_size",
    "to_gymnasium",
    "to_pettingzoo",
    "without_training_defaults",
]
