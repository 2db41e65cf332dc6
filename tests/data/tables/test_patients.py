"""The question about a column that could name patients, and copies of a row."""

import numpy as np
import pandas as pd
import pytest

from data_support import folder_data, write_noise
from in_memory import federate
from sitefold.config.schema import Data
from sitefold.data.source import open_source
from sitefold.data.tables.patients import check_patients
from sitefold.data.tables.reader import read_table
from sitefold.data.tables.table import Rows
from sitefold.errors import InputError
from table_support import patients, saved, source_of, table_job

NAMES = {
    "numbers": lambda rng, count: 704_211 + 37 * np.arange(count),
    "from one": lambda rng, count: np.arange(count) + 1,
    "codes": lambda rng, count: np.array([f"H-{number}" for number in rng.permutation(count)]),
    "names": lambda rng, count: np.array(["".join(rng.choice(list("aeklmnor"), 9)) for _ in range(count)]),
    "births": lambda rng, count: days(rng.choice(20_000, count, replace=False)),
}


def days(numbers, form="%d.%m.%Y"):
    return np.array((pd.Timestamp("1940-01-01") + pd.to_timedelta(numbers, "D")).strftime(form))


def visits(seed, count=100, each=2, names="numbers", labs=4, own_outcome=True, traits=False):
    rng = np.random.default_rng(seed)
    who = rng.permutation(np.repeat(np.arange(count), each))
    table = pd.DataFrame({"Номер": NAMES[names](rng, count)[who], "pulse": rng.integers(50, 120, len(who))})
    for lab in range(labs):
        table[f"lab{lab}"] = (rng.normal(size=count)[who] + rng.normal(0, 0.4, len(who))).round(2)
    if traits:
        table["sex"], table["smoker"] = rng.choice(["f", "m"], count)[who], rng.integers(0, 2, count)[who]
    return table.assign(outcome=rng.integers(0, 2, count)[who] if own_outcome else rng.integers(0, 2, len(who)))


def admissions(seed, count, hospitals):
    """One row a patient, with columns that follow from each other."""
    rng = np.random.default_rng(seed)
    hospital, code, day = (rng.integers(most, size=count) for most in (hospitals, 60, 1500))
    age, weight, stay = rng.normal(65, 13, count).round(), rng.normal(78, 15, count).round(), rng.geometric(0.2, count)
    risk = (age - 65) / 12 + rng.normal(0, 0.4, hospitals)[hospital] + rng.normal(0, 0.8, 60)[code]
    columns = {"age": age, "decade": age // 10, "kg": weight, "lb": (weight * 2.2046).round()}
    columns |= {"pressure": rng.normal(150, 25, count).round(-1), "stay": stay, "cost": 1200 * stay + 100 * (code % 9)}
    columns |= {"hospital": hospital, "country": rng.choice(list("abcdef"), hospitals)[hospital]}
    columns |= {"icd": [f"{'ABCDEFGH'[n // 8]}{n % 8}0.1" for n in code], "illness": NAMES["names"](rng, 60)[code]}
    columns |= {"admitted": days(day), "left": days(day + stay), "weekday": days(day, "%a"), "month": days(day, "%b")}
    columns |= {"STUDYID": "S1", "surname": rng.choice(NAMES["names"](rng, 60), count)}
    return pd.DataFrame(columns).assign(outcome=(rng.logistic(size=count) < risk).astype(int))


@pytest.mark.parametrize("names", NAMES)
@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"count": 25, "each": 40},
        {"count": 300, "each": [1, 1, 1, 1, 1, 1, 1, 1, 1, 2] * 30},
        {"labs": 0},
        {"labs": 1, "each": 3, "own_outcome": False},
        {"labs": 0, "each": 3, "own_outcome": False, "traits": True},
    ],
)
def test_a_column_that_ties_rows_is_asked_about_under_any_name(tmp_path, names, shape):
    with pytest.raises(InputError, match=r'set data\.group = "Номер".*data\.group = false'):
        source_of(saved(visits(0, names=names, **shape), tmp_path / "t.csv"))


@pytest.mark.parametrize(
    ("seed", "count", "hospitals"),
    [*((seed, *size) for seed in range(3) for size in [(40, 12), (300, 4), (1000, 70)]), (0, 12_000, 460)],
)
def test_ordinary_columns_are_not_asked_about(tmp_path, seed, count, hospitals):
    loaded = source_of(saved(admissions(seed, count, hospitals), tmp_path / "t.csv")).loaded
    assert len(loaded.train) + len(loaded.test) == count


def test_only_data_group_answers(tmp_path):
    table = visits(1)
    file = saved(table, tmp_path / "t.csv")
    for keys in ({"ignore": ["Номер"]}, {"features": ["lab0"]}):
        with pytest.raises(InputError, match="Номер"):
            federate(tmp_path / "run", job=table_job(tmp_path / str(*keys), [table], **keys))
    grouped, alone = (source_of(file, group=group).loaded for group in ("номер", False))
    assert not set(table.Номер[grouped.train]) & set(table.Номер[grouped.test])
    assert set(table.Номер[alone.train]) & set(table.Номер[alone.test])


def test_a_split_of_ones_own_and_row_names_are_looked_at_too(tmp_path):
    table = visits(2)
    saved(table[:150], tmp_path / "two/train.csv")
    saved(table[150:], tmp_path / "two/test.csv")
    with pytest.raises(InputError, match="Номер"):
        source_of(tmp_path / "two")
    table.set_index("Номер").rename_axis(None).to_csv(tmp_path / "t.csv")
    with pytest.raises(InputError, match=r'data\.group = "Unnamed: 0"'):
        source_of(tmp_path / "t.csv")
    assert len(set(source_of(tmp_path / "t.csv", group="Unnamed: 0").loaded.groups)) == 100


@pytest.mark.parametrize("name", ["patient_id", "MRN", "Subject No.", "id"])
def test_one_repeat_is_enough_under_a_patients_heading(tmp_path, name):
    with pytest.raises(InputError, match=f'data.group = "{name}"'):
        source_of(saved(patients().assign(**{name: [7, *range(199)]}), tmp_path / "t.csv"))


def test_beside_images_or_texts_a_code_with_few_rows_is_enough(tmp_path):
    def check(table):
        rows = Rows([read_table(saved(table, tmp_path / "t.csv"))])
        check_patients(rows, list(table.columns[:-1]), table.outcome.to_numpy(), Data())

    check(admissions(0, 1000, 8).drop(columns="cost"))
    with pytest.raises(InputError, match="Номер"):
        check(visits(0, names="codes", labs=0, own_outcome=False))


def test_copies_of_a_row_stay_on_one_side_unless_they_could_be_chance(tmp_path):
    table = patients().assign(lab=np.random.default_rng(0).random(200)).drop(columns="age")
    twice = pd.concat([table, table], ignore_index=True)
    loaded = source_of(saved(twice.assign(row=range(400)), tmp_path / "t.csv")).loaded
    assert len(loaded.test) and not set(loaded.train % 200) & set(loaded.test % 200)
    loaded = source_of(saved(twice[["smoker", "outcome"]], tmp_path / "few.csv")).loaded
    assert len(twice.iloc[loaded.test][["smoker", "outcome"]].drop_duplicates()) == 4
    derived = admissions(0, 600, 4)[["age", "decade", "kg", "lb", "admitted", "left", "outcome"]]
    assert len(source_of(saved(derived.assign(split=["train", "test"] * 300), tmp_path / "t.csv")).loaded.test) == 300
    with pytest.raises(InputError, match=r"50 test rows are copies of training rows .*line 202"):
        source_of(saved(twice[:250].assign(split=["train"] * 200 + ["test"] * 50), tmp_path / "split.csv"))


@pytest.mark.parametrize("number", [lambda p: str(10**17 + p), lambda p: f"{1 + p // 40}.{1 + p % 40:02}"])
def test_patient_numbers_that_floats_would_spoil_are_asked_about(tmp_path, number):
    chance, who = np.random.default_rng(0), np.repeat(np.arange(120), 6)
    labs = chance.normal(size=(120, 6))[who] + chance.normal(0, 0.1, (720, 6))
    table = pd.DataFrame(labs.round(3)).add_prefix("lab").assign(outcome=chance.integers(2, size=120)[who])
    with pytest.raises(InputError, match="'ref' could name patients"):
        source_of(saved(table.assign(ref=list(map(number, who))), tmp_path / "t.csv"))


def test_a_score_that_decides_the_target_and_columns_in_cycles_name_no_patient(tmp_path):
    chance, row = np.random.default_rng(0), np.arange(300)
    score = chance.integers(25, size=300)
    scored = pd.DataFrame(
        {"score": score, "x": chance.normal(size=300), "outcome": score + chance.normal(0, 2, 300) > 12}
    )
    for table in (scored, pd.DataFrame({"age": 30 + row % 50, "bp": 100 + row % 40, "outcome": row % 2})):
        assert source_of(saved(table, tmp_path / "t.csv")).loaded.groups is None


def test_a_folder_for_each_patient_is_asked_about_and_kept_whole(tmp_path):
    files = [f"{'ab'[who % 2]}/case{who}/series/{n}.png" for who in range(30) for n in range(3)]
    for seed, file in enumerate(files):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        write_noise(tmp_path / file, seed, (8, 8))
    with pytest.raises(InputError, match=r"folders such as 'b/case\d+'.*data.group = \"/\""):
        open_source(folder_data(tmp_path), 0)
    assert open_source(folder_data(tmp_path, group=False), 0).loaded.groups is None
    loaded = open_source(folder_data(tmp_path, group="/"), 0).loaded
    assert len(set(loaded.groups)) == 30 and len(loaded.test)
    assert not set(loaded.groups[loaded.train]) & set(loaded.groups[loaded.test])


@pytest.mark.parametrize("answers", [["yes", "no", "Y", "N"], ["dead", "alive", "1", "0"]])
def test_one_answer_in_two_spellings_is_not_two_classes(tmp_path, answers):
    table = pd.DataFrame({"x": np.random.default_rng(0).normal(size=200), "outcome": answers * 50})
    with pytest.raises(InputError, match="Write each answer in one way"):
        source_of(saved(table, tmp_path / "t.csv"))


@pytest.mark.parametrize("form", ["{} {} {}", "({}, {}, {})"])
def test_flags_in_one_cell_are_labels_however_they_are_parted(tmp_path, form):
    cells = [form.format(n & 1, n >> 1 & 1, n >> 2 & 1) for n in range(80)]
    table = pd.DataFrame({"x": np.random.default_rng(0).normal(size=80), "outcome": cells})
    summary = source_of(saved(table, tmp_path / "t.csv")).summary()
    assert (summary.task, summary.outputs) == ("multilabel", 3)
