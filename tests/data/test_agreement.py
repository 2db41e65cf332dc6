import subprocess
import sys
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sitefold.config.schema import Data
from sitefold.data.agreement import agree, known_summary
from sitefold.data.splits import dirichlet_shares, iid_shares
from sitefold.errors import InputError
from sitefold.protocol.summaries import AgreedSchema, DataSummary

seeds = st.integers(0, 2**63 - 1)


def labels(least):
    return st.lists(st.integers(0, 6), min_size=least, max_size=200).map(lambda values: np.array(values, np.int64))


def joined(shares):
    return sorted(np.concatenate(shares).tolist())


@given(st.integers(0, 300), st.integers(1, 20), seeds)
def test_iid_shares_are_disjoint_complete_and_even(count, sites, seed):
    shares = iid_shares(count, sites, seed)
    assert joined(shares) == list(range(count))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@given(labels(20), labels(0), st.integers(1, 4), st.floats(0.3, 50), seeds)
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


NAMES = ["cat", "Dog", "élan", "Straße", "猫", "red fox"]
SPELLINGS = [str, str.upper, str.lower, " {} ".format, lambda name: unicodedata.normalize("NFD", name)]
sites = st.lists(
    st.dictionaries(st.sampled_from(NAMES), st.sampled_from(SPELLINGS), min_size=1), min_size=1, max_size=4
)


@given(sites, st.randoms())
def test_sites_agree_on_one_class_list_in_any_order(sites, rng):
    summaries = [DataSummary.of([spell(name) for name, spell in site.items()]) for site in sites]
    agreed = agree(summaries)
    assert sorted(name.casefold() for name in agreed.classes) == sorted(
        {name.casefold() for site in sites for name in site}
    )
    assert agreed.outputs == len(agreed.classes)
    rng.shuffle(summaries)
    assert agree(summaries) == agreed


def test_agreeing_keeps_a_given_order_and_the_largest_unnamed_size():
    assert agree([known_summary(Data(name="folder", classes=["b", "a"]))] * 2) == AgreedSchema(["b", "a"], 2)
    assert agree([DataSummary(None, 3), DataSummary(None, 7)]) == AgreedSchema(None, 7)
    with pytest.raises(InputError, match="only number them"):
        agree([DataSummary(None, 3), DataSummary(["a"], 1)])
    with pytest.raises(InputError, match="one class twice"):
        known_summary(Data(classes=["Cat", "cat "]))


def test_the_catalog_imports_neither_torch_nor_numpy():
    code = "import sys, sitefold.data.agreement; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
