"""Where a site's first rank gets its tasks: from the site's agent, or from a server of its own in memory."""

import select
import socket
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from sitefold.messages import Reply, StepLog
from sitefold.rounds.schedule import all_exchanges
from sitefold.runs.events import Event
from sitefold.runs.folder import RunFolder
from sitefold.runs.request import RunRequest
from sitefold.server.federation import Federation
from sitefold.server.run import Run
from sitefold.settings.job import Job
from sitefold.site.channel import SOCKET_NAME, receive_message, send_message
from sitefold.site.spec import SiteSpec
from sitefold.tensors import Weights

Received = tuple[dict[str, Any] | None, Weights]  # an instruction's fields, or None when the run is over


class Link(Protocol):
    def ready(self, seconds: float) -> bool:
        """Wait this long at most; True when `receive` would not wait."""

    def receive(self) -> Received: ...

    def send(self, reply: Reply, tensors: Weights) -> None:
        """It may empty `tensors`."""

    def log(self, log: StepLog) -> None: ...


class AgentLink:
    def __init__(self, spec: SiteSpec) -> None:
        assert spec.scratch
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(str(spec.scratch / SOCKET_NAME))

    def ready(self, seconds: float) -> bool:
        return bool(select.select([self._socket], [], [], seconds)[0])

    def receive(self) -> Received:
        fields, arrays = receive_message(self._socket)
        return fields["task"], {key: torch.from_numpy(array) for key, array in arrays.items()}

    def send(self, reply: Reply, tensors: Weights) -> None:
        arrays = {key: tensors.pop(key).numpy() for key in list(tensors)}
        send_message(self._socket, {"reply": reply.model_dump()}, arrays)

    def log(self, log: StepLog) -> None:
        send_message(self._socket, {"log": log.model_dump()}, {})


class LocalLink:
    """A federation of one, so that a local run is the same loop and writes the same folder."""

    def __init__(self, spec: SiteSpec, listener: Callable[[Event], None] | None = None) -> None:
        assert spec.run_folder
        self._site = spec.site
        request = RunRequest(id=spec.run_id, resume=spec.resume, sites=[spec.site])
        self.run = Run(Job(spec.job_name, spec.app, spec.settings), RunFolder(spec.run_folder), request, listener)
        self._exchanges = all_exchanges(Federation(self.run), [spec.site])

    def ready(self, seconds: float) -> bool:
        return True

    def receive(self) -> Received:
        exchange = next(self._exchanges, None)
        if exchange is None:
            self.run.close()
            return None, {}
        self._exchange = exchange
        return exchange.instructions[self._site].model_dump(), dict(exchange.tensors[self._site])

    def send(self, reply: Reply, tensors: Mapping[str, Tensor]) -> None:
        self._exchange.deliver(self._site, reply.model_dump(), tensors)

    def log(self, log: StepLog) -> None:
        self.run.journal.add_step(self._site, log)
