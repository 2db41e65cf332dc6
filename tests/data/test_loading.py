"""A user's data set that opens its file or connection once, read by several workers."""

import multiprocessing
import os
import socket
import sqlite3
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
import torch

from data_support import CPU, read, user_data, whole
from sitefold.data.base import Request
from sitefold.errors import InputError

COUNT, RECORD = 24, 5000
RECORDS = b"".join(bytes([number]) * RECORD for number in range(COUNT))


class Fetched:
    def __init__(self, fetch):
        self.fetch = fetch

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return float(self.fetch(index)), index % 2


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def fetched(monkeypatch, opening, workers=2):
    train = whole(user_data(monkeypatch, lambda path, train: Fetched(opening()), workers=workers)).train
    requests = [Request(rows) for rows in torch.arange(COUNT).split(4)]
    return [value for batch in train.batches(requests, CPU) for value in batch.inputs[0].tolist()]


def slowly(file):
    def fetch(index):
        file.seek(index * RECORD)
        time.sleep(0.002)  # another worker seeks meanwhile
        return file.read(RECORD)[-1]

    return fetch


@pytest.mark.parametrize(("mode", "buffering"), [("rb", 0), ("rb", -1), ("r+b", 0)])
def test_an_open_file(tmp_path, monkeypatch, stack, mode, buffering):
    (path := tmp_path / "records").write_bytes(RECORDS)
    assert fetched(monkeypatch, lambda: slowly(stack.enter_context(path.open(mode, buffering)))) == list(range(COUNT))


def test_a_file_that_has_no_name(monkeypatch):
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(RECORDS)
        assert fetched(monkeypatch, lambda: slowly(file)) == list(range(COUNT))


def test_a_zip_file(tmp_path, monkeypatch):
    with zipfile.ZipFile(path := tmp_path / "records.zip", "w") as archive:
        for number in range(COUNT):
            archive.writestr(str(number), bytes([number]) * 20_000)

    def fetch(index):
        with archive.open(str(index)) as member:
            time.sleep(0.002)
            return member.read()[-1]

    with zipfile.ZipFile(path) as archive:
        assert fetched(monkeypatch, lambda: fetch) == list(range(COUNT))


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_an_sqlite_file(tmp_path, monkeypatch, journal):
    with closing(sqlite3.connect(tmp_path / "records.db", isolation_level=None)) as database:
        database.executescript(f"pragma journal_mode = {journal}; pragma cache_size = 1; create table t (record)")
        database.executemany("insert into t values (?)", [[bytes([number]) * RECORD] for number in range(COUNT)])

        def fetch(index):
            return database.execute("select record from t where rowid = ?", [index + 1]).fetchone()[0][-1]

        assert fetched(monkeypatch, lambda: fetch) == list(range(COUNT))


def test_workers_write_to_one_log_without_overwriting(tmp_path, monkeypatch):
    parent = os.getpid()
    with (tmp_path / "log").open("wb", buffering=0) as log:
        fetched(monkeypatch, lambda: lambda index: log.write(b"x") if os.getpid() != parent else 0)
    assert (tmp_path / "log").read_bytes() == b"x" * COUNT


@pytest.fixture
def connect(stack):
    """Opens a connection to an echo of its own, and returns how to fetch through it."""
    echoes = stack.enter_context(ThreadPoolExecutor(4))

    def opening():
        client, server = map(stack.enter_context, socket.socketpair())
        stack.callback(client.shutdown, socket.SHUT_RDWR)
        echoes.submit(lambda: [server.send(asked) for asked in iter(lambda: server.recv(1), b"")])
        return lambda index: client.send(bytes([index])) and client.recv(1)[0]

    return opening


def test_a_connection_serves_one_worker_and_is_refused_for_more(monkeypatch, connect):
    assert fetched(monkeypatch, connect, workers=1) == list(range(COUNT))
    with pytest.raises(InputError, match=r"one connection.*data\.workers"):
        fetched(monkeypatch, connect)


def test_an_idle_connection_is_harmless(monkeypatch, connect):
    assert fetched(monkeypatch, lambda: connect() and int) == list(range(COUNT))


def test_workers_read_a_data_set_that_cannot_be_pickled(request, monkeypatch):
    before = multiprocessing.get_start_method(allow_none=True)
    request.addfinalizer(lambda: multiprocessing.set_start_method(before, force=True))
    multiprocessing.set_start_method("forkserver", force=True)

    class Parents:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return float(os.getppid()), index % 2

    train = whole(user_data(monkeypatch, lambda path, train: Parents(), workers=1)).train
    assert read(train).inputs[0].tolist() == [os.getpid()] * 4
