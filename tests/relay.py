"""A network link on loopback that a test can cut, mend and slow down."""

import re
import socket
import threading
import time
from contextlib import suppress


class Relay:
    def __init__(self, target_port):
        self._target, self._sockets, self._up = ("127.0.0.1", target_port), [], True
        self.rate_up = self.rate_down = None  # bytes a second to and from the target; None is no limit
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def put_before(self, kit):
        """A site's or an admin's kit then reaches the server through this relay."""
        for file in (kit / "startup").glob("fed_*.json"):
            file.write_text(re.sub(rf'(:|"port": ){self._target[1]}\b', rf"\g<1>{self.port}", file.read_text()))

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                try:
                    if not self._up:
                        raise ConnectionError
                    far = socket.create_connection(self._target)
                except OSError:
                    near.close()
                    continue
                self._sockets += [near, far]
                for ends in ((near, far, lambda: self.rate_up), (far, near, lambda: self.rate_down)):
                    threading.Thread(target=_pump, args=ends, daemon=True).start()

    def cut(self):
        self._up = False
        while self._sockets:
            _hang_up(self._sockets.pop())

    def mend(self):
        self._up = True

    def close(self):
        self.cut()
        _hang_up(self._listener)


def _pump(source, sink, rate):
    with suppress(OSError):
        while data := source.recv(65536):
            if limit := rate():
                time.sleep(len(data) / limit)
            sink.sendall(data)
    _hang_up(sink)


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
