"""The held-out score and the time of `grpo_lm_gpu` and of TRL's GRPOTrainer, on one job. Needs: pip install trl

Both train a LoRA adapter of the same model on the training rows of `fields.jsonl`, in float32, with the same rewards,
groups, reply length, learning rate and mean over tokens, and no KL penalty, as is TRL's default. Our evaluation scores
both, off the clock.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch

import gpu_envs
from gpu_algos import grpo_lm_gpu
from gpu_buffers.run.logs.metrics import read_rows as read_metrics
from gpu_buffers.run.startup.hardware import choose_products
from gpu_buffers.run.startup.process import peak_bytes, process_age, tune_process
from gpu_envs.data.prompts import Settings, read_rows, rows_in_split

from . import tasks

BATCH, GROUP, REPLY_TOKENS, UPDATES = 32, 8, 12, 30
ARGS = grpo_lm_gpu.Args(device="cpu", max_new_tokens=REPLY_TOKENS, learning_rate=1e-3, kl_coef=0)
REWARDS = (f"{tasks.__file__}:exact", f"{tasks.__file__}:overlap")


def ours(data: Path, seed: int) -> tuple[float, float]:
    """The process's age at the last update, and the share of exact replies."""
    job: dict[str, Any] = {"num_envs": BATCH, "group_size": GROUP, "total_timesteps": BATCH * UPDATES, "seed": seed}
    job |= {"env_id": str(data), "reward": REWARDS, "max_new_tokens": REPLY_TOKENS, "log_interval": BATCH}
    job |= {"learning_rate": ARGS.learning_rate, "kl_coef": ARGS.kl_coef}
    began, folder = process_age(), data.with_name("run")
    result = grpo_lm_gpu.main(grpo_lm_gpu.Args(device="cpu", run_dir=str(folder), progress=False, **job))
    return began + read_metrics(folder / "metrics.jsonl")[-1]["wall_seconds"], result["eval_reward/exact"]


def theirs(data: Path, seed: int) -> tuple[float, float]:
    import datasets
    import peft
    import trl

    rows = [row.columns for row in rows_in_split(read_rows(data), Settings(), data)]
    table = datasets.Dataset(datasets.table.InMemoryTable.from_pylist(rows), fingerprint="fields")  # so none is hashed

    def reward(completions: list[Any], answer: list[str], **others: Any) -> list[float]:
        pairs = zip((reply[0]["content"] for reply in completions), answer, strict=True)
        return [tasks.exact(*pair) + tasks.overlap(*pair) for pair in pairs]

    config = trl.GRPOConfig(
        output_dir=str(data.parent),
        per_device_train_batch_size=BATCH // 2,  # in two passes, which fit in memory
        gradient_accumulation_steps=2,
        num_generations=GROUP,
        max_completion_length=REPLY_TOKENS,
        max_steps=UPDATES,
        beta=ARGS.kl_coef,
        learning_rate=ARGS.learning_rate,
        gradient_checkpointing=False,  # on by default, which repeats the forward pass
        bf16=False,
        use_cpu=True,
        model_init_kwargs={"dtype": "float32"},
        report_to="none",
        save_strategy="no",
        seed=seed,
    )
    lora = peft.LoraConfig(r=ARGS.lora_rank, lora_alpha=2 * ARGS.lora_rank, target_modules="all-linear")
    (trainer := trl.GRPOTrainer(ARGS.model, reward, config, table, peft_config=lora)).train()
    seconds, policy = process_age(), grpo_lm_gpu.Policy(None, ARGS)
    trained = {name.replace(".", "/"): x for name, x in trainer.model.named_parameters() if x.requires_grad}
    policy.adapter.load_state_dict(trained)
    return seconds, gpu_envs.evaluate_text(policy, str(data), 1000, {"reward": REWARDS}).summary()["reward/exact"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=["ours", "trl"])
    parser.add_argument("--seed", type=int, default=1)
    asked = parser.parse_args()
    tune_process()
    choose_products(torch.device("cpu"))  # TRL gets our choice of matrix library too
    with tempfile.TemporaryDirectory() as scratch:
        tasks.write(file := Path(scratch, "fields.jsonl"), tasks.field_row)
        seconds, score = (ours if asked.side == "ours" else theirs)(file, asked.seed)
    print(f"{asked.side}: {score:.2f} exact after {seconds:.0f} s, with {(peak_bytes() or 0) / 1e9:.1f} GB")
