import time

import pytest

from data_support import contents, folder_data, whole, write_images
from sitefold.data.images.label_table import FileIndex, read_label_table
from sitefold.data.images.walking import Tree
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
        (PLAIN.replace("c.jpg,cat", "c.jpg,"), r"line 4: images/c\.jpg has no label"),
        (PLAIN.replace("c.jpg,cat", "c.jpg,#N/A"), r"line 4: images/c\.jpg has no label"),
        (PLAIN.replace("c.jpg,cat", "c.jpg,cat, black"), "line 4 has more cells than the header"),
        (PLAIN.replace("images/c.jpg", ""), "line 4: '' is not the name of an image"),
        (PLAIN + "a.png,dog\n", r"line 6: a\.png is 'dog' .* 'cat' .* line 2"),
        (PLAIN + "lost.png,cat\n", r"lost\.png: No such file"),
        ("file,colour,kind\na.png,red,cat\n", "any of 'colour', 'kind'"),
        ("file,label,split\na.png,cat,dev\n", "line 2: the split 'dev'"),
        ("", "names no image"),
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
    assert FileIndex(Tree({(): ["a.png", "x/a.png", "x/a.jpg", "y/x/a.png", "y/ab.png"]})).matches(cell) == files


def test_many_folders_that_each_hold_the_same_file_name_are_read_quickly(tmp_path):
    files = [f"patient-{number:05}/scan.png" for number in range(10_000)]
    (tmp_path / "labels.csv").write_text("".join(f"{file},well\n" for file in files))
    start = time.process_time()
    assert read_label_table(tmp_path / "labels.csv", FileIndex(Tree({(): files}))) == {("train", "well"): files}
    assert time.process_time() - start < 10  # comparing each row with each file takes minutes
