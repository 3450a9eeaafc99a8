"""`launch`: a script as a program."""

import sys
from collections.abc import Callable

from .messages.redaction import note_typed, redacted, scrubbing_output
from .startup import process
from .startup.parsing import ArgsT, Presets, parse_args
from .startup.sizes import Sizes, explaining_sizes
from .stopping.simulator_faults import noticing_hangs
from .store.settings import with_secrets
from .store.upgrade import require_run_args


def launch(main: Callable[[ArgsT], object], args_class: type[ArgsT], presets: Presets | None = None) -> None:
    """Parse the command line and call `main`."""
    process.note_start()
    process.tune_process()
    with scrubbing_output(), process.refusals_as_messages(), noticing_hangs():
        process.prepare_signals()
        require_run_args(args_class)
        note_typed(sys.argv[1:])
        args = parse_args(args_class, presets)
        redacted(vars(args))
        vars(args)["env_kwargs"] = with_secrets(vars(args)["env_kwargs"])  # as a sweep's --dry-run lists them
        with explaining_sizes(Sizes.of(args)):
            main(args)
