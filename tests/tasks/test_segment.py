"""Segmentation: its loss against a plain loop, its metrics against scikit-learn, and the masks that it predicts."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import f1_score, jaccard_score
from torch.nn import functional

from commands import result, weights
from in_memory import federate, in_run
from job_folders import write_own_job
from mask_folders import boxes, segment_settings, with_void, write_pairs, write_site
from sitefold.cli import models
from sitefold.cli.arguments import build_parser
from sitefold.config.schema import Model
from sitefold.errors import InputError
from sitefold.inference.saved_model import TrainedModel
from sitefold.metrics.score import overall
from sitefold.models.building import build_model
from sitefold.runs.migrate import rules_since
from sitefold.tasks.objective import choose_objective

LEARNING = {"train.optimizer": "adam", "train.lr": 0.02, "train.steps": 6}


def plain_loss(scores, masks, weight=None):
    losses, weight = [], torch.ones(scores.shape[1]) if weight is None else weight
    for logits, mask in zip(scores, masks, strict=True):
        if (known := mask >= 0).any():
            logits, mask = logits[:, known].T, mask[known]
            shares, true = logits.softmax(1), functional.one_hot(mask, len(weight))
            dice = (2 * (shares * true).sum(0) + 1) / (shares.sum(0) + true.sum(0) + 1)
            losses.append(
                functional.cross_entropy(logits, mask, weight) + (1 - dice[1:]) @ weight[1:] / weight[1:].sum()
            )
    return torch.stack(losses).mean()


@given(st.integers(0, 99), st.integers(2, 4), st.integers(1, 5), st.booleans())
def test_the_loss_of_any_parts_adds_up_to_a_plain_loops(seed, classes, part, weighted):
    draw = torch.Generator().manual_seed(seed)
    scores, masks = torch.randn(5, classes, 3, 4, generator=draw), torch.randint(-1, classes, (5, 3, 4), generator=draw)
    masks[0], masks[1] = -1, 0
    task = choose_objective(Model(task="segment"), masks)
    task.class_weights = torch.rand(classes, generator=draw) + 0.1 if weighted else None
    sums, counts = zip(*map(task.built_in_loss, scores.split(part), masks.split(part)), strict=True)
    torch.testing.assert_close(sum(sums) / sum(counts), plain_loss(scores, masks, task.class_weights))


@given(st.integers(1, 21), st.integers(1, 21), st.lists(st.integers(2, 9), min_size=1, max_size=5))
def test_the_unet_takes_any_size(height, width, widths):
    model = build_model(Model(name="unet", widths=widths), 3, 0, True, [2, 8, 8])
    assert model(torch.ones(1, 2, height, width)).shape == (1, 3, height, width)


@pytest.mark.parametrize(("parts", "class_weights"), [(1, None), (3, "balanced"), (4, {"1": 3.0})])
def test_training_is_a_plain_loops_however_the_batch_is_cut(tmp_path, parts, class_weights):
    site = write_site(tmp_path / "site", form=with_void, classes=3)
    Image.new("L", (16, 16), 255).save(site / "train/masks/case-03.png")
    settings = segment_settings(site) | {"data.normalize": "unit", "federation.sites": 1, "federation.rounds": 1}
    settings |= {"train.batch_size": 10, "train.accumulation": parts, "train.steps": 3}
    run = federate(tmp_path / "run", settings | ({"model.class_weights": class_weights} if class_weights else {}))

    images, masks = (
        torch.tensor(np.stack(side)) for side in zip(*(boxes(n, classes=3) for n in range(10)), strict=True)
    )
    masks = masks.long()
    masks[3], masks[:, :2] = -1, -1
    counts = masks[masks >= 0].bincount()
    weight = {1: None, 3: counts.sum() / counts, 4: torch.tensor([1.0, 3, 1])}[parts]
    model = build_model(Model(name="unet", widths=[8, 8]), 3, 0, True, [3, 16, 16])
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    for _ in range(3):
        optimizer.zero_grad()
        plain_loss(model(images.permute(0, 3, 1, 2) / 255), masks, weight).backward()
        optimizer.step()
    torch.testing.assert_close(weights(run), dict(model.state_dict()), rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Two sites, of which one lacks the last class. Their test images have many sizes."""
    folder = tmp_path_factory.mktemp("segment")
    for seed, size in enumerate([(61, 23), (9, 40), (128, 97), (7, 11)], 50):
        write_pairs(folder / "site-1/test", [seed], with_void, size=size, classes=3)
        write_pairs(folder / "site-2/test", [seed + 10], size=size)
    settings = segment_settings(write_site(folder / "site-1", form=with_void, classes=3)) | LEARNING
    settings |= {"sites.site-1.data.path": str(folder / "site-1"), "data.augment": True, "train.steps": 10}
    federate(folder / "run", settings | {"sites.site-2.data.path": str(write_site(folder / "site-2", 20))})
    return folder


def predict(run, files, out):
    models.predict(build_parser().parse_args(["predict", str(run), *map(str, files), "--out", str(out)]))


def test_the_reported_scores_are_scikit_learns_for_the_predicted_files(trained, tmp_path):
    predict(trained / "run", trained.glob("*/test/images/*"), tmp_path)
    stored = result(trained / "run")
    for site, figures in {
        "*": stored["final"],
        **{site: one["score"] for site, one in stored["sites"].items()},
    }.items():
        files = list(trained.glob(f"{site}/test/masks/*"))
        true, found = (
            np.concatenate([np.ravel(Image.open((at or f.parent) / f.name)) for f in files]) for at in (None, tmp_path)
        )
        pair = true[true != 255], found[true != 255]
        how = {"labels": np.setdiff1d(np.union1d(*pair), [0]), "average": "macro"}
        assert figures["dice"] == pytest.approx(f1_score(*pair, **how), abs=1e-6)
        assert figures["iou"] == pytest.approx(jaccard_score(*pair, **how), abs=1e-6)
    assert 0.6 < stored["final"]["dice"] < 1
    assert overall(TrainedModel(trained / "run", False, {}).scores())["dice"] == pytest.approx(stored["final"]["dice"])


def test_an_older_runs_rounds_stay_at_the_models_size_and_evaluate_does_not(tmp_path):
    settings = segment_settings(write_site(tmp_path / "site", size=(41, 29))) | LEARNING | {"federation.sites": 1}
    new = result(federate(tmp_path / "new", settings))["final"]
    old = federate(tmp_path / "old", settings, forge=lambda site, task: in_run(task, rules=rules_since(2)))
    assert result(old)["final"]["loss"] == new["loss"] and abs(result(old)["final"]["dice"] - new["dice"]) > 1e-3
    (old / "result.json").write_text(json.dumps(result(old) | {"first_format": 2}))
    assert overall(TrainedModel(old, False, {}).scores())["dice"] == pytest.approx(new["dice"])


def test_a_mask_has_its_images_size(trained, tmp_path):
    pixels, mask = boxes(0)
    Image.fromarray(pixels).resize((80, 48), Image.Resampling.NEAREST).save(tmp_path / "scan.v2.jpg")
    for _ in range(2):  # an earlier prediction is replaced
        predict(trained / "run", [tmp_path / "scan.v2.jpg"], tmp_path)
    assert (np.array(Image.open(tmp_path / "scan.v2.png")) == mask.repeat(3, 0).repeat(5, 1)).mean() > 0.9


def test_a_folder_stands_for_the_images_under_it(trained, tmp_path):
    write_pairs(tmp_path)
    predict(trained / "run", (tmp_path / "images").iterdir(), tmp_path / "by file")
    predict(trained / "run", [tmp_path / "images"], tmp_path / "by folder")
    by_file, by_folder = (
        {file.name: file.read_bytes() for file in (tmp_path / out).iterdir()} for out in ("by file", "by folder")
    )
    assert by_folder == by_file
    assert by_file.keys() == {file.name for file in (tmp_path / "masks").iterdir()}
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="holds no images"):
        predict(trained / "run", [tmp_path / "empty"], tmp_path / "new")


@pytest.mark.parametrize(
    ("more", "out", "said"),
    [
        ([], "images", "would overwrite"),
        ([], "masks", "would overwrite"),
        (["masks/case-00.png"], "new", "would both give"),
        (["absent.png"], "new", "Cannot read"),
        ([], "new.png", "Give a folder"),
    ],
)
def test_predict_loses_no_file_and_writes_none_unless_all_can_be(trained, tmp_path, more, out, said):
    write_pairs(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.png")}
    with pytest.raises(InputError, match=said):
        predict(trained / "run", [tmp_path / name for name in ("images/case-00.png", *more)], tmp_path / out)
    assert before == {file: file.read_bytes() for file in tmp_path.rglob("*.png")}


OWN = """
def load(path, train):
    x = noise(train, 12, 1, 6, 7)
    return TensorDataset(x, MASKS)

class Named(nn.Conv2d):
    def forward(self, x):
        return {"out": super().forward(x)}

def build(n):
    return MODEL

def on_shares(shares, masks):
    return F.binary_cross_entropy(shares, masks.float())
"""


def own_run(folder, masks, model, settings=None):
    settings = LEARNING | {"model.task": "segment", "train.lr": 0.2} | (settings or {})
    job, code = write_own_job(folder / "job", OWN.replace("MASKS", masks).replace("MODEL", model), settings)
    return federate(folder / "run", {"train.steps": 10}, job), code


@pytest.mark.parametrize(
    ("masks", "model", "settings", "foreground"),
    [
        ("(x[:, 0] > 0).long()", "Named(1, n, 1)", {}, lambda outputs: outputs["out"].argmax(1)),
        ("(x > 0).float()", "nn.Conv2d(1, 1, 1)", {}, lambda logits: logits > 0),
        ("x > 0", "nn.Sequential(nn.Conv2d(1, 1, 1), nn.Sigmoid())", {"model.loss": "MINE:on_shares"}, torch.round),
    ],
    ids=["torchvision's form", "one logit", "one probability"],
)
def test_a_users_own_model_and_dataset(tmp_path, masks, model, settings, foreground):
    run, code = own_run(tmp_path, masks, model, settings)
    (network := code.build(2)).load_state_dict(weights(run))
    images, true = code.load(None, False).tensors
    dice = f1_score(true.flatten().long(), foreground(network(images)).flatten().long())
    assert result(run)["final"]["dice"] == pytest.approx(dice) and dice > 0.9


@pytest.mark.parametrize(
    ("masks", "model", "said"),
    [
        ("(x[:, 0] > 0) * 255", "nn.Conv2d(1, 2, 1)", "must hold class numbers"),
        ("(x[:, 0] > 0) / 255", "nn.Conv2d(1, 2, 1)", "must hold class numbers"),
        ("(x[:, 0] > 0) * 2", "nn.Conv2d(1, 2, 1)", "3 classes with the background, and the model tells 2"),
        ("x[:, 0] > 0", "nn.Conv2d(1, n, 3)", r"masks of shape \[6, 7\] it gives \[2, 4, 5\]"),
    ],
)
def test_a_dataset_or_model_that_does_not_fit_is_refused(tmp_path, masks, model, said):
    with pytest.raises(InputError, match=said):
        own_run(tmp_path, masks, model)
