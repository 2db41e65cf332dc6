"""`data.name = "table"`: roles, hold-outs, the agreement between sites, and what the user is told."""

import numpy as np
import polars as pl
import pytest
import torch

from commands import result
from in_memory import federate
from sitefold.config.job import numbered_sites, open_job
from sitefold.data.agreement import agree
from sitefold.errors import InputError
from sitefold.launch.inspection import inspect_job
from table_support import patients, saved, sides, source_of, table_job


def checked(job):
    """The notes of `sitefold check`."""
    job = open_job(job)
    sites = {site: job.site_settings(site) for site in numbered_sites(job.settings.federation.sites)}
    return "\n".join(inspect_job(job, sites, dict.fromkeys(sites, 1)).notes)


def foretelling(source):
    return [feature.name for feature in source.summary().features.columns if feature.foretells]


def assert_same_sides(first, second):
    for one, other in zip(sides(first), sides(second), strict=True):
        torch.testing.assert_close((one.inputs, one.labels), (other.inputs, other.labels), rtol=0, atol=0)


@pytest.mark.parametrize("form", ["csv", "semicolons", "xlsx", "parquet"])
@pytest.mark.parametrize("settings", [{}, {"group": "bed", "validation": 0.3, "limit": 90}])
def test_order_case_and_format_change_no_bit(tmp_path, form, settings):
    table = patients().assign(bed=np.arange(200) // 3)
    table = table.iloc[[*range(200), *[0] * 10]]  # with copies of one row
    other = table.sample(frac=1, random_state=1).iloc[:, ::-1].rename(columns=str.upper)
    other = other.assign(WARD=other.WARD.str.title(), SMOKER=other.SMOKER * 1.0)
    file = tmp_path / f"other.{form.replace('semicolons', 'csv')}"
    if form == "parquet":
        pl.DataFrame({name: other[name].tolist() for name in other}).write_parquet(file)
    elif form == "xlsx":
        other.to_excel(file)
    else:
        other.to_csv(file, na_rep="NA", **({"sep": ";", "decimal": ","} if form == "semicolons" else {}))
    assert_same_sides(source_of(saved(table, tmp_path / "t.csv"), **settings), source_of(file, **settings))


@pytest.mark.parametrize(("seed", "kept"), [(0, 50), (1, 90), (2, 150), (3, 199)])
def test_a_row_keeps_its_side_when_rows_come_and_go_and_features_change(tmp_path_factory, seed, kept):
    folder, table = tmp_path_factory.mktemp("rows"), patients(seed=seed).assign(stay=np.arange(200))
    part = table.sample(kept, random_state=seed)
    whole = source_of(saved(table, folder / "whole.csv")).loaded
    fewer = source_of(saved(part, folder / "part.csv"), features=["age"], categorical=["age"]).loaded
    assert set(part.stay.iloc[fewer.test]) == set(whole.test) & set(part.stay)


def test_stored_runs_keep_their_hold_out(tmp_path):
    (tmp_path / "t.csv").write_text("x,ward,outcome\n" + "".join(f"{n / 4},w{n % 3},{n % 2}\n" for n in range(30)))
    assert sorted(source_of(tmp_path / "t.csv").loaded.test) == [5, 9, 13]


def test_a_folder_is_as_a_split_column(tmp_path):
    table = patients()
    saved(table[:150], tmp_path / "two/train.csv")
    saved(table[150:].iloc[:, ::-1].rename(columns=str.upper), tmp_path / "two/Test.csv")
    one = saved(table.assign(Split=["train"] * 150 + ["test"] * 50), tmp_path / "one.csv")
    assert_same_sides(source_of(tmp_path / "two"), source_of(one))
    saved(table[150:].drop(columns="age"), tmp_path / "two/Test.csv")
    with pytest.raises(InputError, match=r"Test.csv has no column 'age'"):
        source_of(tmp_path / "two")
    with pytest.raises(InputError, match=r"train\.\* .* holds one.csv"):
        source_of(tmp_path)


def test_numbers_listed_as_categories_are_matched_in_any_spelling(tmp_path):
    files = [saved(patients().assign(cp=np.arange(200) % 3 * one), tmp_path / f"{one}.csv") for one in (1, 1.0)]
    agreed = agree([source_of(file, features=["cp", "age"], categorical=["CP"]).summary() for file in files])
    assert (agreed.inputs, agreed.features.columns[1].categories) == ([4], ["0", "1", "2"])


@pytest.mark.parametrize("codes", [("038", "38"), ("250.1", "250.10")])
def test_codes_that_are_one_number_are_not_merged(tmp_path, codes):
    file = saved(patients().assign(icd=codes * 100), tmp_path / "t.csv")
    with pytest.raises(InputError, match=f"{codes[0]}.* and .*{codes[1]}.*one category"):
        source_of(file, categorical=["icd"]).summary()


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda table: table.drop(columns="Chol"), "'Chol' is missing at site-2, though site-1 has it"),
        (lambda table: table.assign(extra=1), "'extra' is missing at site-1"),
        (lambda table: table.assign(smoker="often"), "'smoker' holds numbers at site-1 and text at site-2"),
        (lambda table: table.assign(age=["old", *table.age[1:]]), r"site-2.csv, line 2: .*'age'.*'old'"),
        (lambda table: table.assign(age=[1, "inf", *table.age[2:]]), r"site-2.csv, line 3: .*'age'.*'inf'"),
        (lambda table: table.assign(age=[1e200, *table.age[1:]]), r"site-2.csv, line 2: .*'age'.*too large"),
    ],
)
def test_columns_that_do_not_fit_are_refused_by_name(tmp_path, change, message):
    job = table_job(tmp_path / "job", [patients(), change(patients(seed=1))])
    with pytest.raises(InputError, match=message):
        checked(job)
    with pytest.raises(InputError, match=message):
        federate(tmp_path / "run", job=job)


def test_check_names_the_site_that_lacks_a_listed_feature(tmp_path):
    with pytest.raises(InputError, match=r"site-2: .* no column 'age'"):
        checked(table_job(tmp_path, [patients(), patients().drop(columns="age")], features=["age"]))


def test_a_fault_in_an_ignored_column_is_none(tmp_path):
    table = patients().assign(lab=["<5", *range(199)])
    assert "lab" not in checked(table_job(tmp_path, [table, patients()], ignore=["LAB"])).partition("data.ignore")[0]


def test_odd_columns_have_a_told_outcome(tmp_path):
    odd = {
        "note": [f"seen by {n} nurses" for n in range(200)],
        "year": 2020,
        "unused": np.nan,
        "admitted": "2020-01-31",
    }
    job = table_job(tmp_path / "job", [patients().assign(**odd), patients(seed=1).assign(**odd, Chol=np.nan)])
    run = result(federate(tmp_path / "run", job=job))
    for notes in ("\n".join(run["warnings"]), checked(job)):
        assert "site-2: The feature 'Chol' is missing in every training row" in notes
        assert "no site has a value in its training rows: 'unused'" in notes
        assert "as dates: 'admitted'" in notes
        assert "more than ten values: 'note'" in notes
        assert "all but a few at each site: 'year'" in notes
    assert run["final"]["accuracy"] > 0.65


@pytest.mark.parametrize(
    "name, values, warning",
    [
        ("record", lambda t: 5000 + 2 * np.arange(200), "Left out as identifiers: 'record'"),
        ("SampleID", lambda t: [f"s{n}" for n in range(200)], "Left out as identifiers: 'SampleID'"),
        ("drug", lambda t: t.outcome.map({"ill": "given", "well": "none given"}), "'drug' alone all but gives"),
        ("score", lambda t: (t.outcome == "ill") + np.linspace(0, 0.9, 200), "'score' alone all but gives"),
        ("ward_days", lambda t: t.age.where(t.outcome == "ill"), "'ward_days' alone all but gives"),
    ],
)
def test_identifiers_and_leaks_are_told_before_training(tmp_path, name, values, warning):
    table = patients().sort_values("outcome", ignore_index=True)
    job = table_job(tmp_path / "job", [table.assign(**{name: values})] * 2)
    assert warning in checked(job)
    assert warning in " ".join(result(federate(tmp_path / "run", job=job))["warnings"])


def test_leaks_of_numbers_and_of_events_are_told(tmp_path):
    table = patients().assign(cost=np.random.default_rng(0).lognormal(5, 1, 200))
    file = saved(table.assign(bill=table.cost * 1.1 + 3, dead=table.smoker), tmp_path / "t.csv")
    assert foretelling(source_of(file, "regress", target="cost")) == ["bill"]
    assert foretelling(source_of(file, target=None, time="cost", event="dead")) == ["smoker", "bill"]


@pytest.mark.parametrize(("seed", "count"), list(enumerate([15, 20, 25, 30, 35, 40, 50, 60, 80, 120, 200, 400])))
def test_plain_tables_show_no_leak_even_sorted_by_target(tmp_path_factory, seed, count):
    table = patients(count, seed).sort_values("outcome")
    assert foretelling(source_of(saved(table, tmp_path_factory.mktemp("plain") / "t.csv"))) == []


def test_an_identifier_in_the_order_of_the_outcome_is_no_input_unless_listed(tmp_path):
    file = saved(patients().sort_values("outcome").assign(record=range(1001, 1201)), tmp_path / "t.csv")
    assert_same_sides(source_of(file), source_of(file, ignore=["record"]))
    assert agree([source_of(file, features=["age", "record"]).summary()]).inputs == [2]


def test_text_of_over_ten_values_is_a_feature_only_if_the_job_says_so(tmp_path):
    names = [f"canary{letter}" for letter in "abcdefghijklmnop"]
    tables = [patients(400, seed).assign(kin=np.resize(names, 400)) for seed in range(2)]
    run = federate(tmp_path / "run", job=table_job(tmp_path / "job", tables))
    assert "Left out as text with more than ten values: 'kin'" in str(result(run)["warnings"])
    assert not any(b"canary" in file.read_bytes() for file in run.rglob("*") if file.is_file())
    halves = [table.assign(kin=np.resize(names[n::2], 400)) for n, table in enumerate(tables)]
    assert "more than ten values: 'kin'" in checked(table_job(tmp_path / "halves", halves))
    for key in ("features", "categorical"):
        assert "'kin'" not in checked(table_job(tmp_path / key, halves, **{key: ["kin"]}))
        offer = source_of(tmp_path / "job/site-1.csv", **{key: ["kin"]}).summary()
        assert agree([offer]).features.columns[-3 if key == "categorical" else 0].categories == names


@pytest.mark.parametrize("share", [0.02, 0.7, 0.97])
@pytest.mark.parametrize("odd", ["<5", "> 90", "not done", "{} mg/L", "≤{}", "{}%"])
def test_numbers_among_words_are_asked_about_whatever_their_share(tmp_path, odd, share):
    values = np.random.default_rng(0).lognormal(2, 1, 200).round(1)
    cells = [odd.format(value) if row < 200 * share else value for row, value in enumerate(values)]
    file = saved(patients().assign(crp=cells), tmp_path / "t.csv")
    for keys in ({}, {"features": ["age", "crp"]}):
        with pytest.raises(InputError, match="'crp' holds numbers"):
            source_of(file, **keys).summary()
    assert source_of(file, categorical=["crp"]).summary().features.columns[-1].kind == "text"


@pytest.mark.parametrize("levels", [["<40", "40-60", ">60"], ["1", "2a", "2b", "3a", "3b"], ["10 mg", "20 mg", "none"]])
def test_categories_with_digits_are_not_asked_about(tmp_path, levels):
    file = saved(patients().assign(band=np.resize(levels, 200)), tmp_path / "t.csv")
    assert source_of(file).summary().features.columns[-1].categories == sorted(levels)


def test_a_rows_digest_is_of_the_agreed_features_and_the_target_alone(tmp_path):
    table = patients().assign(note="seen")
    source = source_of(saved(table, tmp_path / "t.csv"), ignore=["note"])
    agreed = agree([source.summary()])
    digests = source.loaded.digests(agreed)
    other = table.assign(note="read", new=1.5).iloc[[*range(199, -1, -1), 0], ::-1].rename(columns=str.upper)
    other.iloc[0, other.columns.get_loc("AGE")] += 1
    other.iloc[1, other.columns.get_loc("OUTCOME")] = "away"
    found = source_of(saved(other, tmp_path / "other.csv")).loaded.digests(agreed)
    assert found[2:].tolist() == [*digests[197::-1], digests[0]]
    assert not set(found[:2]) & set(digests)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"data.features": ["age", "Outcome"]}, "both data.features and data.target"),
        ({"data.categorical": ["age"], "data.ignore": ["AGE"]}, "both data.categorical and data.ignore"),
        ({"data.categorical": ["age"], "data.features": ["ward"]}, "not in data.features"),
        ({"data.categorical": ["cp"]}, r"no column 'cp' \(data.categorical\)"),
        ({"data.ignore": ["age", "chol", "smoker", "ward"]}, "0 columns that could be features"),
        ({"data.intensity": "percentile"}, 'data.intensity is for .* not for "table"'),
        ({"model.name": "lenet"}, "cannot take a table"),
        ({"data.name": "folder", "data.ignore": ["age"]}, 'data.ignore is for data.name = "table"'),
    ],
)
def test_settings_that_cannot_be_meant_are_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        federate(tmp_path / "run", settings, table_job(tmp_path / "job", [patients()]))
