"""Metrics in a run: what a site sends for them, and which model they make best."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from commands import events, result, weights
from in_memory import federate
from job_folders import write_own_job
from sitefold.cli.arguments import build_parser
from sitefold.cli.models import evaluate
from sitefold.config.declarations import task_of
from sitefold.config.job import open_job
from sitefold.errors import InputError
from sitefold.metrics.score import MEAN_OF, Criterion
from sitefold.runs.folder import read_lines
from sitefold.runs.journal import describe
from sitefold.runs.status import Result

BINARY = """
def load(path, train):
    x = noise(train, 90, 8)
    return TensorDataset(x, (x[:, 0] + noise(train + 2, 90) > 0.4).long())

def metrics(outputs, labels):
    return {"margin": outputs[:, 1] - outputs[:, 0]}

def own_auc(outputs, labels):
    return {"auc": torch.full((len(labels),), 7.0)}
"""
SURVIVAL = """
def load(path, train):
    x = noise(train, 60, 8)
    return TensorDataset(x, torch.stack([(x[:, 1] - x[:, 0]).exp(), (x[:, 2] > 0).float()], 1))

def build(n):
    return nn.Linear(8, 1)
"""
CLOSED = {"class_counts": False}
LOCAL = {"federation.score_local": True}


def run_binary(folder, settings=None, code=BINARY, **options):
    """The run, the job's code, and each score that was sent."""
    sent = []

    def listen(site, task, reply):
        sent.extend((site, task, key, score) for key, score in reply.scores.items() if key != "validation")

    job, mine = write_own_job(folder / "job", code, settings)
    return federate(folder / "run", {"train.lr": 0.3} | LOCAL, job, tamper=listen, **options), mine, sent


@pytest.mark.parametrize("more", [{}, {"federation.sites_per_round": 1}, {"federation.overlap": True}], ids=str)
def test_scoring_less_often_leaves_out_scores_and_changes_nothing_else(tmp_path, more):
    settings = {"federation.rounds": 7} | more
    often = federate(tmp_path / "often", settings)
    seldom = federate(tmp_path / "seldom", settings | {"federation.score_every": 3})
    assert result(seldom)["final"] == result(often)["final"]
    assert all(tensor.equal(weights(seldom)[key]) for key, tensor in weights(often).items())
    every, some = ([line["global"] for line in read_lines(run / "metrics.jsonl")[0]] for run in (often, seldom))
    assert some == [score if number in (3, 6, 7) else None for number, score in enumerate(every, 1)]
    assert [event["round"] for event in events(seldom, "score")] == [0, 3, 6, 7]


def test_patience_waits_for_a_round_that_is_scored(tmp_path):
    unchanging = {"train.lr": 1e-30, "federation.rounds": 20, "federation.patience": 2, "federation.score_every": 4}
    found = result(federate(tmp_path / "run", unchanging))
    assert (found["best"]["round"], found["rounds_completed"], found["stopped_by"]) == (4, 9, "patience")


def test_patience_counts_no_round_that_an_earlier_score_every_left_out(tmp_path):
    unchanging = {"train.lr": 1e-30, "federation.patience": 1}
    federate(tmp_path, unchanging | {"federation.rounds": 7, "federation.score_every": 4})
    federate(tmp_path, unchanging | {"federation.rounds": 20, "federation.score_every": 5}, resume=True)
    assert (result(tmp_path)["rounds_completed"], result(tmp_path)["stopped_by"]) == (11, "patience")


def test_a_final_model_that_was_best_keeps_its_place_when_the_run_goes_on(tmp_path):
    def middling(site, task, reply):
        if (loss := {4: 3.0, 5: 1.0, 7: 2.0}.get(task.round + (task.kind == "evaluate"))) and "scores" in reply.fields:
            score = reply.fields["scores"]["validation"]
            score["sums"]["loss"] = loss * score["samples"]

    settings = {"federation.score_every": 3, "model.best_by": "loss"}
    federate(tmp_path, settings | {"federation.rounds": 4}, tamper=middling)
    assert result(tmp_path)["best"]["round"] == 4
    federate(tmp_path, settings | {"federation.rounds": 6}, tamper=middling, resume=True)
    assert result(tmp_path)["best"]["round"] == 4


def test_a_job_that_trains_alone_scores_as_seldom():
    assert open_job("digits_ddp", {"federation.score_every": 3}).alone().settings.federation.score_every == 3


def test_a_site_scores_its_own_model_only_if_asked_and_that_changes_no_weight(tmp_path):
    plain, asked = federate(tmp_path / "plain"), federate(tmp_path / "asked", LOCAL)
    assert result(plain)["final"] == result(asked)["final"]
    assert all(tensor.equal(weights(asked)[key]) for key, tensor in weights(plain).items())
    for run, ending in ((plain, "s; training loss "), (asked, "s; its own model: accuracy ")):
        rows = [row for line in read_lines(run / "metrics.jsonl")[0] for row in line["sites"].values()]
        assert {bool(row["local"]) for row in rows} == {run == asked}
        lines = [describe(event) for event in events(run, "update")]
        assert len(lines) == len(rows) and all(ending in line for line in lines)


def test_the_final_auc_is_the_saved_models_on_all_test_data(tmp_path, capsys):
    run, mine, sent = run_binary(tmp_path)
    model, (x, y) = mine.build(2), mine.load(None, False).tensors
    model.load_state_dict(weights(run))
    expected, final = roc_auc_score(y, model(x).softmax(1)[:, 1].detach()), result(run)["final"]
    assert final["auc"] == pytest.approx(expected, abs=0.002) and MEAN_OF not in final
    assert Result.load(run).final.metrics["auc"] == final["auc"]
    assert {(task.kind, key) for _, task, key, score in sent if "auc" in score["states"]} == {("evaluate", "received")}
    assert "auc" in read_lines(run / "metrics.jsonl")[0][0]["global"][MEAN_OF]
    arguments = build_parser().parse_args(["evaluate", str(run)])
    evaluate(arguments)
    last = capsys.readouterr().out.splitlines()[-1]
    assert f"auc {final['auc']:.4f}, " in last and f"sensitivity {final['sensitivity']:.2%}" in last


def test_histograms_travel_each_round_only_for_the_model_that_best_by_judges(tmp_path):
    run, _, sent = run_binary(tmp_path, {"model.best_by": "auc", "federation.compare_alone": True})
    carrying = [(task.kind, key) for site, task, key, score in sent if site == "site-1" and "auc" in score["states"]]
    assert result(run)["best"]["round"] < 3  # so the final and the best model are both scored at the end
    assert carrying == [("train", "received")] * 3 + [("evaluate", "received")] * 2


def test_a_site_that_keeps_its_class_counts_sends_nothing_that_solves_for_them(tmp_path):
    run, _, sent = run_binary(tmp_path, {"model.best_by": "auc"}, share={"site-2": CLOSED})
    for score in (score for site, *_, score in sent if site == "site-2"):
        assert score["states"].keys() - {"brier"} == {"accuracy"}  # both are means of errors, as the loss is
        assert score["site_figures"].keys() <= {
            "auc",
            "average_precision",
            "calibration_slope",
            "calibration_intercept",
        }
    final, scores = result(run)["final"], [site["score"] for site in result(run)["sites"].values()]
    assert final["auc"] == pytest.approx(np.average([s["auc"] for s in scores], weights=[s["samples"] for s in scores]))
    assert final[MEAN_OF]["auc"] == ["site-1", "site-2"] and final[MEAN_OF]["f1"] == ["site-1"]


def test_nor_does_it_send_its_number_of_events(tmp_path):
    run, _, sent = run_binary(tmp_path, {"model.task": "survival"}, SURVIVAL, share={"site-2": CLOSED})
    for score in (score for site, *_, score in sent if site == "site-2"):
        assert not score["states"] and score["weights"] == {"loss": score["samples"]}
    assert result(run)["final"]["c_index"] > 0.7 and "c_index" in result(run)["final"][MEAN_OF]


@pytest.mark.parametrize("best_by", ["auc", "specificity", "loss", "max:margin", "min:margin"])
def test_best_by_chooses_the_best_model_and_ends_patience(tmp_path, best_by):
    job, _ = write_own_job(tmp_path / "job", BINARY, {"model.best_by": best_by, "model.metrics": "MINE:metrics"})
    run = federate(tmp_path / "run", {"train.lr": 0.3, "federation.rounds": 12, "federation.patience": 2}, job)
    (name, direction), stored = Criterion.of(best_by), result(run)
    lines = read_lines(run / "metrics.jsonl")[0]
    best = max(lines, key=lambda line: (direction * line["validation"][name], -line["validation"]["loss"]))
    assert (stored["best"]["round"], stored["best"][name]) == (best["round"], best["global"][name])
    assert stored["stopped_by"] == "patience" and len(lines) <= best["round"] + 3


def test_each_task_has_its_usual_criterion():
    usual = [
        Criterion.of(task and task_of(task).usual_metric)
        for task in (None, "classify", "regress", "multilabel", "survival")
    ]
    assert usual == [("accuracy", 1), ("accuracy", 1), ("loss", -1), ("auc", 1), ("c_index", 1)]


@pytest.mark.parametrize(
    ("settings", "listed"),
    [
        ({"model.best_by": "auroc"}, "accuracy, auc, "),
        ({"model.best_by": "mae"}, "average_precision, brier, loss.$"),
        ({"model.best_by": "min:auc"}, "accuracy, auc, "),
        ({"model.best_by": "auc", "model.task": "regress"}, "of: mae, rmse, r2, loss"),
        ({"model.best_by": "margin", "model.metrics": "MINE:metrics"}, "max:YOUR_OWN"),
        ({"model.best_by": "max:magrin", "model.metrics": "MINE:metrics"}, "max:margin or min:margin"),
    ],
)
def test_a_best_by_that_nothing_reports_is_refused_before_training(tmp_path, settings, listed):
    with pytest.raises(InputError, match=f"is not a metric of this job.*{listed}"):
        run_binary(tmp_path, settings)
    assert not list(tmp_path.glob("run/checkpoints/round-*1.*"))


def test_a_best_by_that_every_site_withholds_is_warned_of(tmp_path):
    run, _, _ = run_binary(tmp_path, {"model.best_by": "f1"}, share={"site-1": CLOSED, "site-2": CLOSED})
    assert "No site reported f1" in result(run)["warnings"][0]


def test_a_jobs_own_metric_keeps_a_built_in_name(tmp_path):
    stored = result(run_binary(tmp_path, {"model.metrics": "MINE:own_auc"})[0])
    assert stored["final"]["auc"] == stored["sites"]["site-1"]["score"]["auc"] == 7
