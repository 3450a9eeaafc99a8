"""Run each line of standard input, a script's or `gatherrl`'s, under a cap on memory. Print how each ends, as JSON.

One process takes them all, since a refusal is quick and importing torch is not.
"""

import json
import resource
import shlex
import sys

import psutil
from support import module_of

from gpu_benchmark import cli
from gpu_buffers.run import Run, launch

ROOM = 2 * 10**9


class Began(BaseException):
    """Training has been reached."""


def begin(run):
    """Unless the line is to go on to its first update."""
    if "--learning-starts" not in sys.argv:
        raise Began
    return enter(run)


def ending_of(program, *flags):
    try:
        if program == "gatherrl":
            cli.main(flags)
        else:
            module, sys.argv[1:] = module_of(program), ["--device", "cpu", *flags]
            launch(module.main, module.Args, module.PRESETS)
    except SystemExit as stop:
        return str(stop.code)
    except Began:
        return "began"
    return "finished"


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + ROOM,) * 2)
    enter, Run.__enter__ = Run.__enter__, begin
    endings = {line: ending_of(*shlex.split(line)) for line in sys.stdin.read().splitlines()}
    print(json.dumps(endings))
