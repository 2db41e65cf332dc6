import subprocess
import sys
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sitefold.config.schema import Data
from sitefold.data.agreement import agree, known_summary
from sitefold.errors import InputError
from sitefold.protocol.summaries import AgreedSchema, DataSummary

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


def test_the_agreement_imports_neither_torch_nor_numpy():
    code = "import sys, sitefold.data.agreement; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
