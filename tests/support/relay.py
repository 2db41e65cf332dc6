"""A network link on loopback that a test can cut, mend and slow down."""

import queue
import re
import socket
import threading
import time
from contextlib import suppress


class Relay:
    def __init__(self, target_port):
        self._target, self._sockets, self._up = ("127.0.0.1", target_port), [], True
        self.rate_up = self.rate_down = None  # bytes a second to and from the target; None is no limit
        self.delay = 0.0  # seconds, each way
        self.carried = 0  # bytes, both ways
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
                for end in (near, far):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for ends in ((near, far, lambda: self.rate_up), (far, near, lambda: self.rate_down)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, rate):
        on_the_way = queue.Queue(64)
        threading.Thread(target=_deliver, args=(on_the_way, source, sink), daemon=True).start()
        with suppress(OSError):
            while data := source.recv(65536):
                self.carried += len(data)
                if limit := rate():
                    time.sleep(len(data) / limit)
                on_the_way.put((time.monotonic() + self.delay, data))
        on_the_way.put(None)

    def cut(self):
        self._up = False
        while self._sockets:
            _hang_up(self._sockets.pop())

    def mend(self):
        self._up = True

    def close(self):
        self.cut()
        _hang_up(self._listener)


def _deliver(on_the_way, source, sink):
    for due, data in iter(on_the_way.get, None):
        time.sleep(max(0.0, due - time.monotonic()))
        try:
            sink.sendall(data)
        except OSError:
            _hang_up(source)
    _hang_up(sink)


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
