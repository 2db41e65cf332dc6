"""Scripts for NVFlare's Client API, and any script's start from a checkpoint."""

import json
import queue
import threading
import uuid
from types import SimpleNamespace

import nvflare.client.api
import pytest
import torch
from nvflare.client import AnalyticsDataType, FLModel
from safetensors.torch import save_file

from commands import Command, assert_same_bits, events, in_process, metrics, result, sitefold, weights
from in_memory import OneTask
from job_folders import write_job
from pages import report_text
from script_support import run_script, script_job
from sitefold.client.client_api import ClientApiSite
from sitefold.config.job import numbered_sites, open_job
from sitefold.config.reading import as_table
from sitefold.data.disclosure import TooFewPatients
from sitefold.errors import InputError
from sitefold.flare.client_api import SitefoldClientAPI
from sitefold.rank import Connection
from sitefold.runs.folder import RunFolder
from sitefold.runs.request import RunRequest
from sitefold.runtime.spec import SiteSpec
from sitefold.server.federation import Federation
from sitefold.server.rounds import all_exchanges
from sitefold.server.run import Run

NET = """
import torch
def build():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    torch.nn.init.zeros_(model[0].weight)
    return model
"""
START = """
import json, os, numpy, torch, nvflare.client as flare
flare.init()
META = {"NUM_STEPS_CURRENT_ROUND": 20}
def height(task): return {"height": float(task.params["0.weight"].mean())}
def moved(task): return task.params | {"0.weight": task.params["0.weight"] + 1}
def trained(task, **changes):
    return flare.FLModel(**{"params": moved(task), "metrics": height(task), "meta": META} | changes)
"""
LOOP = "while flare.is_running():\n    task = flare.receive()\n    "
ALWAYS_TRAINS = LOOP + "flare.send(trained(task))"
BRANCHES = LOOP + "flare.send(flare.FLModel(metrics=height(task)) if flare.is_evaluate() else trained(task))"
DIFFERENCE = """assert isinstance(task.params["0.weight"], numpy.ndarray)
    change = {key: value - task.params[key] for key, value in moved(task).items()}
    flare.send(trained(task, params=change, params_type="DIFF"))"""
DECORATED = """
@flare.train
def train(task=None): return flare.FLModel(params=moved(task), meta=META)
@flare.evaluate
def evaluate(task=None): return height(task)
while flare.is_running():
    evaluate()
    train()
"""


@pytest.fixture(autouse=True)
def new_session_at_each_init(monkeypatch):
    """NVFlare keeps one for the life of a process, and here many scripts run in one."""
    monkeypatch.setattr(nvflare.client.api, "context_dict", type("Forgetful", (dict,), {"get": lambda *_: None})())
    monkeypatch.setattr(nvflare.client.api, "default_context", None)


def job_of(folder, code, settings=None, named=True):
    name = f"net_{uuid.uuid4().hex}"
    job = script_job(
        folder / "job", START + code, ({"model.name": f"{name}:build"} if named else {}) | (settings or {})
    )
    (job / f"app/custom/{name}.py").write_text(NET)
    return job


def notes(run):
    return " ".join(event["text"] for event in events(run, "note"))


def first_weights():
    exec(NET, names := {})
    return names["build"]().state_dict() | {"0.weight": torch.full((2, 2), 7.0)}


@pytest.mark.parametrize(
    ("code", "settings"),
    [
        (BRANCHES, {}),
        (ALWAYS_TRAINS, {}),
        (LOOP + "if flare.is_train(): flare.send(trained(task))", {}),
        ("while flare.is_running():\n    if flare.is_train(): flare.send(trained(flare.receive()))", {}),
        (LOOP + DIFFERENCE, {"train.params_exchange_format": "numpy"}),
        (DECORATED, {}),
    ],
    ids=["branches", "always trains", "only trains", "asks first", "numpy differences", "decorators"],
)
def test_each_score_is_the_global_models_and_scoring_changes_nothing(tmp_path, code, settings):
    run = run_script(job_of(tmp_path, code, settings), tmp_path / "run")
    assert weights(run)["0.weight"].eq(3).all()
    assert [line["global"]["height"] for line in metrics(run)] == [1, 2, 3]
    assert result(run)["final"]["height"] == 3
    assert "left out" not in notes(run)


OPTIMIZED = """
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
optimizer, rows = torch.optim.SGD(model.parameters(), 0.25), torch.arange(8.0).view(4, 2)
def score(weights=None):
    copy = __import__("copy").deepcopy(model).eval()
    copy.load_state_dict(weights or model.state_dict())
    return {"output": copy(rows).sum().item()}
def train():
    for _ in range(2):
        optimizer.zero_grad()
        (model(rows) - rows).square().mean().backward()
        optimizer.step()
while flare.is_running():
    model.load_state_dict((task := flare.receive()).params)
    %s
    flare.send(flare.FLModel(params=model.state_dict(), metrics=figures, meta=META))
"""


@pytest.mark.parametrize(
    ("turn", "has_curve"),
    [
        ("figures = score(); train()", True),
        ("train(); figures = score(task.params)", True),
        ("train(); figures = score()", False),
        ("figures = score(); train(); score()", False),
    ],
)
def test_the_final_score_is_the_saved_models_whenever_the_script_takes_it(tmp_path, turn, has_curve):
    run = run_script(job_of(tmp_path, OPTIMIZED % turn), tmp_path / "run")
    exec(NET, names := {})
    (model := names["build"]().eval()).load_state_dict(weights(run))
    assert result(run)["final"]["output"] == pytest.approx(model(torch.arange(8.0).view(4, 2)).sum().item())
    assert [bool(line["global"]) for line in metrics(run)] == [has_curve, has_curve, True]
    assert ("left out" in notes(run)) != has_curve


def test_only_the_scores_that_are_due_are_sent(tmp_path):
    settings = {"federation.score_every": 2, "federation.sites_per_round": 1}
    run = run_script(job_of(tmp_path, BRANCHES, settings), tmp_path / "run")
    assert [line["global"] and line["global"]["height"] for line in metrics(run)] == [None, 2, 3]


def test_a_score_of_weights_that_were_moved_by_hand_is_left_out(tmp_path):
    turn = "task.params = moved(task); flare.send(trained(task, params=task.params))"
    run = run_script(job_of(tmp_path, LOOP + turn), tmp_path / "run")
    assert weights(run)["0.weight"].eq(3).all()
    assert result(run)["final"] is None


ARRAYS = """
import numpy as np, nvflare.client as flare
flare.init()
while flare.is_running():
    old = (new := flare.receive().params["w"]).copy()
    new += 1
    print(new)
    flare.send(flare.FLModel(params={"w": new - old}, params_type="DIFF", metrics={"mean": np.mean(%s)}))
"""


@pytest.mark.parametrize(("scored", "final"), [("old", 5), ("new", None), ("np.dot(np.eye(3), new)", None)])
def test_a_numpy_script_needs_no_setting_and_no_steps(tmp_path, scored, final):
    job = script_job(tmp_path / "job", ARRAYS % scored, {"model.name": "first_arrays:build"})
    (job / "app/custom/first_arrays.py").write_text("def build(): return {'w': [1, 2, 3]}")
    run = run_script(job, tmp_path / "run")
    assert weights(run)["w"].tolist() == [4, 5, 6]
    assert (result(run)["final"] or {}).get("mean") == final
    assert "has the weight 1" in notes(run)


def test_a_restarted_script_goes_on_and_is_told_where_it_is(tmp_path):
    told = "[task.current_round, task.total_rounds, flare.get_task_name(), flare.is_submit_model()]"
    code = f"""{BRANCHES}
    assert flare.system_info() == {{"site_name": flare.get_site_name(), "job_id": flare.get_job_id()}}
    print(json.dumps({told} + [flare.get_job_id()]), file=open("told", "a"))"""
    run = run_script(job_of(tmp_path, code), tmp_path / "run", restarts=True)
    lines = [json.loads(line) for line in (tmp_path / "told").read_text().splitlines()]
    tasks = [(0, "train"), (1, "train"), (2, "train"), (2, "validate")]
    assert lines == [[number, 3, name, False, result(run)["id"]] for number, name in tasks]
    assert (result(run)["final"]["height"], result(run)["final"]["samples"]) == (3, 20)
    assert "start afresh after a restart" in notes(run)


def test_a_script_that_counts_its_rounds_gets_its_model_and_no_final_score(tmp_path):
    run = run_script(job_of(tmp_path, "for _ in range(3): flare.send(trained(flare.receive()))"), tmp_path / "run")
    assert weights(run)["0.weight"].eq(3).all()
    assert result(run)["final"] is None
    assert "ended before it had scored" in notes(run)


@pytest.mark.parametrize(
    ("code", "settings", "message"),
    [
        (LOOP + "flare.send(trained(task, params={'module.x': 1}))", {}, "they lack 0.weight.*has no module.x"),
        (LOOP + "flare.send(trained(task, params=task.params | {'0.bias': [1.]}))", {}, r"0.bias is \[1\], not \[2\]"),
        (LOOP + "flare.send(trained(task, meta={'NUM_STEPS_CURRENT_ROUND': 0}))", {}, "gave 0"),
        (LOOP + "flare.send(trained(task, params=None))", {}, "no params"),
        ("flare.send(flare.FLModel(metrics={}))", {}, r"Call flare.receive\(\) first"),
        (ALWAYS_TRAINS + "; flare.send(trained(task))", {}, "send once for each"),
        (LOOP + "pass", {}, "again and again"),
        ("while flare.receive(): pass", {}, "again and again"),
        ("flare.send(trained(flare.receive()))", {}, "ended before the run did"),
        (BRANCHES, {"model.name": "mlp"}, "sized by the data"),
        (BRANCHES, {"model.best_by": "max:height"}, "one set of metrics"),
        (BRANCHES, {"train.keep_optimizer": True}, "cannot reach the optimizer"),
        (BRANCHES, {"federation.strategy": "fedprox"}, "proximal term"),
        (BRANCHES, {"federation.strategy": "scaffold"}, "cannot go with train.script"),
        (BRANCHES, {"privacy.epsilon": 1.0, "data.classes": ["a", "b"]}, "takes its own steps"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_cannot_work_is_refused(tmp_path, code, settings, message):
    with pytest.raises(InputError, match=message):
        run_script(job_of(tmp_path, code, settings), tmp_path / "run")


@pytest.mark.parametrize(("code", "ranks"), [(BRANCHES, 1), ("torch.distributed.init_process_group()", "auto")])
def test_a_script_of_one_process_gets_one_rank(tmp_path, code, ranks):
    assert open_job(job_of(tmp_path, code, {"train.ranks": "auto"})).site_settings("site-1").train.ranks == ranks


def test_a_job_with_no_first_weights_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"Set model\.name"):
        run_script(job_of(tmp_path, BRANCHES, named=False), tmp_path / "run")


def federated(job, out, answers, **fields):
    """A federation in this process. `answers` has each site's move and weight; the sites wait in threads."""
    job, folder, sites = open_job(job), RunFolder(out), numbered_sites(len(answers))
    done, inboxes = queue.Queue(), {site: queue.Queue() for site in sites}

    def be_site(site, move, weight):
        table, link = as_table(job.site_settings(site)), SimpleNamespace(ready=lambda _: True)
        link.receive, link.send = inboxes[site].get, lambda reply, tensors: done.put((reply.model_dump(), tensors))
        try:
            spec = SiteSpec(role="federated", site=site, table=table, app=job.app, folder=folder.site(site), **fields)
            own = ClientApiSite(spec, link)
            while params := own.next_task():
                figures = {"height": params["0.weight"].mean(), "move": move, "text": "left out"}
                own.answer(params | {"0.weight": params["0.weight"] + move}, False, weight, figures)
        except Exception as error:
            done.put(error)

    run = Run(job, folder, RunRequest(sites=sites))
    threads = {
        site: threading.Thread(target=be_site, args=[site, *one]) for site, one in zip(sites, answers, strict=True)
    }
    try:
        for exchange in all_exchanges(Federation(run), sites):
            for site, task in list(exchange.instructions.items()):
                if not threads[site].ident:
                    threads[site].start()
                inboxes[site].put(OneTask(task, exchange.tensors[site]).receive())
                if isinstance(reply := done.get(timeout=60), Exception):
                    raise reply
                exchange.deliver(site, *reply)
    finally:
        for inbox in inboxes.values():
            inbox.put((None, {}))
        run.close()
    return out


THREE = {"federation.sites": 3, "federation.rounds": 2}


@pytest.mark.parametrize(
    ("settings", "move", "named"),
    [
        ({"federation.strategy": "median"}, 2, True),
        ({"federation.compression": "int8", "federation.broadcast_compression": "int8"}, 3, False),
        ({"federation.secure_aggregation": True, "model.local": ["1.bias"]}, 3, False),
        ({"model.local": ["1"]}, 3, True),
    ],
    ids=str,
)
def test_sites_are_combined_as_any_others(tmp_path, settings, move, named):
    torch.save(first_weights(), file := tmp_path / "first.pt")
    job = job_of(tmp_path, "", THREE | settings | {"model.checkpoint": str(file)}, named)
    run = federated(job, tmp_path / "run", [(1, 10), (2, 15), (4.4, 25)])
    assert weights(run)["0.weight"].mean().item() == pytest.approx(7 + 2 * move, abs=1e-3)
    assert result(run)["final"]["height"] == pytest.approx(weights(run)["0.weight"].mean().item())
    assert result(run)["final"]["move"] == pytest.approx(3)
    assert "height" in report_text(run)


def test_an_update_that_is_not_finite_is_left_out(tmp_path):
    job = job_of(tmp_path, "", THREE | {"federation.min_sites": 2})
    run = federated(job, tmp_path / "run", [(1, 10), (torch.nan, 10), (3, 10)])
    assert weights(run)["0.weight"].eq(4).all()


def test_the_rule_of_ten_goes_by_the_scripts_weight(tmp_path):
    with pytest.raises(TooFewPatients):
        federated(job_of(tmp_path, "", THREE), tmp_path / "run", [(1, 9)] * 3, fewest_patients=10)


def test_only_means_of_ten_logged_numbers_leave_a_real_site(tmp_path, monkeypatch):
    job, sent = open_job(job_of(tmp_path, "")), []
    monkeypatch.setattr(Connection, "link", None)
    table = as_table(job.settings) | {"model": {}}
    api = SitefoldClientAPI(
        SiteSpec(role="checking", site="a", table=table, app=job.app, folder=tmp_path, fewest_patients=10)
    )
    api.init()
    Connection.link = SimpleNamespace(log=sent.append)
    for step in range(25):
        api.log("loss", step, AnalyticsDataType.SCALAR, global_step=step)
        api.log("text", "a patient's name", AnalyticsDataType.TEXT)
    assert [(one.step, one.scalars) for one in sent] == [(9, {"loss": 4.5}), (19, {"loss": 14.5})]


def test_further_ranks_get_nothing_as_under_nvflare(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    api = SitefoldClientAPI(SiteSpec(role="federated", site="a", table={}, app=tmp_path, folder=tmp_path))
    api.init("0")
    assert (api.is_running(), api.receive(), api.send(FLModel()), api.get_site_name()) == (False, None, None, "a")


def test_a_rank_that_reads_what_only_the_first_receives_is_told_so(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(InputError, match="Read it on rank 0 and broadcast it"):
        run_script(job_of(tmp_path, "flare.receive().params"), tmp_path / "run")


EVERY_RANK_LOOPS = """
torch.distributed.init_process_group("gloo")
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
optimizer = torch.optim.SGD(model.parameters(), 1.0)
while flare.is_running():
    if task := flare.receive():
        model.load_state_dict(task.params)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    optimizer.zero_grad()
    (0 * wrapped(torch.eye(2)).sum() - 2 * int(os.environ["RANK"]) * model[0].weight.sum()).backward()
    optimizer.step()
    if task:
        flare.send(trained(task, params=model.state_dict()))
    del wrapped
torch.distributed.barrier()
"""


@pytest.mark.lengthy
def test_every_rank_may_loop_on_is_running(tmp_path):
    job = job_of(tmp_path, EVERY_RANK_LOOPS, {"train.ranks": 2, "train.threads": 1, "federation.sites": 2})
    sitefold("run", job, "--out", "run", cwd=tmp_path)
    assert weights(tmp_path / "run")["0.weight"].eq(3).all()
    assert result(tmp_path / "run")["final"]["height"] == 3


LIGHTNING = """
import pytorch_lightning as pl, nvflare.client.lightning as flare
class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.add_module("0", torch.nn.Linear(2, 2))
        self.add_module("1", torch.nn.BatchNorm1d(2))
    def training_step(self, batch): return -getattr(self, "0").weight.sum()
    def validation_step(self, batch): self.log("height", getattr(self, "0").weight.mean())
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.5)
model, data = Model(), torch.utils.data.DataLoader(torch.zeros(2, 1))
trainer = pl.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False)
flare.patch(trainer)
while flare.is_running():
    trainer.validate(model, data)
    trainer.fit(model, data)
"""


@pytest.mark.slow
def test_a_patched_lightning_trainer(tmp_path):
    run = run_script(job_of(tmp_path, LIGHTNING), tmp_path / "run")
    assert weights(run)["0.weight"].eq(3).all()
    assert result(run)["final"]["height"] == 3


SESSION = """
import torch, sitefold
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 3))
session = sitefold.Session(model)
for _ in session.rounds():
    model[0].weight.data += 1
    model[2].bias.data += 1
    session.send(40)
"""


def session_from(folder, state, settings=None):
    folder.mkdir(exist_ok=True)
    save_file(state, file := folder / "first.safetensors")
    job = script_job(folder / "job", SESSION, {"model.checkpoint": str(file)} | (settings or {}))
    return run_script(job, folder / "run")


def head(outputs):
    return {"2.weight": torch.ones(outputs, 2), "2.bias": torch.full([outputs], 5.0)}


def test_a_session_starts_from_a_checkpoint_and_from_an_earlier_run(tmp_path):
    first = session_from(tmp_path / "a", {f"module.{key}": one for key, one in (first_weights() | head(3)).items()})
    job = script_job(tmp_path / "job", SESSION, {"model.checkpoint": str(first), "model.local": ["2"]})
    second = run_script(job, tmp_path / "second")
    assert weights(second)["0.weight"].eq(13).all()
    assert weights(second / "sites/local")["2.bias"].eq(11).all()


def test_a_head_of_another_size_is_the_scripts_own(tmp_path):
    start = weights(session_from(tmp_path, first_weights() | head(5)), "checkpoints/start")
    assert start["0.weight"].eq(7).all()
    assert start["2.bias"].shape == (3,)
    assert start["2.bias"].abs().max() < 1


def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"it lacks 2\.weight.*the model has no other"):
        session_from(tmp_path, first_weights() | {"other": torch.ones(1)})


@pytest.mark.lengthy
def test_the_bundled_job_checks_runs_resumes_and_is_scored_again(tmp_path, capsys):
    sitefold("check", "script_client_api", cwd=tmp_path)
    sitefold("run", "script_client_api", "--out", "whole", cwd=tmp_path)
    sitefold("run", "script_client_api", "--out", "parts", cwd=tmp_path, settings={"federation.rounds": 4})
    sitefold("run", "script_client_api", "--out", "parts", "--resume", cwd=tmp_path)
    assert_same_bits(tmp_path / "whole", tmp_path / "parts")
    assert (accuracy := result(tmp_path / "whole")["final"]["accuracy"]) > 0.95
    logged = [json.loads(line) for line in (tmp_path / "whole/logs/steps.jsonl").read_text().splitlines()]
    assert {(line["site"], *line["scalars"]) for line in logged} == {("site-1", "loss"), ("site-2", "loss")}
    in_process("evaluate", tmp_path / "whole")
    assert f"{accuracy:.2%}" in capsys.readouterr().out


@pytest.mark.lengthy
def test_the_bundled_job_runs_under_nvflares_own_simulator(tmp_path):
    write_job(tmp_path / "job", {"federation.rounds": 2}, "script_client_api")
    Command("nvflare", "simulator", "job", "-w", "work", "-n", 2, cwd=tmp_path, env={"SITEFOLD_OUT": "run"}).finish()
    assert result(tmp_path / "run")["final"]["accuracy"] > 0.8
    assert all(line["global"] for line in metrics(tmp_path / "run"))


CRASHES = """
while flare.is_running():
    task = flare.receive()
    if (flare.get_site_name(), task.current_round) == ("site-2", 1):
        os._exit(1)
    assert flare.get_job_id() != "federated"
    flare.send(trained(task, metrics={"accuracy": 87}))
"""


@pytest.mark.lengthy
def test_a_script_that_crashes_is_started_again(tmp_path):
    job = job_of(tmp_path, CRASHES, {"federation.sites": 2, "federation.min_sites": 1})
    printed = sitefold("run", job, "--out", "run", cwd=tmp_path)
    assert [list(line["missed"]) for line in metrics(tmp_path / "run")] == [[], ["site-2"], []]
    assert weights(tmp_path / "run")["0.weight"].eq(3).all()
    assert "accuracy 87.0000" in printed
