"""A reported score is of samples that were neither trained on nor used to choose the model."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from commands import metrics, result, weights
from in_memory import federate
from job_folders import write_job
from sitefold import InputError
from sitefold.data.splits import SplitRecord, set_validation_aside
from sitefold.inference.saved_model import TrainedModel
from sitefold.metrics.score import overall

COLUMNS = 40
BY_HEART = {"train.steps": 60, "train.optimizer": "adam", "train.lr": 0.01, "federation.rounds": 2}


def noise(rows=250, seed=0):
    """Coin flips, which a model can only learn by heart."""
    chance = np.random.default_rng(seed)
    cells = [[*(f"{x:.3f}" for x in chance.normal(size=COLUMNS)), str(chance.integers(2))] for _ in range(rows)]
    return [[*(f"x{k}" for k in range(COLUMNS)), "y"], *cells]


def save(file, table):
    file.write_text("".join(",".join(row) + "\n" for row in table))
    return str(file)


def train(folder, table, more=None, **options):
    data = {"data.name": "table", "data.path": save(folder / "t.csv", table), "data.target": "y"}
    job = folder / "job" if (folder / "job").exists() else write_job(folder / "job")
    settings = data | {"model.name": "mlp", "federation.sites": 1} | BY_HEART | (more or {})
    return federate(folder / "run", settings, job, **options)


def scored(run, **overrides):
    return overall(TrainedModel(run, False, overrides).scores())


def with_note(table):
    return [[*row, "checked" if number else "note"] for number, row in enumerate(table)]


def with_cells_corrected(table):
    return [["0.5", *row[1:]] if number % 2 else row for number, row in enumerate(table)]


def test_evaluate_scores_the_runs_own_test_rows_after_a_column_is_added(tmp_path):
    run = train(tmp_path, table := noise())
    save(tmp_path / "t.csv", with_note(table))
    final = result(run)["final"]
    for overrides in ({}, {"seed": 5}, {"data.holdout": 0.7}):
        again = scored(run, **overrides)
        assert again["loss"] > 0.69
        assert (again["samples"], again["loss"]) == (final["samples"], pytest.approx(final["loss"], rel=1e-5))
    assert scored(run, **{"data.validation": 0.5})["loss"] > 0.69  # which leaves part of the file unread


def test_evaluate_leaves_out_rows_that_may_be_trained_ones_edited(tmp_path):
    run = train(tmp_path, table := noise())
    save(tmp_path / "t.csv", with_cells_corrected(table))
    model = TrainedModel(run, False, {})
    again = overall(model.scores())
    assert 10 < again["samples"] < 0.75 * result(run)["final"]["samples"] and again["accuracy"] < 0.75
    assert "The data has changed" in model.notes[0]


def test_a_copy_under_another_name_edited_or_not_is_not_new_data(tmp_path):
    run = train(tmp_path, table := noise())
    other = save(tmp_path / "export.csv", with_note(table + noise(100, seed=1)[1:]))
    assert scored(run, **{"data.path": other})["samples"] == 100 + result(run)["final"]["samples"]
    again = scored(run, **{"data.path": save(tmp_path / "export.csv", with_cells_corrected(table))})
    assert again["samples"] < result(run)["final"]["samples"] and again["accuracy"] < 0.75


def test_a_resumed_run_keeps_its_sides_after_the_table_has_changed(tmp_path):
    ignoring = {"data.ignore": ["note"]}
    first = result(train(tmp_path, table := noise(), ignoring))
    second = result(train(tmp_path, with_note(table), ignoring | {"federation.rounds": 3}, resume=True))
    assert second["final"]["samples"] == first["final"]["samples"] and second["final"]["accuracy"] < 0.7


def test_new_patients_whose_rows_are_alike_by_chance_are_all_scored():
    chance = np.random.default_rng(0)
    for patterns in (8, 200, 2000):
        trained, held, new = (np.sort(chance.integers(patterns, size=count)) for count in (800, 200, 1000))
        record = SplitRecord("", trained, held)
        assert not record.trained_among(new).any()
        assert record.trained_among(np.append(held, trained)).sum() == 800


digest_lists = st.lists(st.integers(0, 12), max_size=20).map(lambda values: np.array(values, np.int64))


@given(digest_lists, digest_lists, digest_lists, st.integers(0, 20))
def test_no_more_copies_of_a_sample_are_scored_than_were_left_untrained(trained, held, now, cut):
    rows = np.arange(len(now))
    train_rows, test_rows = SplitRecord("", np.sort(trained), np.sort(held)).sides(now, rows[:cut], rows[cut:], None)
    assert not set(train_rows) & set(test_rows)
    for digest in now[test_rows]:
        assert (now[test_rows] == digest).sum() <= (now == digest).sum() - (trained == digest).sum()
    if not set(trained) <= set(now):
        assert set(now[test_rows]) <= set(held)


@given(digest_lists, digest_lists)
def test_data_that_has_not_changed_keeps_its_rows_in_their_order(trained, held):
    rows, record = np.arange(len(trained) + len(held)), SplitRecord("").extended(trained, held)
    sides = record.sides(np.append(trained, held), rows[: len(trained)], rows[len(trained) :], None)
    assert [side.tolist() for side in sides] == [rows[: len(trained)].tolist(), rows[len(trained) :].tolist()]


def test_without_best_by_or_patience_the_best_model_is_the_last(tmp_path):
    run = train(tmp_path, noise(), {"federation.rounds": 5, "train.steps": 10})
    stored = result(run)
    assert (stored["best"], stored["best_by"]) == ({"round": 5, **stored["final"]}, None)
    torch.testing.assert_close(weights(run, "best"), weights(run), rtol=0, atol=0)


@pytest.mark.parametrize("choosing", [{"model.best_by": "accuracy"}, {"federation.patience": 3}])
def test_the_test_rows_have_no_say_in_the_best_model(tmp_path, choosing):
    header, *rows = noise(400)
    runs = []
    for name, test_labels in (("as they are", "01"), ("turned round", "10")):
        (tmp_path / name).mkdir()
        test = [[*row[:-1], test_labels[int(row[-1])], "test"] for row in rows[300:]]
        table = [[*header, "split"], *([*row, "train"] for row in rows[:300]), *test]
        runs.append(train(tmp_path / name, table, choosing | {"federation.rounds": 8, "train.steps": 3}))
    one, other = map(result, runs)
    assert (one["best"]["round"], one["rounds_completed"]) == (other["best"]["round"], other["rounds_completed"])
    assert one["best"]["accuracy"] + other["best"]["accuracy"] == pytest.approx(1)
    assert (one["sites"]["site-1"]["train_samples"], metrics(runs[0])[0]["validation"]["samples"]) == (255, 45)
    best = overall(TrainedModel(runs[0], True, {}).scores())
    assert (best["samples"], best["accuracy"]) == (100, one["best"]["accuracy"])


def test_a_patient_is_not_both_trained_and_validated_on():
    groups, rows = np.repeat(np.arange(50) * 7919, 4), np.arange(20, 200)
    kept, held = set_validation_aside(rows, np.zeros(200, np.int64), groups, 0)
    assert len(held) and sorted([*kept, *held]) == rows.tolist() and not set(groups[kept]) & set(groups[held])


def test_a_resume_cannot_begin_or_cease_to_validate(tmp_path):
    train(tmp_path, noise(), {"train.steps": 1})
    with pytest.raises(InputError, match="cannot add it"):
        train(tmp_path, noise(), {"train.steps": 1, "federation.patience": 2}, resume=True)


def test_private_records_are_not_scored_exactly_to_choose_a_model(tmp_path):
    with pytest.raises(InputError, match="need each round's score"):
        federate(tmp_path, {"privacy.epsilon": 3.0, "federation.patience": 2, "model.name": "linear"})
