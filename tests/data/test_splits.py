import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from data_support import contents, folder_data, read, user_data, whole, write_image, write_images
from sitefold.config.schema import Data, Settings
from sitefold.data import in_run
from sitefold.data.source import open_source
from sitefold.data.splits import choose, dirichlet_shares, hash_contents, hash_names, hold_out_by_position, iid_shares
from sitefold.errors import InputError
from sitefold.runs.migrate import rules_since

seeds = st.integers(0, 2**63 - 1)


def sides_of(names, seed=0, **settings):
    names, nothing = list(map(str, names)), np.zeros(len(names), np.int64)
    sides = choose(nothing, nothing.astype(bool), Data(**settings), seed, lambda: hash_names(names))
    return {names[row] for row in sides.train}, {names[row] for row in sides.test}, sides.notes


@given(st.lists(st.integers(0, 299), min_size=1, unique=True), st.sampled_from([None, 0.3]), seeds)
def test_other_samples_never_move_one_unless_a_note_says_so(some, validation, seed):
    train, test, _ = sides_of(range(300), seed, validation=validation)
    some_train, some_test, notes = sides_of(some, seed, validation=validation)
    assert notes or len(some_train) == 1 or (some_train <= train and some_test <= test)


@given(st.integers(1, 6), st.floats(0.01, 0.99), seeds)
def test_tiny_data_has_both_sides(count, fraction, seed):
    train, test, _ = sides_of(range(count), seed, holdout=fraction)
    assert (len(train) > 0, len(test) > 0, len(train) + len(test)) == (True, count > 1, count)


def test_the_share_is_near_the_fraction_and_follows_the_seed():
    first, second = (sides_of(range(10_000), seed)[1] for seed in (0, 1))
    assert (len(first), len(first & second)) == pytest.approx((2000, 400), rel=0.12)


def test_under_a_limit_a_new_sample_displaces_one_other_at_most():
    train, test, _ = sides_of(range(1, 500), limit=30)
    more_train, more_test, _ = sides_of(range(500), limit=30)
    assert (len(train), len(test)) == (30, 30)
    assert (more_train - train) | (more_test - test) <= {"0"}


def test_identities_are_those_that_stored_runs_began_with():
    assert hash_names(["é/1.png", unicodedata.normalize("NFD", "é/1.png")]).tolist() == [8315412087845822750] * 2
    assert hash_contents([b"a", b"a"]).tolist() == [6713787005889872838, 8610461149003471544]
    assert sorted(map(int, sides_of(range(20))[1])) == [3, 5, 12]


@pytest.mark.parametrize("settings", [{}, {"validation": 0.3}])
def test_files_keep_their_sides_when_the_folder_changes_and_moves(tmp_path, settings):
    write_images(tmp_path / "old", [f"{name}/{number}.png" for name in "bc" for number in range(30)])
    before = contents(tmp_path / "old", **settings)
    root = (tmp_path / "old").rename(tmp_path / "new")
    write_image(root / "a/0.png", 100)
    (root / "b/0.png").unlink()
    for old, new in zip(before, contents(root, **settings), strict=True):
        assert old.keys() - {1} == new.keys() - {100}


def test_the_position_rule_gives_the_sides_of_the_release(tmp_path, monkeypatch):
    write_images(tmp_path, [f"{name}/{number}.png" for name in "ab" for number in range(10)])
    rows = TensorDataset(torch.arange(20.0), torch.arange(20) // 10)
    for settings, expected in (
        ({}, [[0, 1, 2, 4, 5, 7, 8, 9, 10, 12, 13, 14, 15, 16, 18, 19], [3, 6, 11, 17]]),
        ({"validation": 0.25, "limit": 5}, [[4, 5, 8, 10, 18], [2, 9, 13, 16]]),
    ):
        for data in (folder_data(tmp_path), user_data(monkeypatch, lambda path, train: rows if train else None)):
            site = whole(in_run(Settings(data=data.model_copy(update=settings)), rules=rules_since(1)).data)
            firsts = [read(part).inputs[0].reshape(len(part), -1)[:, 0] for part in (site.train, site.test)]
            numbers = [first * 255 - 1 if data.name == "folder" else first for first in firsts]
            assert [part.round().tolist() for part in numbers] == expected


def test_with_nothing_held_out_a_limit_is_the_releases_and_no_identity_is_asked_for():
    sides = choose(np.arange(20) // 10, np.arange(20) >= 14, Data(limit=4), 0, pytest.fail)
    assert [sides.train.tolist(), sides.test.tolist()] == [[2, 4, 5, 6], [15, 16, 17, 19]]


@given(st.lists(st.integers(0, 6), min_size=1, max_size=200).map(np.array), st.floats(0.01, 0.99), seeds)
def test_the_position_rule_partitions_and_leaves_every_class_in_training(labels, fraction, seed):
    kept, held = hold_out_by_position(labels, fraction, seed)
    assert sorted([*kept, *held]) == list(range(len(labels)))
    assert len(kept) >= 1
    assert len(held) >= (len(labels) > 1)
    if len(set(labels)) < len(labels):
        assert set(labels[kept]) == set(labels)


@pytest.mark.parametrize("identify", [None, lambda: hash_names(map(str, range(100)))])
def test_validation_never_touches_test_samples(identify):
    sides = choose(np.arange(150) % 5, np.arange(150) >= 100, Data(validation=0.1), 0, identify)
    assert sorted([*sides.train, *sides.test]) == list(range(100))
    assert 0 < len(sides.test) < 30


class Rows:
    """Each sample is its number, blurred by `noise`."""

    def __init__(self, numbers, noise, **attributes):
        self.numbers, self.noise = numbers, noise
        vars(self).update(attributes)

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        return torch.tensor(self.numbers[index] + self.noise() / 2), index % 2


def unseeded():
    return np.random.default_rng().random()


@pytest.mark.parametrize(
    "dataset_of",
    [
        lambda numbers, path: TensorDataset(torch.tensor(numbers).bfloat16(), torch.zeros(len(numbers))),
        lambda numbers, path: Rows(numbers, np.random.rand),
        lambda numbers, path: Rows(numbers, np.random.rand, ids=[0] * len(numbers)),
        lambda numbers, path: Rows(numbers, unseeded, ids=np.array(numbers)),
        lambda numbers, path: Rows(numbers, unseeded, samples=[(f"{path}/{number}.png", 0) for number in numbers]),
        lambda numbers, path: Rows(numbers, unseeded, files=[Path(f"/x{path}/a/{number}") for number in numbers]),
        lambda numbers, path: ConcatDataset([Subset(Rows(range(99), unseeded, ids=range(99)), numbers)]),
    ],
)
def test_a_users_samples_keep_their_sides_when_others_come_and_go(tmp_path, monkeypatch, dataset_of):
    def held(numbers, folder):
        (tmp_path / folder).mkdir()
        dataset = dataset_of(list(numbers), tmp_path / folder)
        data = user_data(monkeypatch, lambda path, train: dataset if train else None, path=str(tmp_path / folder))
        return set(read(whole(data).test).inputs[0].long().tolist())

    assert held(range(10, 90), "old") & set(range(80)) == held(range(80)[::-1], "new") - set(range(10)) != set()


def test_copies_of_a_few_rows_lie_on_both_sides(monkeypatch):
    rows = TensorDataset(torch.arange(400.0) % 4, torch.arange(400) % 2)
    site = whole(user_data(monkeypatch, lambda path, train: rows if train else None))
    assert [read(part).inputs[0].unique().tolist() for part in (site.train, site.test)] == [[0, 1, 2, 3]] * 2


def test_samples_with_no_name_that_never_repeat_go_by_number_with_a_note(monkeypatch):
    data = user_data(monkeypatch, lambda path, train: Rows(range(50), unseeded) if train else None)
    assert "a list `ids`" in open_source(data, 0).notes()[0]
    assert torch.equal(whole(data).test.rows, whole(data).test.rows)


def label_lists(least):
    return st.lists(st.integers(0, 6), min_size=least, max_size=200).map(lambda values: np.array(values, np.int64))


def joined(shares):
    return sorted(np.concatenate(shares).tolist())


@given(st.integers(0, 300), st.integers(1, 20), seeds)
def test_iid_shares_are_disjoint_complete_and_even(count, sites, seed):
    shares = iid_shares(count, sites, seed)
    assert joined(shares) == list(range(count))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@given(label_lists(20), label_lists(0), st.integers(1, 4), st.floats(0.3, 50), seeds)
def test_dirichlet_shares_are_disjoint_complete_and_seeded(train, test, sites, alpha, seed):
    train_shares, test_shares = dirichlet_shares(train, test, sites, alpha, seed)
    assert joined(train_shares) == list(range(len(train)))
    assert joined(test_shares) == list(range(len(test)))
    assert min(map(len, train_shares)) >= 1
    assert all(map(np.array_equal, train_shares, dirichlet_shares(train, test, sites, alpha, seed)[0]))


def class_counts(labels, shares):
    return np.array([np.bincount(labels[share], minlength=10) for share in shares])


def test_dirichlet_is_skewed_stops_at_an_even_share_and_mirrors_the_mix_in_test():
    train, test = np.arange(50_000) % 10, np.arange(10_000) % 10
    train_shares, test_shares = dirichlet_shares(train, test, 10, 0.5, seed=0)
    counts = class_counts(train, train_shares)
    assert np.abs(counts / 5 - class_counts(test, test_shares)).max() <= 1
    held_before = counts.cumsum(1) - counts
    assert (held_before >= 5000).any()
    assert not counts[held_before >= 5000].any()
    mild = class_counts(train, dirichlet_shares(train, test, 10, 1000.0, seed=0)[0])
    assert counts.std() > 400 > 40 > mild.std()


def test_an_impossible_dirichlet_split_names_the_cure():
    with pytest.raises(InputError, match=r"Raise data\.alpha"):
        dirichlet_shares(np.arange(200) % 2, np.arange(0), 8, 1e-4, seed=0)
