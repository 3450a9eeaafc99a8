"""Record a closure's torch operations once, then run them without its Python: through torch, or fused as plain C.

`closure` decides when to record, trust and give up. `trace` records, `guards` notices what Python changes, and `check`
holds a program to the recorded call. `operations` turns each operation into `statements`, which `fusion` joins into
loops, `source` writes as C and `compiler` builds. `program` runs the result.
"""

from .closure import RecordedClosure
from .compiler import Compiler
from .trace import Problem, note_host_value, on_host

__all__ = ["Compiler", "Problem", "RecordedClosure", "note_host_value", "on_host"]
