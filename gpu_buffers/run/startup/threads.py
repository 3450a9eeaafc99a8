"""Keep torch's threads from spinning on cores that another program needs."""

import functools
import os
import threading

import torch

MOST_IDLE_TEAMS = 4


@functools.cache
def stop_idle_spinning() -> None:
    """After a parallel operation, GNU OpenMP's threads spin for milliseconds. Two runs then wait for each other's.

    OMP_WAIT_POLICY is read as torch is imported, too early for us. But the library also stops spinning once it has
    more threads than there are cores, so this starts teams that it counts and that never work again. Unlike using
    fewer threads, that changes no result.
    """
    threads = torch.get_num_threads()
    if threads == 1 or not hasattr(os, "sched_getaffinity"):
        return
    teams = (len(os.sched_getaffinity(0)) - threads) // (threads - 1) + 1

    def start_team_and_sleep(started: threading.Event) -> None:
        torch.ones(threads * 2**16, dtype=torch.uint8)
        started.set()
        threading.Event().wait()

    for _ in range(teams if teams <= MOST_IDLE_TEAMS else 0):
        threading.Thread(target=start_team_and_sleep, args=(started := threading.Event(),), daemon=True).start()
        started.wait()
