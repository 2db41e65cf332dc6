"""`predict` gives back a table's own rows and cells."""

import csv
import datetime

import openpyxl
import polars as pl
import pytest

from in_memory import federate
from job_folders import write_job
from sitefold.cli.arguments import build_parser
from sitefold.cli.models import evaluate, predict
from sitefold.config.schema import Data, Settings, Share
from sitefold.data.site_statistics import SiteStatistics
from sitefold.errors import InputError


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predictions")
    rows = (f"{30 + n * 0.37:.2f},{-999 if n % 5 == 0 else n % 7},{('да', 'нет')[n % 3 == 0]}\n" for n in range(120))
    (folder / "t.csv").write_text("age,x,ill\n" + "".join(rows), "koi8-r")
    data = {"name": "table", "path": str(folder / "t.csv"), "target": "ill", "missing": [-999], "encoding": "koi8-r"}
    settings = {f"data.{key}": value for key, value in data.items()} | {"model.name": "linear", "federation.rounds": 1}
    return federate(folder / "run", {}, write_job(folder / "job", settings))


def predicted(run, file, *flags):
    """The file's own cells, and each row's first probability."""
    predict(build_parser().parse_args(["predict", str(run), str(file), "--out", str(file.with_name("p.csv")), *flags]))
    with file.with_name("p.csv").open(newline="", encoding="utf-8") as written:
        rows = list(csv.reader(written))
    return [row[:-3] for row in rows], [row[-2] for row in rows[1:]]


@pytest.mark.parametrize(
    ("separator", "rows"),
    [
        (";", [["", "icd", "age", "x"], ["P-017", "250.100", "50", "0,5"], ["P-003", "038", "1.060,5", "-"]]),
        (",", [["health", "teeth", "age", "x"], ["Good", "11,12", "50", "NA"], ["Average", "21,22", "60", "1.50"]]),
        (",", [["ward", "age", "x"], ["1", "50", "1"], ["2", "60", "2"], ["Total", "110", ""]]),
        ("\t", [[*"abcde", "age", "x", "код"], *[[*"12345", "050.10", "1e0", "007"]] * 2]),
    ],
)
def test_every_cell_comes_back_as_it_was_written(run, tmp_path, separator, rows):
    with (tmp_path / "t.csv").open("w", newline="", encoding="koi8-r") as file:
        csv.writer(file, delimiter=separator).writerows(rows)
    cells, shares = predicted(run, tmp_path / "t.csv")
    assert cells == rows and all(shares)


def test_rows_that_are_not_data_come_back_with_no_prediction(run, tmp_path):
    (tmp_path / "t.csv").write_text("Trial\nage,x\n50,-999.0\nMean,50\n\nage,x\n50,\n60,3\nMade on Monday\n")
    cells, shares = predicted(run, tmp_path / "t.csv")
    assert [row[0] for row in cells] == ["age", "50", "Mean", "50", "60", "Made on Monday"]
    assert shares[0] == shares[2] != shares[3] and list(map(bool, shares)) == [True, False, True, True, False]


def test_a_value_that_would_be_cut_is_asked_about(run, tmp_path):
    (tmp_path / "t.csv").write_text("age,x\n50,1\n6100,2\n")
    with pytest.raises(InputError, match=r"line 3: '6100' in the column 'age' is over 100 dev.* data\.differs"):
        predicted(run, tmp_path / "t.csv")
    assert all(predicted(run, tmp_path / "t.csv", "--set", 'data.differs=["age"]')[1])


def test_a_code_for_a_missing_value_is_an_empty_cell_to_evaluate_and_stats(run, tmp_path, capsys):
    found = []
    for code in ("-999", ""):
        rows = (f"{31 + n * 0.7:.1f},{code if n % 4 == 0 else n % 7},{('да', 'нет')[n % 3 == 0]}\n" for n in range(60))
        (file := tmp_path / "t.csv").write_text("age,x,ill\n" + "".join(rows), "koi8-r")
        evaluate(build_parser().parse_args(["evaluate", str(run), "--set", f"data.path={file}"]))
        data = Data(name="table", path=str(file), target="ill", missing=[-999], encoding="koi8-r")
        found.append((capsys.readouterr().out, SiteStatistics(Settings(data=data), Share(), 0, 1).columns))
    assert found[0] == found[1] and "accuracy" in found[0][0] and found[0][1][-1].missing == 15


def test_workbooks_and_parquet(run, tmp_path):
    book = openpyxl.Workbook()
    for row in (["id", "seen", "at", "age", "x"], ["007", datetime.date(2024, 1, 5), datetime.time(9, 30), 50, 0.5]):
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    cells, shares = predicted(run, tmp_path / "t.xlsx")
    assert cells[1] == ["007", "2024-01-05", "09:30:00", "50", "0.5"]
    columns = {"__index_level_0__": ["=A1"], "teeth": [[11, 12]], "age": [50], "x": [0.5]}
    pl.DataFrame(columns).write_parquet(tmp_path / "t.parquet")
    assert predicted(run, tmp_path / "t.parquet") == ([list(columns), ["'=A1", "[11, 12]", "50", "0.5"]], shares)
