"""A simulator's `work` over all rows of its tensors: as a C function on a CPU, behind one torch operator."""

import contextlib
import ctypes
import functools
import itertools
import re
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import EnvError, import_extra
from .fields import Layout
from .lowering import Lowered
from .simulator import FAILED, IDLE, work
from .source import Place
from .trial import Trial

# The least work that repays handing it to a waiting thread, and how many times that one of Python's needs.
SHARED_SECONDS, SLOWER_IN_PYTHON = 10e-6, 16
KERNELS: dict[int, Any] = {}
"""By the number that the operator gets."""
BY_SOURCE: dict[bytes, Any] = {}
ADVICE = {
    r"setitem\(readonly|Cannot modify readonly|has no attribute 'args'": (
        "It writes to a constant, which all copies share: assign that array to self in reset()."
    ),
    "Cannot unify|Can't unify": "Give a variable, and what a function returns, the same type in every branch.",
    "": "Use numbers, `math`, loops, and the NumPy functions that Numba supports.",
}

LIBRARY = torch.library.Library("gatherrl", "FRAGMENT")
# On a CPU `kernel` is the address of a function that a recorded closure's C calls itself, for `grain` rows or more.
LIBRARY.define("over_rows(int kernel, Tensor(a!)[] blocks, int grain) -> ()")
LIBRARY.impl("over_rows", lambda kernel, blocks, grain: KERNELS[kernel].run(blocks), "CompositeExplicitAutograd")
torch.library.register_fake("gatherrl::over_rows", lambda kernel, blocks, grain: None, lib=LIBRARY)


def read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def cpu_kernel(trial: Trial, observed: Any) -> "CpuKernel":
    """It has been checked against the trial. A process compiles the same code and constants only once."""
    numba = import_extra("numba", "numba", "A CompiledEnv")
    jit = numba.njit(boundscheck=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
    program = Lowered(trial.twin, Layout(trial.fields, np.float64, observed), jit, read_only)
    function = program.function(work)
    program.hash.update(repr(program.layout.records()).encode())
    if (key := program.hash.digest()) not in BY_SOURCE:
        BY_SOURCE[key] = CpuKernel(program, function, trial)
    return BY_SOURCE[key]


class CpuKernel:
    def __init__(self, program: Lowered, function: Any, trial: Trial) -> None:
        import numba

        self.layout, self.places, self.name, self.grain = program.layout, program.places, trial.name, 2**62
        real, whole, flag, seen = records = self.layout.records()
        carray, types = numba.carray, numba.types
        with explaining(program):
            function.compile((types.Tuple(list(map(numba.from_dtype, records))),))

        @program.finish
        def attempt(copy: Any) -> bool:
            try:
                function(copy)
            except Exception:
                return False
            return True

        @numba.cfunc(types.int32(types.CPointer(types.voidptr), *[types.int64] * 6))
        def kernel(blocks: Any, tile: int, batch: int, start: int, stop: int, column: int, column_end: int) -> int:
            reals, wholes = carray(blocks[0], stop, real), carray(blocks[1], stop, whole)
            flags, observations = carray(blocks[2], stop, flag), carray(blocks[3], stop, seen)
            for row in range(start, stop):
                task = wholes[row]._gpu_task
                if task == FAILED:
                    return 1
                if task != IDLE:
                    worked = attempt((reals[row], wholes[row], flags[row], observations[row]))
                    wholes[row]._gpu_task = IDLE if worked else FAILED
                    if not worked:
                        return 1
            return 0

        self.kernel, self.number = kernel, kernel.address
        seconds = []
        for _ in range(2):
            results, began = self.layout.pack([before for before, _ in trial.calls]), time.perf_counter()
            self.run(results)
            seconds.append(time.perf_counter() - began)
        began = time.perf_counter()
        self.run(results)  # every copy is idle, so this is the cost of a call
        each = max(min(seconds) - (time.perf_counter() - began), 1e-6) / len(trial.calls)
        trial.require_same(self.layout, results)
        self.grain, KERNELS[self.number] = int(SHARED_SECONDS / each) + 1, self

    def run(self, blocks: Sequence[Tensor]) -> None:
        pointers, rows = (ctypes.c_void_p * len(blocks))(*(block.data_ptr() for block in blocks)), len(blocks[0])
        parts = max(1, min(torch.get_num_threads(), rows // (SLOWER_IN_PYTHON * self.grain)))
        edges = itertools.pairwise(rows * part // parts for part in range(parts + 1))
        over = map if parts == 1 else threads(parts).map
        if any(list(over(lambda edge: self.kernel.ctypes(pointers, 0, 0, *edge, 0, 1), edges))):
            failed = self.layout.view(blocks, "_gpu_task") == FAILED
            raise self.places[int(self.layout.view(blocks, "_gpu_line")[failed][0])].error(
                f"A copy of {self.name} failed: by an index out of range, a division by zero, a draw with impossible "
                "arguments, or an error that it raised."
            )


@functools.cache
def threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count)


@contextlib.contextmanager
def explaining(program: Lowered, advice: str = "") -> Iterator[None]:
    """Numba's errors run to pages. This keeps the user's line and the cause."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        text = re.sub(r"\x1b\[\d+m", "", str(error))
        lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("Failed in")]
        cause = " ".join(line for line in lines[:2] if line is lines[0] or line.startswith(">>>"))[:300]
        cause = re.sub(r"Function\(<(?:built-in )?function (\w+)[^)]*\) found for signature: >>> \1", r"\1", cause)
        files = {Path(name := each.__code__.co_filename).name: name for each in program.users_functions()}
        cause = re.sub(r"Untyped global name '_gpu_\d+'.*", "it calls a function that Numba does not have", cause)
        found = re.findall(r'File "([^"]+)", line (\d+)', text) + re.findall(r" at (\S+) \((\d+)\)", text)
        # On CUDA the text has no place, but the pass that failed knows its own.
        passes = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
        found += [(str(loc.filename), loc.line) for each in passes[::-1] if (loc := getattr(each, "loc", None))]
        places = [Place(files[Path(file).name], int(line)) for file, line in found if Path(file).name in files]
        advice = advice or next(words for pattern, words in ADVICE.items() if re.search(pattern, text))
        name = type(program.simulator).__name__
        if places and places[0] in program.wholes and "or_" in cause:
            attribute = program.wholes[places[0]]
            raise places[0].error(
                f"self.{attribute} starts as a whole number, and here it gets a fraction. Start it as one, such as 0.0."
            ) from None
        message = f"Numba cannot compile {name}: {cause.rstrip('.')}. {advice}"
        raise (places[0].error(message) if places else EnvError(message)) from None
