"""The share of this core's matrix peak that the updates of PPO and MADDPG reach in graph mode.

The peak is the best rate of any product tried here, ours or torch's. An update and those products are timed in turns,
so that a busy neighbour slows both. Only multiplications and additions inside an update's products count as its work.
"""

import math
import statistics
from typing import Any

import torch

from gpu_buffers.run import accelerate
from gpu_buffers.run.dry_run import Accelerate, Closure, DryRun, Enough
from gpu_buffers.run.startup.process import tune_process

from ..commands.observing import run_under
from ..commands.scripts import find_script
from ..speed.workers.timing import seconds_of

PPO = "--preset short --ent-coef 0.01 --clip-vloss --no-norm-obs --no-norm-reward"
RUNS = [
    ("ppo_gpu", f"--num-envs 256 --num-steps 32 {PPO}"),
    ("ppo_gpu", f"--num-envs 4 --num-steps 128 {PPO}"),
    ("maddpg_gpu", "--preset short"),
    ("maddpg_gpu", "--preset original"),
    ("maddpg_gpu", "--preset original --env-kwargs N=12 --buffer-size 30000 --learning-starts 1100"),
    ("dqn_gpu", "--preset short --batch-size 256 --hidden-size 256 --no-double --no-dueling --n-step 1"),
]
TURNS, SIDE = 40, 256


class UntilFirstUpdate(DryRun):
    update: Any

    def accelerate(self, usual: Accelerate, function: Closure, capturable: bool, calls: int) -> Closure:
        def stop() -> None:
            self.update = accelerate(function, "graph", self.run.device)
            raise Enough

        return stop if function.__name__ == "update" else accelerate(function, "eager", self.run.device, calls)


def main() -> None:
    tune_process()
    torch.set_num_threads(1)
    x, out = torch.randn(SIDE, SIDE), torch.empty(SIDE, SIDE)
    products = [accelerate(lambda: (torch.mm(x, x, out=out), None)[1], mode, x.device) for mode in ("graph", "eager")]
    print("| Update | Milliseconds | GFLOP/s | Peak | Share |\n|---|---|---|---|---|")
    for script, flags in RUNS:
        update = run_under(UntilFirstUpdate(), find_script(script), f"--device cpu {flags}".split()).update
        seconds_of(update, 3)
        loops = [kernel.loop for step in update.program.plan if isinstance(step, list) for kernel in step]
        work = sum(2 * math.prod(each.shape) * each.product.sources[0].shape[2] for each in loops if each.product)
        turns = [(seconds_of(update, 4), min(seconds_of(each, 10) for each in products)) for _ in range(TURNS)]
        seconds, product_seconds = map(statistics.median, zip(*turns, strict=True))
        rate, peak = work / seconds / 1e9, 2 * SIDE**3 / product_seconds / 1e9
        name = f"`{script} {flags.partition(' --ent')[0].partition(' --buf')[0]}".strip() + "`"
        print(f"| {name} | {1000 * seconds:.2f} | {rate:.0f} | {peak:.0f} | {rate / peak:.0%} |", flush=True)


if __name__ == "__main__":
    main()
