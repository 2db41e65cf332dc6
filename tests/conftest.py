import compileall
import gc
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and spinning threads would fight
gc.set_threshold(50_000)  # at the default of 700, a fifth of the time of each large import goes to the collector

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--gpu-tests-on",
        choices=("cuda", "cpu"),
        help="cuda: fail without a GPU; cpu: rehearse the GPU tests. Else they skip, or use a stand-in.",
    )


def has_gpu():
    import torch

    return torch.cuda.is_available()


def pytest_configure(config):
    # Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile the package anew.
    compileall.compile_dir(config.rootpath / "custom/sitefold", quiet=2)
    if config.getoption("--gpu-tests-on") == "cuda" and not has_gpu():
        raise pytest.UsageError(
            f"The GPU tests need a CUDA device, and the torch of {sys.executable} can use none. Check nvidia-smi, "
            "CUDA_VISIBLE_DEVICES and torch's build. `make test-gpu DEVICE=cpu` rehearses them on the CPU."
        )


def pytest_collection_modifyitems(config, items):
    rehearsing = config.getoption("--gpu-tests-on") == "cpu"
    for item in items:
        can_run = "gpu_or_stand_in" in item.fixturenames or (rehearsing and "device" in item.fixturenames)
        if item.get_closest_marker("gpu") and not can_run and not has_gpu():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    gc.freeze()  # what the imports made lasts, so no collection need walk it


@pytest.fixture(scope="session")
def device(pytestconfig):
    """Where a test marked `gpu` computes: "cuda", or "cpu" in a rehearsal."""
    return pytestconfig.getoption("--gpu-tests-on") or "cuda"


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """No test downloads anything or writes to the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SITEFOLD_OFFLINE", "1")
        patch.setenv("SITEFOLD_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("SITEFOLD_OUT", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Only a loss of power could show a missing fsync. `fstat` still refuses a closed file; commands still sync."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda file: os.fstat(file if isinstance(file, int) else file.fileno()))
        yield


@pytest.fixture(scope="session")
def forks(isolated_environment):
    """`forks.sitefold(...)` runs the command with processes forked from servers that have made their imports."""
    from shared_forks import SharedForks
    from sitefold.processes import ProcessTree

    with ProcessTree() as tree:
        yield SharedForks(tree)


@pytest.fixture
def real_data():
    """`real_data("cifar10")` is that folder under SITEFOLD_DATA; the test skips where it is missing."""

    def find(name):
        root = os.environ.get("SITEFOLD_DATA")
        if not root or not (Path(root) / name).is_dir():
            pytest.skip(f"SITEFOLD_DATA has no {name}")
        return Path(root) / name

    return find
