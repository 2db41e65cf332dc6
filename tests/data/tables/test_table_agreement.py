"""Sites that write one thing in two ways are asked about it, and sites that honestly differ are not."""

import numpy as np
import pytest

from commands import result
from in_memory import federate
from sitefold.data.agreement import agree
from sitefold.errors import InputError
from sitefold.inference.saved_model import TrainedModel
from sitefold.protocol.summaries import DataSummary
from table_support import patients, saved, source_of, table_job

COUNT = 300


def normal(mean, deviation):
    return lambda rng: rng.normal(mean, deviation, COUNT).round(2)


def skewed(median):
    return lambda rng: (median * rng.lognormal(0, 0.9, COUNT)).round(2)


def one_of(*values):
    return lambda rng: rng.choice(values, COUNT)


def coded(values, code, count=40):
    return lambda rng: np.where(np.arange(COUNT) < count, code, values(rng))


def agreement(folder, *sites, name="x", seed=0, **keys):
    tables = (
        patients(COUNT, seed + n).assign(**{name: values(np.random.default_rng([seed, n]))})
        for n, values in enumerate(sites)
    )
    sources = [source_of(saved(table, folder / f"{n}.csv"), **keys) for n, table in enumerate(tables)]
    agreed = agree([source.summary() for source in sources], data=sources[0]._data)
    for source in sources:
        source.site_data(agreed, 0, 1)
    return agreed


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (normal(220, 40), normal(5.7, 1)),
        (normal(80, 20), normal(176, 44)),
        (normal(170, 10), normal(1.7, 0.1)),
        (normal(14, 1.7), normal(8.7, 1.05)),
        (normal(37, 0.7), normal(98.6, 1.3)),
        (normal(0, 2), normal(0, 2000)),
        (skewed(2), skewed(24)),
        (normal(240, 50), one_of(0)),
        (normal(240, 50), coded(normal(240, 50), 0)),
        (one_of(*range(30, 91)), coded(one_of(*range(30, 91)), 99)),
        (one_of(0, 1), one_of(1, 2)),
        (one_of("M", "F"), one_of("male", "female")),
        (one_of("M", "F"), one_of("Mann", "Weib")),
        (one_of("yes", "no", "unsure"), one_of("Y", "N", "unsure")),
        (one_of("non-smoker", "smoker"), one_of("nonsmoker", "smoker")),
    ],
)
def test_other_units_codes_and_words_are_asked_about(tmp_path, one, other):
    with pytest.raises(InputError, match=r"column 'x'.*site-.*data\.differs = \[\"x\"\]"):
        agreement(tmp_path, one, other)
    assert "x" in [one.name for one in agreement(tmp_path, one, other, differs=["X"]).features.columns if one.width]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (normal(45, 12), normal(78, 7)),
        (normal(45, 8), normal(70, 11)),
        (skewed(2), skewed(6)),
        (normal(2.6, 1.6), normal(8.7, 3.4)),
        (normal(0.1, 1), normal(2, 1)),
        (one_of(1), one_of(21)),
        (one_of(1), one_of(1, 2)),
        (one_of(0, 1), one_of(0, 0, 1, 2, 3)),
        (coded(normal(60, 5), 0), coded(normal(60, 5), 0)),
        (one_of(*range(90, 100)), one_of(*range(92, 101))),
        (one_of("A", "B", "O"), one_of("AB", "B", "O")),
        (one_of("I", "II"), one_of("II", "III")),
        (one_of("ash", "elm", "oak"), one_of("red", "blue", "green")),
        (one_of("Leeds"), one_of("York")),
    ],
)
def test_honest_differences_run(tmp_path, one, other):
    assert "x" in [one.name for one in agreement(tmp_path, one, other).features.columns if one.width]


@pytest.mark.parametrize(
    ("values", "code", "count"),
    [
        (normal(60, 12), -999, 1),
        (normal(60, 12), 999, 1),
        (normal(27, 5), 99, 5),
        (skewed(50), 9999, 60),
        (skewed(50), -9, 3),
        (one_of(*range(30, 91)), -1, 20),
        (one_of(0, 1), 9, 12),
    ],
)
def test_a_code_far_out_is_asked_about_at_one_site_alone(tmp_path, values, code, count):
    with pytest.raises(InputError, match=rf'data\.missing = {{"x" = \[{code}\]}}'):
        agreement(tmp_path, coded(values, code, count))
    answered = agreement(tmp_path, coded(values, code, count), missing={"x": [code]})
    assert answered == agreement(tmp_path, coded(values, np.nan, count))
    assert answered.features.columns[-1].gaps == (count > 10)


@pytest.mark.parametrize(
    ("one", "other"),
    [("yes no", "Y N"), ("0 1", "1 2"), ("0 1", "-1 1"), ("benign malignant", "B M"), ("0 1", "ill"), ("a b", "c d")],
)
def test_classes_in_two_codings_are_asked_about(one, other):
    with pytest.raises(InputError, match=r"written as .* at site-1 and .* at site-2.*data\.classes"):
        agree([DataSummary.of(names.split()) for names in (one, other)])


@pytest.mark.parametrize("sites", [("a b c", "a b"), ("a b", "b c"), ("0 1", "2 3"), ("0 1", "1 2", "0 2"), ("a", "b")])
def test_a_site_may_lack_a_class(sites):
    assert agree([DataSummary.of(names.split()) for names in sites]).classes == sorted(set(" ".join(sites).split()))


@pytest.mark.parametrize("keys", [{"target": "x", "task": "regress"}, {"target": None, "time": "x", "event": "smoker"}])
def test_the_units_of_targets_and_times_are_compared_too(tmp_path, keys):
    assert agreement(tmp_path, skewed(2), skewed(3), **keys).outputs == 1
    with pytest.raises(InputError, match="column 'x'"):
        agreement(tmp_path, skewed(2), skewed(24), **keys)


def test_shares_of_one_file_are_not_compared(tmp_path):
    table = patients().assign(dose=lambda t: t.age * np.where(t.outcome == "ill", 100, 1))
    source = source_of(saved(table, tmp_path / "t.csv"), split="dirichlet", alpha=0.01)
    summaries = [source.summary(site, 2) for site in range(2)]
    low, high = sorted(summary.features.columns[-1].mean for summary in summaries)
    assert high > 10 * low
    assert agree(summaries).classes == ["ill", "well"]


def test_a_run_names_the_column_and_takes_the_answer(tmp_path):
    other = patients(seed=1)
    job = table_job(tmp_path / "units", [patients(), other.assign(Chol=other.Chol / 38.67)])
    with pytest.raises(InputError, match="'Chol' is 2"):
        federate(tmp_path / "asked", job=job)
    assert result(federate(tmp_path / "run", {"data.differs": ["chol"]}, job))["final"]["accuracy"] > 0.6
    job = table_job(tmp_path / "classes", [patients(), other.assign(outcome=other.outcome.str[0])])
    with pytest.raises(InputError, match="target 'outcome' is written as ill/well at site-1 and i/w at site-2"):
        federate(tmp_path / "classes-asked", job=job)


def test_a_new_file_is_held_to_the_runs_units_and_words(tmp_path):
    run, new = federate(tmp_path / "run", job=table_job(tmp_path / "job", [patients()])), patients(seed=1)
    for name, cells in {"Chol": new.Chol / 38.67, "ward": new.ward.str[0], "age": [-999, *new.age[1:]]}.items():
        file = saved(new.assign(**{name: cells}), tmp_path / f"{name}.csv")
        with pytest.raises(InputError, match=f"column '{name}'"):
            TrainedModel(run, False, {"data.path": str(file)}).scores()
