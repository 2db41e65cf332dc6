import sys

import pytest
import torch

from stand_in_gpu import StandInGpu


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)  # as a rank sets it when it takes a GPU
    with StandInGpu() as gpu:
        yield gpu
    if transformers := sys.modules.get("transformers"):
        transformers.utils.is_torch_cuda_available.cache_clear()


@pytest.fixture
def gpu_or_stand_in(request, device):
    """For a test that stays in this process: on a machine with no GPU it runs on the stand-in, and does not skip."""
    if device == "cuda" and not torch.cuda.is_available():
        request.getfixturevalue("stand_in")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A host with no network may lack the large libraries for tables and texts. Their tests then skip."""
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if error.name in ("polars", "transformers", "peft"):
            pytest.skip(f"needs {error.name}")
        raise
