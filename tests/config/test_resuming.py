"""A run whose project has moved still knows its own data, and still refuses any other."""

import shutil

import pytest

from commands import assert_same_bits, result
from in_memory import federate
from job_folders import write_images, write_job
from sitefold.config.job import open_job
from sitefold.config.resuming import SAMPLE, check_resumable, fingerprint, is_own_data, with_moved_data
from sitefold.errors import InputError

MODEL = "from torch import nn\n\nbuild = lambda n: nn.Sequential(nn.Flatten(), nn.Linear(192, n))\n"
SETTINGS = {"model.name": "flat:build", "data.name": "folder", "data.image_size": 8, "data.path": "north/images"}
SETTINGS |= {"sites.site-2.data.path": "south/images"}


@pytest.fixture
def old(tmp_path, monkeypatch):
    project = tmp_path / "project"
    write_images(project / "north/images", {"cat": "red", "dog": "blue"})
    write_images(project / "south/images", {"cat": "green", "dog": "red"})
    write_job(project / "job", SETTINGS, code={"flat.py": MODEL})
    monkeypatch.chdir(project)
    return project


@pytest.fixture(params=["with a sample", "without a sample"])
def stored(request, old):
    whole = fingerprint(open_job("job"))
    assert "patient" not in str(whole)
    return {key: value for key, value in whole.items() if request.param == "with a sample" or SAMPLE not in key}


@pytest.fixture
def move(old, monkeypatch):
    def run(how=shutil.move):
        new = old.parent / "archive/renamed"
        how(old, new)
        monkeypatch.chdir(new)
        return new

    return run


def resume(stored, project, settings=None):
    check_resumable(stored, open_job("job", settings), project / "runs/one", 1)


def test_a_moved_run_resumes_to_the_same_bits(tmp_path, old, move):
    unbroken = federate(tmp_path / "unbroken", job="job")
    federate(old / "runs/one", {"federation.rounds": 2}, "job")
    new = move()
    assert_same_bits(federate(new / "runs/one", job="job", resume=True), unbroken)
    assert result(new / "runs/one")["fingerprint"]["data.path"] == str(new / "north/images")


@pytest.mark.parametrize("how", [shutil.move, shutil.copytree])
def test_only_the_runs_own_data_is_taken(stored, move, how):
    new = move(how)
    write_images(new / "images", {"cat": "blue", "dog": "green"})
    shutil.copytree(new / "north/images", new / "north/more")
    write_images(new / "north/more", {"eel": "green"})
    resume(stored, new)
    for other in ("south/images", "images", "north/more", "north", "nowhere"):
        with pytest.raises(InputError, match=r"  data\.path was"):
            resume(stored, new, {"data.path": other})
    with pytest.raises(InputError, match=r"site-2\.data\.path was"):
        resume(stored, new, {"sites.site-2.data.path": "north/images"})


def test_other_files_in_the_same_place_are_refused(old, move):
    stored = fingerprint(open_job("job"))
    new = move()
    shutil.rmtree(new / "north")
    write_images(new / "north/images", {"cat": "blue", "dog": "green"})
    with pytest.raises(InputError, match=r"data\.path was"):
        resume(stored, new)


def test_data_that_moved_alone_is_known_by_its_files(tmp_path, old):
    stored = fingerprint(open_job("job"))
    disk = (old / "north/images").rename(tmp_path / "large disk")
    shutil.copy(disk / "dog/patient-0.png", disk / "cat/a-new-one.png")
    resume(stored, old, {"data.path": str(disk)})
    assert is_own_data(str(disk), stored, old / "runs/one")


def test_a_stored_job_finds_its_data(stored, move):
    job = open_job("job")
    new = move()
    run = new / "runs/one"
    found = with_moved_data(job, stored, run)
    paths = [found.site_settings(site).data.path for site in ("site-1", "site-2")]
    assert paths == [str(new / "north/images"), str(new / "south/images")]
    assert with_moved_data(job, stored, run, given=["data.path"]).settings.data == job.settings.data
    assert all(is_own_data(path, stored, run) for path in paths)
    assert not is_own_data(str(write_images(new / "images", {"cat": "blue", "dog": "green"})), stored, run)


@pytest.mark.parametrize("prefix", ["", "{old}/"])
def test_a_deployments_path_is_only_text(old, move, prefix):
    def deployed(path):
        return open_job("job", {"data.path": path}, data_is_here=False)

    path = prefix.format(old=old) + "north/images"
    stored = fingerprint(deployed(path))
    assert not any(SAMPLE in key for key in stored)
    new = move()
    check_resumable(stored, deployed(path), new / "runs/one", 1)
    with pytest.raises(InputError, match=r"data\.path was"):
        check_resumable(stored, deployed(str(new / "north/images")), new / "runs/one", 1)
