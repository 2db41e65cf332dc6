import csv
import datetime
import io
import os
import zipfile

import openpyxl
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sitefold.data.names import name_key
from sitefold.data.tables import sheets
from sitefold.data.tables.columns import read_column
from sitefold.data.tables.reader import read_table
from sitefold.data.tables.threads import side_by_side
from sitefold.errors import InputError

NAMES = ["id", "dose", "stage", "smoker", "seen"]
DAY = datetime.date(2024, 1, 5)
ROWS = [["007", 1234.5, "None", True, DAY], ["010", None, "é, b", False, DAY], ["11", 0.1234567890123, None, True, DAY]]
HEADER = "id,dose,stage,smoker,seen\n"
LINES = [
    "007,1234.5,None,TRUE,2024-01-05\n",
    '010,?,"é, b",False,2024-01-05\n',
    "11,0.1234567890123,NA,true,2024-01-05\n",
]
PLAIN = HEADER + "".join(LINES)
GERMAN = (
    "id;dose;stage;smoker;seen\r\n007;1.234,5;None;TRUE;2024-01-05\r\n010;-;é, b;FALSE;2024-01-05\r\n"
    "11;0,1234567890123;;TRUE;2024-01-05\r\n"
)


def read(tmp_path, text, expected=(), encoding="utf-8"):
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    return read_table(tmp_path / "t.csv", expected)


def workbook(path, **rows_by_sheet):
    book = openpyxl.Workbook()
    for name, rows in rows_by_sheet.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def assert_is_the_table(table):
    assert table.columns == NAMES
    assert [[cell and name_key(cell) for cell in table.text(name)] for name in NAMES] == [
        ["007", "010", "11"],
        ["1234.5", None, "0.1234567890123"],
        ["none", "é, b", None],
        ["true", "false", "true"],
        ["2024-01-05"] * 3,
    ]
    assert table.numbers("dose").to_list() == [1234.5, None, 0.1234567890123]
    assert table.numbers("smoker").to_list() == [1, 0, 1]
    assert [len(table.not_numbers(name)) for name in NAMES] == [0, 0, 2, 0, 3]
    assert [name for name in NAMES if table.is_dates(name)] == ["seen"]


@pytest.mark.parametrize("expected", [(), ("Stage",)])
@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        GERMAN,
        "sep=;\n" + GERMAN,
        GERMAN.replace(";", "\t").replace("\n", ""),
        "Trial, 2024;;;;\r\nOutcome:;stage;;;\r\n;;;;\r\n" + GERMAN + "Total;1.234,6;;;\r\nExported on Monday;;;;\r\n",
        "# made by R\n" + PLAIN.replace("\n", ",\n\n") + "(3 rows affected)\n",
        "Page\n" + HEADER + LINES[0] + "Subtotal,1\nPage\n" + HEADER.upper() + LINES[1] + LINES[2],
        "," + HEADER + "".join(f"{row},{line}" for row, line in enumerate(LINES)),
        "Unnamed: 0," + HEADER + "".join(f"{row},{line}" for row, line in enumerate(LINES)),
        GERMAN.replace(";", " ; ; "),
        PLAIN.replace("1234.5", '"1,234.5"'),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text, expected):
    assert_is_the_table(read(tmp_path, text, expected))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_the_encodings_that_spreadsheets_write(tmp_path, encoding):
    assert_is_the_table(read(tmp_path, GERMAN, encoding=encoding))


def test_workbooks_and_parquet_give_the_same_table(tmp_path):
    rows = [[], [None, "Trial"], [], *([None, *row] for row in [NAMES, *ROWS]), [None, "Total", 3]]
    table = read_table(workbook(tmp_path / "t.xlsx", Cover=[["Our trial"]], Data=rows))
    assert_is_the_table(table)
    assert table.where(1).endswith("sheet 'Data', row 6")
    pl.DataFrame(ROWS, NAMES, orient="row").with_row_index("__index_level_0__").write_parquet(tmp_path / "t[1].parquet")
    assert_is_the_table(read_table(tmp_path / "t[1].parquet"))


def test_the_sheet_is_the_one_with_the_jobs_columns(tmp_path):
    path = workbook(tmp_path / "t.xlsx", Codes=[["code", "meaning"], [1, "yes"]], Data=[NAMES, *ROWS])
    assert_is_the_table(read_table(path, ("stage",)))
    with pytest.raises(InputError, match=r"several sheets .*'Codes', 'Data'"):
        read_table(path)


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("x;y\n1,234;0,5\n2;1", [1.234, 2]),
        ("x;y\n1.234;0,5\n2;1", [1234, 2]),
        ("x;y\n1,234;0.5\n2;1", [1234, 2]),
        ("x;y\n1,234;1\n1,234,567;1", [1234, 1234567]),
        ("x;y\n1.234;1\n1,5;1", [1234, 1.5]),
        ("x;y\n1,5;1\n2.5;1", [1.5, 2.5]),
        ("x;y\n1\u00a0234,5;1\n−1,5e-1;1", [1234.5, -0.15]),
        ("x,y\n1.234,1\n2,1", [1.234, 2]),
        ("x,y\n1,1\ninf,1\n<5,1", [1, None, None]),
    ],
)
def test_the_file_settles_what_a_mark_means(tmp_path, text, numbers):
    assert read(tmp_path, text).numbers("x").to_list() == numbers


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('x,y\n2,1\n"1,234",1', r"line 3: 1,234 in the column 'x' could be 1\.234 or 1234"),
        ("x;y\n\n1.234;1", r"line 3: 1\.234 .* could be"),
        ('x,y\n1.015,"1,2"', r"line 2: 1\.015 .* could be"),
        ("x,y,X\n1,2,3", "line 1: two columns are named 'X'"),
        ("x,,y\n1,2,3", "column 2 has values and no name"),
        ('x,y\n1,"two\nlines"\n\n1,5,2\n1,2', "line 5 has more cells than the header"),
        ("x,y,z\n1,2,3\n1,2\n1,2,3", "line 3 has fewer cells"),
        ("x,y,z\n1,2,3\n1", "line 3 has fewer cells"),
        ("x,y,z\n1,2,3\nward B\n1,2,3", "line 3 has fewer cells"),
        ('x,y\n1,a\n2,"b\n3,c\n', "line 3: a quote is not closed"),
        ('x,y,z\n1,1,"5 cm\n2,1,b\n3,1,2"\n', "line 2: a quote is not closed"),
        ("63,1,4.5\n41,0,2.5", "line 1 holds numbers"),
        ("x,y\n", "no rows"),
        ("\n,\n", "is empty|no rows"),
        ("a,b\n1,2", r"no column 'x' \(data\.target\)\. It has a, b"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        table = read(tmp_path, text)
        table.numbers(table.require("x", "data.target"))


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("resection,age\nTotal,60\nPartial,70\nSubtotal,50\nTotal,40\n", 4),
        ("resection,age\nPartial,70\nSubtotal,50\nTotal,60\nTotal,40\n", 4),
        ("resection,age\nPartial,70\nTotal,60\nTotal,40\nMean,56.7\n", 3),
        ("income,sex,age\nLow,F,86\nAverage,F,67\n", 2),
        ("who,sex,age\nAnn,F,86\nBea,F,67\nTotal,all,153\nMean,,76.5\n", 2),
    ],
)
def test_a_category_called_total_is_kept(tmp_path, text, rows):
    assert len(read(tmp_path, text)) == rows


@pytest.mark.parametrize(
    "date", ["5.1.2024", "01/05/24", "2024-01-05T10:00:00Z", "5 Jan 2024", "January 5, 2024", "05JAN2024", "20240105"]
)
def test_dates_in_the_usual_spellings(tmp_path, date):
    table = read(tmp_path, f"x;y;z\n{date};1.5;120/80\n")
    assert [table.is_dates(name) for name in "xyz"] == [True, False, False]


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet"])
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_text(PLAIN)
    with pytest.raises(InputError, match=f"Cannot read .*{name}"):
        read_table(tmp_path / name)


def test_limits(tmp_path):
    with pytest.raises(InputError, match="line 2 has more than 32,768 columns"):
        read(tmp_path, "x,y\n1" + "," * sheets.MOST_COLUMNS)
    os.truncate(tmp_path / "t.csv", sheets.MOST_BYTES + 1)
    with pytest.raises(InputError, match="more than 4,096 MiB"):
        read_table(tmp_path / "t.csv")


@pytest.mark.parametrize("quote", ["", '"'])
def test_a_long_cell(tmp_path, quote):
    with pytest.raises(InputError, match="line 3 has more than 131,072 characters in a cell"):
        read(tmp_path, f"x,y\n1,a\n2,{quote}{'a' * 131_073}{quote}\n")


def test_small_files_that_unpack_to_too_much(tmp_path):
    path = workbook(tmp_path / "t.xlsx", Data=[NAMES, *ROWS])
    book = openpyxl.load_workbook(path)
    book["Data"]["XFD1048576"].number_format = "0.0"
    book.save(path)
    assert_is_the_table(read_table(path))
    book["Data"]["XFD1048576"] = "stray"
    book.save(path)
    with pytest.raises(InputError, match="filled as far as XFD1048576, has more than 20,000,000 cells"):
        read_table(path)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as packed, packed.open("a.xml", "w") as part:
        for _ in range(257):
            part.write(bytes(2**20))
    with pytest.raises(InputError, match="256 MiB when unpacked"):
        read_table(path)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed:
        packed.writestr("xl/sharedStrings.xml", f"<sst><si><t>{'a' * 100_000}</t></si></sst>")
        packed.writestr("xl/worksheets/sheet1.xml", '<c t="s"><v>0</v></c>' * 11_000)
    with pytest.raises(InputError, match="1,024 MiB of text"):
        read_table(path)
    pl.DataFrame({"x": ["a" * 200_000]}).write_parquet(tmp_path / "t.parquet")
    with pytest.raises(InputError, match="column 'x' has more than 131,072 characters"):
        read_table(tmp_path / "t.parquet").text("x")


def test_a_workbooks_numbers_stay_numbers_beside_typed_decimal_commas(tmp_path):
    table = read_table(workbook(tmp_path / "t.xlsx", Data=[["x", "y"], [1.015, "1,5"], [1.025, 2.125]]))
    assert [table.numbers(name).to_list() for name in "xy"] == [[1.015, 1.025], [1.5, 2.125]]


def test_doubts_and_units_matter_only_in_a_feature_that_is_not_listed_as_categories(tmp_path):
    table = read(tmp_path, 'codes,age\n"1,100",60\n')
    assert "could be 1.100 or 1100" in read_column([table], "codes").fault
    assert read_column([table], "codes", "text").fault is None
    table = read(tmp_path, "weight,dose\n" + "".join(f"{n} kg,{n % 3} mg\n" for n in range(60, 80)))
    assert "written with 'kg'" in read_column([table], "weight").fault
    bills = read(tmp_path, "cost,ward\n" + "".join(f"${n}.50,a\n" for n in range(60, 80)))
    assert "written with '$'" in read_column([bills], "cost").fault
    assert read_column([table], "weight", "text").fault is read_column([table], "dose").fault is None


def test_a_long_table_is_judged_by_all_its_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("sitefold.data.tables.reader._CELLS_AT_ONCE", 400)
    table = read(tmp_path, "a;b;c;d\n" + "1;1.234;1,5;\n" * 500 + "\n2,5;1.234,5;1.000;20240105\n")
    assert [table.numbers(name).gather([0, -1]).to_list() for name in "abc"] == [[1, 2.5], [1234, 1234.5], [1.5, 1000]]
    assert table.is_dates("d") and table.where(500).endswith("line 503")


WORDS = st.text('ab é"\n,;|', min_size=1, max_size=6).map(lambda word: f"w{word}w")
NUMBERS = st.none() | st.floats(-1e9, 1e9) | st.integers(-(10**6), 10**6)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(WORDS, NUMBERS), min_size=1, max_size=8), st.sampled_from(",;\t"), st.sampled_from(".,"))
def test_what_is_written_is_read(tmp_path_factory, rows, separator, mark):
    rows, file = [*rows, ("last", 0.5)], io.StringIO()
    cells = [[place, word, "" if x is None else repr(x).replace(".", mark)] for place, (word, x) in enumerate(rows)]
    csv.writer(file, delimiter=separator).writerows([["n", "word", "x"], *cells])
    table = read(tmp_path_factory.getbasetemp(), file.getvalue(), ("x",))
    assert list(zip(table.text("word"), table.numbers("x"), strict=True)) == rows


def test_work_side_by_side_keeps_its_order_and_takes_few_items_ahead():
    taken = []
    squares = side_by_side(lambda number: number**2, (taken.append(number) or number for number in range(100)))
    assert next(squares) == 0 and len(taken) <= 5
    assert list(squares) == [number**2 for number in range(1, 100)]
