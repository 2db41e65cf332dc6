import os
import time

import pytest

from data_support import contents, folder_data, whole, write_images
from sitefold.config.schema import Data
from sitefold.data.images.label_tables import FileIndex, list_with_tables, read_label_table
from sitefold.data.images.listing import Listing
from sitefold.errors import InputError

FILES = ["images/a.png", "images/é b.PNG", "images/c.jpg", "images/d.png"]
LABELS = {1: "cat", 2: "élan", 3: "cat", 4: "élan"}
PLAIN = "file,label\nimages/a.png,cat\nimages/é b.PNG,élan\nimages/c.jpg,cat\nimages/d.png,élan\n"


def labelled(root, text, encoding="utf-8", files=FILES, **settings):
    write_images(root, files)
    (root / "labels.csv").write_bytes(text.encode(encoding))
    train, test = contents(root, **settings)
    return train | test


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "Pets, 2024;;\r\n;;\r\nFile name;Label;\r\n"
        + PLAIN.partition("\n")[2].replace(",", ";").replace("/", "\\").replace("\n", ";\r\n\r\n"),
        "sep=;\n" + PLAIN.replace(",", " ; ") + "Total;4\nExported on Monday\n",
        PLAIN.replace(",", "\t").replace("\n", "\r"),
        PLAIN.partition("\n")[2],
        PLAIN.replace("images/", "C:\\Users\\me\\pets\\Images\\").replace(".png", ".PNG"),
        PLAIN.replace("images/", "").replace("é b", "e\u0301 b") + "a.png,Cat\n",
        "id,breed,Remarks\na,cat,blurred\né b,élan,\nc,cat,\nd,élan,\n",
        "id,breed\na,cat\né b,élan\nc,cat\nd,élan\n",
        ',Class,who,Datei\n0,cat,"Li, J",a.png\n1,élan,Bo,é b.PNG\n2,cat,,c.jpg\n3,élan,Bo,./images/d.png\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    assert labelled(tmp_path, text) == LABELS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_the_encodings_that_spreadsheets_write(tmp_path, encoding):
    assert labelled(tmp_path, PLAIN, encoding, labels="labels.csv") == LABELS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN.replace("c.jpg,cat", "c.jpg,"), "line 4: .* is no label"),
        (PLAIN.replace("c.jpg,cat", "c.jpg,#N/A"), "line 4: .* is no label"),
        (PLAIN.replace("c.jpg,cat", "c.jpg,cat, black"), "line 4 has more cells than the header"),
        (PLAIN.replace("images/c.jpg", ""), "line 4: the empty cell .* names no image"),
        (PLAIN + "a.png,dog\n", r"line 6: images/a\.png has .*'dog' .*'cat' .* line 2"),
        (PLAIN.replace("c.jpg,cat", "c.jpg,NA"), "line 4: 'NA' .* is no label"),
        (PLAIN + "lost.png,cat\n", r"lost\.png: No such file"),
        ("file,colour,kind\na.png,red,cat\n", "any of 'colour', 'kind'"),
        ("file,label,split\na.png,cat,dev\n", "line 2: 'dev' .* should be train"),
        ("item,price\nfilm,3\n", "names no image"),
        (PLAIN.replace("c.jpg,cat", "c.jpg,#DIV/0!"), "line 4: .* is no label"),
        (PLAIN.replace("c.jpg,cat", "c.jpg,cat\0"), "line 4: .* is no label"),
        (PLAIN.replace("c.jpg,cat", 'c.jpg,"cat'), "line 4: a quote is not closed"),
        ('file,label,note\na.png,cat,"5 cm\nc.jpg,cat,\nd.png,dog,2"\n', "line 2: a quote is not closed"),
        (",file\n0,a.png\n1,c.jpg\n2,d.png\n", "no column holds labels"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        labelled(tmp_path, text, labels="labels.csv")


def test_a_missing_file_can_be_skipped_and_is_counted(tmp_path):
    assert labelled(tmp_path, PLAIN + "lost.png,cat\n", skip_unreadable=True) == LABELS
    assert whole(folder_data(tmp_path, skip_unreadable=True)).skipped == 1


def test_a_name_that_fits_two_files_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"a\.png could be x/a\.png or y/a\.png"):
        labelled(tmp_path, "a.png,cat\n", files=["x/a.png", "y/a.png"], labels="labels.csv")


@pytest.mark.parametrize(
    ("files", "tables"),
    [
        (["1.png", "2.png", "3.png"], {"all.csv": "file,y,Split\n1.png,0,Train\n2.png,1,train\n3.png,1,valid"}),
        (["train/1.png", "train/2.png", "test/3.png"], {"all.csv": "id,y\n1,0\n2,1\n3,1"}),
        (["train/1.png", "train/2.png", "test/1.png"], {"train.csv": "1.png,0\n2.png,1", "Test.csv": "1.png,1"}),
    ],
)
def test_the_test_part_comes_from_a_column_the_folders_or_the_tables_names(tmp_path, files, tables):
    write_images(tmp_path, files)
    for name, text in tables.items():
        (tmp_path / name).write_text(text)
    assert contents(tmp_path) == ({1: "0", 2: "1"}, {3: "1"})


def test_folders_and_a_table_that_disagree_need_a_choice(tmp_path):
    files, text = ["x/a.png", "x/b.png", "y/c.png"], "a.png,cat\nb.png,dog\nc.png,dog\n"
    with pytest.raises(InputError, match=r'Set data\.labels = "labels\.csv"'):
        labelled(tmp_path, text, files=files)
    assert labelled(tmp_path, text, files=files, labels="labels.csv") == {1: "cat", 2: "dog", 3: "dog"}
    assert labelled(tmp_path, text, files=files, labels="") == {1: "x", 2: "x", 3: "y"}
    assert labelled(tmp_path, "price,item\n3,film\n", files=files) == {1: "x", 2: "x", 3: "y"}


def test_two_tables_need_a_choice(tmp_path):
    (tmp_path / "old.csv").write_text(PLAIN)
    with pytest.raises(InputError, match=r"several tables of labels \(labels\.csv, old\.csv\)"):
        labelled(tmp_path, PLAIN)


def test_a_whole_number_is_one_class_however_it_was_written(tmp_path):
    files = [f"{name}.png" for name in ("a", "b", "c", "d", "e", "1", "1.0")]
    text = "id;grade\na;1\nb;1.0\nc;1,00\nd;1.000000000000000000e+00\ne;1.5\n1;1.000\n1.0;10\n"
    assert list(map(labelled(tmp_path, text, files=files).get, range(1, 8))) == [*"1111", "1.5", "1.000", "10"]


@pytest.mark.parametrize(
    ("cell", "files"),
    [
        ("a.png", ["a.png"]),
        ("A", ["a.png"]),
        ("x/a", ["x/a.jpg", "x/a.png"]),
        ("X\\A.JPG", ["x/a.jpg"]),
        ("D:\\old\\y\\x\\a.png", ["y/x/a.png"]),
        ("D:\\old\\x\\a.png", ["x/a.png"]),
        ("ab.png", ["y/ab.png"]),
        ("z/ab.png", []),
        ("a.gif", []),
        ("./", []),
    ],
)
def test_a_cell_means_the_file_that_shares_most_of_its_path(cell, files):
    assert FileIndex(["a.png", "x/a.png", "x/a.jpg", "y/x/a.png", "y/ab.png"]).matches(cell) == files


def test_many_folders_that_each_hold_the_same_file_name_are_read_quickly(tmp_path):
    files = [f"patient-{number:05}/scan.png" for number in range(10_000)]
    (tmp_path / "labels.csv").write_text("".join(f"{file},well\n" for file in files))
    start = time.process_time()
    assert read_label_table(tmp_path / "labels.csv", FileIndex(files), Data(), None).files == files
    assert time.process_time() - start < 10  # comparing each row with each file takes minutes


NUMBERED = [f"{number}.png" for number in range(20)]
IDS = [number * 7 % 20 for number in range(20)]


def numbered(tmp_path, header, row):
    lines = [row.format(row=place, id=number, label="ab"[number < 10]) for place, number in enumerate(IDS)]
    (tmp_path / "labels.csv").write_text("\n".join([header, *lines]))
    table = read_label_table(tmp_path / "labels.csv", FileIndex(NUMBERED), Data(), None)
    return dict(zip(table.files, table.classes, strict=True))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("Unnamed: 0,image_id,label", "{row},{id},{label}"),
        ("Unnamed: 0,id,breed", "{row},{id},{label}"),
        (",id,label", "{row},{id},{label}"),
        ("Scans;;\n#;Nummer;label", "{row};{id};{label}"),
        ("patient,label,Image ID", "{row},{label},{id}"),
        (",id,label", "{row},{id}.0,{label}"),
        ("id,copy,label", "{id},{id},{label}"),
        ("id,name,label", "{row},{id}.png,{label}"),
        ("mask,image,label", "{row}.png,{id}.png,{label}"),
    ],
)
def test_other_numbers_are_not_taken_for_numeric_file_names(tmp_path, header, row):
    assert numbered(tmp_path, header, row) == dict(zip(NUMBERED, "b" * 10 + "a" * 10, strict=True))


@pytest.mark.parametrize("header", ["", "id,code,label"])
def test_two_columns_that_could_name_the_files_need_a_heading(tmp_path, header):
    with pytest.raises(InputError, match=r'file names could be in any of .* heading "file"'):
        numbered(tmp_path, header, "{row},{id},{label}")


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        (lambda: "x/" * 60_000 + "a.png,cat", "line 6: .* names no image"),
        (lambda: "a.png," + "x" * 1001, "line 6: .* is no label"),
    ],
    ids=["path", "label"],
)
def test_a_table_past_a_limit_is_refused_quickly_and_briefly(tmp_path, rest, message):
    start = time.process_time()
    with pytest.raises(InputError, match=message) as caught:
        labelled(tmp_path, PLAIN + rest())
    assert len(str(caught.value)) < 300
    assert time.process_time() - start < 5


def test_a_huge_file_a_pipe_and_endless_folders_are_refused_unread(tmp_path):
    labelled(tmp_path, PLAIN)
    os.mkfifo(tmp_path / "pipe.csv")
    assert sum(map(len, contents(tmp_path))) == 4
    os.truncate(tmp_path / "labels.csv", 2**28 + 1)
    with pytest.raises(InputError, match="more than 256 MiB"):
        contents(tmp_path)
    (tmp_path / ("x/" * 101)).mkdir(parents=True)
    with pytest.raises(InputError, match=rf"in {tmp_path}/x are nested past the limit of 100"):
        contents(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lambda: "scan,well\n" * 10_000, "could be patient"),
        (lambda: "scan.jpg,well\n" * 10_000 + "scan.jpg,", "is no label"),
    ],
    ids=["ambiguous", "absent"],
)
def test_no_step_is_quadratic(tmp_path, text, message):
    (tmp_path / "labels.csv").write_text(text())
    files, start = [f"patient-{number}/scan.png" for number in range(10_000)], time.process_time()
    with pytest.raises(InputError, match=message):
        list_with_tables(
            tmp_path, files, Listing.of({}, []), ["labels.csv"], folder_data(tmp_path, labels="labels.csv"), None, []
        )
    assert time.process_time() - start < 3
