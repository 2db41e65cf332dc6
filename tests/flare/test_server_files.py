"""`model.checkpoint` is for the server alone. That a deployed server finds it is in test_deployment."""

import pytest

from commands import sitefold
from job_folders import write_job
from sitefold.config.job import open_job
from sitefold.flare.provisioning import stage
from sitefold.runs.job_copy import own_code
from sitefold.runs.request import RunRequest

WEIGHTS = b"the first weights"


def holders(folder):
    return [str(file.relative_to(folder)) for file in folder.rglob("*.*") if file.read_bytes() == WEIGHTS]


@pytest.mark.parametrize("place", ["..", ".", "app/config", "app/custom"])
@pytest.mark.parametrize("portable", [False, True])
def test_the_app_never_holds_the_checkpoint(tmp_path, place, portable):
    file = write_job(tmp_path / "job", {}) / place / "first.pt"
    file.write_bytes(WEIGHTS)
    (tmp_path / "job/app/config/link.pt").symlink_to(file)
    job = open_job(tmp_path / "job", {"model.checkpoint": f"{place}/first.pt"})
    staged = stage(job, RunRequest(), tmp_path, portable)
    assert holders(staged) == ["server/first.pt"] * portable
    assert open_job(staged).settings.model.checkpoint == str(staged / "server/first.pt" if portable else file.resolve())
    assert not own_code(job)


def test_an_exported_job_and_its_copy_stand_alone(tmp_path):
    (tmp_path / "first.pt").write_bytes(WEIGHTS)
    sitefold("export", "digits_ddp", "exported", cwd=tmp_path, settings={"model.checkpoint": "first.pt"})
    sitefold("new", "copy", "--from", "exported", cwd=tmp_path)
    assert holders(tmp_path / "exported") == holders(tmp_path / "copy") == ["server/first.pt"]
    assert open_job(tmp_path / "copy").settings.model.checkpoint == str(tmp_path / "copy/server/first.pt")
