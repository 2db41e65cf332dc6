"""Table files as people save them: layouts, encodings, spellings of numbers and dates, and the limits."""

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

from sitefold.config.schema import Data, Settings
from sitefold.data import in_run
from sitefold.data.names import name_key
from sitefold.data.tables.columns import read_column
from sitefold.data.tables.reader import read_table
from sitefold.data.text.documents import open_texts
from sitefold.errors import InputError
from sitefold.runs.migrate import rules_since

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


STORED = in_run(Settings(), rules=rules_since(2)).data


def read(tmp_path, text, expected=(), encoding="utf-8", data=None, parsed=()):
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    return read_table(tmp_path / "t.csv", expected, data, may_parse=lambda name: name in parsed)


def workbook(path, **rows_by_sheet):
    book = openpyxl.Workbook()
    for name, rows in rows_by_sheet.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def assert_is_the_table(table):
    assert table.columns in (NAMES, ["Unnamed: 0", *NAMES])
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
        ("x,b,c,d,e,f,g\n1,2,3,4,5,6,7\n1,2,3,4,5,6\n", "line 3 has fewer cells"),
        ('x,y,z\n1,"a,b",3\n1,2\n', "line 3 has fewer cells"),
        ("x,y,z\n1,2,3\n1", "line 3 has fewer cells"),
        ("x,y,z\n1,2,3\nward B\n1,2,3", "line 3 has fewer cells"),
        ('x,y\n1,a\n2,"b\n3,c\n', "line 3: a quote is not closed"),
        ('x,y,z\n1,1,"5 cm\n2,1,b\n3,1,2"\n', "line 2: a quote is not closed"),
        ("63,1,4.5\n41,0,2.5", "line 1 holds values"),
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
        ("resection,age\nTotal,60\nSubtotal,50\nPartial,70\nTotal,40\n", 4),
        ("resection,age\nPartial,70\nTotal,60\nTotal,40\n", 3),
        ("income,sex,age\nLow,F,86\nAverage,F,67\n", 2),
        ("who,sex,age\nAnn,F,86\nBea,F,67\nTotal,,153\n", 2),
        ("id,age\nP1,86\nP2,67\nTotal,153\n", 2),
    ],
)
def test_totals_are_told_from_a_category_called_total(tmp_path, text, rows):
    assert len(read(tmp_path, text)) == len(read(tmp_path, text, data=STORED)) == rows


@pytest.mark.parametrize(
    "text", ["kind,age\nPartial,70\nNone,60\nAverage,65\n", "kind,age\nR0,70\nR1,60\nTotal,65\nR0,50\n"]
)
def test_a_row_that_may_be_data_is_asked_about_unless_the_run_is_a_stored_one(tmp_path, text):
    with pytest.raises(InputError, match=r'line 4 begins with .* data\.categorical = \["kind"\]'):
        read(tmp_path, text)
    assert len(read(tmp_path, text, data=Data(categorical=["Kind"]))) == text.count("\n") - 1
    assert len(read(tmp_path, text, data=STORED)) == text.count("\n") - 2


@pytest.mark.parametrize(
    "text", ["file,label,note\na.png,x\nb.png,y,hm", "label,file\nx,a.png\nmean,b.png", "a.png;x\nb.png;y\nTotal;2"]
)
def test_each_entry_of_a_label_table_is_a_row(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    assert len(read_table(tmp_path / "t.csv", is_entry=lambda cell: cell.endswith(".png"))) == 2


def test_a_last_text_with_nothing_beside_it_is_no_remark(tmp_path):
    assert len(read(tmp_path, "text,source\nit hurts,a\nit is well,b\nit came back,\n", ("text",))) == 3
    (tmp_path / "t.csv").write_text("text,label\nfever,\ncough,\nchest pain,\nshort of breath,\n")
    assert len(read_table(tmp_path / "t.csv", ("text",), Data(name="text"), every_row=True)) == 4


@pytest.mark.parametrize(
    "rows",
    [
        ["Ann,61,benign", "Bea,72,malignant", "Cy,55,benign"],
        ["Bea,F,malignant", "Ann,F,benign", "Cy,M,malignant"],
        ["Ann,a,benign", "Cy,b,benign", "Bea,c,malignant"],
    ],
)
def test_a_row_of_data_is_never_the_header(tmp_path, rows):
    assert read(tmp_path, "\n".join(["name,x,diagnosis", *rows]), ("malignant",)).columns == ["name", "x", "diagnosis"]
    if "benign" in rows[0] or "F" in rows[0]:
        with pytest.raises(InputError, match="line 1 holds values") as caught:
            read(tmp_path, "\n".join(rows), ("malignant",))
        assert "Ann" not in str(caught.value) and "Bea" not in str(caught.value)


@pytest.mark.parametrize("header", ["0,1,2,ill", "400.5,401,402,ill", "By:,Ann,On:,Monday\na,b,c,ill"])
def test_headers_that_are_unlike_most(tmp_path, header):
    assert read(tmp_path, f"{header}\n0,1,1,yes\n1,1,0,no\n", ("ill",)).text("ill").to_list() == ["yes", "no"]


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1251", ["здоров", "болен"]),
        ("cp1252", ["guéri", "décédé"]),
        ("cp1252", ["männlich", "weiblich"]),
        ("cp1251", ["м", "ж"]),
        ("cp1252", ["très", "élevé"]),
        ("cp1252", ["µg/l", "°C"]),
        ("cp1250", ["żyje", "zmarł"]),
        ("cp932", ["陽性の患者", "陰性の患者"]),
        ("gbk", ["男", "女"]),
        ("utf-8", ["µg/l", "да"]),
        ("utf-8", ["~{é~}", "coding: cp1251 é"]),
        ("utf-16", ["Ü", "ß😀"]),
        ("utf-16", ["здоров", "男"]),
    ],
)
def test_an_encoding_is_detected_however_far_down_it_shows(tmp_path, encoding, words):
    text = "age;state\n" + "61;a\n" * 50_000 + "".join(f"70;{word}\n" for word in words * 5)
    assert read(tmp_path, text, encoding=encoding).text("state")[-2:].to_list() == words


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        *((code, words) for code in ("cp1251", "koi8-r") for words in (("Нет", "Да"), ("ЗДОРОВ", "БОЛЕН"))),
        ("cp932", ("陽性", "陰性")),
        ("cp866", ("здоров", "болен")),
        ("cp1253", ("υγιής", "ασθενής")),
        ("cp1253", ("ναι", "όχι")),
    ],
)
def test_few_foreign_words_are_read_rightly_or_asked_about(tmp_path, encoding, words):
    (tmp_path / "t.csv").write_text("x;dx\n" + "".join(f"{n};{words[n % 2]}\n" for n in range(40)), encoding)
    try:
        found = read_table(tmp_path / "t.csv")
    except InputError as question:
        assert "data.encoding" in str(question)
        found = read_table(tmp_path / "t.csv", (), Data(encoding=encoding))
    assert set(found.text("dx")) == set(words)


def test_the_job_may_name_the_encoding(tmp_path):
    text, data = "age;sex\n61;м\n70;ж\n", Data(encoding="KOI8-R")
    assert read(tmp_path, text, (), "koi8-r", data).text("sex").to_list() == ["м", "ж"]
    (tmp_path / "t.jsonl").write_text('{"sex": "м"}', "koi8-r")
    assert open_texts(tmp_path / "t.jsonl", data).text("sex").to_list() == ["м"]
    assert read(tmp_path, "a;b\n1;болен", (), "cp1251", STORED).text("b")[0] == "болен".encode("cp1251").decode(
        "cp1252"
    )
    for name, message in [("russian", "'russian' is no encoding"), ("hex", "no encoding"), ("utf8", "not text in UTF")]:
        with pytest.raises(InputError, match=message):
            read(tmp_path, text, (), "koi8-r", Data(encoding=name))


@pytest.mark.parametrize("ending", ["csv", "xlsx", "parquet"])
def test_the_job_may_name_more_missing_values(tmp_path, ending):
    columns = {"id": [-999, 2, 3], "kind": ["a", "Unknown", "-999.0"], "dose": ["1,5", "unknown", "-999"]}
    frame = pl.DataFrame(columns | {f"x{n}": pl.Series([0, -999, 99.9], dtype=pl.Float64) for n in range(4)})
    path = tmp_path / f"t.{ending}"
    if ending == "xlsx":
        workbook(path, Data=[frame.columns, *frame.rows()])
    else:
        getattr(frame.cast({"x3": pl.Float32}), f"write_{ending}")(path)
    table = read_table(path, (), Data(missing=[-999, "99.9", "UNKNOWN"], group="id"))
    assert [table.numbers(name).to_list() for name in ("id", "dose", "x0", "x3")] == [
        [-999, 2, 3],
        [1.5, None, None],
        *[[0, None, None]] * 2,
    ]
    assert table.text("kind").to_list() == ["a", None, None] and table.text("x3").null_count() == 2
    assert not len(table.not_numbers("dose")) and table.as_written("dose")[1] == "unknown"
    table = read_table(path, (), Data(missing={"X3": [0]}))
    assert (table.numbers("x0").null_count(), table.numbers("x3").null_count()) == (0, 1)


def test_a_merged_cell_belongs_to_each_row_and_a_merged_title_to_none(tmp_path):
    rows = [["Trial"], [], ["arm", "Sight"], [None, "left", "right"], ["drug", 1, 2], [None, 3], [], [None, 5, 6]]
    book = openpyxl.load_workbook(path := workbook(tmp_path / "t.xlsx", Data=[*rows, ["Made on Monday"]]))
    for cells in ("A1:C2", "A3:A4", "B3:C3", "A5:A8", "B6:C6", "A9:C10"):
        book["Data"].merge_cells(cells)
    book.save(path)
    table = read_table(path)
    assert {name: table.text(name).to_list() for name in table.columns} == {
        "arm": ["drug"] * 3,
        "left": ["1", "3", "5"],
        "right": ["2", "3", "6"],
    }
    book = openpyxl.load_workbook(workbook(path, Data=[["arm", "age"], ["drug", 1], [None, 2]]))
    book["Data"].merge_cells("A2:A3")
    book.save(path)
    assert read_table(path, (), STORED).text("arm").to_list() == ["drug", None]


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
        read(tmp_path, "x,y\n1" + "," * 32_768)
    with pytest.raises(InputError, match="more than 5,000,000 lines"):
        read(tmp_path, "x,y\n" + "\n" * 5_000_000)
    with pytest.raises(InputError, match="more than 500,000,000 cells"):
        read(tmp_path, ",".join(f"x{n}" for n in range(1000)) + "\n1" * 500_001, ("x0",))
    with pytest.raises(InputError, match="line 2 has more than 1,000,000 characters"):
        read(tmp_path, "x,y\n" + "1," * 500_001)
    os.truncate(tmp_path / "t.csv", 4 * 2**30 + 1)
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
    with zipfile.ZipFile(path, "w") as packed:
        packed.writestr("a.xml", "")
        packed.getinfo("a.xml").file_size = 257 * 2**20  # nothing past the size that a part declares is read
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


def test_doubts_matter_only_in_a_feature_that_is_not_listed_as_categories(tmp_path):
    table = read(tmp_path, 'codes,age\n"1,100",60\n')
    assert "could be 1.100 or 1100" in read_column([table], "codes").fault
    assert read_column([table], "codes", "text").fault is None


def test_a_long_table_is_judged_by_all_its_rows(tmp_path):
    table = read(tmp_path, "a;b;c;d\n" + "1;1.234;1,5;\n" * 500 + "\n2,5;1.234,5;1.000;20240105\n")
    assert [table.numbers(name).gather([0, -1]).to_list() for name in "abc"] == [[1, 2.5], [1234, 1234.5], [1.5, 1000]]
    assert table.is_dates("d") and table.where(500).endswith("line 503")


WORDS = st.text('ab é"\n,;|', min_size=1, max_size=6).map(lambda word: f"w{word}w")
NUMBERS = st.none() | st.floats(-1e9, 1e9) | st.integers(-(10**6), 10**6)


@settings(max_examples=35, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(WORDS, NUMBERS), min_size=1, max_size=8), st.sampled_from(",;\t"), st.sampled_from(".,"))
def test_what_is_written_is_read(tmp_path_factory, rows, separator, mark):
    rows, file = [*rows, ("last", 0.5)], io.StringIO()
    cells = [[place, word, "" if x is None else repr(x).replace(".", mark)] for place, (word, x) in enumerate(rows)]
    csv.writer(file, delimiter=separator).writerows([["n", "word", "x"], *cells])
    table = read(tmp_path_factory.getbasetemp(), file.getvalue(), ("x",))
    assert list(zip(table.text("word"), table.numbers("x"), strict=True)) == rows


CELLS = st.sampled_from(["", "NA", "?", "nan", "inf", "007", "250.100", "1e3", " 2", "3 ", "-999", "<5", '"1,5"', '5"'])


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(CELLS, min_size=1, max_size=2), st.sampled_from(["\n", "\r\n"]))
def test_polars_and_the_csv_module_read_alike(tmp_path_factory, cells, end):
    """A cell of two lines sends a file to the second. The odd cells lie past those by which the first chooses types."""
    lines = ["a,x,y,z", *(f"1,{cell},0.5," for cell in ["1.5", "NA"] * 50 + cells)]

    def contents(last, parsed=()):
        text = end.join([*lines, f"1,1.5,0.5,{last}", "", "Made on Monday", ""])
        table = read(tmp_path_factory.getbasetemp(), text, data=Data(missing=[-999]), parsed=parsed)
        asked = (table.numbers, table.not_numbers, table.text, table.as_written)
        return [table.where(100), *(ask("x").to_list() for ask in asked)]

    by_csv = contents('"two\nlines"')
    assert contents("one") == by_csv
    assert contents("one", ("x", "y"))[:3] == by_csv[:3]


def test_titles_and_footers_leave_a_file_to_polars(tmp_path):
    text = 'Trial\n\nid,ward,x\n1,"a, b",0.50\n\n2,c,NA\nTotal,,0.5\nMade on Monday\n'
    table = read(tmp_path, text, parsed=("x",))
    assert table.original["x"].dtype == pl.Float64
    assert table.numbers("x").to_list() == [0.5, None] and table.where(1).endswith("line 6")
