"""Messages between a site's agent and its first rank: a JSON header, then raw arrays, over a private socket."""

import json
import socket
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from sitefold.memory import WORTH_RELEASING, release_freed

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
