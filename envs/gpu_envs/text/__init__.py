"""Environments whose observations and actions are text, for a language model."""

from .env import TextEnv, Turn
from .evaluation import evaluate_text
from .registry import make_text
from .transcripts import conversation

__all__ = ["TextEnv", "Turn", "conversation", "evaluate_text", "make_text"]
