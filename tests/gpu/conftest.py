import pytest
import torch

from stand_in_gpu import StandInGpu


@pytest.fixture
def stand_in():
    with StandInGpu() as gpu:
        yield gpu


@pytest.fixture
def gpu_or_stand_in(request, device):
    """For a test that stays in this process: on a machine with no GPU it runs on the stand-in, and does not skip."""
    if device == "cuda" and not torch.cuda.is_available():
        request.getfixturevalue("stand_in")
