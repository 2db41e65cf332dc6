"""`SitefoldRecipe` under NVFlare's own environments, and the jobs that it exports."""

import json
import re
import tomllib
from pathlib import Path

import pytest
from nvflare.apis.job_def import JobMetaKey
from nvflare.app_common.filters.exclude_vars import ExcludeVars
from nvflare.recipe import PocEnv, ProdEnv, SimEnv, add_experiment_tracking, set_per_site_config, set_recipe_meta

from commands import Command, assert_same_bits, in_process, result
from in_memory import QUICK, federate
from job_folders import NORMED_MODEL, write_job, write_saboteur_job
from sitefold import InputError, RunError, SitefoldRecipe
from sitefold.flare.approvals import Code, read_approvals
from sitefold.flare.provisioning import SERVER, provision
from sitefold.processes import ProcessTree, reserve_port

DIGITS = QUICK | {"model.name": "digits_cnn", "data.name": "digits", "federation.rounds": 1}
OWN_MODEL = QUICK | {"model.name": "recipe_model:build", "federation.rounds": 2}
SCRIPT = """
import sitefold
from nvflare.recipe import PocEnv, SimEnv
run = sitefold.SitefoldRecipe("job", sites=2).execute({env})
print("folder:", run.get_result())
print("status:", run.get_status())
"""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("NVFLARE_POC_WORKSPACE", str(tmp_path / "poc"))


@pytest.fixture
def job(tmp_path):
    return write_job(tmp_path / "job", OWN_MODEL, code={"recipe_model.py": NORMED_MODEL})


def settings_of(job):
    return tomllib.loads(Path(job, "app/config/job.toml").read_text())


def assert_bits_of_a_plain_run(folder, job):
    federate(job.with_name("plain"), OWN_MODEL, job)
    assert_same_bits(folder, job.with_name("plain"))


def test_an_export_has_the_settings_and_the_hash_that_a_site_approves(job, tmp_path):
    recipe = SitefoldRecipe("job", settings={"train.lr": 0.25}, sites=3)
    set_recipe_meta(recipe, JobMetaKey.SCOPE, "study")
    recipe.export("out")
    (tmp_path / "out/job/app/custom/stale.py").touch()
    recipe.export("out")
    meta = json.loads((tmp_path / "out/job/meta.json").read_text())
    assert (meta["name"], meta["min_clients"], meta["scope"]) == ("job", 3, "study")
    assert settings_of("out/job")["train"]["lr"] == 0.25
    assert not (tmp_path / "out/job/app/config/run.json").exists()  # else a second submission would be refused
    (tmp_path / "kit/local").mkdir(parents=True)
    in_process("site", "approve", "kit", job, "--yes")
    assert list(read_approvals(tmp_path / "kit")) == [Code.of(tmp_path / "out/job/app", meta).hash]


def test_an_export_leaves_data_paths_to_the_sites_and_takes_the_checkpoint_along(tmp_path, monkeypatch):
    (tmp_path / "start.safetensors").write_bytes(b"weights")
    paths = {"data.name": "folder", "data.path": Path("images"), "model.checkpoint": "start.safetensors"}
    recipe = SitefoldRecipe(settings=DIGITS | paths)
    monkeypatch.chdir("/")
    recipe.export(tmp_path / "out")
    assert settings_of(tmp_path / "out/sitefold")["data"]["path"] == "images"
    assert (tmp_path / "out/sitefold/server/start.safetensors").read_bytes() == b"weights"


def test_an_export_replaces_neither_its_own_job_nor_a_folder_of_the_users(job, tmp_path):
    SitefoldRecipe(job).export("out")
    for source, folder, cause in ((job, ".", "overlaps"), ("out/job", "out", "overlaps"), ("out/job", ".", "exists")):
        with pytest.raises(InputError, match=cause):
            SitefoldRecipe(source).export(folder)
    (tmp_path / "out/job/runs").mkdir()
    with pytest.raises(InputError, match="not just an earlier export"):
        SitefoldRecipe(job).export("out")
    assert settings_of(job) == settings_of("out/job")


def test_a_workspace_that_nvflare_would_empty_holds_nothing_of_the_users(job, tmp_path):
    (tmp_path / "poc").mkdir()
    (tmp_path / "poc/rows.csv").write_text("x,y\n")
    table = {"data.name": "table", "data.path": "poc/rows.csv", "data.target": "y", "model.name": "linear"}
    for recipe, env in (
        (SitefoldRecipe(job), SimEnv(num_clients=2, workspace_root=".")),
        (SitefoldRecipe(job, out="workspace/job/run"), SimEnv(num_clients=2, workspace_root="workspace")),
        (SitefoldRecipe(job, out="poc/run"), PocEnv()),
        (SitefoldRecipe(settings=table), PocEnv()),
    ):
        with pytest.raises(InputError, match="would be emptied"):
            recipe.execute(env)
    assert {path.name for path in tmp_path.iterdir()} == {"job", "poc"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Give a job, or settings"),
        ({"job": "digit_ddp"}, "Did you mean digits_ddp"),
        ({"settings": {"train.lrr": 1}}, "train.lrr"),
        ({"job": "digits_ddp", "sites": 0}, "federation.sites"),
        ({"job": "digits_ddp", "sites": 2, "settings": {"federation.min_sites": 3}}, "min_sites is 3"),
        ({"settings": {"train.script": "client.py"}}, "train.script needs a job"),
    ],
)
def test_bad_settings_are_refused_at_construction(arguments, message):
    with pytest.raises(InputError, match=message):
        SitefoldRecipe(**arguments)


def test_what_a_recipe_cannot_do_is_refused_before_anything_starts(tmp_path):
    recipe, simulator = SitefoldRecipe("digits_ddp", sites=2), SimEnv(num_clients=2, workspace_root="workspace")
    refused = [
        (lambda: set_per_site_config(recipe, {"site-1": {"a": 1}}), "sites.site-1"),
        (lambda: recipe.execute(SimEnv(num_clients=3)), "has 2 site.*SimEnv has 3"),
        (lambda: recipe.execute(PocEnv(num_clients=1)), "has 2 site.*PocEnv has 1"),
        (lambda: recipe.execute(PocEnv(docker_image="image")), "docker_image"),
        (lambda: recipe.execute(ProdEnv(".", study="other")), "study"),
        (lambda: recipe.execute("sim"), "no SimEnv"),
        (lambda: recipe.execute(simulator, client_exec_params={"a": 1}), "Nothing can be added"),
        (lambda: recipe.export("out", server_exec_params={"a": 1}), "Nothing can be added"),
        (lambda: recipe.add_client_output_filter(ExcludeVars(["bias"])), "Nothing can be added"),
        (lambda: recipe.add_server_file(__file__), "Nothing can be added"),
        (lambda: add_experiment_tracking(recipe, "tensorboard"), "Nothing can be added"),
        (recipe.enable_log_streaming, "Nothing can be added"),
    ]
    for attempt, message in refused:
        with pytest.raises(InputError, match=message):
            attempt()
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_simulator_gives_the_bits_of_a_plain_run(job, tmp_path):
    script = SCRIPT.format(env='SimEnv(num_clients=2, workspace_root="workspace")')
    output = Command("python", "-c", script, cwd=tmp_path).finish()
    (folder,) = (tmp_path / "runs").iterdir()
    assert f"folder: {folder}\nstatus: FINISHED:COMPLETED" in output
    assert (tmp_path / "workspace/job/sitefold_run").resolve() == folder
    assert_bits_of_a_plain_run(folder, job)


@pytest.mark.lengthy
def test_a_failed_simulation_raises_the_runs_error(tmp_path, monkeypatch):
    monkeypatch.setenv("SABOTAGE", '{"north": {"1": "crash"}}')
    recipe = SitefoldRecipe(write_saboteur_job(tmp_path / "job", QUICK), out="run")
    with pytest.raises(RunError, match="north"):
        recipe.execute(SimEnv(clients=["north"], workspace_root="workspace"))
    assert result(tmp_path / "run")["status"] == "failed"


@pytest.mark.lengthy
def test_nvflares_simulator_takes_an_export_of_settings_alone(tmp_path):
    SitefoldRecipe(settings=DIGITS).export("out")
    Command("nvflare", "simulator", "out/sitefold", "-n", 1, cwd=tmp_path, env={"SITEFOLD_OUT": "run"}).finish()
    assert result(tmp_path / "run")["status"] == "completed"


@pytest.mark.lengthy
def test_a_poc_needs_no_site_init_and_its_run_outlasts_it(job, tmp_path):
    with reserve_port() as port:
        participants = [
            {"name": SERVER, "type": "server", "fed_learn_port": port.getsockname()[1]},
            *({"name": site, "type": "client"} for site in ("site-1", "site-2")),
            {"name": "admin@nvidia.com", "type": "admin", "role": "project_admin"},
        ]
        builders = "workspace.Workspace", "static_file.StaticFile", "cert.Cert", "signature.Signature"
        project = {
            "api_version": 3,
            "name": "rehearsal",
            "participants": [party | {"org": "lab"} for party in participants],
            "builders": [{"path": f"nvflare.lighter.impl.{builder}Builder"} for builder in builders],
        }
        (tmp_path / "project.yml").write_text(json.dumps(project))
        script = SCRIPT.format(env='PocEnv(project_conf_path="project.yml", extra={"login_timeout": 120})')
        output = Command("python", "-c", script, cwd=tmp_path).finish()
    (folder,) = (tmp_path / "runs").iterdir()
    assert f"folder: {folder}\nstatus: FINISHED:COMPLETED" in output
    assert not (tmp_path / "poc").exists() and (folder / "sites/site-2/site.log").exists()
    assert result(folder)["sites"]["site-1"]["engine"] == "ddp"  # which a real site keeps to itself
    assert_bits_of_a_plain_run(folder, job)


@pytest.mark.lengthy
def test_a_deployment_runs_a_recipe_once_its_code_is_approved(job, tmp_path):
    with ProcessTree() as tree, reserve_port() as port:
        kits = provision(tmp_path, ["north"], port.getsockname()[1])
        for party in (SERVER, "north"):
            kits.start(party, tree, tmp_path / f"{party}.log", {})
        recipe, env = SitefoldRecipe(job, sites=1), ProdEnv(str(kits.admin), 120, "admin@example.com")
        run = recipe.execute(env)
        with pytest.raises(InputError, match="north has not approved") as refusal:
            run.get_result()
        assert run.get_status() == "FINISHED:EXECUTION_EXCEPTION"

        recipe.export("out")
        in_process("site", "approve", kits.root / "north", "out/job", "--yes")
        assert re.search(r"hash is (\w{64})", str(refusal.value))[1] in read_approvals(kits.root / "north")
        run = recipe.execute(env)
        assert run.get_result(timeout=0.01) is None and not run.get_status().startswith("FINISHED")
        folder = Path(run.get_result())
        assert run.get_status() == "FINISHED:COMPLETED" and result(folder)["rounds_completed"] == 2

        submit = ["-m", "nvflare.cli", "job", "submit", "-j", "out/job", "--startup-kit", kits.admin]
        job_id = re.search(r"[0-9a-f-]{36}", Command("python", *submit, cwd=tmp_path).finish())[0]
        queued = recipe.execute(env)
        queued.abort()
        assert queued.get_status() == "FINISHED:ABORTED"
        assert_same_bits(Path(env.get_job_result(job_id), "workspace/sitefold_run"), folder)
