"""Open a chat model by name or from a folder, and refuse one that could not be trained before its weights are read."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...memory import free_bytes
from ..messages.errors import RunError, first_line
from ..sources import trusted_code
from .tool_calls import FOR_TOOLS

# What a token keeps for the backward pass in one layer, in multiples of the model's width.
KEPT_WIDTHS = 24


class Pretrained(NamedTuple):
    network: Any
    tokenizer: Any
    processor: Any
    """None unless it takes images."""


def import_extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not error.name:  # transformers says so of any import of its own that fails
            raise
        remedy = "pip install transformers peft pillow"
        raise RunError(f"A language model needs {error.name}, which is not installed: {remedy}") from None


@contextlib.contextmanager
def refusing(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        if "trust_remote_code" in str(error):
            raise RunError(f"{name} brings code of its own. If you trust it, add --trust-remote-code.") from None
        kind = "folder" if Path(name).is_dir() else "model, by name or as a folder,"
        raise RunError(f"Cannot open the {kind} {name}: {first_line(error)}.") from None


def load(name: str, device: torch.device, dtype: torch.dtype, tokens: int, trust_remote_code: bool) -> Pretrained:
    """`tokens` is how many pass through it at once in training."""
    transformers, trust = import_extra("transformers"), {"trust_remote_code": trust_remote_code}
    import_extra("peft")
    if trust_remote_code:
        trusted_code.remember(trusted_code.code_of_model(name))
    transformers.logging.disable_progress_bar()
    # An exported adapter names its model so, and is loaded from any folder.
    place = str(path.absolute()) if (path := Path(os.path.expanduser(name))).is_dir() else name
    with refusing(name):
        config = transformers.AutoConfig.from_pretrained(place, **trust)
        sees = hasattr(config, "vision_config")
        kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        with torch.device("meta"):
            weights = kind.from_config(config, **trust).num_parameters()
        require_room(name, weights, config.get_text_config(), tokens, dtype, device)
        processor = transformers.AutoProcessor.from_pretrained(place, **trust) if sees else None
        tokenizer = processor.tokenizer if processor else transformers.AutoTokenizer.from_pretrained(place, **trust)
        if not (processor or tokenizer).chat_template:
            raise RunError(f"{name} has no chat template, so it cannot take turns: use its instruction-tuned version.")
        if not processor and "tools" not in str(tokenizer.chat_template) and isinstance(tokenizer.chat_template, str):
            tokenizer.chat_template = FOR_TOOLS + tokenizer.chat_template
        if processor and hasattr(processor.image_processor, "do_image_splitting"):
            processor.image_processor.do_image_splitting = False  # tiles would make a screenshot 17 images
        return Pretrained(kind.from_pretrained(place, dtype=dtype, **trust).to(device), tokenizer, processor)


def require_room(name: str, weights: int, text: Any, tokens: int, dtype: torch.dtype, device: torch.device) -> None:
    kept = tokens * KEPT_WIDTHS * text.hidden_size * text.num_hidden_layers
    if (needed := (weights + kept) * dtype.itemsize) > (free := free_bytes(device)):
        remedies = "a smaller --model" + ", --precision bf16" * (dtype == torch.float32)
        raise RunError(
            f"{name} has {weights / 1e9:,.2f} billion weights, and training it needs about {needed / 1e9:,.1f} GB. "
            f"{free / 1e9:,.1f} GB is free on {device}: use {remedies} or a lower --pass-tokens."
        )
