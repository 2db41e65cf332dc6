import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from data_support import CPU, contents, folder_data, read, shades, whole, write_image, write_images, write_noise
from sitefold.config.schema import Data, Settings
from sitefold.data import in_run
from sitefold.data.agreement import agree
from sitefold.data.base import Request
from sitefold.data.images import cache, decoding
from sitefold.data.source import open_source
from sitefold.errors import InputError
from sitefold.protocol.summaries import DataSummary
from sitefold.runs.migrate import rules_since


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("SITEFOLD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "mes données"


def notes(root, **settings):
    return "\n".join(open_source(folder_data(root, **settings), 0).notes())


@pytest.mark.parametrize(
    ("train", "test"), [("train", "test"), ("Train", "VAL"), ("TRAIN", "Valid"), ("pets/training", "pets/validation")]
)
def test_split_folders_in_any_case(root, train, test):
    write_images(root, [f"{train}/cat/a.PNG", f"{train}/dog/2020/b.JPEG", f"{test}/dog/c.png"])
    assert contents(root) == ({1: "cat", 2: "dog"}, {3: "dog"})
    assert notes(root) == "Classes with no test samples: cat."


def test_test_wins_over_val_unless_it_has_no_labels(root):
    write_images(root, ["train/a/1.png", "train/b/1.png", "val/a/1.png", "test/loose.png"])
    assert contents(root)[1] == {3: "a"}
    assert "test/loose.png" in notes(root)
    write_image(root / "test/b/1.png", 9)
    assert contents(root)[1] == {9: "b"}
    assert "1 validation image" in notes(root)


@pytest.mark.parametrize("folders", [["test/images"], ["Test/part1", "Test/part2"], ["test/unknown", "val/images"]])
def test_a_folder_of_unlabelled_images_is_no_class(root, folders):
    write_images(root, [f"{folder}/{number}.png" for folder in ["train/a", "train/b", *folders] for number in range(5)])
    train, test = contents(root)
    assert train | test == {shade: "ab"[shade > 5] for shade in range(1, 11)}
    assert open_source(folder_data(root), 0).summary().classes == ["a", "b"]
    assert f"unlabelled, and not used: {5 * len(folders)} images" in notes(root)
    write_image(root / "valid/b/1.png", 99)
    assert contents(root)[1] == {99: "b"}


@pytest.mark.parametrize("name", ["unlabeled", "Images", "test"])
def test_a_training_folder_named_as_no_class_would_be_is_asked_about(root, name):
    write_images(root, ["control/1.png", "other/1.png", f"{name}/1.png"])
    with pytest.raises(InputError, match=rf"Is the folder '{name}' .* a class\? .* data\.classes"):
        contents(root)
    train, test = contents(root, classes=["control", "other", name])
    assert (train | test)[3] == name


def test_a_class_may_be_in_the_test_part_alone(root):
    write_images(root, ["train/good/1.png", "test/cracked/1.png"])
    assert contents(root, classes=["good", "cracked"])[1] == {2: "cracked"}
    write_image(root / "test/good/1.png", 3)
    write_image(root / "test/unlabeled/1.png", 4)
    assert contents(root)[1] == {2: "cracked", 3: "good"}


@pytest.mark.parametrize("classes", [("cat", "dog"), ("invalid", "valid"), ("car", "train")])
def test_class_folders_alone_get_a_seeded_hold_out(root, classes):
    write_images(root, [f"{name}/{number}.png" for name in classes for number in range(10)])
    train, test = contents(root)
    assert train | test == {shade: classes[shade > 10] for shade in range(1, 21)}
    assert len(train) + len(test) == 20
    assert 0 < len(test) < 10
    assert shades(whole(folder_data(root), seed=1).test, classes) != test


def test_hidden_files_litter_and_link_loops_are_ignored(root):
    write_images(root, ["train/cat/a.png", "test/cat/b.png"])
    litter = ["__MACOSX/train/cat/a.png", "train/.ipynb_checkpoints/a.png", "train/cat/._a.png", "train/cat/Thumbs.db"]
    for file in [*litter, "train/cat/@eaDir/a.jpg", ".DS_Store", "train/cat/notes.txt"]:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).write_text("not a picture")
    (root / "train/cat/loop").symlink_to(root / "train")
    (root / "train/empty").mkdir()
    before = sorted(root.rglob("*"))
    assert contents(root) == ({1: "cat"}, {2: "cat"})
    assert "1 file (train/cat/notes.txt)" in notes(root)
    assert sorted(root.rglob("*")) == before


def test_sites_with_other_classes_and_spellings_share_one_list(root):
    decomposed = unicodedata.normalize("NFD", "élan")
    write_images(root / "a", ["train/Cat/1.png", "train/cat /2.png", "train/élan/1.png", "test/cat/1.png"])
    write_images(root / "b", [f"train/{decomposed}/1.png", "train/dog/1.png", "test/DOG/1.png"])
    first, second = (open_source(folder_data(root / site), 0) for site in "ab")
    agreed = agree([first.summary(), second.summary()])
    assert agreed.classes == ["Cat", "DOG", "élan"]
    assert shades(first.site_data(agreed, 0, 2).train, agreed.classes) == {1: "Cat", 2: "Cat", 3: "élan"}
    assert shades(second.site_data(agreed, 1, 2).train, agreed.classes) == {1: "élan", 2: "DOG"}
    assert "'Cat' = 'cat' = 'cat '" in first.notes()[0]
    with pytest.raises(InputError, match="not in the run's list: 'DOG'"):
        second.site_data(DataSummary.of(["élan"]), 0, 1)


def test_given_classes_set_the_order(root):
    write_images(root, ["train/a/1.png", "train/b/1.png", "test/a/1.png"])
    assert whole(folder_data(root, classes=["B", "c", "a"])).train.class_labels().tolist() == [2, 0]
    with pytest.raises(InputError, match="'b'"):
        open_source(folder_data(root, classes=["a"]), 0)


@pytest.mark.parametrize("size", [8, 80])
def test_unreadable_files_are_named_before_training_or_skipped_and_counted(root, size):
    write_images(root, ["train/a/1.png", "train/b/1.png", "test/a/1.png"])
    write_noise(cut := root / "train/a/cut.jpg", 0, (200, 200))
    cut.write_bytes(cut.read_bytes()[:5000])
    (root / "train/a/0.png").touch()
    (root / "test/a/gone.png").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"(?s)3 files.*a/0\.png.*cut\.jpg.*gone\.png.*skip_unreadable"):
        whole(folder_data(root, image_size=size))
    assert contents(root, image_size=size, skip_unreadable=True, workers=0) == ({1: "a", 2: "b"}, {3: "a"})
    assert whole(folder_data(root, image_size=size, skip_unreadable=True)).skipped == 3


def test_an_empty_or_missing_site_gets_a_clear_error(root):
    with pytest.raises(InputError, match="does not exist"):
        whole(folder_data(root))
    root.mkdir()
    with pytest.raises(InputError, match="no labelled training images"):
        whole(folder_data(root))
    write_images(root, ["loose.png"])
    with pytest.raises(InputError, match=r"loose\.png.*a folder for each class"):
        whole(folder_data(root))
    (root / "a").mkdir()
    (root / "a/empty.png").touch()
    with pytest.raises(InputError, match="None of the training images"):
        whole(folder_data(root, skip_unreadable=True))


def test_a_file_lost_in_mid_run_is_named_and_workers_end(root):
    write_images(root, ["train/a/1.png", "train/a/2.png", "test/a/1.png"])
    train = whole(folder_data(root, image_size=80, workers=1)).train
    before = set(multiprocessing.active_children())
    batches = train.batches([Request(torch.tensor([0]))] * 50, CPU)
    next(batches)
    assert len(set(multiprocessing.active_children()) - before) == 1
    del batches
    assert set(multiprocessing.active_children()) <= before
    (root / "train/a/2.png").unlink()
    with pytest.raises(InputError, match=r"^\S.*2\.png was readable when the run began"):
        read(train)


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files decoded so far."""
    names, real = [], decoding.read_pixels

    def counting(path, *arguments):
        names.append(path.rpartition("/")[2])
        return real(path, *arguments)

    monkeypatch.setattr(decoding, "read_pixels", counting)
    return names


def test_the_cache_decodes_once_and_notices_every_change(root, decoded):
    write_images(root, ["train/a/1.png", "train/a/2.png", "train/b/3.png", "test/a/4.png"])
    os.truncate(edited := root / "train/a/2.png", 200)  # padded, so that the edit below can keep the size
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(contents, [root] * 4)) == [({1: "a", 2: "a", 3: "b"}, {4: "a"})] * 4
    assert decoded == ["1.png", "2.png", "3.png", "4.png"]
    status = edited.stat()
    write_image(edited, 3)
    os.truncate(edited, 200)
    os.utime(edited, ns=(status.st_atime_ns, status.st_mtime_ns))
    (root / "train/b/3.png").unlink()
    write_image(root / "train/a/0.png", 9)
    assert contents(root) == ({9: "a", 1: "a", 3: "a"}, {4: "a"})
    assert decoded[4:] == ["0.png", "2.png"]


def test_digests_know_a_picture_wherever_it_lies_and_tell_near_copies_apart(root, monkeypatch):
    for ending in "png", "jpg", "bmp":
        pixels = write_noise(root / f"train/a/0.{ending}", 0, (120, 120))
        pixels[30, :8] ^= 128
        Image.fromarray(pixels).save(root / f"train/a/1.{ending}")
    write_image(root / "test/a/x.png")

    def digests(folder, **settings):
        source = open_source(folder_data(folder, **settings), 0)
        return source.loaded.digests(source.summary()).tolist()

    before, moved = digests(root), shutil.copytree(root, root.with_name("copy"))
    (moved / "train/a/0.png").rename(moved / "test/a/y.png")
    assert len(set(before)) == 7
    assert digests(moved) == [*before[:2], *before[3:], before[2]]
    assert set(digests(root, limit=2)) < set(before)
    monkeypatch.setattr(cache, "_digest", pytest.fail)
    assert digests(root) == before


def test_exact_copies_stay_on_one_side_of_a_hold_out(root):
    for shade, copy in np.ndindex(30, 3):
        write_image(root / "ab"[shade % 2] / f"{copy}-{shade}.png", shade)
    site = whole(folder_data(root))
    train, test = (set(read(part).inputs[0].flatten().tolist()) for part in (site.train, site.test))
    assert (len(train | test), train & test, len(site.test)) == (30, set(), 3 * len(test))


def test_a_test_image_that_is_a_copy_of_a_training_image_is_not_scored(root):
    write_images(
        root, [f"{'test' if number > 11 else 'train'}/{'ab'[number % 2]}/{number}.png" for number in range(14)]
    )
    shutil.copy(root / "train/a/0.png", root / "test/a/copy.png")
    assert contents(root)[1] == {13: "a", 14: "b"}
    assert "copies of training images: 1 test image" in notes(root)
    assert len(whole(in_run(Settings(data=folder_data(root)), rules=rules_since(2)).data).test) == 3


def test_unreadable_files_do_not_make_each_start_write_the_cache(root):
    write_images(root, ["train/a/1.png", "test/a/2.png"])
    (root / "train/a/bad.png").write_text("no picture")
    written = []
    for _ in range(2):
        assert whole(folder_data(root, skip_unreadable=True)).skipped == 1
        written += [file.stat().st_ctime_ns for file in root.parent.glob("cache/images/*.records")]
    assert written == written[:1] * 2


def test_an_interrupted_or_damaged_cache_is_rebuilt(root, monkeypatch):
    write_images(root, ["train/a/1.png", "test/a/2.png"])

    def interrupted(descriptor):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", interrupted)
        contents(root)
    assert contents(root) == ({1: "a"}, {2: "a"})
    (file,) = root.parent.glob("cache/images/*.records")
    file.write_bytes(file.read_bytes()[:-10])
    assert contents(root) == ({1: "a"}, {2: "a"})


def test_a_process_killed_while_it_writes_the_cache_blocks_nobody(root):
    write_images(root, ["train/a/1.png", "test/a/2.png"])
    program = (
        "import os, signal, sys, data_support\n"
        "os.fsync = lambda file: signal.raise_signal(signal.SIGKILL)\n"
        "data_support.contents(sys.argv[1])"
    )
    assert (
        subprocess.run([sys.executable, "-c", program, root], cwd=Path(__file__).parents[2] / "support").returncode
        == -signal.SIGKILL
    )
    assert list(root.parent.glob("cache/images/.*.partial"))
    assert contents(root) == ({1: "a"}, {2: "a"})
    assert not list(root.parent.glob("cache/images/.*.partial"))


def test_a_cache_that_cannot_be_written_names_its_variable(root):
    write_images(root, ["a/1.png"])
    (root.parent / "cache").touch()
    with pytest.raises(InputError, match="Set SITEFOLD_CACHE"):
        contents(root)


def test_a_limit_decodes_only_its_sample(root, decoded):
    write_images(
        root, [f"{part}/{name}/{number}.png" for part in ("train", "test") for name in "ab" for number in range(5)]
    )
    train, test = contents(root, limit=3)
    assert (len(train), len(test), len(decoded)) == (3, 3, 6)
    assert train.items() <= {shade: "ab"[shade > 5] for shade in range(1, 11)}.items()
    assert test.items() <= {shade: "ab"[shade > 15] for shade in range(11, 21)}.items()


@pytest.mark.parametrize(("split", "sites"), [("iid", 2), ("dirichlet", 5)])
def test_the_sites_shares_add_up_to_the_whole(root, split, sites):
    write_images(root, [f"{name}/{number}.png" for name in "abc" for number in range(12)])
    source = open_source(folder_data(root, split=split, limit=25), 0)
    shares = [source.site_data(source.summary(), site, sites) for site in range(sites)]
    for part, everything in zip(("train", "test"), contents(root, limit=25), strict=True):
        pieces = [item for share in shares for item in shades(getattr(share, part), "abc").items()]
        assert sorted(pieces) == sorted(everything.items())
    with pytest.raises(InputError, match="25 training samples cannot be shared among 26 sites"):
        source.site_data(source.summary(), 0, 26)


def test_photographs_of_one_image_a_class_can_be_trained_on(real_data):
    site = whole(Data(name="folder", path=str(real_data("photos")), workers=0))
    assert len(site.train) + len(site.test) == 64
    inputs = read(site.train, seed=0).inputs[0]
    assert inputs.shape == (len(site.train), 3, 224, 224)
    assert abs(inputs.mean()) < 0.5 < inputs.std()
