"""Workers that train SAC, TD3 or PPO on Pendulum. A repeat is about `steps` steps.

SAC and TD3 have one environment and an update for each step. PPO has separate 64×64 tanh networks, and 4 epochs of 4
minibatches. Nothing is normalised but PPO's advantages.
"""

import os
import tempfile
from pathlib import Path
from typing import Any

from .script import time_script, timing_flags
from .timing import Trial, seconds_of

UNIT_STEPS, WARM_UP, CAPACITY, LEARNING_RATE = 1000, 256, 100_000, 1e-3
EPOCHS = MINIBATCHES = 4
RLTOOLS_PENDULUM = """
#include <rl_tools/rl/environments/pendulum/operations_cpu.h>
namespace pendulum = rl_tools::rl::environments::pendulum;
template <typename T, typename TI>
using ENVIRONMENT_FACTORY = rl_tools::rl::environments::Pendulum<pendulum::Specification<T, TI>>;
"""


def ours(
    algorithm: str,
    steps: int,
    device: str,
    execution: str,
    width: int = 64,
    batch_size: int = 0,
    num_envs: int = 1,
    num_steps: int = 0,
    precision: str = "fp32",
) -> Trial:
    flags = f"--preset short --env-id Pendulum-v1 --num-envs {num_envs} --hidden-size {width} --no-norm-obs "
    flags += f"--learning-rate {LEARNING_RATE} --no-anneal-lr {timing_flags(steps, device, execution)} "
    if algorithm == "ppo":
        flags += f"--num-steps {num_steps} --num-minibatches {MINIBATCHES} --update-epochs {EPOCHS} --gamma 0.9 "
        flags += "--no-norm-reward --ent-coef 0"
    else:
        flags += f"--steps-per-update 1 --batch-size {batch_size} --learning-starts {WARM_UP} --buffer-size {CAPACITY} "
        flags += "--gamma 0.99 --tau 0.005"
    return time_script(f"{algorithm}_gpu", [*flags.split(), "--precision", precision], UNIT_STEPS, device, execution)


def offer_openblas(folder: Path) -> None:
    """RLtools looks for the system's BLAS. SciPy's build of OpenBLAS, whose names have a prefix, stands in for it."""
    import scipy_openblas32 as blas

    (folder / "libblas.so").symlink_to(Path(blas.get_lib_dir(), blas.get_library(fullname=True)))
    compiler = "c++ -Dcblas_sgemm=scipy_cblas_sgemm -Dcblas_dgemm=scipy_cblas_dgemm"
    os.environ.update(LIBRARY_PATH=str(folder), RL_TOOLS_COMPILER=compiler, RL_TOOLS_DISABLE_MKL="1")


def rltools(
    algorithm: str, steps: int, width: int = 64, batch_size: int = 0, num_envs: int = 1, num_steps: int = 1
) -> Trial:
    """With its own C++ Pendulum, and its approximation of tanh."""
    offer_openblas(folder := Path(tempfile.mkdtemp()))  # in the command's scratch folder
    import rltools

    (folder / "environment.h").write_text(RLTOOLS_PENDULUM)
    settings: dict[str, Any] = {"interface_name": folder.name, "enable_evaluation": False, "STEP_LIMIT": 10**8}
    settings |= {"N_ENVIRONMENTS": num_envs, "ACTOR_HIDDEN_DIM": width, "CRITIC_HIDDEN_DIM": width}
    if algorithm == "ppo":
        settings |= {"ON_POLICY_RUNNER_STEPS_PER_ENV": num_steps, "BATCH_SIZE": num_envs * num_steps // MINIBATCHES}
        settings |= {"N_EPOCHS": EPOCHS, "GAMMA": 0.9, "INITIAL_ACTION_STD": 1.0, "ACTION_ENTROPY_COEFFICIENT": 0.0}
        settings |= dict.fromkeys(("ACTOR_ACTIVATION_FUNCTION", "CRITIC_ACTIVATION_FUNCTION"), "FAST_TANH")
    else:
        settings |= dict.fromkeys(("ACTOR_BATCH_SIZE", "CRITIC_BATCH_SIZE"), batch_size)
        settings |= {"N_WARMUP_STEPS": WARM_UP, "REPLAY_BUFFER_CAP": CAPACITY}
    task = {"path": str(folder), "action_dim": 1, "observation_dim": 3}
    state, each = getattr(rltools, algorithm.upper())(task, **settings).State(1), num_envs * num_steps
    seconds_of(state.step, 1 + 2 * WARM_UP // each)
    return Trial(lambda: seconds_of(state.step, steps // each) * UNIT_STEPS / each)


def sbx(
    algorithm: str, steps: int, width: int = 64, batch_size: int = 0, num_envs: int = 1, num_steps: int = 1
) -> Trial:
    """It steps Gymnasium in Python. Its off-policy updates come in blocks, each of which is one compiled call."""
    import flax.linen
    import jax
    import sbx
    from stable_baselines3.common.env_util import make_vec_env

    settings: dict[str, Any] = {"learning_rate": LEARNING_RATE, "policy_kwargs": {"net_arch": [width] * 2}, "seed": 1}
    if algorithm == "ppo":
        settings |= {"n_steps": num_steps, "batch_size": num_envs * num_steps // MINIBATCHES, "n_epochs": EPOCHS}
        settings["policy_kwargs"]["activation_fn"] = flax.linen.tanh
        each = num_envs * num_steps
    else:
        settings |= {"batch_size": batch_size, "learning_starts": WARM_UP, "buffer_size": CAPACITY}
        settings |= dict.fromkeys(("train_freq", "gradient_steps"), each := 50)
    env = make_vec_env("Pendulum-v1", num_envs, env_kwargs={"disable_env_checker": True})
    model = getattr(sbx, algorithm.upper())("MlpPolicy", env, **settings)
    steps = each * max(1, steps // (25 if algorithm == "ppo" else 3) // each)  # so that a repeat is no longer than ours

    def learn(count: int) -> None:
        jax.block_until_ready(model.learn(count, reset_num_timesteps=False).policy.actor_state.params)

    learn(max(2 * WARM_UP, 2 * each))
    return Trial(lambda: seconds_of(lambda: learn(steps)) * UNIT_STEPS / steps)
