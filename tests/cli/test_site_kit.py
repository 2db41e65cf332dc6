"""`sitefold site`, and what a site lets a job run and read. Real parties are in test_deployment."""

import json
import shutil
from importlib import import_module
from unittest import mock

import pytest
from nvflare.fuel.sec.authz import AuthzContext, Person
from nvflare.security.security import FLAuthorizer

from job_folders import write_job
from sitefold.cli.arguments import build_parser
from sitefold.config.job import bundled_jobs, find_job, open_job, private_file_of, without_training
from sitefold.config.requirements import AllowedPaths
from sitefold.errors import InputError, OutOfBounds, Refused
from sitefold.flare.agent import AgentConfig
from sitefold.flare.approvals import Code, read_approvals
from sitefold.flare.provisioning import SERVER, provision, stage
from sitefold.runs.request import RunRequest

TABLE = {"model.name": "linear", "data.name": "table", "data.target": "outcome"}


@pytest.fixture(scope="module")
def stock_kits(tmp_path_factory):
    with mock.patch("sitefold.flare.kit.make_safe"):
        return provision(tmp_path_factory.mktemp("kits"), ["north"], 8002).root


@pytest.fixture
def kit(stock_kits, tmp_path):
    return shutil.copytree(stock_kits / "north", tmp_path / "north")


@pytest.fixture
def command(capsys):
    def run(*words):
        arguments = build_parser().parse_args(map(str, words))
        module, _, function = arguments.handler.partition(":")
        getattr(import_module(f"sitefold.cli.{module}"), function)(arguments)
        return capsys.readouterr().out

    return run


def test_what_would_leave_fits_the_job_and_new_names_the_table_that_it_copies(kit, tmp_path, command):
    assert "app/config/biopsies.csv goes to every site" in command("new", tmp_path / "job", "--from", "biopsy_table")
    assert "goes to every site" not in command("new", tmp_path / "plain")
    (own := kit / "local/sitefold.toml").write_text("[train]\nthreads = 1\n")
    check = ["check", tmp_path / "job", "--site-file", own]
    shown = command(*check)
    assert "For a regression" not in shown and "(s)" not in shown and shown.count("\ndefaults of [") == 2
    measure = (tmp_path / "job/app/config/biopsies.csv").read_text().split(",")[1]
    assert "For a regression" in command(*check, "--set", f"data.target={measure}")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def code_of(job):
    return Code.of(job / "app", json.loads((job / "meta.json").read_text()))


@pytest.mark.parametrize("party", ["north", SERVER])
def test_init_closes_the_kit_keeps_what_its_owner_wrote_and_can_be_repeated(stock_kits, tmp_path, command, party):
    kit = shutil.copytree(stock_kits / party, tmp_path / party)
    own = "# ours\n[require]\nmax_epsilon = 3.0  # agreed\n\n[train]\nranks = 2\n"
    (kit / "local/sitefold.toml").write_text(own)
    resources = json.loads((kit / "local/resources.json.default").read_text()) | {"class_allow_list": ["ward.Filter"]}
    (kit / "local/resources.json").write_text(json.dumps(resources))
    policy = {"project_admin": "any", "lead": {"submit_job": "o:hub", "cat": "any"}}
    (kit / "local/authorization.json").write_text(json.dumps({"format_version": "1.0", "permissions": policy}))

    assert str(kit / "data") in command("site", "init", kit)
    once = contents(kit)
    command("site", "init", kit)
    assert contents(kit) == once
    assert (kit / "local/sitefold.toml").read_text().replace('data_under = ["data"]\n', "") == own
    after = json.loads((kit / "local/resources.json").read_text())
    stock = json.dumps(resources["components"])
    assert ("/tmp/nvflare" in stock) == (party == SERVER) and "/tmp/nvflare" not in json.dumps(after)
    assert json.dumps(after["components"]) == stock.replace("/tmp/nvflare", str(kit / "store"))
    assert after["allow_log_streaming"] is False
    assert [name.rpartition(".")[2] for name in after["class_allow_list"]] == [
        *("Filter", "FederationController", "SiteExecutor")
    ]
    assert {folder.stat().st_mode & 0o777 for folder in (kit, kit / "sitefold")} == {0o700}

    authorizer = FLAuthorizer("north", json.loads((kit / "local/authorization.json").read_text()))

    def granted(role, org, *rights):
        return [right for right in rights if authorizer.authorize(AuthzContext(right, Person("a", org, role)))[0]]

    needed = ["submit_job", "byoc", "abort_job", "download_job", "show_stats", "list_jobs", "check_status", "shutdown"]
    reading = ["cat", "ls", "grep", "head", "tail", "pwd", "sys_info", "show_errors", "configure_job_log"]
    assert granted("project_admin", "hub", *needed, *reading) == needed
    assert (granted("lead", "hub", *needed, *reading), granted("lead", "other", *needed)) == (["submit_job"], [])

    command("site", "init", kit, "--data-under", tmp_path / "study")
    command("site", "init", kit)
    assert private_file_of(kit).require.data_under == [str(tmp_path / "study")]


def test_init_changes_nothing_in_a_kit_that_it_cannot_read(stock_kits, kit, command):
    (kit / "local/sitefold.toml").write_text("[require\n")
    before = contents(kit)
    for folder, cause in ((kit, "not valid TOML"), (stock_kits / "admin@example.com", "no site's"), (kit / "x", "no ")):
        with pytest.raises(InputError, match=cause):
            command("site", "init", folder)
    assert contents(kit) == before


def planned(kit, settings, own=""):
    (kit / "local/sitefold.toml").write_text(own)
    app = kit / "job-id/app"
    write_job(app.parent, TABLE | settings)
    place = {"site": "north", "site_index": 0, "site_count": 1, "sites": ["north"], "gpus_assigned_by": None}
    paths = {"app": app, "bases": [kit], "private_file": kit / "local/sitefold.toml", "folder": kit, "work_folder": kit}
    return AgentConfig(**place, **paths, simulated=False, in_own_poc=False, guarded=True).plan()[0].settings


@pytest.mark.parametrize(
    ("settings", "own"),
    [
        ({"data.path": "/srv/other.csv"}, ""),
        ({"data.path": "~/other.csv"}, ""),
        ({"data.path": "data/../../other.csv"}, ""),
        ({"data.path": "link"}, ""),
        ({"data.path": "data", "sites.north.data.path": "/srv/other.csv"}, ""),
        ({"data.path": "data"}, "[require]\ndata_under = []"),
        *(({"data.path": path}, "[require]\ndata_under = ['/']") for path in ("startup/client.key", "log.txt", "/")),
        ({"data.path": "sitefold/run/site.log"}, "[require]\ndata_under = ['sitefold']"),
        ({"data.name": "folder", "data.labels": "../other.csv"}, "[data]\npath = '/srv/scans'"),
        ({"data.name": "folder", "data.labels": "/srv/other.csv", "data.path": "data"}, ""),
        ({"data.name": "folder", "data.path": "data", "model.name": "hf:/srv/model"}, ""),
        ({"data.name": "folder", "data.path": "data", "model.name": "hf:a/b", "base.path": "/srv/model"}, ""),
        ({"data.path": "data", "deepspeed.config": "/srv/other.json"}, ""),
    ],
)
def test_a_job_names_no_file_outside_what_the_site_allows(kit, settings, own):
    (kit / "data").mkdir()
    (kit / "log.txt").touch()
    (kit / "sitefold/run").mkdir(parents=True)
    (kit / "data/link").symlink_to(kit.parent)
    with pytest.raises(OutOfBounds, match=r"require\.data_under"):
        planned(kit, settings, own)


@pytest.mark.parametrize("content", [{"flops_profiler": {"output_file": "ledger.json"}}, {"wandb": {"enabled": True}}])
def test_a_jobs_deepspeed_file_writes_nowhere(kit, tmp_path, content):
    (file := tmp_path / "ds.json").write_text(json.dumps(content))
    with pytest.raises(OutOfBounds, match="to write where it chooses"):
        planned(kit, {"data.path": "data", "deepspeed.config": str(file)})


@pytest.mark.parametrize(
    ("path", "own", "expected"),
    [
        ("ward.csv", "", "data/ward.csv"),
        ("/srv/study/a.csv", "[require]\ndata_under = ['/srv/study']", "/srv/study/a.csv"),
        ("/srv/other.csv", "[data]\npath = '/srv/own.csv'", "/srv/own.csv"),
        ("job.toml", "", "job-id/app/config/job.toml"),
    ],
)
def test_a_job_reads_under_the_allowed_folders_and_the_sites_own_file_anywhere(kit, path, own, expected):
    assert planned(kit, {"data.path": path}, own).data.path == str(kit / expected)


@pytest.mark.parametrize("key", ["model.name", "base.path", "sites.north.deepspeed.config"])
def test_a_server_hands_out_no_folder_of_the_jobs_choosing(kit, tmp_path, key):
    job = open_job("digits_ddp", {key: "hf:" * (key == "model.name") + str(tmp_path)}, data_is_here=False)
    with pytest.raises(OutOfBounds):
        AllowedPaths(kit, job.app, private_file_of(kit)).check_server(job)


def test_only_the_bundled_jobs_with_python_files_need_approval():
    jobs = [find_job(name) for name in bundled_jobs()]
    assert [job for job in jobs if code_of(job).parts()] == [job for job in jobs if list(job.glob("app/custom/*.py"))]


@pytest.mark.parametrize(
    ("settings", "file", "content"),
    [
        *(({key: "ward.tools:thing"}, None, "") for key in ("model.name", "model.loss", "sites.north.data.name")),
        *(({}, f"app/{name}", "{}") for name in ("custom/notes.txt", "config/first.pkl", "config/comm_config.json")),
        ({}, "app/config/config_fed_client.json", '{"components": [{"path": "ward.Tool"}]}'),
        ({}, "app/config/config_fed_client.conf", ""),
        ({}, "meta.json", '{"launcher_spec": {"north": {"slurm": {"additional_node_command": "sitefold node; ls"}}}}'),
        ({}, "meta.json", '{"resource_spec": {"north": {"docker": {"image": "other"}}}}'),
    ],
)
def test_any_other_code_needs_approval(kit, tmp_path, command, settings, file, content):
    job = write_job(tmp_path / "job", settings)
    if file:
        (job / file).write_text(content)
    with pytest.raises(Refused, match=code_of(job).hash):
        code_of(job).require_approval(kit, "north")
    assert code_of(job).hash in command("site", "approve", kit, job)
    code_of(job).require_approval(kit, "north")


@pytest.mark.parametrize(
    "key", ["federation.strategy", "model.loss", "model.metrics", "data.name", "model.best_by", "wandb.project"]
)
def test_code_in_any_key_is_hashed_and_needs_the_servers_approval_too(tmp_path, key):
    code = code_of(write_job(tmp_path / "job", {key: "ward.tools:Thing"}))
    assert code.names == {key: "ward.tools:Thing"} and code.may_run_at_server


def test_code_is_found_in_lists_and_a_colon_in_a_column_or_an_address_is_only_text(tmp_path):
    text = {"data.target": "grade:high", "data.features": ["ldl:hdl"], "train.rendezvous": "gpu1:29500"}
    assert not code_of(write_job(tmp_path / "text", text | {"model.name": "timm:resnet18"})).parts()
    assert code_of(write_job(tmp_path / "list", {"model.freeze": ["a", "b:c"]})).names == {"model.freeze.1": "b:c"}


def test_what_only_sites_run_needs_no_approval_at_the_server(tmp_path):
    settings = {"sites.north.data.collate": "ward:collate", "train.script": "own.py", "train.args": ["a:b"]}
    code = code_of(write_job(tmp_path / "job", settings))
    assert code.names == {
        "sites.north.data.collate": "ward:collate",
        "script": '{"train": {"args": ["a:b"], "script": "own.py"}}',
    }
    assert not code.may_run_at_server


def test_check_runs_code_only_while_those_very_bytes_are_approved(kit, tmp_path, command):
    ran = tmp_path / "ran"
    source = f"import torch\nopen({str(ran)!r}, 'w').close()\nloss = torch.nn.functional.cross_entropy\n"
    job = write_job(tmp_path / "job", {"model.loss": "vetted:loss"}, code={"vetted.py": source})
    command("site", "init", kit)
    check = "check", job, "--site-file", kit / "local/sitefold.toml"
    with pytest.raises(Refused, match="owner of north"):
        command(*check)
    shown = command("site", "approve", kit, job)
    assert all(words in shown for words in ("data.name = digits", "custom/vetted.py", "The change in the model's"))
    assert not ran.exists()
    assert "Ready to run" in command(*check, "--set", "train.lr=0.5") and ran.exists()

    with pytest.raises(Refused):
        command(*check, "--set", "model.metrics=os:system")
    (job / "app/custom/vetted.py").write_text(source + " ")
    with pytest.raises(Refused):
        command(*check)
    (job / "app/custom/vetted.py").write_text(source)
    (approved,) = read_approvals(kit)
    (kit / "sitefold/abc").mkdir()
    (kit / "sitefold/abc/sent.jsonl").write_text('{"time": "2030-01-02T03:04:05", "bytes": 600}\n' * 2)
    assert all(words in command("site", "show", kit) for words in (approved, "abc", "1,200", "No privacy budget"))
    command("site", "revoke", kit, approved[:12])
    with pytest.raises(Refused):
        command(*check)
    with pytest.raises(InputError, match="not one approved hash"):
        command("site", "revoke", kit, approved)


def test_an_approval_serves_the_staged_job_and_its_statistics(kit, tmp_path, command):
    job = write_job(tmp_path / "job", {"model.metrics": "my_model:metrics"}, "starter")
    (job / "app/custom/__pycache__").mkdir()
    (job / "app/custom/__pycache__/my_model.pyc").touch()
    command("site", "approve", kit, job)
    opened = open_job(job, {"federation.rounds": 9}, data_is_here=False)
    assert (
        [code_of(stage(opened, RunRequest(), tmp_path / "run")).hash] == [code_of(job).hash] == [*read_approvals(kit)]
    )
    code_of(stage(without_training(opened), RunRequest(), tmp_path / "stats")).require_approval(kit, "north")
