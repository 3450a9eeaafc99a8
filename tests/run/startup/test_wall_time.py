"""A run's wall time is its own."""

import sys

import pytest
from support import shell

# The child stands for a shell: it waits, notes the time, and then becomes the script.
SHELL = """import os, sys, time; time.sleep(2)
os.execv(sys.executable, [sys.executable, '-c', sys.argv[1], str(time.perf_counter())])"""
SCRIPT = """from gpu_buffers.run.startup.process import process_age
print(process_age(), time.perf_counter() - float(sys.argv[1]))"""


@pytest.mark.parametrize("first", ["import gpu_algos.startup", pytest.param("pass", marks=pytest.mark.slow)])
def test_what_a_shell_did_before_python_does_not_count(first):
    done = shell([sys.executable, "-c", SHELL, f"import sys, time; {first}; {SCRIPT}"])
    counted, since_exec = map(float, done.stdout.split())
    assert 0 < counted < since_exec + 1
