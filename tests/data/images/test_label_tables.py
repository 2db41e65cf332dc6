"""Label tables with data.target and data.group. The plain ones are in test_plain_label_tables.py."""

import json
import subprocess
import sys
from argparse import Namespace

import numpy as np
import openpyxl
import polars as pl
import pytest
from PIL import Image

from data_support import contents, folder_data, read, write_images
from in_memory import federate
from sitefold.config.schema import Model, Settings
from sitefold.data import in_run
from sitefold.data.agreement import agree
from sitefold.data.source import open_source
from sitefold.errors import InputError
from sitefold.inference.images import predict_images
from sitefold.inference.saved_model import TrainedModel
from sitefold.protocol.summaries import DataSummary, Rules

CHEST = """Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,OriginalImage[Width,Height],
00000001_000.png,Edema|Mass,0,1,58,2682,2749,
00000001_001.png,Mass,1,1,58,2894,2729,
00000002_000.png,No Finding,0,2,81,2500,2048,
00000003_000.png,Hernia|Edema,0,3,74,2582,2991,
"""
CHEST_FILES = [f"images_00{n // 2}/images/{line[:16]}" for n, line in enumerate(CHEST.splitlines()[1:])]
SKIN = """lesion_id,image_id,dx,dx_type,age,sex
HAM_01,ISIC_01,bkl,histo,80.0,male
HAM_01,ISIC_02,bkl,histo,,male
HAM_02,ISIC_03,nv,follow_up,45.5,female
HAM_03,ISIC_04,mel,histo,60.0,unknown
"""
SKIN_FILES = [f"part_{n % 2}/ISIC_0{n}.jpg" for n in range(1, 5)]
ONE_HOT = """image,MEL,NV,BCC,UNK
ISIC_01,0.0,1.0,0.0,0.0
ISIC_02,1.0,0.0,0.0,0.0
ISIC_03,0.0,0.0,1.0,0.0
ISIC_04,0.0,1.0,0.0,0.0
"""
FLAT_FILES = [f"ISIC_0{n}.jpg" for n in range(1, 5)]


def source_of(root, text, files, task=None, name="labels.csv", **settings):
    write_images(root, files)
    (root / name).write_text(text)
    return open_source(folder_data(root, **settings), 0, model=Model(task=task))


def named_labels(source, agreed=None):
    """In the order in which the images were written."""
    agreed, found = agreed or source.summary(), {}
    site = source.site_data(agreed, 0, 1)
    for batch in map(read, filter(len, (site.train, site.test))):
        found |= zip(batch.inputs[0][:, 0, 0, 0].tolist(), batch.labels.tolist(), strict=True)
    labels = [found[shade] for shade in sorted(found)]
    if agreed.task == "multilabel":
        return ["|".join(np.array(agreed.classes)[np.array(row) == 1]) for row in labels]
    return [agreed.classes[label] for label in labels] if agreed.classes else labels


@pytest.mark.parametrize(
    ("text", "files", "settings", "labels"),
    [
        (
            CHEST,
            CHEST_FILES,
            {"target": "finding labels", "group": "Patient ID"},
            ["Edema|Mass", "Mass", "No Finding", "Edema|Hernia"],
        ),
        (SKIN, SKIN_FILES, {"target": "dx", "group": "lesion_id"}, ["bkl", "bkl", "nv", "mel"]),
        (
            "Study 4\n\n" + SKIN.replace(",", ";") + "Total;;;;185,5;\n",
            SKIN_FILES,
            {"target": "DX", "group": False},
            None,
        ),
        (ONE_HOT, FLAT_FILES, {}, ["NV", "MEL", "BCC", "NV"]),
        (ONE_HOT.replace("1.0", "1.00E0").replace("0.0", "FALSE"), FLAT_FILES, {}, ["NV", "MEL", "BCC", "NV"]),
        (ONE_HOT, SKIN_FILES, {"target": ["MEL", "NV", "BCC"]}, ["NV", "MEL", "BCC", "NV"]),
        (ONE_HOT, FLAT_FILES, {"task": "multilabel"}, ["NV", "MEL", "BCC", "NV"]),
        (ONE_HOT, FLAT_FILES[1:], {"skip_unreadable": True}, ["MEL", "BCC", "NV"]),
        (ONE_HOT, FLAT_FILES, {"target": ["MEL", "NV"]}, ["NV", "MEL", "", "NV"]),
        ("a.png,x|y\nb.png,\nc.png,y\n", ["a.png", "b.png", "c.png"], {}, ["x|y", "", "y"]),
        ("a.png,x|y\nb.png,y\n", ["a.png", "b.png"], {"task": "classify"}, ["x|y", "y"]),
        ("id,age,n\nb,1.5,7\na,2,9\n", ["a.png", "b.png"], {"target": "age"}, [[2], [1.5]]),
        ("id,age,n\nb,1.5,7\na,2,9\n", ["a.png", "b.png"], {"target": "n"}, ["9", "7"]),
        ("id,age\nb,15\na,20\n", ["a.png", "b.png"], {"task": "regress"}, [[20], [15]]),
        ("id,T,E\nb,15,no\na,20,yes\n", ["a.png", "b.png"], {"time": "t", "event": "e"}, [[20, 1], [15, 0]]),
        ("grade,id\n1,0\n0,1\n", ["0.png", "1.png"], {"target": "grade"}, ["1", "0"]),
    ],
)
def test_each_image_gets_its_own_rows_labels(tmp_path, text, files, settings, labels):
    assert named_labels(source_of(tmp_path, text, files, **settings)) == (labels or ["bkl", "bkl", "nv", "mel"])


@pytest.mark.parametrize(
    ("text", "files", "settings", "message"),
    [
        (SKIN, FLAT_FILES, {}, r"could be in any of .* data\.target"),
        (SKIN, FLAT_FILES, {"target": "diagnosis"}, r"no column 'diagnosis' \(data.target\). It has 'lesion_id'"),
        (SKIN, SKIN_FILES, {"target": "dx", "group": "patient"}, r"no column 'patient' \(data.group\)"),
        (SKIN, SKIN_FILES, {"target": "age"}, "line 3: the empty cell in the column 'age' gives no value"),
        (SKIN.replace("dx_type", "DX"), SKIN_FILES, {"target": "dx"}, "two columns are named 'DX'"),
        (SKIN.replace("HAM_02", ""), SKIN_FILES, {"target": "dx", "group": "lesion_id"}, "line 4: .* names no group"),
        (SKIN + "HAM_09,ISIC_01,bkl,,,\n", SKIN_FILES, {"target": "dx", "group": "lesion_id"}, "line 6: .* line 2"),
        (ONE_HOT.replace("02,1.0", "02,"), FLAT_FILES, {}, r"could be in any of 'MEL', .* data\.target"),
        (ONE_HOT, SKIN_FILES, {}, "give different classes"),
        ("item,price\nfilm,3\n", ["x/a.png", "y/b.png"], {"group": "p"}, "names no image"),
        ("file,p\na.png,1\n", ["x/a.png", "y/b.png"], {"group": "p"}, r"no row for 1 image \(y/b\.png\)"),
        ("f,y,p,split\na,0,7,train\nb,0,7,test\n", ["a.png", "b.png"], {"group": "p"}, r"have 1 group .*'7'"),
        ("f,y,p\na,0,7\nb,0,7\n", ["train/a.png", "test/b.png"], {"group": "p"}, r"have 1 group .*'7'"),
        ("f,p\na,7\nb,8\nc,7\n", ["train/x/a.png", "train/y/b.png", "test/x/c.png"], {"group": "p"}, "have 1 group"),
        ("", ["x/a.png", "y/b.png"], {"group": "p", "name": "notes.txt"}, "there is none at the top"),
        ("", ["x/a.png", "y/b.png"], {"task": "regress", "name": "notes.txt"}, "Class folders cannot serve"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, text, files, settings, message):
    with pytest.raises(InputError, match=message):
        source_of(tmp_path, text, files, **settings)


def test_labels_that_may_be_no_classes_are_read_as_a_named_target_is(tmp_path):
    files = [f"{number}.png" for number in range(30)]

    def labels(cell, task=None):
        text = "file,y\n" + "".join(f"{file},{cell(number)}\n" for number, file in enumerate(files))
        return named_labels(source_of(tmp_path, text, files, task))

    assert labels(lambda n: n) == list(map(str, range(30)))
    assert labels(lambda n: n / 2) == [[n / 2] for n in range(30)]
    assert labels(lambda n: n * 3, "regress") == [[n * 3] for n in range(30)]
    with pytest.raises(InputError, match=r"'y' could be measurements.*model\.task"):
        labels(lambda n: n * 3)
    with pytest.raises(InputError, match="looks like several labels"):
        labels(lambda n: ("a", "b", "a;b")[n % 3])


@pytest.mark.parametrize("ending", ["parquet", "xlsx"])
def test_a_workbook_or_a_parquet_file_is_a_label_table_too(tmp_path, ending):
    write_images(tmp_path, SKIN_FILES)
    frame = pl.read_csv(SKIN.encode())
    book = openpyxl.Workbook()
    book.active.append(["About this study", "2018"])
    sheet = book.create_sheet("Lesions")
    for row in (frame.columns, *frame.rows()):
        sheet.append(row)
    (book.save if ending == "xlsx" else frame.write_parquet)(tmp_path / f"skin.{ending}")
    source = open_source(folder_data(tmp_path, target="dx", group="lesion_id"), 0)
    assert named_labels(source) == ["bkl", "bkl", "nv", "mel"]


def test_the_target_chooses_among_tables_and_two_may_give_the_sides(tmp_path):
    (tmp_path / "test.csv").write_text("Y,id,p\nv|w,c,3\n")
    (tmp_path / "val.csv").write_text("id,y,p\nd,z,1\n")
    (tmp_path / "boxes.csv").write_text("image,left,top\na.png,1,2\n")
    files = [f"{name}.png" for name in "abcd"]
    source = source_of(tmp_path, "id,y,p\nb,v,1\na,w,2\n", files, name="train.csv", target="y", group="p")
    assert (named_labels(source), len(source.loaded.test)) == (["w", "v", "v|w"], 1)


@pytest.mark.parametrize(("split", "labels"), [("dirichlet", "cells"), ("iid", "folders")])
def test_no_patients_images_lie_on_two_sides_or_at_two_sites(tmp_path, split, labels):
    rng = np.random.default_rng(0)
    patients, classes = rng.integers(0, 40, 120), rng.choice(["a", "b", "a|b" if labels == "cells" else "c"], 120)
    files = [f"{name if labels == 'folders' else 'all'}/{number}.png" for number, name in enumerate(classes)]
    rows = [f"{file},{name},{patient}\n" for file, name, patient in zip(files, classes, patients, strict=True)]
    text = "file,label,who\n" + "".join(rng.permutation(rows))
    source = source_of(tmp_path, text, files, group="who", split=split)
    sites = [source.site_data(source.summary(), site, 3) for site in range(3)]
    shades = [read(part).inputs[0][:, 0, 0, 0] * 255 for site in sites for part in (site.train, site.test) if len(part)]
    assert sum(map(len, shades)) == 120
    assert sum(len(set(patients[part.round().long().numpy() - 1])) for part in shades) == len(set(patients))


@pytest.mark.parametrize("heading", ["patient_id", "Aufnahme"])
@pytest.mark.parametrize("labels", ["cells", "folders", "two tables"])
def test_a_column_that_could_name_patients_is_asked_about(tmp_path, heading, labels):
    patients = np.random.default_rng(0).permutation(np.arange(120) // 3)
    files = [f"{'ab'[n % 2] if labels == 'folders' else 'all'}/{row}.png" for row, n in enumerate(patients)]
    header, rows = (
        f"file,label,{heading}\n",
        [f"{f},{'ab'[n % 2]},H{n}\n" for f, n in zip(files, patients, strict=True)],
    )
    if labels == "two tables":
        (tmp_path / "test.csv").write_text(header + "".join(rows[90:]))
        del rows[90:]
    settings = {"name": "train.csv", "labels": "" if labels == "folders" else None}
    with pytest.raises(InputError, match=f'data.group = "{heading}"'):
        source_of(tmp_path, header + "".join(rows), files, **settings)
    assert source_of(tmp_path, header + "".join(rows), files, group=False, **settings).loaded.groups is None


def test_an_image_in_the_tables_of_both_sides_is_refused(tmp_path):
    (tmp_path / "test.csv").write_text("file,label\nb.png,y\n")
    with pytest.raises(InputError, match=r"share b\.png"):
        source_of(tmp_path, "file,label\na.png,x\nb.png,y\n", ["a.png", "b.png"], name="train.csv")


def test_class_folders_take_only_their_groups_from_a_table(tmp_path):
    source = source_of(tmp_path, SKIN, SKIN_FILES, labels="", group="lesion_id")
    assert (named_labels(source), len(set(source.loaded.groups))) == (["part_1", "part_0"] * 2, 3)


def test_class_folders_join_a_site_with_several_labels(tmp_path):
    several = source_of(tmp_path / "1", "a.png,x|y\nb.png,x\n", ["a.png", "b.png"])
    single = source_of(tmp_path / "2", "", ["z/a.png", "y/b.png"], name="notes.txt")
    agreed = agree([single.summary(), several.summary()])
    assert (named_labels(several, agreed), named_labels(single, agreed)) == (["x|y", "x"], ["z", "y"])


@pytest.mark.parametrize("by_identity", [True, False])
def test_a_run_that_took_each_list_for_a_class_goes_on_so_with_its_hold_out(tmp_path, by_identity):
    files = [f"{number}.png" for number in range(30)]
    text = "".join(f"{file},{('a', 'a|b', 'b')[number % 3]}\n" for number, file in enumerate(files))
    write_images(tmp_path, files)
    (tmp_path / "labels.csv").write_text(text)
    data = in_run(Settings(data=folder_data(tmp_path)), rules=Rules(hold_out_by_identity=by_identity)).data
    began, resumed = (
        open_source(data, 0, Model(task=task)).site_data(DataSummary.of(["a", "a|b", "b"]), 0, 1)
        for task in ("classify", None)
    )
    for first, second in ((began.train, resumed.train), (began.test, resumed.test)):
        assert read(first).labels.equal(read(second).labels)
        assert read(first).inputs[0].equal(read(second).inputs[0])


def test_class_folders_do_not_import_polars(tmp_path):
    write_images(tmp_path, ["x/a.png", "y/b.png"])
    (tmp_path / "prices.xlsx").write_bytes(b"")
    assert sum(map(len, contents(tmp_path))) == 2
    code = (
        "import sys; from sitefold.data.source import open_source; from sitefold.config.schema import Data\n"
        "open_source(Data(name='folder', path=sys.argv[1], image_size=8), 0); assert 'polars' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


def test_a_federation_learns_several_labels_and_predict_names_them(tmp_path, capsys):
    """Red is one label and blue the other. The first site lacks blue, and has no cell with two."""
    colours = {"Red": (255, 0, 0), "Blue": (0, 0, 255), "Red|Blue": (255, 0, 255), "Plain": (0, 0, 0)}
    settings = {"data.name": "folder", "data.image_size": 8, "data.augment": False, "data.target": "finding"}
    for site, cells in enumerate((["Red", "Plain"], list(colours)), 1):
        (root := tmp_path / str(site)).mkdir()
        for number, cell in enumerate(cells * 10):
            Image.new("RGB", (8, 8), colours[cell]).save(root / f"{number}.png")
        (root / "a.csv").write_text("id,finding\n" + "".join(f"{n},{cell}\n" for n, cell in enumerate(cells * 10)))
        settings[f"sites.site-{site}.data.path"] = str(root)
    settings |= {"model.name": "linear", "federation.rounds": 3, "train.steps": 20, "train.lr": 0.05}
    run = federate(tmp_path / "run", settings)
    assert json.loads((run / "result.json").read_text())["classes"] == ["Blue", "Plain", "Red"]
    capsys.readouterr()
    files = [root / f"{n}.png" for n in range(4)]
    predict_images(TrainedModel(run, False, {}), Namespace(files=files, out=None, top=1))
    printed = [line.split(": ")[1].split(" (")[0] for line in capsys.readouterr().out.splitlines()]
    assert printed == ["Red", "Blue", "Blue|Red", "Plain"]
