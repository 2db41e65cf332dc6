import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and spinning threads would fight

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if needing_gpu:
        import torch

        for item in needing_gpu:
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """No test downloads anything or writes to the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SITEFOLD_OFFLINE", "1")
        patch.setenv("SITEFOLD_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("SITEFOLD_OUT", raising=False)
        yield


@pytest.fixture
def real_data():
    """`real_data("cifar10")` is that folder under SITEFOLD_DATA; the test skips where it is missing."""

    def find(name):
        root = os.environ.get("SITEFOLD_DATA")
        if not root or not (Path(root) / name).is_dir():
            pytest.skip(f"SITEFOLD_DATA has no {name}")
        return Path(root) / name

    return find
