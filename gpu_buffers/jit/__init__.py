"""Record a closure's torch operations, guard what its Python read, and replay them as C or as CUDA graphs.

`closure` decides when to record, trust and give up. While a call runs, `recorder` writes its `trace` and `python`
follows its Python, whose reads become `guards`. A `program` replays the trace, and `check` holds it to the call.
"""

from .c.compiler import Compiler
from .closure import MOST_RECORDINGS, RecordedClosure
from .recorder import is_recording, on_host
from .trace import Problem

__all__ = ["MOST_RECORDINGS", "Compiler", "Problem", "RecordedClosure", "is_recording", "on_host"]
