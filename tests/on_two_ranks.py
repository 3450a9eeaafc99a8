"""torchrun runs this for test_ranks.py. Each rank saves what it saw, for the test to judge."""

import os
import sys
from unittest import mock

import torch
from support import closed_over, module_of, set_up, train

from gpu_buffers import ReplayBuffer
from gpu_buffers.run import Adam, Run

# The deterministic update of each script, on one whole batch. In the tag game some agents are dead.
UPDATES = {
    "ppo_gpu": "--num-minibatches 1 --env-id Pendulum-v1 --ent-coef 0.1",
    "mappo_gpu": "--num-minibatches 1 --env-id tag_continuous --env-kwargs num_taggers=3 num_runners=6 side=1",
    "maddpg_gpu": "--exploration-noise 0 --batch-size 8 --max-grad-norm 0.5",
}


def modules_of(parts):
    return {name: part.state_dict() for name, part in parts.items() if isinstance(part, torch.nn.Module)}


def gradients_of(update):
    """What the optimisers are given in one update, which is after clipping."""
    with mock.patch.object(Adam, "step") as step:
        update()
    return [gradient for call in step.call_args_list for gradient in call.args[0]]


def one_update(script):
    parts = set_up(script, UPDATES[script])
    for state in modules_of(parts).values():
        for tensor in state.values():
            torch.distributed.broadcast(tensor, 0)
    if script == "maddpg_gpu":
        parts["collect"]()
        closed_over(parts["update"])["ranks"].merge_moments(parts["policy"].obs_moments, parts["reward_scale"])
        batch = parts["replay"].sample(4)
        with mock.patch.object(ReplayBuffer, "sample", return_value=batch) as sample:
            gradients = gradients_of(parts["update"])
        sample.assert_called_once_with(4)
        return {"modules": modules_of(parts), "batch": dict(batch), "gradients": gradients}
    returns = []
    for _ in range(2):
        for _ in range(5):
            parts["collect"]()
            returns.append(closed_over(parts["collect"].__wrapped__)["returns"].clone())
        closed_over(parts["update"])["ranks"].merge_moments(parts.get("return_moments"), parts["policy"].obs_moments)
        parts["prepare"]()
    batch, moments = closed_over(parts["update"])["rollout"]._fields, parts.get("moments")
    seen = {"modules": modules_of(parts), "batch": batch, "moments": moments, "returns": torch.cat(returns)}
    return {**seen, "gradients": gradients_of(parts["update"])}


def whole_run(script, flags, stop=None):
    """With `stop`, the second rank alone gets a signal at that step."""
    seen = {}

    class Watched(Run):
        def restore(self, stream, **parts):
            super().restore(stream, **parts)
            seen.update(modules=modules_of(parts), obs=stream._current["obs"])

        def end_iteration(self, evaluate=None):
            if stop and self.step >= stop and self.ranks.rank == 1:
                os.kill(os.getpid(), 15)
            super().end_iteration(evaluate)

    no_export = mock.patch.multiple(
        "gpu_buffers.run.store.export", export_policy=mock.DEFAULT, save_policy=mock.DEFAULT
    )
    with mock.patch.object(module_of(script), "Run", Watched), no_export:
        try:
            seen["result"] = train(script, flags)
        except SystemExit as error:
            seen["exit"] = error.code
    return seen


if __name__ == "__main__":
    seen = {}
    for script in UPDATES:
        seen[script] = {
            "update": one_update(script),
            "whole": whole_run(script, f"--run-dir {script}/whole --checkpoint-seconds 0.02"),
            "stopped": whole_run(script, f"--run-dir {script}/resumed", stop=200),
            "resumed": whole_run(script, f"--run-dir {script}/resumed"),
            "again": whole_run(script, f"--run-dir {script}/resumed"),
        }
        seen[script] |= {
            "graph": whole_run(script, f"--execution graph --run-dir {script}/graph"),
            "graph stopped": whole_run(script, f"--execution graph --run-dir {script}/graph-resumed", stop=200),
            "graph resumed": whole_run(script, f"--execution graph --run-dir {script}/graph-resumed"),
        }
    compile_whole = torch.compile
    with mock.patch("torch.compile", lambda f, options, **_: compile_whole(f, backend="aot_eager", fullgraph=True)):
        seen["traced"] = whole_run("ppo_gpu", "--execution compile --num-envs 40 --num-steps 4")
    with mock.patch("gpu_buffers.run.Ranks.average", lambda self, tensors: tensors):
        whole_run("ppo_gpu", "--run-dir unaveraged")
    torch.save(seen, f"{sys.argv[1]}/{os.environ['RANK']}.pt")
