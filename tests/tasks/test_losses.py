"""Losses and metrics that are not a mean over samples: right against a plain loop, or refused before training."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import sitefold
from commands import metrics, result, weights
from in_memory import federate
from job_folders import write_own_job
from sitefold.config.schema import Model
from sitefold.inference.saved_model import TrainedModel
from sitefold.metrics.score import Score
from sitefold.runs.checkpoints import load_tensors, save_tensors
from sitefold.tasks.objective import choose_objective, score_batch
from sitefold.tasks.trial import examine
from sitefold.tensors import Batch

WHOLE_BATCH = {"federation.sites": 1, "federation.rounds": 1, "train.steps": 5, "train.batch_size": 24}
WHOLE_BATCH |= {"train.lr": 0.3, "train.momentum": 0.0, "train.clip": 0.4}
MASKS = """
def load(path, train):
    x = noise(train, 24, 2, 4, 4)
    mask = (x[:, 0] > 0).long() + (x[:, 1] > 0).long()
    mask[noise(2, 24, 4, 4) < torch.linspace(-2, 4, 24).view(-1, 1, 1)] = {void}  # from few void pixels to all
    return TensorDataset(x, mask)

def build(n):
    return nn.Conv2d(2, n, 1)

def plain(model, x, y):
    return F.cross_entropy(model(x), y, ignore_index={void})
"""
WEIGHTED = """
W = torch.tensor([1.0, 1.0, 20.0])

def mean(outputs, labels):
    return F.cross_entropy(outputs, labels, weight=W)

def pair(outputs, labels):
    return F.cross_entropy(outputs, labels, weight=W, reduction="sum"), W[labels].sum()

def plain(model, x, y):
    return mean(nn.Linear.forward(model, x), y)

class OwnMean(nn.Linear):
    def forward(self, x, y):
        return mean(super().forward(x), y)

class OwnPair(nn.Linear):
    def forward(self, x, y):
        return pair(outputs := super().forward(x), y), outputs

def own_mean(n):
    return OwnMean(8, n)

def own_pair(n):
    return OwnPair(8, n)

def blank(n):
    model = nn.Linear(8, n)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    return model

def own_blank(n):
    return OwnMean(8, n).apply(lambda layer: [nn.init.zeros_(tensor) for tensor in layer.parameters()])

class Named(nn.Linear):
    def forward(self, x):
        return {"logits": super().forward(x) * 0}

def named(n):
    return Named(8, n)

def named_mean(outputs, labels):
    return mean(outputs["logits"], labels)

class Masking(nn.Linear):
    def forward(self, x, y):
        self.calls += 1
        counts = torch.rand(len(y)) < 0.5 if self.training else torch.ones(len(y))
        return (super().forward(x)[:, 0] * 0 + counts, counts.sum()), None

def masking(n):
    (model := Masking(8, n)).register_buffer("calls", torch.tensor(0))
    return model

def mean_and_count(outputs, labels):
    return F.cross_entropy(outputs, labels), len(labels)

def two_terms(outputs, labels):
    each = F.cross_entropy(outputs, labels, reduction="none")
    return each.sum() + outputs.square().sum(), each.sum()

def squeezing(outputs, labels):
    return {"bce": F.binary_cross_entropy_with_logits(outputs[:, :1].squeeze(), (labels > 0).float())}

def recall(outputs, labels):
    return {"recall": (((outputs.argmax(1) == 1) & (labels == 1)).sum(), (labels == 1).sum())}

def root(outputs, labels):
    return {"fine": outputs[:, 0], "rmse": (outputs[:, 0] - labels).square().mean().sqrt()}

def noisy(outputs, labels):
    return F.cross_entropy(outputs + torch.randn_like(outputs), labels) + 0.1
"""
WEIGHTED_CASES = {
    "ignored pixels": (MASKS.format(void=-100), {}),
    "void pixels": (MASKS.format(void=255), {}),
    "a sum and a weight": (WEIGHTED, {"model.loss": "MINE:pair"}),
    "the model's own": (WEIGHTED, {"model.loss": "own", "model.name": "MINE:own_pair"}),
}


def assert_as_plain_pytorch(run, mine):
    model = mine.build(3)
    model.load_state_dict(weights(run, "checkpoints/start"))
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.3), []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(mine.plain(model, *mine.load(None, True).tensors))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.4)
        optimizer.step()
    torch.testing.assert_close(weights(run), dict(model.state_dict()), rtol=0, atol=1e-5)
    assert result(run)["final"]["loss"] == pytest.approx(
        mine.plain(model, *mine.load(None, False).tensors).item(), 1e-5
    )
    (site,) = metrics(run)[0]["sites"].values()
    assert site["train_loss"] == pytest.approx(torch.stack(losses).mean().item(), 1e-5)


@pytest.mark.parametrize("accumulation", [1, 5, 30])
@pytest.mark.parametrize("case", WEIGHTED_CASES)
def test_a_weighted_loss_is_divided_once_for_the_whole_batch(tmp_path, case, accumulation):
    job, mine = write_own_job(tmp_path / "job", *WEIGHTED_CASES[case])
    assert_as_plain_pytorch(federate(tmp_path / "run", WHOLE_BATCH | {"train.accumulation": accumulation}, job), mine)


@pytest.mark.parametrize(
    ("case", "setup"),
    [
        pytest.param("a sum and a weight", {}, marks=pytest.mark.slow),
        pytest.param(
            "the model's own",
            {"train.engine": "deepspeed", "deepspeed.zero_stage": 3, "train.accumulation": 2},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["ddp", "zero3"],
)
def test_ranks_add_their_weights_up(tmp_path, case, setup, forks):
    job, mine = write_own_job(tmp_path / "job", *WEIGHTED_CASES[case])
    settings = WHOLE_BATCH | setup | {"train.ranks": 2, "train.device": "cpu"}
    forks.sitefold("train", job, "--out", "run", cwd=tmp_path, settings=settings)
    assert_as_plain_pytorch(tmp_path / "run", mine)


@given(st.integers(0, 2**31), st.integers(1, 9), st.sampled_from([-100, -1, 255]))
def test_a_masks_score_is_the_same_however_it_is_cut(seed, size, void):
    rng = torch.Generator().manual_seed(seed)
    scores, masks = torch.randn(9, 3, 5, generator=rng), torch.randint(4, (9, 5), generator=rng)
    masks[masks == 3] = void
    task = choose_objective(Model(), masks)
    pieces = (
        score_batch(task, lambda x: x, piece).as_score(len(piece)) for piece in Batch.of([scores], masks).split(size)
    )
    expected = functional.cross_entropy(scores, masks, ignore_index=void).item()
    assert Score.total(pieces).figures()["loss"] == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"model.loss": "MINE:mean"},
        {"model.loss": "MINE:mean", "model.name": "MINE:blank"},
        {"model.loss": "own", "model.name": "MINE:own_mean"},
        {"model.loss": "own", "model.name": "MINE:own_blank", "train.precision": "bf16"},
        {"model.loss": "MINE:named_mean", "model.name": "MINE:named"},
    ],
    ids=["function", "equal outputs", "own", "own with equal outputs", "a dict of outputs"],
)
def test_a_loss_that_depends_on_the_cut_is_refused_where_batches_are_cut(tmp_path, settings):
    job, _ = write_own_job(tmp_path / "job", WEIGHTED, settings)
    with pytest.raises(sitefold.InputError, match=r"not a mean over samples.*sum and its weight"):
        federate(tmp_path / "cut", WHOLE_BATCH | {"train.accumulation": 2}, job)
    assert result(tmp_path / "cut")["rounds_completed"] == 0


def test_such_a_loss_trains_on_whole_batches_and_is_scored_on_the_whole_test_set(tmp_path):
    job, mine = write_own_job(tmp_path / "job", WEIGHTED, {"model.loss": "MINE:mean"})
    assert_as_plain_pytorch(federate(tmp_path / "whole", WHOLE_BATCH, job), mine)
    run = federate(tmp_path / "small", WHOLE_BATCH | {"train.batch_size": 2}, job)
    (model := mine.build(3)).load_state_dict(weights(run))
    expected = pytest.approx(mine.plain(model, *mine.load(None, False).tensors).item(), 1e-5)
    assert result(run)["final"]["loss"] == expected and not result(run)["warnings"]
    assert TrainedModel(run, False, {}).scores()["site-1"].figures()["loss"] == expected


IN_GRAMS = """
def load(path, train):
    x = noise(train, 40, 8)
    return TensorDataset(x, 3000 + 500 * x[:, :1])

def root(outputs, labels):
    return F.mse_loss(outputs, labels).sqrt()
"""


def test_such_a_loss_is_scored_in_the_unit_of_scaled_targets(tmp_path):
    job, _ = write_own_job(tmp_path / "job", IN_GRAMS, {"model.loss": "MINE:root", "model.task": "regress"})
    final = result(federate(tmp_path / "run", WHOLE_BATCH | {"train.batch_size": 2}, job))["final"]
    assert final["loss"] == pytest.approx(final["rmse"], 1e-4)


COUNTS = """
def load(path, train):
    x = noise(train, 200, 8)
    return TensorDataset(x, (5 + 0.3 * x[:, :1]).exp().round())

poisson = F.poisson_nll_loss
"""


def test_a_poisson_loss_learns_the_log_rate_of_large_counts(tmp_path):
    job, _ = write_own_job(tmp_path / "job", COUNTS, {"model.loss": "MINE:poisson", "model.task": "regress"})
    learned = weights(federate(tmp_path / "run", WHOLE_BATCH | {"train.steps": 150}, job))
    assert [learned["bias"].item(), learned["weight"][0, 0].item()] == pytest.approx([5, 0.3], abs=0.15)


def test_a_models_own_such_loss_is_refused_where_scoring_would_cut_it(tmp_path):
    job, _ = write_own_job(tmp_path / "job", WEIGHTED, {"model.loss": "own", "model.name": "MINE:own_mean"})
    with pytest.raises(sitefold.InputError, match="not a mean over samples"):
        federate(tmp_path / "run", WHOLE_BATCH | {"train.batch_size": 2}, job)


@pytest.mark.parametrize(("loss", "cause"), [("mean_and_count", "does not add up"), ("two_terms", "has a gradient")])
def test_a_pair_that_is_no_sum_and_weight_is_refused(tmp_path, loss, cause):
    job, _ = write_own_job(tmp_path / "job", WEIGHTED, {"model.loss": f"MINE:{loss}"})
    with pytest.raises(sitefold.InputError, match=cause):
        federate(tmp_path / "run", WHOLE_BATCH, job)


def test_a_weight_that_training_draws_at_random_is_rehearsed_exactly(tmp_path, monkeypatch):
    divided, backward = [], torch.Tensor.backward
    monkeypatch.setattr(torch.Tensor, "backward", lambda loss: (divided.append(loss.item()), backward(loss)))
    job, _ = write_own_job(tmp_path / "job", WEIGHTED, {"model.loss": "own", "model.name": "MINE:masking"})
    run = federate(tmp_path / "run", WHOLE_BATCH | {"train.accumulation": 3}, job)
    assert torch.tensor(divided).view(5, 3).sum(1).tolist() == pytest.approx([1] * 5)
    assert weights(run)["calls"] == 5 * 3 + 1  # and the scoring of the received model


def test_a_true_mean_that_cannot_take_one_sample_is_not_refused(tmp_path):
    job, _ = write_own_job(tmp_path / "job", WEIGHTED, {"model.metrics": "MINE:squeezing", "data.limit": 22})
    assert result(federate(tmp_path / "run", job=job))["final"]["bce"] > 0


def test_a_run_that_began_with_no_trial_goes_on_with_a_warning(tmp_path):
    job, _ = write_own_job(tmp_path / "job", WEIGHTED, {"model.metrics": "MINE:root"})
    with pytest.raises(sitefold.InputError):
        federate(tmp_path / "run", job=job)
    tensors, notes = load_tensors(file := tmp_path / "run/checkpoints/round-000000.safetensors")
    del notes["progress"]["first_format"]
    save_tensors(file, tensors, {"progress": notes["progress"]})
    assert "a new one would be refused" in result(federate(tmp_path / "run", job=job, resume=True))["warnings"][0]


def test_unlabelled_samples_do_not_count():
    batch = Batch.of([torch.eye(4)], torch.tensor([0, 0, -100, -100]))
    examine(task := choose_objective(Model(returns="logits"), batch.labels), lambda x: x, batch, None)
    loss = functional.cross_entropy(*batch.inputs, batch.labels).item()
    assert score_batch(task, lambda x: x, batch).as_score(4).figures() == pytest.approx(
        {"accuracy": 0.5, "f1": 1 / 3, "loss": loss, "samples": 4}
    )


def test_a_loss_that_draws_random_numbers_is_not_taken_for_one(tmp_path):
    job, _ = write_own_job(tmp_path / "job", WEIGHTED, {"model.loss": "MINE:noisy"})
    assert result(federate(tmp_path / "run", {"train.accumulation": 2}, job))["warnings"] == []


def test_a_metric_may_be_a_sum_and_a_weight_and_a_root_is_refused(tmp_path):
    job, mine = write_own_job(tmp_path / "job", WEIGHTED, {"model.metrics": "MINE:recall"})
    run, model = federate(tmp_path / "run", {"train.batch_size": 2}, job), mine.build(3)
    model.load_state_dict(weights(run))
    x, y = mine.load(None, False).tensors
    assert 0 < result(run)["final"]["recall"] == pytest.approx((model(x).argmax(1)[y == 1] == 1).float().mean().item())
    job, _ = write_own_job(tmp_path / "root", WEIGHTED, {"model.metrics": "MINE:root"})
    with pytest.raises(sitefold.InputError, match=r"metric 'rmse'.*not a mean over samples"):
        federate(tmp_path / "refused", job=job)


LABELS = """
def load(path, train):
    x = noise(train, 24, 8)
    return TensorDataset(x, {labels})

class Maps(nn.Conv2d):
    def forward(self, x):
        return super().forward(x.view(-1, 2, 2, 2))

class Pair(nn.Linear):
    def forward(self, x):
        return super().forward(x), x

def pair(n):
    return Pair(8, n)

def first(outputs, labels):
    return {{"first": outputs[0][:, 0]}}

def maps(n):
    return Maps(2, n, 1)

def bce(outputs, labels):
    return F.binary_cross_entropy_with_logits(outputs, labels.float())

squared = F.mse_loss

def overlap(outputs, labels):
    return -(outputs.sigmoid() * labels).mean()
"""
MAPS, MASK = {"model.name": "MINE:maps"}, "(x[:, :4] > 0).view(-1, 1, 2, 2)"


@pytest.mark.parametrize(
    ("labels", "settings", "cause"),
    [
        ("(x[:, :3] > 0).float()", {}, '"multilabel" or "regress"'),
        ("(x[:, :3] > 0).float()", {"model.loss": "cross_entropy"}, "do not add up to 1"),
        ("(x[:, :3] > 0).float()", {"model.name": "MINE:pair", "model.metrics": "MINE:first"}, "could be classes"),
        ("(x[:, :3] > 0).long()", {}, "several labels a sample"),
        ("(x[:, :3] > 0).long()", {"model.loss": "MINE:bce"}, "model.outputs = 3"),
        (f"{MASK}.float()", MAPS | {"model.outputs": 1}, '"segment" or "regress"'),
        (f"{MASK}.float()", MAPS | {"model.loss": "MINE:overlap"}, "channel for each of a mask's 4 pixels"),
        (f"{MASK}[:, 0].long() * 255", MAPS | {"model.outputs": 2}, "only 0 and 255"),
        ("(x[:, :2] > 0).sum(1)", {"model.outputs": 1}, "one score, for which each label must be 0 or 1"),
        ("(x[:, :2] > 0).sum(1)", {"model.outputs": 2}, "3 classes, and the model gives 2"),
        ("(x[:, :2] > 0).sum(1)", {"model.loss": "nll"}, "takes log-probabilities"),
        ("(x[:, 0] > 0).float()", {}, '"classify" or "regress"'),
        ("(x[:, 0] > 0).float()", {"model.loss": "MINE:squared"}, "an output is the logit of 1"),
        ("(x[:, :3] > 0) * 0.9 + 0.05", {}, "could be classes"),
    ],
)
def test_labels_that_the_loss_would_misread_are_refused(tmp_path, labels, settings, cause):
    job, _ = write_own_job(tmp_path / "job", LABELS.format(labels=labels), settings)
    with pytest.raises(sitefold.InputError, match=cause):
        federate(tmp_path / "run", job=job)


@pytest.mark.parametrize(
    ("labels", "settings", "metric"),
    [
        ("(x[:, 0] > 0).float()", {"model.task": "classify"}, "sensitivity"),
        ("(x[:, :3] > 0).float()", {"model.loss": "mse"}, "r2"),
        ("(x[:, :3] > 0).float()", {"model.loss": "MINE:bce"}, "auc"),
        ("(x[:, 0] * 9).round()", {}, "r2"),
        ("(x[:, 0] > 0).float()", {"model.loss": "MINE:squared", "model.task": "regress"}, "r2"),
    ],
)
def test_other_float_labels_train_unasked(tmp_path, labels, settings, metric):
    job, _ = write_own_job(tmp_path / "job", LABELS.format(labels=labels), settings)
    assert metric in result(federate(tmp_path / "run", job=job))["final"]
