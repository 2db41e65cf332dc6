"""The rule of ten, in what a site tells of its table at the hello."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from commands import result
from in_memory import federate
from sitefold.config.schema import Data, Share
from sitefold.data.agreement import agree
from sitefold.data.disclosure import Disclosure
from sitefold.data.tables.agreement import agree_on_features
from sitefold.data.tables.columns import Column
from sitefold.data.tables.summary import describe
from sitefold.errors import InputError
from sitefold.protocol.summaries import Feature, Features
from table_support import patients, saved, source_of, table_job

NORMAL = np.random.default_rng(0).normal(50, 10, 100)


def told(values, groups=None, **share):
    rows = np.arange(len(values))
    column = Column("x", "numbers", np.array(values, float))
    return describe(column, rows, Disclosure.of(Share(**share), rows, groups))


def hellos(out, job, **options):
    heard = {}

    def listen(site, task, reply):
        if task.kind == "hello":
            heard[site] = json.dumps(reply.fields["summary"])

    federate(out, job=job, tamper=listen, **options)
    return heard


@given(
    st.integers(0, 999), st.sampled_from([0, 1e3, 1e9, -1e12]), st.lists(st.integers(25, 80), min_size=1, max_size=5)
)
def test_the_agreed_figures_are_those_of_the_pooled_rows(seed, centre, sizes):
    rng = np.random.default_rng(seed)
    parts = [centre + rng.normal(rng.normal(), 1, size) for size in sizes]
    offers = {str(site): Features([told(values)]) for site, values in enumerate(parts)}
    agreed, pooled = agree_on_features(offers, Data()).columns[0], np.concatenate(parts) - centre
    assert (agreed.mean - centre, agreed.deviation) == pytest.approx((pooled.mean(), pooled.std()), abs=1e-3)


@pytest.mark.parametrize("few", [1, 3, 9])
def test_a_few_patients_leave_no_trace(few):
    def with_few(usual, odd):
        return told([*usual[: 100 - few], *[odd] * few])

    assert with_few([0] * 100, 1) == with_few([0] * 100, 7.5) == told([0] * 100) == Feature("x", "flags", code=0)
    assert with_few([4.5] * 100, 6) == told([4.5] * 100)
    levels = [2] * 30 + [1] * 70
    assert with_few(levels, 3) == with_few(levels, np.nan) == told(levels)
    assert with_few(NORMAL, 1e6) == with_few(NORMAL, 1e9)
    gapped = with_few(NORMAL, np.nan)
    assert (gapped.rows, gapped.gaps) == (100, False)
    assert min(abs(gapped.mean * 100 - NORMAL[: 100 - few].sum() - few * NORMAL)) < 1e-9  # as if a value were there
    assert told([*NORMAL[:few], *[np.nan] * 50]) == Feature("x", "numbers", gaps=True)


def test_ten_missing_values_are_told_and_left_out_of_the_sums():
    feature = told([*NORMAL, *[np.nan] * 10])
    assert (feature.rows, feature.gaps, feature.mean) == (100, True, pytest.approx(NORMAL.mean()))


def test_patients_count_and_not_rows():
    assert told(NORMAL, np.arange(100) % 9).rows == 0
    assert told(NORMAL, np.arange(100) % 10).rows == 100
    assert told(NORMAL, np.arange(100) % 10, fewest_patients=11).rows == 0
    one_patients_gaps = told([*NORMAL, *[np.nan] * 30], np.minimum(np.arange(130), 100))
    assert (one_patients_gaps.rows, one_patients_gaps.gaps) == (130, False)


@given(st.lists(st.tuples(st.integers(-1, 3), st.integers(0, 14)), min_size=1, max_size=150))
def test_common_codes_are_those_of_ten_patients(cells):
    codes, groups = np.array(cells).T
    rule = Disclosure.of(Share(), np.arange(len(cells)), groups)
    assert set(rule.common(codes)) == {code for code in range(4) if len(set(groups[codes == code])) >= 10}


def test_test_rows_and_other_sites_rows_change_nothing(tmp_path):
    table = patients().assign(split=["train", "test"] * 100)
    changed = table.copy()
    changed.loc[1::2, ["age", "Chol", "ward"]] = [500, np.nan, "secret"]
    assert (
        source_of(saved(table, tmp_path / "a.csv")).summary() == source_of(saved(changed, tmp_path / "b.csv")).summary()
    )
    shared = source_of(tmp_path / "a.csv", split="dirichlet")
    for site in range(2):
        summary = shared.summary(site, 2)
        rows = shared.rows(agree([shared.summary(0, 2), shared.summary(1, 2)]), site, 2)[0]
        age = summary.features.columns[0]
        assert (age.rows, age.mean) == (len(rows), pytest.approx(table.age[rows].mean()))


@pytest.mark.parametrize("name", ["patient", "ssn", "Name", "last_name", "ID", "Medical Record Number", "E-mail"])
def test_rare_names_and_identifiers_stay_at_the_site(tmp_path, name):
    first = patients().assign(**{name: [f"zelda{row // 20}" for row in range(200)]})
    first.loc[:8, "ward"] = "leprosy"
    second = patients(seed=1).assign(**{name: "yorick"})
    heard = hellos(tmp_path / "run", table_job(tmp_path / "job", [first, second]), settings={"data.group": False})
    assert "north" in heard["site-1"]
    stored = b"".join(file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file())
    assert [word for word in ("leprosy", "zelda", "yorick") if word in str(heard) or word.encode() in stored] == []


def test_a_rare_class_is_admitted_by_another_site_or_by_the_job(tmp_path):
    rare, common = patients(), patients(seed=1)
    rare.loc[:4, "outcome"] = common.loc[:40, "outcome"] = "plague"
    assert "plague" not in hellos(tmp_path / "both", table_job(tmp_path / "a", [rare, common]))["site-1"]
    assert result(tmp_path / "both")["classes"] == ["ill", "plague", "well"]
    source = source_of(tmp_path / "a/site-1.csv")
    with pytest.raises(InputError, match=r"'plague'.*10 of its training patients.*list all .* in data.classes"):
        source.site_data(agree([source.summary()]), 0, 1)
    federate(tmp_path / "listed", job=table_job(tmp_path / "b", [rare], classes=["well", "ill", "plague"]))
    assert result(tmp_path / "listed")["classes"] == ["well", "ill", "plague"]


@pytest.mark.parametrize("usual, rare", [(0, 1), ("Yes", "no")])
def test_a_rare_outcome_follows_from_its_opposite(tmp_path, usual, rare):
    source = source_of(saved(patients().assign(outcome=[rare] * 6 + [usual] * 194), tmp_path / "t.csv"))
    assert len(source.summary().classes) == 1
    assert source.site_data(agree([source.summary()]), 0, 1).train.class_labels().unique().tolist() == [0, 1]


def test_a_site_that_shares_no_statistics_tells_names_and_types_alone_and_still_trains(tmp_path):
    job = table_job(
        tmp_path / "job", [patients().assign(row_id=range(200)), patients(seed=1).assign(row_id=range(200))]
    )
    heard = json.loads(hellos(tmp_path / "run", job, share={"site-1": {"statistics": False}})["site-1"])
    assert (heard["classes"], heard["outputs"]) == ([], 0)
    assert [Feature(**column) for column in heard["features"]["columns"]] == [
        *(Feature(name, "text" if name == "ward" else "numbers") for name in ("age", "Chol", "smoker", "ward")),
        Feature("row_id", "identifier"),
    ]
    assert result(tmp_path / "run")["sites"]["site-1"]["score"]["accuracy"] > 0.65
    silent = {site: {"statistics": False} for site in ("site-1", "site-2")}
    with pytest.raises(InputError, match=r"No site names a class.*data.classes"):
        federate(tmp_path / "silent", job=job, share=silent)
    federate(tmp_path / "listed", {"data.classes": ["ill", "well"]}, job, share=silent)
    assert "Not standardised" in " ".join(result(tmp_path / "listed")["warnings"])
