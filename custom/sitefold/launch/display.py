"""A run's progress: a live table on a terminal, and plain lines anywhere else."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sitefold.runs.events import Event, describe
from sitefold.terminal import printable, unguarded


def print_plainly(event: Event) -> None:
    if line := describe(event):
        stream = sys.stderr if event["kind"] in ("fault", "account", "stall") else sys.stdout
        try:
            print(printable(line), file=stream, flush=True)
        except OSError:  # neither `| head` nor a closed terminal is a reason to lose a run
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def open_display(quiet: bool, plain: bool = False) -> Iterator[Callable[[Event], None]]:
    if quiet:
        yield lambda event: None
    elif not plain and unguarded(sys.stdout).isatty() and os.environ.get("TERM") != "dumb":
        from sitefold.launch.live import live_table

        with live_table() as show:
            yield show
    else:
        yield print_plainly
