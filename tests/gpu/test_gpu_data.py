"""Each kind of data gives a GPU the batches that it gives the CPU."""

import pytest
import torch
from torch.utils.data import TensorDataset, default_collate

from data_support import folder_data, read, user_data, whole, write_noise

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu_or_stand_in")]


def assert_as_on_the_cpu(samples, device, seed):
    torch.ones(1, device=device)  # as in a run, workers fork from a process that already uses the GPU
    found, expected = read(samples, [3, 0, 2], seed, torch.device(device)), read(samples, [3, 0, 2], seed)
    assert {found.inputs[0].device.type, found.labels.device.type} == {device}
    torch.testing.assert_close(found.inputs[0].cpu(), expected.inputs[0])
    assert torch.equal(found.labels.cpu(), expected.labels)


@pytest.mark.parametrize("seed", [pytest.param(None, marks=pytest.mark.lengthy), 5], ids=["plain", "augmented"])
@pytest.mark.parametrize(
    "settings",
    [{"image_size": 16}, {"image_size": 16, "padding": "reflect"}, {"image_size": 72, "workers": 2}],
    ids=["resident", "reflected", "streamed"],
)
def test_images(tmp_path, device, settings, seed):
    for number in range(12):
        write_noise(tmp_path / "ab"[number % 2] / f"{number}.png", number, (90, 80))
    train = whole(folder_data(tmp_path, **settings)).train
    assert_as_on_the_cpu(train.subset(torch.tensor([6, 1, 3, 4])), device, seed)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_users_data_set(monkeypatch, device, workers):
    samples = [(torch.full((3,), float(number)), number % 2) for number in range(8)]
    train = whole(user_data(monkeypatch, lambda path, train: samples, workers=workers)).train
    assert_as_on_the_cpu(train, device, seed=5)


def test_a_users_data_set_may_lie_on_the_gpu(monkeypatch, device):
    samples = TensorDataset(torch.arange(24.0, device=device).view(8, 3), torch.arange(8, device=device) % 2)
    assert_as_on_the_cpu(whole(user_data(monkeypatch, lambda path, train: samples)).train, device, seed=5)


def expanded(samples):
    inputs, labels = default_collate(samples)
    return inputs.expand(-1, 3), labels


@pytest.mark.parametrize("workers", [0, 2])
def test_a_users_batches_may_be_expanded(monkeypatch, device, workers):
    samples = [(torch.tensor([float(number)]), number % 2) for number in range(8)]
    data = user_data(monkeypatch, lambda path, train: samples, workers=workers, collate=f"{__name__}:expanded")
    assert_as_on_the_cpu(whole(data).train, device, seed=5)
