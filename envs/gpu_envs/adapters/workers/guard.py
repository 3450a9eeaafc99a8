"""End a process and all that it started when this one ends, even by `kill -9`."""

import os
import subprocess

# `read` returns when the pipe's other end closes, which the system does for a dead process too.
WATCH = 'trap "" INT TERM USR1 HUP; read _; kill -9 -"$1" || kill -9 "$1"; [ -z "$2" ] || rm -rf "$2" || rm -rf "$2"'


class Guard:
    """A shell of its own does the watching, as a hung process cannot. `leader` must lead its process group."""

    def __init__(self, leader: int, scratch_folder: str = "") -> None:
        self._shell = None
        if os.name == "posix":
            self._shell = subprocess.Popen(
                ["/bin/sh", "-c", WATCH, "gatherrl-guard", str(leader), scratch_folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def fire(self) -> None:
        """Kill the group and remove its folder now."""
        shell, self._shell = self._shell, None
        if shell:
            shell.communicate(b"\n")
