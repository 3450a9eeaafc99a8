"""Which of a closure's operations are left to torch in graph mode, and their share of its time."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpu_buffers.jit import Compiler, RecordedClosure
from gpu_buffers.jit.program import Program

TIMED_CALLS = 5


def describe_fallbacks(name: str, closure: RecordedClosure[Any], compiler: Compiler) -> str:
    """Lines of text, or none without a compiler. It runs the closure, but calls no simulator."""
    assert closure.program
    program = Program(trace := closure.program.trace, compiler)
    if compiler.failed:
        return ""
    seconds: list[list[float]] = [[] for _ in program.steps]

    def timed(step: Callable[[], object], times: list[float]) -> Callable[[], None]:
        def call() -> None:
            began = time.perf_counter()
            step()
            times.append(time.perf_counter() - began)

        return call

    program.steps = list(map(timed, program.steps, seconds))
    for _ in range(TIMED_CALLS):
        program.run(answers=trace.answers)
    costs: dict[str, float] = defaultdict(float)
    counts: Counter[str] = Counter()
    for step, times in zip(program.plan, seconds, strict=True):
        if not isinstance(step, list) and not step.on_host:
            where = "".join(f" at {Path(file).name}:{number}" for file, number in step.line[:1])
            costs[key := step.function.__name__.partition(".")[0] + where] += statistics.median(times)
            counts[key] += 1
    total = sum(map(statistics.median, seconds))
    head = f"{name} has {len(trace.operations):,} operations and takes {1e6 * total:,.0f} µs in graph mode"
    head += ", without its simulator" * bool(trace.answers)
    if not costs:
        return f"{head}. None is left to torch.\n"
    rows = (
        f"  {cost / total:4.0%} {1e6 * cost:9,.0f} µs  {counts[key]} × {key}\n"
        for key, cost in Counter(costs).most_common()
    )
    return f"{head}. Left to torch:\n{''.join(rows)}"
