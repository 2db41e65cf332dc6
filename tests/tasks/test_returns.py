"""Logits, probabilities and their logarithms give the same scores and predictions, or one question."""

from functools import cache

import pytest
import torch
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn
from torch.nn import functional

import sitefold
from commands import assert_same_bits, result, weights
from commands import sitefold as command
from in_memory import federate, in_run
from job_folders import write_own_job
from script_support import script_job
from sitefold.config.schema import Data, Model, Settings
from sitefold.inference.saved_model import TrainedModel
from sitefold.runs.migrate import rules_since
from sitefold.runtime.ranks import Ranks
from sitefold.scripts.scoring import ScriptScoring
from sitefold.tasks.objective import choose_objective
from sitefold.tasks.trial import learn_returns

CODE = """
def load(path, train):
    x = noise(train, 40, 3, 2, 2)
    flags = x + noise(train + 2, 40, 3, 2, 2) > 0
    return TensorDataset(x, {labels})

class Net(nn.Conv2d):
    def forward(self, x):
        z = super().forward(x).squeeze((2, 3))
        return {ending}

def build(n):
    torch.manual_seed(0)
    return Net(3, {shape})

def on_logits(outputs, labels):
    assert 0 < labels.float().mean() < 1 or len(labels) < 9
    return F.binary_cross_entropy_with_logits(outputs, labels.float().view_as(outputs))

def on_probabilities(outputs, labels):
    return F.binary_cross_entropy(outputs, labels.float().view_as(outputs))

def on_softmax(outputs, labels):
    return F.nll_loss(outputs.log(), labels)

def on_the_first(outputs, labels):
    return on_logits(outputs[0], labels)
"""
TASKS = {  # the labels, the head's width and kernel, and the task
    "one score": ("flags[:, 0, 0, 0].long()", "1, 2", None),
    "classes": ("flags[:, :2, 0, 0].sum(1)", "3, 2", None),
    "labels": ("flags[:, :, 0, 0].float()", "3, 2", "multilabel"),
    "mask": ("flags[:, 0].long()", "1, 1", "segment"),
    "masks": ("flags[:, :2].sum(1)", "3, 1", "segment"),
}
BY_HAND = "1 / (1 + torch.exp(-z))"


def trained(folder, task, ending, settings=None):
    labels, shape, name = TASKS[task]
    code = CODE.format(labels=labels, shape=shape, ending=ending)
    job, mine = write_own_job(folder / "job", code, ({"model.task": name} if name else {}) | (settings or {}))
    run = federate(folder / "run", {"federation.sites": 1, "federation.rounds": 1, "train.lr": 0.1}, job)
    shares = TrainedModel(run, False, {}).outputs(mine.load(None, False).tensors[0])
    return weights(run), shares, {name: one for name, one in result(run)["final"].items() if name != "sites"}


@pytest.fixture(scope="module")
def on_logits(tmp_path_factory):
    return cache(lambda task: trained(tmp_path_factory.mktemp("plain"), task, "z"))


@pytest.mark.parametrize(
    ("task", "ending", "settings"),
    [
        ("one score", "z.sigmoid()", {}),
        ("one score", "F.logsigmoid(z)", {}),
        ("one score", "z", {"model.loss": "MINE:on_logits"}),
        ("one score", "z, x", {"model.loss": "MINE:on_the_first"}),
        ("one score", "nn.Sigmoid()(z).flatten()", {"model.loss": "MINE:on_probabilities"}),
        ("one score", BY_HAND, {"model.returns": "probabilities"}),
        ("classes", "z.softmax(1)", {}),
        ("classes", "z.log_softmax(1)", {}),
        ("classes", "z.log_softmax(1).exp()", {"model.loss": "MINE:on_softmax"}),
        ("labels", "torch.sigmoid(z)", {}),
        ("labels", "z.sigmoid().clamp(1e-6, 1 - 1e-6)", {"model.loss": "MINE:on_probabilities"}),
        ("mask", "z.sigmoid()", {}),
        ("masks", "F.softmax(z, 1)", {}),
    ],
)
def test_any_ending_trains_scores_and_predicts_as_its_logits_do(tmp_path, on_logits, task, ending, settings):
    found, expected = trained(tmp_path / "given", task, ending, settings), on_logits(task)
    torch.testing.assert_close(found[:2], expected[:2], rtol=0, atol=1e-5)
    assert found[2] == pytest.approx(expected[2], abs=1e-5) and len(found[2]) > 3


@pytest.mark.parametrize(
    ("ending", "settings", "said"),
    [
        ("z.sigmoid() @ torch.ones(1, 1) * 0.9", {}, "Say what they are"),
        (BY_HAND, {}, 'model.returns = "probabilities" or "logits"'),
        ("z", {"model.returns": "probabilities"}, "run from"),
    ],
)
def test_outputs_that_are_unclear_or_not_as_declared_are_asked_about(tmp_path, ending, settings, said):
    with pytest.raises(sitefold.InputError, match=said):
        trained(tmp_path, "one score", ending, settings)


@pytest.fixture
def small():
    """A model whose logits all lie from 0 to 1, with a sigmoid inside; its inputs; and labels."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(4, 8), nn.Sigmoid(), nn.Linear(8, 1)), torch.randn(50, 4)
    model[2].bias.data += 0.5 - model(x).mean().item()
    assert 0 < model(x).min() < 0.5 < model(x).max() < 1
    return model, x, (x[:, 0] > 0).long()


def by_script(outputs, labels, settings=None, **options):
    def scoring():
        metrics = sitefold.Metrics(**options)
        for rows in torch.arange(len(labels)).split(16):
            metrics.update(outputs(rows), labels[rows])
        return {"samples": len(labels), "metrics": metrics}

    with torch.no_grad():
        return ScriptScoring(settings or Settings(), Ranks()).evaluate(scoring, True).score.figures()


@pytest.mark.parametrize(
    ("ending", "options"),
    [
        (lambda z: z, {}),
        (lambda z: z * 0.9 + 0.1 * z, {"returns": "logits"}),  # after a hidden sigmoid, it is asked about
        (lambda z: z.sigmoid().flatten().numpy(), {}),
        (lambda z: torch.cat([z * 0, z], 1).softmax(1), {}),
        (lambda z: torch.cat([z * 0, z], 1).softmax(1)[:, 1], {}),
        (lambda z: torch.cat([z * 0, z], 1).log_softmax(1)[:, 1], {}),
        (lambda z: torch.log(z.sigmoid()), {}),
        (lambda z: 1 / (1 + (-z).exp()), {"returns": "probabilities"}),
    ],
)
@pytest.mark.parametrize("shift", [0, 0.5])
def test_a_scripts_metrics_take_any_of_them(small, ending, options, shift):
    model, x, y = small
    model[2].bias.data -= shift
    figures, logits = by_script(lambda rows: ending(model(x[rows])), y, **options), model(x).detach().flatten()
    expected = {
        "accuracy": ((logits > 0) == y).float().mean().item(),
        "auc": roc_auc_score(y, logits),
        "f1": f1_score(y, logits > 0),
        "loss": functional.binary_cross_entropy_with_logits(logits, y.float()).item(),
    }
    assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_a_scripts_metrics_ask_about_probabilities_made_elsewhere(small):
    model, x, y = small
    with pytest.raises(sitefold.InputError, match='returns = "probabilities" or "logits"'):
        by_script(lambda rows: (1 + model(x[rows]).numpy()) / 2, y)


def test_a_scripts_metrics_follow_the_jobs_positive_class(small):
    model, x, y = small
    found = by_script(lambda rows: model(x[rows]), y, Settings(data=Data(classes=["ill", "well"], positive="ill")))
    assert (found["sensitivity"], found["specificity"]) == (0, 1)
    assert "sensitivity" not in by_script(lambda rows: model(x[rows]), y, Settings(data=Data(classes=["ill", "well"])))


def test_a_sessions_test_data_is_scored_on_a_sigmoids_probabilities(small):
    model, x, y = small
    model[2].bias.data -= 0.5
    session = sitefold.Session(model.append(nn.Sigmoid()), test_data=torch.utils.data.TensorDataset(x, y))
    figures, risks = session.send(samples=1), model(x).detach().flatten()
    assert figures["accuracy"] == pytest.approx(((risks > 0.5) == y).float().mean().item())
    assert figures["loss"] == pytest.approx(functional.binary_cross_entropy(risks, y.float()).item(), abs=1e-5)


def test_one_sure_sample_is_predicted_as_sure():
    task, sure = choose_objective(Model(), torch.zeros(1).long()), (torch.tensor([[-200.0]]),)
    learn_returns(task, torch.sigmoid(*sure), lambda: torch.sigmoid(*sure))
    assert task.prediction(torch.sigmoid(*sure), 2).tolist() == [pytest.approx([1, 0])]


def test_a_stored_run_goes_on_taking_its_softmax_for_logits(tmp_path):
    def as_format_two(site, task):
        return in_run(task, rules=rules_since(2))

    labels, shape, _ = TASKS["classes"]
    job, _ = write_own_job(tmp_path / "job", CODE.format(labels=labels, shape=shape, ending="z.softmax(1)"))
    old = federate(tmp_path / "old", job=job, forge=as_format_two)
    assert_same_bits(old, federate(tmp_path / "declared", {"model.returns": "logits"}, job))


ON_RANKS = """
import sys, torch, sitefold
torch.distributed.init_process_group("gloo")
rank, x = torch.distributed.get_rank(), torch.linspace(-1, 1, 20)[:, None]
model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False), torch.nn.Sigmoid())
torch.nn.init.ones_(model[0].weight)

def score(model):
    metrics = sitefold.Metrics()
    metrics.update(model(x[rank::2]), x[rank::2] > 0)
    return {"samples": 20, "metrics": metrics, "own": rank * len(sys.argv[1:])}

session = sitefold.Session(model, evaluate=score)
for _ in session.rounds():
    session.send(samples=20)
"""


@pytest.mark.lengthy
def test_ranks_share_their_probabilities_and_must_agree_on_their_own_figures(tmp_path):
    job = script_job(tmp_path / "job", ON_RANKS, {"train.ranks": 2})
    assert "accuracy 100.00%" in command("check", job, cwd=tmp_path)
    said = command("check", job, cwd=tmp_path, settings={"train.args": ["differ"]}, status=2)
    assert "a different 'own' on different ranks" in said
