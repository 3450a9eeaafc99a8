"""A trace's operations as plain C, for a CPU.

The rows in `operations` turn each operation into `statements`, which `fusion` joins into loops, `source` writes as C
and `compiler` builds.
"""
