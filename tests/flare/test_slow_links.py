"""What `flare/wire.py` relies on inside NVFlare. `benchmarks/slow_links.py` does the same at full length."""

import inspect
import threading
import time

import numpy as np
import pytest
from nvflare.apis.fl_constant import ServerCommandNames
from nvflare.app_common.decomposers.numpy_decomposers import NumpyArrayDecomposer
from nvflare.fuel.f3.cellnet.cell import Cell
from nvflare.fuel.f3.cellnet.defs import CellChannel, MessageHeaderKey, ReturnCode
from nvflare.fuel.f3.cellnet.utils import make_reply
from nvflare.fuel.f3.message import Message
from nvflare.fuel.f3.streaming.byte_streamer import TxTask
from nvflare.fuel.hci.client import api, file_transfer
from nvflare.fuel.utils import fobs
from nvflare.private.fed.client.communicator import Communicator

from sitefold.flare.wire import SLOWEST_LINK, allow_slow_server, allow_slow_site
from sitefold.processes import reserve_port

SUBMIT = {"channel": CellChannel.SERVER_COMMAND, "topic": ServerCommandNames.SUBMIT_UPDATE}
LIMIT = 1.0  # for NVFlare's 300 s


@pytest.fixture
def cells():
    fobs.register(NumpyArrayDecomposer)
    with reserve_port() as port:
        url = f"tcp://127.0.0.1:{port.getsockname()[1]}"
        server, site = (Cell(name, url, secure=False, credentials={}) for name in ("server", "north"))
        server.start()
        site.start()
        while not site.is_cell_connected("server"):
            time.sleep(0.01)
        yield server, site
        site.stop()
        server.stop()


def test_a_result_is_waited_for_only_while_the_server_pulls_it(cells):
    server, site = cells
    verdicts, released, heard = [], threading.Event(), []
    send = site.send_request

    def recording(**options):
        has_moved = options["progress_wait_cb"]
        return send(**options | {"progress_wait_cb": lambda: verdicts.append(has_moved()) or verdicts[-1]})

    site.send_request = recording
    send_blob, streams = site.send_blob, []
    site.send_blob = lambda *given, **options: streams.append(send_blob(*given, **options)) or streams[-1]
    allow_slow_site(site)
    allow_slow_server(server, heard.append)
    server.register_request_cb(**SUBMIT, cb=lambda request: released.wait() and make_reply(ReturnCode.OK))
    try:
        for limit in (LIMIT, 10 * LIMIT, 60 * LIMIT):  # on a busy machine the first pull may come later than that
            verdicts.clear()
            request = Message({}, {"weights": np.zeros(2**20, np.float32)})
            reply = site.send_request(**SUBMIT, target="server", request=request, timeout=limit)
            if True in verdicts:
                break
    finally:
        released.set()
    assert verdicts[0] and not verdicts[-1]  # it outlasted the limit, and gave up once nothing moved
    assert reply.get_header(MessageHeaderKey.RETURN_CODE) == ReturnCode.TIMEOUT
    assert set(heard) == {"north"}
    piece = max(streams, key=lambda stream: stream.get_size()).task_handle
    assert piece.reliable and piece.retry_wait >= 2**22 / SLOWEST_LINK


def test_nvflare_still_goes_through_what_is_replaced():
    assert "self.cell.send_request(" in (source := inspect.getsource(Communicator.submit_update))
    assert "topic=ServerCommandNames.SUBMIT_UPDATE" in source
    assert "self.retry_wait" in inspect.getsource(TxTask._retry_task)
    assert "api.upload_file(self.file_name, conn)" in inspect.getsource(file_transfer)
    assert "per_request_timeout=self.file_download_progress_timeout" in inspect.getsource(api.AdminAPI.download_file)
    assert '{"conn_data": conn.close()}' in inspect.getsource(api.AdminAPI.upload_file)
