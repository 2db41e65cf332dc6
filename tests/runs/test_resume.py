"""Resuming, in memory. Other tests do it to real processes."""

import json
import resource
import sys

import pytest

import sitefold
from commands import assert_same_bits, events, metrics, result
from in_memory import STATEFUL, federate, stop_in
from job_folders import NORMED_MODEL, write_job
from sitefold.config.job import open_job
from sitefold.runs.folder import RunFolder
from sitefold.runs.request import RunRequest, admit
from sitefold.runs.status import record_end


def scores(run):
    return [(record["round"], record["global"]) for record in metrics(run)]


@pytest.mark.parametrize("settings", STATEFUL.values(), ids=STATEFUL)
def test_a_resumed_run_has_the_bits_and_metrics_of_an_unbroken_one(tmp_path, settings):
    settings = settings | {"federation.rounds": 4, "federation.min_sites": 1}

    def absent(site, task):
        return (site, task.round) == ("site-1", 2)

    unbroken, broken = federate(tmp_path / "unbroken", settings, absent=absent), tmp_path / "broken"
    for number in (1, 3):
        with pytest.raises(KeyboardInterrupt):
            federate(broken, settings, resume=number > 1, tamper=stop_in(number), absent=absent)
        assert result(broken)["status"] == "interrupted"
    federate(broken, settings, resume=True, absent=absent)
    assert_same_bits(broken, unbroken)
    assert scores(broken) == scores(unbroken)
    assert result(broken)["best"] == result(unbroken)["best"]


def test_a_finished_run_takes_more_rounds(tmp_path):
    settings = STATEFUL["topk"]
    federate(tmp_path / "run", settings | {"federation.rounds": 2})
    federate(tmp_path / "run", settings, resume=True)
    assert_same_bits(tmp_path / "run", federate(tmp_path / "unbroken", settings))
    assert scores(tmp_path / "run") == scores(tmp_path / "unbroken")


@pytest.mark.parametrize("damage", ["truncated", "flipped bit"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, damage):
    settings, run = STATEFUL["int8"] | {"federation.rounds": 5}, tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        federate(run, settings, tamper=stop_in(4))
    newest = run / "checkpoints/round-000003.safetensors"
    content = newest.read_bytes()
    newest.write_bytes(content[:-100] if damage == "truncated" else content[:-1] + bytes([content[-1] ^ 1]))
    federate(run, settings, resume=True)
    assert any(newest.name in note["text"] and "damaged" in note["text"] for note in events(run, "note"))
    assert_same_bits(run, federate(tmp_path / "unbroken", settings))
    assert scores(run) == scores(tmp_path / "unbroken")


def test_a_disk_with_no_room_for_a_checkpoint_keeps_the_last_one(tmp_path, finished):
    run, limits = tmp_path / "full", resource.getrlimit(resource.RLIMIT_FSIZE)

    def take_the_room(site, task, reply):
        if (site, task.round) == ("site-2", 3):
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))

    try:
        with pytest.raises(sitefold.RunError, match=r"Cannot write .*safetensors.*is kept"):
            federate(run, tamper=take_the_room)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (result(run)["status"], result(run)["rounds_completed"]) == ("failed", 2)
    assert_same_bits(federate(run, resume=True), finished)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"train.lr": 0.5}, "train.lr"),
        ({"federation.strategy": "fedopt"}, "federation.strategy"),
        ({"sites.site-2.data.limit": 100}, "sites.site-2.data.limit"),
        ({"federation.rounds": 2}, "federation.rounds is 2, but 3"),
        ({"federation.sites": 3}, "new site site-3"),
    ],
)
def test_a_change_that_would_corrupt_the_run_is_refused_by_name(finished, change, named):
    before = (finished / "result.json").read_bytes()
    with pytest.raises(sitefold.InputError, match=named):
        federate(finished, change, resume=True)
    assert (finished / "result.json").read_bytes() == before


def test_a_newer_format_is_refused(finished):
    (finished / "result.json").write_text(json.dumps(result(finished) | {"format": 2}))
    with pytest.raises(sitefold.InputError, match=r"format 2.*Upgrade"):
        federate(finished, resume=True)


def test_a_resume_with_code_that_does_not_fit_keeps_the_runs_own(tmp_path):
    job = write_job(tmp_path / "job", {"model.name": "resized:build"}, code={"resized.py": NORMED_MODEL})
    run = federate(tmp_path / "run", job=job)
    (job / "app/custom/resized.py").write_text(NORMED_MODEL.replace("288, num_classes", "288, num_classes + 1"))
    del sys.modules["resized"]
    with pytest.raises(sitefold.InputError, match="model differs"):
        federate(run, {"federation.rounds": 4}, job, resume=True)
    assert (run / "job/app/custom/resized.py").read_text() == NORMED_MODEL
    assert "resized.py" in events(run, "note")[-1]["text"]


def test_the_same_request_cannot_start_its_run_over(finished):
    request = RunRequest(id=result(finished)["id"])
    with pytest.raises(sitefold.InputError, match="holds an earlier run"):
        admit(RunFolder(finished), open_job("digits_ddp"), request)


def test_a_run_that_only_the_server_has_keeps_its_sites_and_its_folder(tmp_path):
    folder, job = RunFolder(tmp_path), open_job("digits_ddp")
    admit(folder, job, RunRequest(sites=["north", "south"]))
    folder.amend_result(on_server=True, status="failed")
    assert folder.sites_to_resume() == ["north", "south"]
    with pytest.raises(sitefold.InputError, match="holds an earlier run"):
        admit(folder, job, RunRequest())


def test_a_users_own_job_folder_is_never_replaced(tmp_path):
    folder = RunFolder(tmp_path)
    admit(folder, open_job("digits_ddp"), RunRequest())
    record_end(folder, "failed", "a typo")
    write_job(folder.job)
    for resume in (False, True):
        with pytest.raises(sitefold.InputError, match="not this run's own copy"):
            federate(tmp_path, resume=resume)


def test_the_latest_run_is_this_jobs_own(tmp_path):
    for name in ("net-20260101-120000", "net-v2-20260102-120000"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "result.json").touch()
    assert RunFolder.latest(tmp_path, "net").path.name == "net-20260101-120000"
