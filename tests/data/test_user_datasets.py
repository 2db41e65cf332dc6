import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, TensorDataset, random_split

from data_support import CPU, read, user_data, whole
from sitefold.data.base import Request
from sitefold.data.source import open_source
from sitefold.data.user_datasets import wrap_dataset
from sitefold.errors import InputError
from sitefold.protocol.summaries import DataSummary


class Noisy(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return (torch.rand(2), np.array([np.random.rand(), random.random()])), index % 3


class Named(list):
    classes = ("zebra", "ant")


@pytest.fixture
def loaded_by(monkeypatch):
    return partial(user_data, monkeypatch)


def global_states():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()


@pytest.mark.parametrize("workers", [0, 2])
def test_random_transforms_depend_on_seed_and_index_alone(workers):
    before = global_states()
    requests = [Request(torch.arange(6), 1), Request(torch.tensor([4, 1]), 1), Request(torch.arange(6), 2)]
    first, part, second = wrap_dataset(Noisy(), workers).batches(iter(requests), CPU)
    assert global_states() == before
    assert part.labels.tolist() == [1, 1]
    for place, alone in enumerate(read(wrap_dataset(Noisy()), seed=1).inputs):
        assert alone.dtype == torch.float32
        assert torch.equal(first.inputs[place], alone)
        assert torch.equal(part.inputs[place], alone[[4, 1]])
        assert len(torch.cat([alone, second.inputs[place]]).unique()) == 24


def test_unnamed_classes_are_counted_and_shared_out(loaded_by):
    data = loaded_by(
        lambda path, train: TensorDataset(torch.arange(60.0) + 100 * train, torch.arange(60) % 4), split="dirichlet"
    )
    source = open_source(data, 0)
    assert source.summary() == DataSummary(None, 4)
    shares = [read(source.site_data(DataSummary(None, 5), site, 2).train) for site in range(2)]
    inputs, labels = torch.cat([share.inputs[0] for share in shares]), torch.cat([share.labels for share in shares])
    assert sorted(inputs.tolist()) == list(range(100, 160))
    assert torch.equal(inputs.long() % 4, labels)
    with pytest.raises(InputError, match="need 4 outputs"):
        source.site_data(DataSummary(None, 3), 0, 1)


def test_named_classes_are_mapped_by_name(loaded_by):
    source = open_source(loaded_by(lambda path, train: Named([(0.0, 0), (1.0, 1)])), 0)
    train = source.site_data(DataSummary.of(["ant", "bee", "Zebra"]), 0, 1).train
    assert read(train).labels.tolist() == train.class_labels().tolist() == [2, 0]


def test_regression_with_no_test_data_gets_a_hold_out(loaded_by):
    rows = [(np.array([float(row)]), np.array([row, -row], float)) for row in range(10)]
    source = open_source(loaded_by(lambda path, train: rows if train else None, split="dirichlet"), 0)
    site = source.site_data(source.summary(), 0, 1)
    assert (source.summary(), len(site.train) + len(site.test)) == (DataSummary(None, 2, samples=7), 10)
    assert site.train.class_labels() is None
    assert read(site.test).labels.dtype == torch.float32
    with pytest.raises(InputError, match="not classes"):
        source.site_data(source.summary(), 0, 2)


@pytest.mark.parametrize(
    ("values", "named", "outputs"),
    [
        ([0, 2, 255], 0, 3),
        ([-100, 1, -1], 0, 2),
        ([0, 255], 0, 1),
        ([-100], 0, 1),
        ([0, 254, 255], 0, 256),
        ([255, 300], 0, 301),
        ([3, 255], 256, 256),
        ([0, 128, 255], 129, 129),
    ],
)
def test_void_pixels_are_no_class(loaded_by, values, named, outputs):
    def load(path, train):
        masks = Named((0.0, torch.full((2, 2 + train), value)) for value in (values[:1] if train else values))
        masks.classes = list(range(named))
        return masks

    assert open_source(loaded_by(load), 0).summary() == DataSummary(None, outputs)


def test_masks_in_shades_of_grey_are_refused(loaded_by):
    with pytest.raises(InputError, match="0, 128, 255, which look like shades"):
        open_source(loaded_by(lambda path, train: [(0.0, torch.tensor([[0, 128], [255, 0]]))] * 4), 0)


def test_a_lone_label_255_is_a_class(loaded_by):
    assert open_source(loaded_by(lambda path, train: [(0.0, 0), (1.0, 255)]), 0).summary() == DataSummary(None, 256)


def test_a_random_split_inside_load_stays_disjoint(loaded_by):
    everything = TensorDataset(torch.arange(20.0), torch.zeros(20))
    site = whole(loaded_by(lambda path, train: random_split(everything, [15, 5])[not train]))
    assert sorted(read(site.train).inputs[0].tolist() + read(site.test).inputs[0].tolist()) == list(range(20))


def test_targets_are_trusted_only_where_the_samples_agree():
    dataset = Named((0.0, row % 2) for row in range(20))
    dataset.targets = [5] * 20
    assert wrap_dataset(dataset).class_labels().tolist() == [0, 1] * 10


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ([], "no training samples"),
        (iter([]), "__len__ and __getitem__"),
        ([{"x": 1}], "one of `labels` and `label`"),
        ([(1.0, "cat")], "label of sample 0 is a str"),
        ([(1.0, -1), (1.0, 1)], "label -1"),
        (Named([(1.0, 2)]), "label 2, but only 2 classes"),
        ([(torch.zeros(2), 0), (torch.zeros(3), 1)], r"shapes \[2\] and \[3\]"),
    ],
)
def test_an_unusable_data_set_is_explained(loaded_by, dataset, message):
    with pytest.raises(InputError, match=message):
        whole(loaded_by(lambda path, train: dataset))


def test_an_error_in_the_users_code_keeps_its_traceback(loaded_by):
    def their_load(path, train):
        return 1 / 0

    with pytest.raises(ZeroDivisionError) as caught:
        whole(loaded_by(their_load))
    assert caught.traceback[-1].name == "their_load"
