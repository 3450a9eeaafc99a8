"""The process in which one contender is measured. Its arguments are the cores to run on.

The first line of input names a function of this package that returns a `Trial`, and gives its arguments. Each later
line asks for one repeat. Every line is answered by a line of JSON.
"""

import importlib
import json
import os
import sys
from importlib.metadata import version

from .timing import Trial


def serve(cores: set[int]) -> None:
    """Answer requests until the input ends."""
    # Libraries size their thread pools on import, so pinning comes first.
    if cores:
        os.sched_setaffinity(0, cores)
    # Whatever a library prints goes to the log, and not among the replies.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    request = json.loads(sys.stdin.readline())
    module, _, function = request["worker"].partition(":")
    trial: Trial = getattr(importlib.import_module(module, __package__), function)(**request["arguments"])
    versions = {package: version(package) for package in request["packages"]}
    ready = {"startup_seconds": trial.startup_seconds, "peak_bytes": trial.peak_bytes, "versions": versions}
    print(json.dumps(ready), file=replies, flush=True)
    while sys.stdin.readline():
        print(json.dumps({"seconds": trial.repeat()}), file=replies, flush=True)


if __name__ == "__main__":
    serve({int(core) for core in sys.argv[1:]})
