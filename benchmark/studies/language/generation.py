"""Seconds to sample 32 replies of 128 tokens, by `LanguageModel` and by transformers' `generate`.

Both have the same LoRA adapter, the same choice of matrix library and no end token. There are 4 prompts in groups of 8.
"""

import statistics
import time
from collections.abc import Callable

import torch

from gpu_algos.grpo_lm_gpu import Args
from gpu_buffers.run import LanguageModel
from gpu_buffers.run.startup.hardware import choose_products
from gpu_buffers.run.startup.process import tune_process

TOKENS, GROUP, REPEATS = 128, 8, 3
SUBJECTS = ("a lost cat", "the deep sea", "two old kings", "a torn map")


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def main() -> None:
    tune_process()
    choose_products(torch.device("cpu"))
    model = LanguageModel(Args.model)
    model._chat.ends = set()
    prompts = [model.prompt([("user", f"Write a story about {x}.", ())]) for x in SUBJECTS for _ in range(GROUP)]
    padded = model._chat.tokenizer.pad(
        {"input_ids": [x.tokens for x in prompts]}, padding_side="left", return_tensors="pt"
    )
    options = {"do_sample": True, "top_k": 0, "min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    model.generate(prompts[:1], 1, 1.0, None)  # its checks are made once
    ours = lambda: model.generate(prompts, TOKENS, 1.0, torch.Generator())  # noqa: E731
    theirs = lambda: model._network.generate(**padded, **options)  # noqa: E731
    times = [(seconds_of(ours), seconds_of(theirs)) for _ in range(REPEATS)]
    own, other = map(statistics.median, zip(*times, strict=True))
    print(f"ours {own:.1f} s, generate {other:.1f} s: {other / own:.2f} times as fast")


if __name__ == "__main__":
    main()
