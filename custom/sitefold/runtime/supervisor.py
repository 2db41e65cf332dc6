"""Keeps a site's ranks running from task to task, and answers for them when they crash or hang.

The agent and the first rank talk over a private socket: each message is a JSON header, then raw arrays.
"""

import errno
import json
import os
import queue
import shutil
import socket
import struct
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from sitefold.errors import RunError
from sitefold.files import make_private_folder, open_private
from sitefold.protocol.messages import Instruction, Reply
from sitefold.runtime.devices import Placement
from sitefold.runtime.group import LOG_NAME, RankGroup
from sitefold.runtime.memory import WORTH_RELEASING, release_freed
from sitefold.runtime.nodes import Failure
from sitefold.runtime.spec import SiteSpec

_LOOK_EVERY = 0.1
EXIT_GRACE = 20.0  # for what a user's script does after its last round
Arrays = dict[str, np.ndarray]
SOCKET_NAME = "agent.sock"
_LENGTH = struct.Struct("!Q")


def send_message(connection: socket.socket, fields: Mapping[str, Any], arrays: Arrays) -> None:
    """It empties `arrays` as it goes, so that the two ends together hold a large model only once."""
    shapes = {key: [array.dtype.str, array.shape] for key, array in arrays.items()}
    header = json.dumps([fields, shapes]).encode()
    connection.sendall(_LENGTH.pack(len(header)) + header)
    sent = 0
    for key in shapes:
        sent += arrays[key].nbytes
        connection.sendall(np.ascontiguousarray(arrays.pop(key)).reshape(-1).view(np.uint8).data)
        if sent >= WORTH_RELEASING:
            sent = 0
            release_freed()


def receive_message(connection: socket.socket) -> tuple[dict[str, Any], Arrays]:
    """Raises EOFError when the other side has gone."""
    (length,) = _LENGTH.unpack(_read(connection, np.empty(_LENGTH.size, np.uint8)).tobytes())
    fields, shapes = json.loads(_read(connection, np.empty(length, np.uint8)).tobytes())
    return fields, {key: _read(connection, np.empty(shape, dtype)) for key, (dtype, shape) in shapes.items()}


def _read(connection: socket.socket, array: np.ndarray) -> np.ndarray:
    rest = array.reshape(-1).view(np.uint8).data
    while len(rest):
        count = connection.recv_into(rest)
        if not count:
            raise EOFError
        rest = rest[count:]
    return array


def failure_file(folder: Path, round_number: int) -> Path:
    return folder / "errors" / f"round-{round_number}.txt"


def record_failure(folder: Path, task: Instruction, failure: Failure) -> Reply:
    """The detail stays in the site's own folder; the reply holds only its kind."""
    with suppress(OSError, RunError):
        path = failure_file(folder, task.round)
        make_private_folder(path.parent)
        with open_private(path, "w") as file:
            print(failure.detail.rstrip(), file=file)
    write_to_log(folder, f"round {task.round} failed ({failure.kind}): {failure.detail}")
    return Reply(round=task.round, error="disk" if disk_is_full(folder, failure.detail) else failure.kind)


def disk_is_full(folder: Path, detail: str) -> bool:
    """By an error's words, or by the room that is left: a rank may have found none for its words."""
    with suppress(OSError):
        if min(shutil.disk_usage(place).free for place in (folder, tempfile.gettempdir())) < 2**16:
            return True
    return any(os.strerror(number) in detail for number in (errno.ENOSPC, errno.EDQUOT))


def write_to_log(folder: Path, text: str) -> None:
    with suppress(OSError), open_private(folder / LOG_NAME, "a") as log:
        print(time.strftime("%F %T"), text, file=log)


class _RunningRanks(RankGroup):
    """One life of the ranks. Threads do the socket's blocking work, so that a hung rank never blocks the agent."""

    def __init__(self, spec: SiteSpec, placement: Placement) -> None:
        super().__init__(spec, placement, spec.folder / LOG_NAME, self._listen)
        self.outbox: queue.SimpleQueue[tuple[dict[str, Any], Arrays] | None] = queue.SimpleQueue()
        self.inbox: queue.SimpleQueue[tuple[dict[str, Any], Arrays]] = queue.SimpleQueue()
        threading.Thread(target=self._write, daemon=True).start()

    def _listen(self, scratch: Path) -> None:
        self._listener = socket.create_server(str(scratch / SOCKET_NAME), family=socket.AF_UNIX)

    def _write(self) -> None:
        with suppress(OSError), self._listener.accept()[0] as connection:
            threading.Thread(target=self._read, args=[connection], daemon=True).start()
            while message := self.outbox.get():
                send_message(connection, *message)

    def _read(self, connection: socket.socket) -> None:
        with suppress(OSError, EOFError):
            while True:
                self.inbox.put(receive_message(connection))

    def close(self) -> None:
        super().close()
        self.outbox.put(None)
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


class Supervisor:
    def __init__(self, spec: SiteSpec, placement: Placement) -> None:
        self._spec, self._placement = spec, placement
        self._ranks = _RunningRanks(spec, placement)
        self._has_answered = False

    def perform(
        self, task: Instruction, arrays: Arrays, on_log: Callable[[dict[str, Any]], None]
    ) -> tuple[dict[str, Any], Arrays] | Failure:
        """The ranks' reply. After a failure they are started afresh, ready for the next round."""
        if self._has_answered and self._ranks.failure():
            self._restart()  # they died between rounds, which need cost no round
        deadline = time.monotonic() + task.timeout if task.timeout is not None else float("inf")
        self._ranks.outbox.put(({"task": task.model_dump()}, arrays))
        while True:
            with suppress(queue.Empty):
                fields, result = self._ranks.inbox.get(timeout=_LOOK_EVERY)
                if "reply" in fields:
                    self._has_answered = True
                    return fields["reply"], result
                on_log(fields["log"])
            if failure := self._failure(deadline):
                self._restart()
                return failure

    def _failure(self, deadline: float) -> Failure | None:
        if failure := self._ranks.failure():
            return failure
        if self._ranks.finished and self._ranks.inbox.empty():
            return Failure("crashed", "The script ended before the run did. It must loop over session.rounds().")
        if time.monotonic() > deadline:
            return Failure("timeout", "The ranks passed the task's deadline, and were ended.")
        return None

    def _restart(self) -> None:
        self._ranks.close()
        self._ranks = _RunningRanks(self._spec, self._placement)
        self._has_answered = False

    def close(self) -> None:
        train = self._spec.settings.train
        if self._has_answered and (train.script or train.nodes > 1):  # other ranks have nothing left to do
            self._ranks.outbox.put(({"task": None}, {}))
            deadline = time.monotonic() + EXIT_GRACE
            while not self._ranks.finished and time.monotonic() < deadline:
                time.sleep(_LOOK_EVERY)
        self._ranks.close()
