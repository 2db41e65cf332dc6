"""Masks as people save them."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from pydicom import dcmread
from pydicom.data import get_testdata_file

from mask_folders import boxes, with_void, write_pairs, write_site
from sitefold.config.schema import Data, Model
from sitefold.data.agreement import agree
from sitefold.data.base import Request
from sitefold.data.source import open_source
from sitefold.errors import InputError

BLACK, RED, GREEN, WHITE = [0, 0, 0], [128, 0, 0], [0, 128, 0], [255, 255, 255]


def opened(path, model=Model(name="unet"), **data):
    return open_source(Data(name="folder", path=str(path), **{"image_size": 16} | data), 0, model=model)


def batch_of(source, rows=None, seed=None):
    pool = source.loaded.pool
    return next(pool.batches([Request(torch.tensor(rows or range(len(pool))), seed)], torch.device("cpu")))


def bright(mask):
    return Image.fromarray(mask * 255)


def paletted(indices, *colours):
    image = Image.fromarray(indices)
    image.putpalette([part for colour in colours for part in colour])
    return image


def painted(mask, *colours):
    return Image.fromarray(np.array(colours, np.uint8)[mask])


def grey_edged(mask):
    soft = np.array(bright(mask).filter(ImageFilter.GaussianBlur(0.7)))
    return Image.fromarray(np.where(mask, soft.clip(128), soft.clip(0, 127)))


TWO_CLASSES = {
    "0 and 1": (Image.fromarray, "{}.png"),
    "0 and 255": (bright, "{}_mask.png"),
    "grey edges": (grey_edged, "{}.PNG"),
    "packed grey edges": (lambda mask: grey_edged(mask).convert("RGB").quantize(), "{}.png"),
    "JPEG": (bright, "{}.jpg"),
    "GIF": (bright, "{}.gif"),
    "one bit": (lambda mask: Image.fromarray(mask > 0), "{}.tif"),
    "RGB": (lambda mask: bright(mask).convert("RGB"), "{}.bmp"),
    "red": (lambda mask: painted(mask, BLACK, RED), "{}.png"),
    "white on clear": (lambda mask: painted(mask, [255, 255, 255, 0], [255, 255, 255, 255]), "{}.png"),
    "black on clear": (lambda mask: painted(mask, [0, 0, 0, 0], [0, 0, 0, 255]), "{}.png"),
    "16 bits": (lambda mask: Image.fromarray(mask * np.uint16(65535)), "{}.png"),
    "floats": (lambda mask: Image.fromarray(mask.astype(np.float32)), "{}.tif"),
    "a GIF of 0 and 1": (Image.fromarray, "{}.gif"),
    "palette": (lambda mask: paletted(mask, BLACK, RED), "{}.png"),
    "white first": (lambda mask: paletted(1 - mask, WHITE, BLACK), "{}.png"),
}


@pytest.mark.parametrize("kind", TWO_CLASSES)
def test_each_way_to_save_two_classes_gives_the_same_masks(tmp_path, kind):
    masks = write_pairs(tmp_path, range(4), *TWO_CLASSES[kind])
    source = opened(tmp_path, Model())
    assert np.array_equal(batch_of(source).labels, masks)
    assert (source.summary().task, source.summary().outputs) == ("segment", 2)


@pytest.mark.parametrize(
    "form",
    [
        Image.fromarray,
        lambda mask: paletted(mask, BLACK, RED, GREEN, *[WHITE] * 253),
        lambda mask: paletted(mask, BLACK, [128] * 3, WHITE, *[BLACK] * 253),
        lambda mask: Image.fromarray(mask.astype(np.int8).astype(np.int32)),
    ],
    ids=["grey", "palette", "grey palette", "signed"],
)
def test_beside_class_numbers_255_is_void_even_in_a_mask_with_no_class(tmp_path, form):
    masks = write_pairs(tmp_path, form=lambda mask: form(np.array(with_void(mask))), name="{}.tif", classes=3)
    form(np.array(with_void(masks[0] * 0))).save(tmp_path / "masks/case-00.tif")
    expected = masks.astype(np.int64)
    expected[0], expected[:, :2] = 0, -1
    source = opened(tmp_path)
    assert np.array_equal(batch_of(source).labels, expected)
    assert source.summary().outputs == 3


@pytest.mark.parametrize(
    ("first", "rest", "said"),
    [
        (Image.fromarray, bright, r"class numbers \(masks/case-00.png\), and others are black and white"),
        (Image.fromarray, grey_edged, r"class numbers \(masks/case-00.png\), and others are black and white"),
        (lambda mask: Image.fromarray(mask * 128), bright, "values 0, 128, 255 .* neither small class numbers"),
        (lambda mask: Image.fromarray(mask * 38), Image.fromarray, "values 0, 1, 38 .* neither small class numbers"),
        (lambda mask: paletted(mask, BLACK, GREEN), lambda mask: paletted(mask, BLACK, RED), "with one palette"),
        (lambda mask: painted(mask, BLACK, GREEN), lambda mask: painted(mask, BLACK, RED), "with one palette"),
        (
            lambda mask: paletted(mask * 2, BLACK, GREEN, RED),
            lambda mask: paletted(mask, BLACK, RED),
            "#800000 is number 1 in masks/case-01.png and 2 in masks/case-00.png",
        ),
        (lambda mask: paletted(1 - mask, RED, BLACK), Image.fromarray, "black is not number 0"),
        (lambda mask: painted(mask, GREEN, RED), bright, "case-00.png: it is painted in 2 colours"),
        (lambda mask: Image.fromarray(mask * np.uint16(300)), bright, "case-00.png: its values run from 0 to 300"),
        (
            lambda mask: bright(mask[:12]),
            bright,
            "images/case-00.png: it is 32 × 32, and its mask masks/case-00.png is 32 × 12",
        ),
    ],
)
def test_masks_that_could_be_misread_are_refused(tmp_path, first, rest, said):
    write_pairs(tmp_path, [0], first, size=(32, 32))
    write_pairs(tmp_path, [1, 2, 3], rest)
    with pytest.raises(InputError, match=said):
        opened(tmp_path)


def discs(folder, values, ending="png", edit=np.asarray, **saving):
    """Four masks of 64 × 64, with a disc of each value."""
    write_pairs(folder, size=(64, 64), name="{}." + ending)
    for number, file in enumerate(sorted((folder / "masks").iterdir())):
        mask, (rows, columns) = np.zeros((64, 64), np.uint8), np.ogrid[:64, :64]
        for place, value in enumerate(values(number) if callable(values) else values):
            mask[np.hypot(rows - 12 - 10 * place, columns - 14 - number - 30 * (place % 2)) < 9] = value
        Image.fromarray(edit(mask)).save(file, **saving)
    return folder


@pytest.mark.parametrize(
    ("ending", "saving"),
    [
        ("jpg", {"quality": 100}),
        ("jpeg", {}),
        ("png", {"format": "JPEG"}),
        ("tif", {"compression": "jpeg"}),
    ],
)
def test_lossy_files_hold_black_and_white_but_no_numbers_or_shades(tmp_path, ending, saving):
    assert opened(discs(tmp_path / "white", [255], ending, **saving)).summary().outputs == 2
    with pytest.raises(InputError, match=rf"JPEG .* masks/case-00\.{ending}"):
        opened(discs(tmp_path / "numbers", [3, 6], ending, **saving), classes=list("abcdefghijklmnop"))
    with pytest.raises(InputError, match="neither small class numbers nor black and white"):
        opened(discs(tmp_path / "shades", lambda number: [255, 128 * (number == 2)], ending, **saving))


@pytest.mark.parametrize(("ending", "saving"), [("gif", {}), ("webp", {"lossless": True})])
def test_numbers_are_kept_by_a_format_that_packs_each_file_on_its_own(tmp_path, ending, saving):
    def values(number):
        return [[1, 2], [2], [3, 255], [255]][number]

    packed, plain = opened(discs(tmp_path / "a", values, ending, **saving)), opened(discs(tmp_path / "b", values))
    assert torch.equal(batch_of(packed).labels, batch_of(plain).labels)


def with_speck(mask):
    mask[0, 0] = 2
    return mask


@pytest.mark.parametrize(
    ("how", "said", "classes"),
    [
        ({"values": [1], "edit": with_speck}, "only in specks", 3),
        ({"values": [], "ending": "jpg"}, "all empty", 2),
        ({"values": [1], "edit": lambda mask: mask + 1}, "never have the value 0", 3),
        ({"values": lambda number: range(1, number + 2)}, "number their objects", 5),
        ({"values": [255], "edit": lambda mask: mask | np.eye(64, dtype=np.uint8) * 128}, "values 0, 128, 255", 2),
    ],
)
def test_values_that_may_be_no_classes_are_asked_about(tmp_path, how, said, classes):
    with pytest.raises(InputError, match=rf"{said}.*data\.classes"):
        opened(discs(tmp_path, **how))
    assert opened(tmp_path, classes=list("abcde"[:classes])).summary().outputs == classes


def test_a_stray_number_does_not_make_white_objects_void(tmp_path):
    with pytest.raises(InputError, match="only in specks"):
        opened(discs(tmp_path, [255], edit=with_speck), classes=["a", "b", "c"])


def test_a_colour_is_one_class_at_all_sites(tmp_path):
    ways = {
        "usual": (lambda mask: paletted(mask, BLACK, RED, GREEN), 3),
        "swapped": (lambda mask: paletted(mask, BLACK, GREEN, RED), 3),
        "green alone": (lambda mask: paletted(mask, BLACK, GREEN), 2),
        "red alone": (lambda mask: paletted(mask, BLACK, RED, GREEN), 2),
        "other colours": (lambda mask: paletted(mask, BLACK, [0, 0, 128], WHITE), 3),
        "numbers": (Image.fromarray, 3),
        "red": (lambda mask: painted(mask, BLACK, RED), 2),
        "green": (lambda mask: painted(mask, BLACK, GREEN), 2),
        "white": (bright, 2),
    }
    for name, (form, classes) in ways.items():
        write_pairs(tmp_path / name, form=form, classes=classes)

    def agreed(*names, **data):
        return agree([opened(tmp_path / name, **data).summary() for name in names], None, names)

    assert agreed("usual", "red alone", "other colours", "numbers").outputs == 3
    assert agreed("red", "white", "red alone").outputs == agreed("red", "green", classes=["a", "b"]).outputs == 2
    for pair in (("usual", "swapped"), ("usual", "green alone"), ("red alone", "green alone")):
        with pytest.raises(InputError, match=f"is class . in the palette of {pair[0]}, .* that of {pair[1]}"):
            agreed(*pair)
    with pytest.raises(InputError, match=r"red are painted #800000, and those of green #008000.*data\.classes"):
        agreed("red", "green")
    with pytest.raises(InputError, match="palette of this site"):  # one that comes late
        opened(tmp_path / "swapped").site_data(agreed("usual"), 0, 1)


def test_listed_classes_settle_what_the_values_mean(tmp_path):
    masks = write_pairs(tmp_path, form=lambda mask: Image.fromarray(mask * 100), classes=3)
    assert np.array_equal(batch_of(opened(tmp_path, classes=["rest", "cell"])).labels, masks == 2)
    assert np.array_equal(batch_of(opened(tmp_path, classes=list(map(str, range(201))))).labels, masks * 100)
    write_pairs(tmp_path, form=bright)
    with pytest.raises(InputError, match="not the numbers of 3 classes"):
        opened(tmp_path, classes=["rest", "cell", "nucleus"])
    with pytest.raises(InputError, match=r"2 classes with the background, and data\.classes names 1"):
        opened(tmp_path, classes=["cell"])


def test_255_means_the_same_at_all_sites(tmp_path):
    ways = {"bright": {"form": bright}, "ones": {}, "void": {"form": with_void}, "three": {"classes": 3}}
    for name, how in ways.items():
        write_pairs(tmp_path / name, **how)
    sources = {name: opened(tmp_path / name) for name in ways}

    def agreed(*names):
        return agree([sources[name].summary() for name in names], None, names)

    assert (agreed("bright", "ones").outputs, agreed("ones", "void", "three").outputs) == (2, 3)
    for other in ("void", "three"):
        with pytest.raises(InputError, match=f"black and white at bright, .* At {other} they hold class numbers"):
            agreed("bright", other)
        with pytest.raises(InputError, match="black and white at this site"):  # one that comes late
            sources["bright"].site_data(agreed(other), 0, 1)


def test_missing_and_damaged_files_are_named(tmp_path):
    write_site(tmp_path)
    (tmp_path / "test/masks/case-11.png").unlink()
    with pytest.raises(InputError, match=r"no mask for 1 image: test/images/case-11\.png"):
        opened(tmp_path)
    (tmp_path / "test/masks/case-11.png").write_text("no picture")
    (tmp_path / "train/images/case-02.png").write_text("no picture")
    with pytest.raises(InputError, match=r"(?s)train/images/case-02\.png: it is .*test/masks/case-11\.png: it is"):
        opened(tmp_path)
    source = opened(tmp_path, skip_unreadable=True)
    assert (len(source.loaded.train), len(source.loaded.test), source.loaded.skipped) == (9, 4, 2)
    assert np.array_equal(batch_of(source).labels, [boxes(seed)[1] for seed in range(15) if seed not in (2, 11)])
    shutil.copy(tmp_path / "test/masks/case-10.png", tmp_path / "test/masks/case-10_mask.png")
    with pytest.raises(InputError, match="stand for one image"):
        opened(tmp_path)


def test_parts_may_lie_below_images_and_masks_or_be_held_out(tmp_path):
    write_site(tmp_path / "usual")
    for part in ("train", "test"):
        for role in ("images", "masks"):
            shutil.copytree(tmp_path / "usual" / part / role, tmp_path / "below" / role.title() / part)
    below = opened(tmp_path / "below", Model())
    assert (len(below.loaded.train), len(below.loaded.test)) == (10, 5)
    assert torch.equal(batch_of(below).labels, batch_of(opened(tmp_path / "usual")).labels)
    shutil.rmtree(tmp_path / "usual/test")
    held = opened(tmp_path / "usual", holdout=0.4).loaded
    assert len(held.test) and sorted([*held.train, *held.test]) == list(range(10))


def test_a_named_table_of_labels_beside_masks_means_classes(tmp_path):
    write_pairs(tmp_path)
    (tmp_path / "labels.csv").write_text("file,label\n" + "".join(f"images/case-0{n}.png,{n % 2}\n" for n in range(4)))
    assert opened(tmp_path, Model(), labels="labels.csv").summary().classes == ["0", "1"]
    with pytest.raises(InputError, match="this job has masks"):
        opened(tmp_path, target="label")


def write_patients(folder, count, more=lambda number: ""):
    """Three images of each."""
    rows = (f"case-{number:02}.png;H{number // 3};{more(number)}\n" for number in reversed(range(count)))
    (folder / "scans.csv").write_text("Image;Hospital no;split\n" + "".join(rows))


def test_a_table_keeps_each_patient_on_one_side_and_at_one_site(tmp_path):
    write_pairs(tmp_path, range(60))
    with pytest.raises(InputError, match=r"data\.group needs a table"):
        opened(tmp_path, group="hospital no")
    write_patients(tmp_path, 60)
    with pytest.raises(InputError, match=r"(?s)Hospital no.*data\.group"):
        opened(tmp_path).summary()
    assert opened(tmp_path, group=False).loaded.groups is None
    source = opened(tmp_path, group="hospital no", split="iid")
    shares = [set(rows // 3) for site in range(3) for rows in source.rows(source.summary(), site, 3)]
    assert sorted(patient for share in shares for patient in share) == list(range(20))


def test_a_given_split_is_kept_unless_it_tears_a_patient_apart(tmp_path):
    write_pairs(tmp_path / "table", range(9))
    write_patients(tmp_path / "table", 9, lambda number: "train" if number > 2 else "test")
    source = opened(tmp_path / "table", group="Hospital no")
    assert np.array_equal(batch_of(source, list(source.loaded.test)).labels, [boxes(seed)[1] for seed in range(3)])
    write_patients(write_site(tmp_path / "folders"), 15)
    with pytest.raises(InputError, match=r"both the training and the test data .*'H3'"):
        opened(tmp_path / "folders", group="Hospital no")


def test_dicom_images_say_whose_they_are(tmp_path):
    write_pairs(tmp_path, range(30))
    for number, file in enumerate(sorted((tmp_path / "images").iterdir())):
        scan = dcmread(get_testdata_file("CT_small.dcm"))
        scan.set_pixel_data(np.array(Image.open(file).convert("L")), "MONOCHROME2", 8)
        scan.PatientID = f"H{number // 3}"
        scan.save_as(file.with_suffix(".dcm"))
        file.unlink()
    loaded = opened(tmp_path, intensity="percentile").loaded
    assert len(loaded.test) and not set(loaded.train // 3) & set(loaded.test // 3)


def test_an_image_is_known_again_under_another_name_and_with_another_mask(tmp_path):
    write_pairs(tmp_path)
    before = (source := opened(tmp_path)).loaded.digests(source.summary())
    (tmp_path / "images/case-00.png").rename(tmp_path / "images/last.png")
    Image.new("L", (16, 16)).save(tmp_path / "masks/last.png")
    assert opened(tmp_path).loaded.digests(source.summary()).tolist() == np.roll(before, -1).tolist()
    assert len(set(before)) == 4


def test_nothing_is_mirrored_or_cut_off_unless_the_job_asks(tmp_path):
    masks = write_pairs(tmp_path, range(12))
    usual, plain = batch_of(opened(tmp_path), seed=1), batch_of(opened(tmp_path))
    assert torch.equal(usual.inputs[0], plain.inputs[0]) and np.array_equal(usual.labels, masks)
    flipped = batch_of(opened(tmp_path, flip=True), seed=1).labels.numpy()
    same, mirrored = ((flipped == one).all((1, 2)) for one in (masks, masks[..., ::-1]))
    assert (same | mirrored).all() and not same.all() and not mirrored.all()


def test_an_edited_mask_is_read_again(tmp_path):
    masks = write_pairs(tmp_path)
    opened(tmp_path)
    masks[2] = 1 - masks[2]
    Image.fromarray(masks[2]).save(tmp_path / "masks/case-02.png")
    assert np.array_equal(batch_of(opened(tmp_path)).labels, masks)


def test_deep_images_follow_the_window(tmp_path):
    masks = write_pairs(tmp_path)
    for number, mask in enumerate(masks):
        Image.fromarray(mask * np.uint16(400) + 100).save(tmp_path / f"images/case-0{number}.png")
    with pytest.raises(InputError, match=r"data\.intensity"):
        opened(tmp_path)
    batch = batch_of(opened(tmp_path, intensity=[100, 500], normalize="unit"))
    torch.testing.assert_close(batch.inputs[0][:, 0], batch.labels.float())


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    write_pairs(folder := tmp_path_factory.mktemp("wide"), size=(48, 24), classes=3)
    return {
        padding: opened(folder, padding=padding, flip=True, crop=True, image_size=48, normalize="unit")
        for padding in ("zeros", "reflect")
    }


@given(st.integers(0, 2**63), st.sampled_from(["zeros", "reflect"]))
def test_image_and_mask_move_together_whatever_the_batch(wide, seed, padding):
    batch, alone = batch_of(wide[padding], seed=seed), batch_of(wide[padding], [2], seed)
    (images,), masks = batch.inputs, batch.labels
    seen = (images[:, 0] > 0.49).long() + 2 * (images[:, 2] > 0.49)
    assert torch.equal(seen[masks >= 0], masks[masks >= 0])
    assert not images[:, 0][masks < 0].any() and (masks < 0).any() == (padding == "zeros")
    assert not torch.equal(masks, batch_of(wide[padding]).labels)
    assert torch.equal(alone.labels[0], masks[2]) and torch.equal(alone.inputs[0][0], images[2])
