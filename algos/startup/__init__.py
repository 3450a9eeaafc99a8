"""A script may import this before torch, whose import takes seconds, so that a signal in that time does no harm.

There is nothing to save yet. So Ctrl-C ends the process at once, with no traceback, and SIGUSR1 is ignored.
`launch` takes over from here. This is not in `gpu_buffers.run`, since importing that imports torch.
"""

import signal
import threading

if threading.current_thread() is threading.main_thread():
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if hasattr(signal, "SIGUSR1") and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
