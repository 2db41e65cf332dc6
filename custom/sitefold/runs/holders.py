"""Whether a run is alive, and asking it to stop. Both go by files, so no pid is trusted and no signal is sent.

The roles are those of `RunFolder.lock`: the command that started the run, and the process that writes it.
"""

import fcntl
from pathlib import Path
from typing import Literal

from sitefold.errors import InputError
from sitefold.runs.folder import RunFolder

Role = Literal["launcher", "server"]
STOPPED = "Stopped by `sitefold stop`."


class LetGo(KeyboardInterrupt):
    """The command must end, but nobody asked to end the run: one that can go on without the command is left alone."""


def holder(folder: RunFolder) -> Role | None:
    """The launcher before the server, as it answers for it."""
    return "launcher" if _holds(folder, "launcher") else "server" if _holds(folder, "server") else None


def stop_request(folder: RunFolder, role: Role) -> Path:
    """Whoever takes the role's lock removes a request that was meant for an earlier holder."""
    return folder.path / f".{role}.stop"


def _holds(folder: RunFolder, role: Role) -> bool:
    try:
        with (folder.path / f".{role}.lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)  # shared: two that look do not see each other
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    except OSError as error:
        raise InputError(f"Cannot tell whether the run in {folder.path} is alive: {error.strerror}.") from None
    return False
