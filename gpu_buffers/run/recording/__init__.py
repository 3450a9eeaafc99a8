"""Record a closure's torch operations once, then run them without its Python: through torch, or fused as plain C.

`closure` decides when to record, trust and give up. `recorder` writes a `trace`, `guards` notices what Python changes,
and `check` holds a program to the recorded call. The rows in `operations` turn each operation into `statements`, which
`fusion` joins into loops, `source` writes as C and `compiler` builds. `program` runs those, and `calls` to torch.
"""

from .closure import RecordedClosure
from .compiler import Compiler
from .recorder import note_host_value, on_host
from .trace import Problem

__all__ = ["Compiler", "Problem", "RecordedClosure", "note_host_value", "on_host"]
