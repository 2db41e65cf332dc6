"""A real deployment, made by `nvflare provision`: three sites with their own folders, engines and secrets.

A job goes to every site that is connected, so a site is started only when a test needs it. The tests pass in any order,
and are quickest in this one.
"""

import re
import shutil
import signal
import time
import zipfile
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import psutil
import pytest
import tomli_w
import torch
from nvflare.fuel.flare_api.flare_api import new_secure_session
from safetensors.torch import load_file

from commands import ROOT, Command, assert_same_bits, flags, in_process, metrics, result, sitefold, status, weights
from in_memory import QUICK, federate
from job_folders import write_images, write_job, write_saboteur_job
from relay import Relay
from sitefold.flare.deployment import Admin
from sitefold.flare.provisioning import SERVER, Kits, provision
from sitefold.processes import ProcessTree, reserve_port
from sitefold.runs.folder import RunFolder, read_lines
from sitefold.runs.status import open_submission, store_submission

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("deployment")]
SITES = ["north", "south", "west"]
LEAD = "lead@example.com"
SABOTAGE = {"SABOTAGE": '{"south": {"2": "crash"}}'}
SITE_TIMEOUT = {"federation.site_timeout": 8}  # four heartbeats


@dataclass
class Deployment:
    kits: Kits
    link_of_north: Relay
    link_of_lead: Relay
    folder: Path
    tree: ProcessTree
    forking: dict[str, str]
    pids: dict[str, int] = field(default_factory=dict)

    def connect(self, count):
        """Have at least this many sites connected, each with an empty site file. Returns all that are."""
        for site in SITES[len(self.pids) : count]:
            # Two sites fork their ranks, which spares each job their imports. West starts them as a real site does.
            env = SABOTAGE if site == "west" else SABOTAGE | self.forking
            self.pids[site] = self.kits.start(site, self.tree, self.folder / f"{site}.log", env).pid
        for site in self.pids:
            self.set_private_file(site, {})
        with Admin(self.kits.admin, 120) as admin:
            assert len(admin.wait_for_sites(lambda sites: len(sites) == len(self.pids), 120)) == len(self.pids)
        return list(self.pids)

    def set_private_file(self, site, table):
        (self.kits.root / site / "local/sitefold.toml").write_text(tomli_w.dumps(table))

    def all_that_the_server_holds(self):
        """Its kit, its job store with what sites streamed to it, and its log."""
        files = [self.folder / f"{SERVER}.log", *(self.kits.root / SERVER).rglob("*")]
        return b"".join(_unzipped(path) for path in files if path.is_file())


def _unzipped(path):
    if not zipfile.is_zipfile(path):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(archive.read(name) for name in archive.namelist())


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, forks):
    folder = tmp_path_factory.mktemp("deployment")
    with (
        ProcessTree() as tree,
        reserve_port() as port,
        closing(Relay(port.getsockname()[1])) as relay,
        closing(Relay(port.getsockname()[1])) as leads_relay,
    ):
        kits = provision(folder, SITES, port.getsockname()[1], {LEAD: "lead"})
        leads_relay.put_before(kits.root / LEAD)
        relay.put_before(kits.root / "north")
        kits.start(SERVER, tree, folder / f"{SERVER}.log", {})
        yield Deployment(kits, relay, leads_relay, folder, tree, forks.env)


def export_without_code(folder, settings, job="digits_ddp"):
    in_process("export", job, folder / "job", "--no-code", *flags(settings))


def assert_no_site_has_the_checkpoint(deployment, sites):
    apps = [app for site in sites for app in (deployment.kits.root / site).glob(f"*/app_{site}")]
    assert apps and not [file for app in apps for file in app.rglob("*.safetensors")]


def test_an_admin_reads_nothing_at_a_site_and_runs_no_code_that_it_has_not_approved(deployment, tmp_path):
    sites, north = deployment.connect(1), deployment.kits.root / "north"
    deployment.set_private_file("north", {"data": {"path": "/secret-ward"}})
    with closing(new_secure_session("admin@example.com", str(deployment.kits.admin))) as session:
        for command in ("cat north log.txt", "ls north", "sys_info client north", "report_env north"):
            assert "not authorized" in str(session.api.do_command(command)).lower()
    job = write_job(tmp_path / "job", code={"sitecustomize.py": ""})
    output = sitefold("run", job, "--on", deployment.kits.admin, "--out", "run", cwd=tmp_path, status=2)
    assert status(tmp_path / "run")["status"] == "failed" and list(result(tmp_path / "run")["sites"]) == sites
    assert re.search(r"hash is (\w{64})", output)[1] in sitefold("site", "approve", north, job, cwd=tmp_path)
    assert "owner of north" in output and not list(north.rglob("sitecustomize.py"))


@pytest.mark.lengthy
def test_an_approval_holds_for_nvflares_own_submission(deployment, tmp_path):
    code = {"extra.json": '{"b":[1,2.5],"a":{"c":"d"}}'}
    job = write_job(tmp_path / "job", QUICK | {"federation.rounds": 1}, code=code)
    (job / "app/custom/__pycache__").mkdir()
    (job / "app/custom/__pycache__/unread.pyc").touch()
    for site in deployment.connect(1):
        sitefold("site", "approve", deployment.kits.root / site, job, cwd=tmp_path)
    submit = ["-m", "nvflare.cli", "job", "submit", "-j", job, "--startup-kit", deployment.kits.admin]
    output = Command("python", *submit, cwd=tmp_path, env={"HOME": tmp_path}).finish()
    job_id = re.search(r"[0-9a-f-]{36}", output)[0]
    with Admin(deployment.kits.admin) as admin:
        while admin.job(job_id).status in ("SUBMITTED", "DISPATCHED"):
            time.sleep(0.2)
        with closing(new_secure_session("admin@example.com", str(deployment.kits.admin))) as session:
            assert "not authorized" in str(session.api.do_command(f"configure_job_log {job_id} client north DEBUG"))
        while not (state := admin.job(job_id)).finished:
            time.sleep(0.5)
    assert (state.status, state.refusals) == ("FINISHED:COMPLETED", [])
    assert [file.name for file in (deployment.kits.root / "north" / job_id).glob("*/custom/**/[eu]*")] == ["extra.json"]


@pytest.mark.lengthy
def test_stock_kits_refuse_and_name_the_command(tmp_path):
    with ProcessTree() as tree, reserve_port() as port:
        with mock.patch("sitefold.flare.kit.make_safe"):
            kits = provision(tmp_path, ["north"], port.getsockname()[1])
        for party in (SERVER, "north"):
            kits.start(party, tree, tmp_path / f"{party}.log", {})
        Admin(kits.admin, 120).close()
        sitefold("export", "digits_ddp", "bare", "--no-code", cwd=tmp_path)

        def refusal(command, job):
            output = sitefold(command, job, "--on", kits.admin, cwd=tmp_path, status=None)
            assert "sitefold site init" in output and "--resume" not in output
            return output

        assert "class_allow_list" in refusal("run", "bare")
        sitefold("site", "init", kits.root / SERVER, cwd=tmp_path)  # NVFlare reads its list anew for each job
        assert "class_allow_list" in refusal("run", "bare")
        refusal("stats", "digits_ddp")
        assert f"sitefold site init {kits.root / 'north'}" in (tmp_path / "north.log").read_text()
        sitefold("site", "init", kits.root / "north", cwd=tmp_path)
        refusal("run", "bare")  # until it has started again, its guard is not up


@pytest.mark.lengthy
def test_a_leads_run_outlasts_its_submitter_and_its_checkpoint_reaches_no_site(deployment, tmp_path):
    sites = deployment.connect(1)
    first = federate(tmp_path / "first") / "model.safetensors"
    settings = QUICK | {"federation.rounds": 100_000, "model.checkpoint": str(first)}
    export_without_code(tmp_path, settings)
    run, arguments = tmp_path / "run", ["run", "job", "--on", deployment.kits.root / LEAD, "--out", "run"]

    with Command("sitefold", *arguments, cwd=tmp_path) as command:
        deployment.link_of_lead.rate_up = min(first.stat().st_size, 2**20) / 7  # NVFlare's own limit is 5 s
        try:
            command.until(lambda: "Submitted as" in command.output)
        finally:
            deployment.link_of_lead.rate_up = None
        command.until(lambda: "global model" in command.output)
        command.process.send_signal(signal.SIGHUP)
        assert "sitefold attach" in command.finish(1)
    seen = status(run)
    assert (seen["status"], result(run)["status"]) == ("running", "running")
    assert sorted(seen["sites"]) == sites and all(site["last_seen"] for site in seen["sites"].values())
    assert_no_site_has_the_checkpoint(deployment, sites)
    assert "may still be running" in sitefold(*arguments, "--resume", cwd=tmp_path, status=2)

    # As if the submitter had died before it learned the job's id.
    submission = open_submission(RunFolder(run)).model_copy(update={"job_id": None})
    store_submission(RunFolder(run), submission.model_copy(update={"patience": 0}))
    with Command("sitefold", "attach", "run", cwd=tmp_path) as command:
        command.until(lambda: "global model after round" in command.output)
        deployment.link_of_lead.cut()
        try:
            assert "Cannot" in command.finish(1)
        finally:
            deployment.link_of_lead.mend()
    assert result(run)["status"] == "running"
    store_submission(RunFolder(run), submission)
    sitefold("stop", "run", cwd=tmp_path)
    assert result(run)["status"] == "interrupted"
    torch.testing.assert_close(load_file(run / "checkpoints/start.safetensors"), weights(first.parent))

    rounds = {"federation.rounds": result(run)["rounds_completed"] + 2}
    with Command("sitefold", *arguments, "--resume", "--detach", *flags(rounds), cwd=tmp_path) as command:
        assert command.process.wait(500) == 0, command.output
    assert "Completed" in sitefold("attach", "run", cwd=tmp_path)  # its submitter was killed with the block
    assert len(metrics(run)) == rounds["federation.rounds"] and (run / "model.safetensors").exists()
    starts = [line for line in read_lines(run / "audit.jsonl")[0] if line["kind"] == "start"]
    assert [(line["submitter"]["name"], line["submitter"]["role"]) for line in starts] == [(LEAD, "lead")] * 2


@pytest.mark.lengthy
def test_a_fork_has_the_bits_of_its_parent_from_the_servers_and_the_sites_own_folders(deployment, tmp_path):
    deployment.connect(2)
    settings = QUICK | {"federation.strategy": "scaffold", "federation.keep_checkpoints": 3}
    export_without_code(tmp_path, settings)
    arguments = ["run", "job", "--on", deployment.kits.admin, "--out"]
    sitefold(*arguments, "run", cwd=tmp_path)
    (tmp_path / "bare").mkdir()
    shutil.copy(tmp_path / "run/result.json", tmp_path / "bare")
    refusal = sitefold(*arguments, "bare", "--resume", "--from-round", 0, cwd=tmp_path, status=2)
    assert "The rounds that are: 1, 2, 3." in refusal
    assert "bare-from-1" in sitefold(*arguments, "bare", "--resume", "--from-round", 1, cwd=tmp_path)
    assert_same_bits(tmp_path / "bare-from-1", tmp_path / "run")
    assert result(tmp_path / "bare-from-1")["id"] != result(tmp_path / "run")["id"]


def test_the_run_outlasts_a_cut_link_and_a_killed_site_and_stops_on_sigterm(deployment, tmp_path):
    sites = deployment.connect(2)
    deployment.set_private_file("north", {"train": {"steps": 600}})
    settings = QUICK | SITE_TIMEOUT | {"federation.rounds": 100_000, "federation.min_sites": len(sites) - 1}
    first = federate(tmp_path / "first") / "model.safetensors"
    export_without_code(tmp_path, settings | {"model.checkpoint": str(first)})
    with Command("sitefold", "run", "job", "--on", deployment.kits.admin, "--out", "run", cwd=tmp_path) as command:
        command.until(lambda: "global model after round 1" in command.output)
        with_all_sites = re.findall(r" on [\d,]+ samples", command.output)[-1]
        assert_no_site_has_the_checkpoint(deployment, sites)
        deployment.link_of_north.cut()
        try:
            command.until(lambda: command.output.count("north is left out: nothing was heard") >= 3)
        finally:
            deployment.link_of_north.mend()
        mended = len(command.output)
        command.until(lambda: re.search(f"global model.*{with_all_sites}", command.output[mended:]))
        killed = len(command.output)
        for process in psutil.Process(deployment.pids["south"]).children():
            process.kill()
        command.until(lambda: "south is left out" in command.output[killed:])
        command.process.terminate()
        command.finish(1)
    stored = result(tmp_path / "run")
    assert stored["status"] == "interrupted"
    assert 1 <= stored["sites"]["north"]["rounds_joined"] <= stored["rounds_completed"] - 3


def test_errors_stay_at_the_site_and_a_failed_run_resumes(deployment, tmp_path):
    """West refuses the job's code, and south crashes in round 2."""
    deployment.connect(3)
    deployment.set_private_file("north", {"data": {"path": "/secret-ward/absent", "name": "folder"}})
    job = write_saboteur_job(tmp_path / "job", QUICK | SITE_TIMEOUT | {"federation.min_sites": 1})
    # The saboteur's source is shipped with the job, so its own words are no evidence of a leak.
    source = job / "app/custom/saboteur.py"
    source.write_text(source.read_text().replace("'/scans/patient-0042.png'", "'/scans/pat' + 'ient-0042.png'"))
    for site in ("north", "south"):
        in_process("site", "approve", deployment.kits.root / site, job, "--yes")
    arguments = ["run", job, "--on", deployment.kits.admin, "--out", "run"]
    output = sitefold(*arguments, cwd=tmp_path, status=1)
    assert "south: its trainer crashed" in output and "north: its settings or data are wrong" in output
    assert "west has not approved" in output
    assert (result(tmp_path / "run")["status"], result(tmp_path / "run")["rounds_completed"]) == ("failed", 1)
    for site, secret in (("north", "secret-ward"), ("south", "patient-0042")):
        assert (
            secret
            in (deployment.kits.root / site / "sitefold" / result(tmp_path / "run")["id"] / "site.log").read_text()
        )
        assert secret not in output and secret.encode() not in deployment.all_that_the_server_holds()

    deployment.set_private_file("north", {"train": {"ranks": 1}})
    sitefold(*arguments, "--resume", cwd=tmp_path)
    assert [sorted(record["missed"]) for record in metrics(tmp_path / "run")] == [
        ["north", "west"],
        ["south", "west"],
        ["west"],
    ]


@pytest.mark.lengthy
def test_three_sites_train_on_their_own_folders_with_no_shipped_code(deployment, tmp_path):
    classes = {
        "north": {"red": "red", "blue": "blue"},
        "south": {"Red": "red", "green": "green"},
        "west": {"blue": "blue", "green": "green"},
    }
    few = {"fewest_patients": 1}
    tables = {
        "north": {"train": {"ranks": 1}, "share": few | {"class_counts": True, "setup": True}},
        "south": {
            "train": {"ranks": 1, "engine": "deepspeed"},
            "deepspeed": {"zero_stage": 2},
            "share": few | {"setup": True},
        },
        "west": {"train": {"ranks": 2, "engine": "ddp"}, "share": few},
    }
    for site in deployment.connect(3):
        folder = write_images(tmp_path / f"secret-ward-{site}", classes[site])
        deployment.set_private_file(site, tables[site] | {"data": {"path": str(folder), "skip_unreadable": True}})
    (tmp_path / "secret-ward-west/blue/patient-torn.png").write_bytes(b"\x89PNG")
    settings = {"data.name": "folder", "data.image_size": 32, "train.steps": 8, "federation.rounds": 4}
    export_without_code(tmp_path, settings | {"data.split": "none"}, "cifar10_ddp")
    assert not (tmp_path / "job/app/custom").exists()

    output = sitefold("run", "job", "--on", deployment.kits.admin, "--out", "run", cwd=tmp_path)
    stored = result(tmp_path / "run")
    assert all(f"global model after round {number}" in output for number in range(1, 5))
    assert [name.lower() for name in stored["classes"]] == ["blue", "green", "red"]
    held_out = sum(20 - site["train_samples"] for site in stored["sites"].values())  # each image draws its own lot
    assert [stored["final"][key] for key in ("accuracy", "f1", "samples", "sites")] == [1, 1, held_out, SITES]
    assert stored["final"]["weighted_mean_of"]["f1"] == SITES  # not pooled, since two sites share no class counts
    blue, green, red = stored["sites"]["north"]["class_counts"]
    assert (blue + red, green) == (stored["sites"]["north"]["train_samples"], 0)
    shown = {name: (site["engine"], site["ranks"], site["class_counts"]) for name, site in stored["sites"].items()}
    assert shown == {"north": ("ddp", 1, [blue, 0, red]), "south": ("deepspeed", 1, None), "west": (None, None, None)}
    assert stored["confusion"]["sites"] == ["north"]
    assert stored["sites"]["west"]["skipped_files"] == 1
    assert all((tmp_path / "run" / name).exists() for name in ("report.html", "model.safetensors", "tensorboard/west"))

    log = deployment.kits.root / "west/sitefold" / stored["id"] / "site.log"
    assert "patient-torn" in log.read_text() and "rank 1 of 2" in log.read_text()
    held = deployment.all_that_the_server_holds()
    assert b"global model after round" in held
    assert b"secret-ward" not in held and b"patient-" not in held


@pytest.mark.lengthy
def test_a_site_with_an_incompatible_version_is_told_before_it_trains(tmp_path):
    older = shutil.copytree(
        ROOT / "custom/sitefold", tmp_path / "older/sitefold", ignore=shutil.ignore_patterns("bundled")
    )
    shutil.copytree(ROOT / "app", older / "bundled/app")  # by which a site knows a job that brings no code
    (older / "version.py").write_text('__version__ = "0.0.1"\nPROTOCOL = 0\n')
    with ProcessTree() as tree, reserve_port() as port:
        kits = provision(tmp_path, ["north"], port.getsockname()[1])
        kits.start(SERVER, tree, tmp_path / "server.log", {})
        kits.start("north", tree, tmp_path / "north.log", {"PYTHONPATH": str(older.parent)})
        Admin(kits.admin, 120).close()
        output = sitefold("run", "digits_ddp", "--on", kits.admin, cwd=tmp_path, status=1)
    assert "north: its Sitefold version is incompatible (0.0.1; the server has" in output
    assert "This site has Sitefold 0.0.1" in (tmp_path / "north.log").read_text()
    assert not (kits.root / "north/sitefold").exists()
