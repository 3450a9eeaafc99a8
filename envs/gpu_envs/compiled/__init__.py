"""A simulator that is written for one copy in plain Python, and that Numba compiles and runs over all copies.

`source` and `lowering` rewrite its methods, and `fields` lays its attributes out in tensors. `trial` plays it as
Python, to find those attributes and to check the `kernels`. `copies` is the batched environment around them.
"""

from .simulator import CompiledEnv

__all__ = ["CompiledEnv"]
