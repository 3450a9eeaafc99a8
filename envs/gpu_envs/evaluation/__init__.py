"""Score a policy without touching training's environments or random stream."""

from .episodes import Evaluation
from .scoring import EVALUATION_SEED, evaluate, evaluator, without_training_defaults

__all__ = ["EVALUATION_SEED", "Evaluation", "evaluate", "evaluator", "without_training_defaults"]
