"""Stall detection: a deadline that a site's ranks move on as long as they make progress.

While the first rank makes progress it keeps a deadline in the future, as a file's time. Another process reads it,
since a hung one may be unable to say anything.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

PATIENCE, _MOST_PATIENCE = 60.0, 600.0
_FILE = ".deadline"
_steps = 0


def note_step(*_: object) -> None:
    """Count a step, a scored batch, or a spell of waiting for the server as progress."""
    global _steps
    _steps += 1


def watch_progress(folder: Path) -> None:
    """Keep this process's deadline in the folder, from a thread."""
    threading.Thread(target=keep_deadline, args=[folder], daemon=True).start()


def keep_deadline(folder: Path, sleep: Callable[[float], None] = time.sleep) -> None:
    """Move the deadline on after each step, and for a while also as threads enter other functions, as in loading."""
    steps, functions, patience = _steps, set[object](), PATIENCE
    stepped = moved = time.time()
    while True:
        now, before = time.time(), functions
        functions = {frame.f_code for frame in sys._current_frames().values()}
        if steps != _steps:
            steps, stepped = _steps, now
        if stepped == now or (functions != before and now - stepped < _MOST_PATIENCE):
            patience, moved = min(max(patience, 2 * (now - moved)), _MOST_PATIENCE), now  # a pause may come again
            with suppress(OSError):
                os.close(os.open(folder / _FILE, os.O_CREAT, 0o600))
                os.utime(folder / _FILE, (now, now + patience))
        sleep(0.5)


def is_stalled(folder: Path, since: float) -> bool:
    """Whether the site's ranks, which got their task at the time `since`, have passed their deadline."""
    with suppress(OSError):
        since = max(since, (folder / _FILE).stat().st_mtime - PATIENCE)
    return time.time() > since + PATIENCE
