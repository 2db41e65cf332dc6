"""Going on from an earlier round. tests/flare/test_deployment.py does it on a deployment."""

import pytest

import sitefold as product
from commands import assert_same_bits, metrics, result, sitefold
from in_memory import QUICK, federate
from sitefold.config.job import open_job
from sitefold.runs.checkpoints import load_notes
from sitefold.runs.folder import RunFolder, read_lines
from sitefold.runs.request import Fork, fork_beside, plan_fork

KEEPING = {"federation.rounds": 4, "federation.keep_checkpoints": 4}
STATEFUL = {
    "scaffold": {"federation.strategy": "scaffold", "federation.sites": 3, "federation.sites_per_round": 2},
    "topk and kept momentum": {"federation.compression": "topk", "train.keep_optimizer": True},
}


def fork(run, number, settings):
    source = RunFolder(run)
    return fork_beside(source, plan_fork(source, open_job("digits_ddp", QUICK | settings), number)).path


def contents(run):
    return {path: path.read_bytes() for path in run.rglob("[!.]*") if path.is_file()}


def scores(run):
    return [(record["round"], record["global"]) for record in metrics(run)]


@pytest.mark.parametrize("settings", STATEFUL.values(), ids=STATEFUL)
def test_a_fork_has_the_bits_of_its_parent_and_leaves_it_alone(tmp_path, settings):
    settings = settings | KEEPING
    run = federate(tmp_path / "run", settings)
    before = contents(run)
    child = federate(fork(run, 2, settings), settings, resume=True)
    grandchild = federate(fork(child, 1, settings), settings, resume=True)
    for new in (child, grandchild):
        assert_same_bits(new, run)
        assert scores(new) == scores(run)
        assert result(new)["best"] == result(run)["best"]
        assert result(new)["sites"] == result(run)["sites"]
    assert contents(run) == before
    assert (child.name, grandchild.name) == ("run-from-2", "run-from-2-from-1")
    ids = [result(folder)["id"] for folder in (run, child, grandchild)]
    assert len(set(ids)) == 3 and Fork.read(RunFolder(grandchild)).ancestors == ids[1::-1]
    forks = [line for line in read_lines(grandchild / "audit.jsonl")[0] if line["kind"] == "fork"]
    assert [(line["parent"], line["round"]) for line in forks] == [(ids[0], 2), (ids[1], 1)]


def test_a_fork_takes_no_best_model_from_a_later_round(tmp_path):
    def spoil_round_2(site, task, reply):
        if task.round == 2 and task.kind == "train":
            reply.tensors = {key: -0.7 * tensor for key, tensor in reply.tensors.items()}

    choosing = KEEPING | {"train.steps": 20, "model.best_by": "accuracy"}
    run = federate(tmp_path / "run", choosing, tamper=spoil_round_2)
    assert result(run)["best"]["round"] > 2 and scores(run)[1][1]["accuracy"] < scores(run)[0][1]["accuracy"]
    shorter = choosing | {"federation.rounds": 2}
    new = federate(fork(run, 2, shorter), shorter, resume=True)
    assert result(new)["best"]["round"] == load_notes(new / "best.safetensors")["round"] == 2
    assert "chosen from round 2 on" in result(new)["warnings"][0]
    assert [one["loss"] for _, one in scores(new)] == [one["loss"] for _, one in scores(run)[:2]]

    run = federate(tmp_path / "short", shorter, tamper=spoil_round_2)
    new = federate(fork(run, 2, shorter), shorter, resume=True)
    assert (result(new)["best"]["round"], result(new)["warnings"]) == (1, [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"from_round": 1}, r"Round 1 is not kept .* The rounds that are: 2, 3\."),
        ({"from_round": 2, "resume": False}, "Give --resume"),
        ({"from_round": 2, "settings": QUICK | {"seed": 1}}, "seed was 0"),
        ({"from_round": 3}, "round-000003.safetensors is damaged"),
    ],
)
def test_a_refused_fork_leaves_no_folder(tmp_path, finished, options, message):
    newest = finished / "checkpoints/round-000003.safetensors"
    newest.write_bytes(newest.read_bytes()[:-4] + b"torn")
    with pytest.raises(product.InputError, match=message):
        product.run("digits_ddp", **{"out": tmp_path / "run", "resume": True, "settings": QUICK} | options)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_running_run_is_not_forked_and_no_fork_replaces_another(tmp_path, finished):
    run = finished.rename(tmp_path / "digits_ddp-20260101-120000")
    with RunFolder(run).locked("server"), pytest.raises(product.InputError, match="still going on"):
        fork(run, 2, {})
    first, second = fork(run, 2, {}), fork(run, 2, {})
    assert second.name == f"{first.name}-2"
    assert RunFolder.latest(tmp_path, "digits_ddp").path == second


@pytest.mark.lengthy
@pytest.mark.parametrize("command", ["run", "train"])
def test_the_commands_fork(tmp_path, command):
    settings = QUICK | STATEFUL["topk and kept momentum"]
    if command == "run":
        federate(tmp_path / "run", settings)
    else:
        sitefold("train", "digits_ddp", "--out", "run", cwd=tmp_path, settings=settings)
    arguments = [command, "digits_ddp", "--out", "run", "--resume", "--from-round", 2]
    output = sitefold(*arguments, cwd=tmp_path, settings=settings)
    assert str(tmp_path / "run-from-2") in output and "resuming after round 2" in output
    assert_same_bits(tmp_path / "run-from-2", tmp_path / "run")
