"""Data workers must not depend on Python's default start method, which from 3.14 is a fork server."""

import multiprocessing
import os

import pytest

from data_support import read, user_data, whole


@pytest.mark.parametrize("default", ["forkserver", "spawn"])
def test_workers_read_a_data_set_that_cannot_be_pickled(request, monkeypatch, default):
    before = multiprocessing.get_start_method(allow_none=True)
    request.addfinalizer(lambda: multiprocessing.set_start_method(before, force=True))
    multiprocessing.set_start_method(default, force=True)

    class Parents:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return float(os.getppid()), index % 2

    train = whole(user_data(monkeypatch, lambda path, train: Parents(), workers=1)).train
    assert read(train).inputs[0].tolist() == [os.getpid()] * 4
