"""`--detach`: the run goes on in a process with no terminal, and the command returns once it has started."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sitefold.errors import RunError
from sitefold.files import open_private
from sitefold.runs.folder import RunFolder
from sitefold.runs.holders import LetGo

Started = Callable[[RunFolder], None]
LOG_NAME = "command.log"


def detach(run: Callable[[Started], None]) -> Path:
    """Call it before any thread is started. Until the run has started, it prints and fails as in the foreground."""
    sys.stdout.flush()
    ours, theirs = os.pipe()
    if not (child := os.fork()):
        os.close(ours)
        os.setsid()
        signal.signal(signal.SIGTERM, _let_go)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        _close_inherited_files(but=theirs)
        run(lambda folder: _leave_terminal(folder, theirs))
        sys.exit(0)
    os.close(theirs)
    with os.fdopen(ours, "rb") as news:
        try:
            folder = news.read()
        except LetGo:  # a lost terminal is what --detach is for
            sys.exit(1)
        except KeyboardInterrupt:
            os.kill(child, signal.SIGINT)  # our own child, not yet waited for: the pid cannot be another's
            folder = b""
    if folder:
        return Path(os.fsdecode(folder))
    if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) < 0:
        raise RunError(f"The run was killed by {signal.Signals(-status).name} before it started.")
    sys.exit(status)  # it has said why


def _let_go(number: int, frame: object) -> None:
    """This machine's shutdown is no reason to stop a job at a server."""
    signal.signal(number, signal.SIG_DFL)
    raise LetGo("Interrupted.")


def _close_inherited_files(but: int) -> None:
    """Whoever waits for the other end of one would wait for the whole run. Python's own are not inheritable."""
    for number in [int(path.name) for path in Path("/dev/fd").iterdir()]:
        with suppress(OSError):
            if number > 2 and number != but and os.get_inheritable(number):
                os.close(number)


def _leave_terminal(folder: RunFolder, news: int) -> None:
    with open_private(folder.logs / LOG_NAME, "a") as log:  # a site's error may name a patient's file
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    with suppress(BrokenPipeError), os.fdopen(news, "wb") as pipe:
        pipe.write(os.fsencode(folder.path))
