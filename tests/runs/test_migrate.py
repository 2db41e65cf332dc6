"""Runs of release 626efdd keep the rules that they began with, and are asked no new question."""

import csv
import shutil

import pytest
import torch

from commands import result, weights
from in_memory import federate
from release_2 import AS_WRITTEN, JOBS, PREDICTED, STORED, write_project
from sitefold import InputError
from sitefold.cli.arguments import build_parser
from sitefold.cli.models import predict
from sitefold.inference.saved_model import TrainedModel
from sitefold.metrics.score import overall
from sitefold.report.page import write_report


@pytest.fixture
def project(tmp_path, monkeypatch):
    write_project(tmp_path, STORED / "app")
    for name in ("runs", "base"):
        shutil.copytree(STORED / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", JOBS)
def test_a_half_done_run_resumes_to_the_releases_own_result(project, name):
    run, unbroken = project / "runs" / name, project / f"runs/{name}-finished"
    assert result(run)["rounds_completed"] == 2
    federate(run, AS_WRITTEN, name, resume=True)
    torch.testing.assert_close(weights(run), weights(unbroken), rtol=0, atol=1e-6)
    assert result(run)["final"]["samples"] == result(unbroken)["final"]["samples"]
    assert result(run)["best"]["round"] == result(unbroken)["best"]["round"]


@pytest.mark.parametrize("name", [name for name in JOBS if name != "texts"])  # whose base has moved
def test_a_finished_run_reports_and_scores_as_it_did(project, name):
    run = project / f"runs/{name}-finished"
    write_report(run)
    assert "site-2" in (run / "report.html").read_text()
    again, stored = overall(TrainedModel(run, False, {}).scores()), result(run)["final"]
    assert (again["samples"], again["loss"]) == (stored["samples"], pytest.approx(stored["loss"], abs=1e-5))


@pytest.mark.parametrize("name", PREDICTED)
def test_a_finished_run_predicts_as_it_did(project, name):
    predict(build_parser().parse_args(["predict", f"runs/{name}-finished", PREDICTED[name], "--out", "now.csv"]))
    now, then = (
        list(csv.DictReader(file.read_text("utf-8-sig").splitlines()))
        for file in (project / "now.csv", STORED / f"predicted-{name}.csv")
    )
    column = "p_died" if name == "classes" else "prediction"
    assert [float(row[column]) for row in now[:12]] == pytest.approx([float(row[column]) for row in then], abs=1e-4)


def test_a_table_that_has_changed_is_not_scored_without_a_record_of_the_trained_rows(project):
    file = project / "visits.csv"
    file.write_text("".join(f"{line},note\n" for line in file.read_text().splitlines()))
    run = project / "runs/classes-finished"
    stored = (run / "result.json").read_text().replace("/somewhere/project", str(project))
    (run / "result.json").write_text(stored)
    with pytest.raises(InputError, match="has changed since the run"):
        TrainedModel(run, False, {}).scores()
