"""Samples a second of `grpo_lm_gpu` and of TRL's GRPOTrainer, on one job. Needs: pip install trl

Both generate replies to `tool_choice` with the same model, LoRA, group, batch, reply length and KL penalty, in float32.
The step size is 0, so both keep writing the pretrained model's replies, which are equally long.
"""

import argparse
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from gpu_algos import grpo_lm_gpu
from gpu_buffers.run.logs.metrics import read_rows
from gpu_buffers.run.startup.process import peak_bytes, process_age, tune_process
from gpu_envs.builtin.games.tool_choice import ToolChoice

BATCH, GROUP, REPLY_TOKENS, UPDATES = 32, 8, 8, 4
ARGS = grpo_lm_gpu.Args()


def ours(folder: str) -> list[float]:
    """When each update ended."""
    job = {"num_envs": BATCH, "group_size": GROUP, "max_new_tokens": REPLY_TOKENS, "total_timesteps": BATCH * UPDATES}
    quiet: dict[str, Any] = {"run_dir": folder, "log_interval": 1, "eval_episodes": 1, "progress": False}
    began = process_age()
    grpo_lm_gpu.main(grpo_lm_gpu.Args(device="cpu", score_actions=False, learning_rate=0, **job, **quiet))
    return [began + row["wall_seconds"] for row in read_rows(Path(folder, "metrics.jsonl"))]


def theirs(folder: str, began: float) -> list[float]:
    import datasets
    import peft
    import transformers
    import trl

    task, ends = ToolChoice(), []
    requests = [(task.reset(seed=seed)[0], task.tool) for seed in range(100)]
    rows = [{"prompt": [{"role": "user", "content": request}], "tool": tool} for request, tool in requests]
    data = datasets.Dataset(datasets.table.InMemoryTable.from_pylist(rows), fingerprint="requests")  # so none is hashed

    def reward(completions: list[Any], tool: list[str], **others: Any) -> list[float]:
        return [float(name in reply[0]["content"].lower()) for reply, name in zip(completions, tool, strict=True)]

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            ends.append(time.perf_counter() - began)

    config = trl.GRPOConfig(
        output_dir=folder,
        per_device_train_batch_size=BATCH // 2,  # in two passes, which fit in memory
        gradient_accumulation_steps=2,
        num_generations=GROUP,
        max_completion_length=REPLY_TOKENS,
        max_steps=UPDATES,
        beta=ARGS.kl_coef,
        learning_rate=0.0,
        gradient_checkpointing=False,  # on by default, which repeats the forward pass
        bf16=False,
        use_cpu=True,
        model_init_kwargs={"dtype": "float32"},
        report_to="none",
        save_strategy="no",
    )
    lora = peft.LoraConfig(r=ARGS.lora_rank, lora_alpha=2 * ARGS.lora_rank, target_modules="all-linear")
    trl.GRPOTrainer(ARGS.model, reward, config, data, callbacks=[Timer()], peft_config=lora).train()
    return ends


if __name__ == "__main__":
    parser, started = argparse.ArgumentParser(description=__doc__), time.perf_counter() - process_age()
    parser.add_argument("side", choices=["ours", "trl"])
    side = parser.parse_args().side
    tune_process()
    with tempfile.TemporaryDirectory() as scratch:
        times = ours(scratch) if side == "ours" else theirs(scratch, started)
    seconds = statistics.median(later - earlier for earlier, later in pairwise(times))
    memory = (peak_bytes() or 0) / 1e9
    print(f"{side}: {BATCH / seconds:.2f} samples a second, start-up {times[0] - seconds:.0f} s, {memory:.1f} GB")
