import shutil

import pytest

from in_memory import federate


@pytest.fixture(scope="session")
def _finished_once(tmp_path_factory):
    return federate(tmp_path_factory.mktemp("finished") / "run")


@pytest.fixture
def finished(_finished_once, tmp_path):
    """A copy of one finished run of three rounds."""
    return shutil.copytree(_finished_once, tmp_path / "run")
