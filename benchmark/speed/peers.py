"""The libraries measured beside ours, each installed on demand in a virtual environment of its own."""

import hashlib
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from ..commands.processes import cause_in
from .process import NotMeasured

INSTALL_SECONDS = 1800


@dataclass(frozen=True)
class Peer:
    """Pinned requirements that share one virtual environment."""

    name: str
    requirements: tuple[str, ...]
    needs_torch: bool = False
    without_dependencies: tuple[str, ...] = ()

    def pip_arguments(self) -> list[list[str]]:
        """The arguments of each `pip install`, in order."""
        # Our release of torch, so that a ratio compares libraries and not two versions of torch.
        torch = [f"torch=={version('torch').partition('+')[0]}"] if self.needs_torch else []
        bare = [["--no-deps", *self.without_dependencies]] if self.without_dependencies else []
        return [[*torch, *self.requirements], *bare]

    def packages(self) -> list[str]:
        """The names of the pinned packages."""
        return [pin.partition("==")[0] for pin in (*self.without_dependencies, *self.requirements)]


CPPRB = Peer("cpprb", ("cpprb==11.0.0",))
TORCHRL = Peer("torchrl", ("torchrl==0.15.0",), needs_torch=True)
JAXMARL = Peer("jaxmarl", ("jaxmarl==0.2.0", "jax==0.10.2", "flax==0.12.8"))
REJAX = Peer("rejax", ("rejax==0.1.3", "gymnax==0.0.9", "jax==0.10.2", "flax==0.12.8"))
SB3 = Peer("stable-baselines3", ("stable-baselines3==2.9.2",), needs_torch=True)
SB3_ATARI = Peer(
    "stable-baselines3-atari",
    ("stable-baselines3==2.9.2", "ale-py==0.12.1", "opencv-python-headless==5.1.0.95"),
    needs_torch=True,
)
RLTOOLS = Peer("rltools", ("rltools==2.2.1", "scipy-openblas32==0.3.34.481.8", "numpy"))
SBX = Peer("sbx", ("sbx-rl==0.28.0", "jax==0.10.2"), needs_torch=True)
VMAS = Peer("vmas", ("vmas==1.5.2",), needs_torch=True)
# BenchMARL requires torchvision and av only to save videos, and torchvision does not import beside every torch build.
BENCHMARL = Peer(
    "benchmarl",
    ("vmas==1.5.2", "torchrl==0.11.1", "tensordict==0.11.0", "hydra-core==1.3.8", "tqdm==4.70.2"),
    needs_torch=True,
    without_dependencies=("benchmarl==1.5.2",),
)


def install(peer: Peer, cache: Path) -> Path:
    """The Python of the peer's environment, which is built unless an earlier run finished building it."""
    steps = peer.pip_arguments()
    recipe = hashlib.sha256(repr((steps, sys.version)).encode()).hexdigest()[:8]
    folder = cache / f"{peer.name}-{recipe}"
    python, finished, log = folder / "bin" / "python", folder / "installed", folder.with_suffix(".log")
    if finished.exists() and python.exists():
        return python

    print(f"Installing {peer.name} in {folder}", file=sys.stderr, flush=True)
    commands = [[sys.executable, "-m", "venv", "--clear", str(folder)]]
    commands += [[str(python), "-m", "pip", "install", *arguments] for arguments in steps]
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with log.open("w") as output:
            for command in commands:
                subprocess.run(command, stdout=output, stderr=output, check=True, timeout=INSTALL_SECONDS)
        finished.touch()
    except subprocess.CalledProcessError as error:
        print(f"Installing {peer.name} failed: see {log}", file=sys.stderr)
        raise NotMeasured(f"failed to install: {cause_in(log)}") from error
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NotMeasured(f"failed to install: {error}") from error
    return python
