"""Lets a transfer on a slow link take any time while it moves, by NVFlare's internals.

NVFlare's own limits are on the whole transfer. They are not simply raised: a reply that is lost with a broken link
would then block its site for as long.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from nvflare.apis.fl_constant import ReturnCode, ServerCommandNames
from nvflare.app_common.streamers.file_streamer import FileStreamer
from nvflare.fuel.f3.cellnet.cell import Cell
from nvflare.fuel.f3.cellnet.defs import CellChannel, MessageHeaderKey
from nvflare.fuel.f3.cellnet.fqcn import FQCN
from nvflare.fuel.f3.message import Message
from nvflare.fuel.f3.streaming.download_service import OBJ_DOWNLOADER_CHANNEL
from nvflare.fuel.f3.streaming.stream_const import StreamHeaderKey
from nvflare.fuel.flare_api.flare_api import Session
from nvflare.fuel.hci.proto import StreamChannel, StreamTopic
from nvflare.private.stream_runner import HeaderKey

from sitefold.processes import repeating

PIECE_SECONDS = 300.0  # for each megabyte to or from an admin, where NVFlare gives 5
SLOWEST_LINK = 20_000  # bytes a second
_KEEP_ALIVE_SECONDS = 60.0


def allow_slow_server(cell: Cell, heard: Callable[[str], None]) -> None:
    """Tell `heard` of each megabyte that a site uploads, since its heartbeats queue behind them."""
    _resend_pieces_late(cell)
    # The origin's name is any relays', the site's and the job's, joined by dots.
    _on_pieces(cell, CellChannel.RETURN_ONLY, lambda origin: heard(FQCN.split(origin)[-2:][0]))


def _resend_pieces_late(cell: Cell) -> None:
    """NVFlare sends a piece of a model again every 5 s until it has arrived. On a slow link the copies crowd it out."""
    send = cell.send_blob

    def send_once(channel: str, topic: str, *arguments: Any, **options: Any) -> Any:
        future = send(channel, topic, *arguments, **options)
        if channel == CellChannel.RETURN_ONLY and topic.startswith(OBJ_DOWNLOADER_CHANNEL):
            future.task_handle.retry_wait = max(future.task_handle.retry_wait, future.get_size() / SLOWEST_LINK)
        return future

    cell.send_blob = send_once


def allow_slow_site(cell: Cell) -> None:
    """Wait for the server's reply to a result while it still pulls tensors. NVFlare alone waits 300 s in all."""
    _resend_pieces_late(cell)
    pulled = threading.Event()
    _on_pieces(cell, OBJ_DOWNLOADER_CHANNEL, lambda origin: pulled.set())
    send = cell.send_request

    def has_moved() -> bool:
        moved = pulled.is_set()
        pulled.clear()
        return moved

    def send_patiently(*arguments: Any, **options: Any) -> Any:
        if options.get("topic") == ServerCommandNames.SUBMIT_UPDATE:
            pulled.clear()
            options.setdefault("progress_wait_cb", has_moved)
        return send(*arguments, **options)

    cell.send_request = send_patiently


def _on_pieces(cell: Cell, channel: str, arrived: Callable[[str], None]) -> None:
    def look(message: Message) -> None:
        if message.get_header(StreamHeaderKey.CHANNEL) == channel:
            arrived(message.get_header(MessageHeaderKey.ORIGIN, ""))

    cell.core_cell.add_incoming_request_filter("*", "*", look)  # a narrower filter would hide NVFlare's own


def allow_slow_admin(session: Session) -> None:
    """Give each piece of an admin's uploads and downloads `PIECE_SECONDS`."""
    session.api.file_download_progress_timeout = max(session.api.file_download_progress_timeout, PIECE_SECONDS)
    session.api.upload_file = partial(_upload, session)


def _upload(session: Session, file: str, connection: Any) -> Any:
    """As `AdminAPI.upload_file`, which has no setting for its limit."""

    def keep_alive() -> None:  # the server takes an uploading admin for idle, and logs it out after half an hour
        with suppress(Exception):
            session.get_connected_client_list()

    with repeating(keep_alive, _KEEP_ALIVE_SECONDS), session.api.new_context() as fl_ctx:
        code, replies = FileStreamer.stream_file(
            channel=StreamChannel.UPLOAD,
            topic=StreamTopic.FOLDER,
            stream_ctx={"conn_data": connection.close()},
            targets=[FQCN.ROOT_SERVER],
            file_name=file,
            fl_ctx=fl_ctx,
            chunk_timeout=PIECE_SECONDS,
        )
    return replies[FQCN.ROOT_SERVER].get_header(HeaderKey.END_RESULT) if code == ReturnCode.OK else None
