"""The package's shape: how many files a round passes through, and that no files import each other."""

import ast
import re
import subprocess
import sys
import traceback
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import sitefold
from in_memory import QUICK, one_thread
from sitefold.config.job import LOCAL_SITE, open_job
from sitefold.config.reading import as_table
from sitefold.plugins import ALGORITHMS, DATA_KINDS, TASKS
from sitefold.rank import Connection, run_rank
from sitefold.runtime.spec import SiteSpec

PACKAGE = Path(sitefold.__file__).parent
STAGES = {
    "Federation.instruct": "the instruction is made",
    "SiteModel.load": "its weights are received",
    "DdpEngine.step": "the optimizer steps",
    "LocalLink.send": "the update is sent",
    "UpdateBuffer._check": "it is checked",
    "Algorithm.finish": "it is aggregated",
    "Checkpoints.save": "it is checkpointed",
}
PATH_OF_A_ROUND = {
    "rank.py",
    "server/rounds.py",
    "server/federation.py",
    "client/site.py",
    "client/model.py",
    "training/trainer.py",
    "training/steps.py",
    "engines/ddp.py",
    "server/aggregation.py",
    "algorithms/base.py",
    "server/run.py",
    "runs/checkpoints.py",
}


def own_files(codes):
    paths = {Path(name) for name in {code.co_filename for code in codes}}
    return {path.relative_to(PACKAGE).as_posix() for path in paths if path.is_relative_to(PACKAGE)}


def test_a_plain_round_is_read_in_twelve_files(tmp_path, monkeypatch):
    """Round 2 of the program that `sitefold train` starts. With -s it prints all the files that the round calls."""
    job = open_job("digits_ddp", QUICK).alone()
    table = as_table(job.site_settings(LOCAL_SITE))
    spec = SiteSpec(
        role="local", site=LOCAL_SITE, table=table, app=job.app, folder=tmp_path / "site", run_folder=tmp_path / "run"
    )
    spec.run_id, opened, stages, on_the_stack, called = "traced", [], [], set(), set()

    def note(frame, event, _):
        if event != "call":
            return
        name = frame.f_code.co_qualname
        opened.extend([name] * (name == "_open_round"))
        if len(opened) == 2:
            called.add(frame.f_code)
            if name in STAGES:
                stages.append(name)
                on_the_stack.update(caller.f_code for caller, _ in traceback.walk_stack(frame))

    monkeypatch.setattr(Connection, "link", None)
    sys.setprofile(note)
    try:
        with one_thread():
            run_rank(spec)
    finally:
        sys.setprofile(None)
    print(f"A round calls {len(own_files(called))} files:", *sorted(own_files(called)))
    assert list(dict.fromkeys(stages)) == list(STAGES)
    assert own_files(on_the_stack) == PATH_OF_A_ROUND
    assert len(PATH_OF_A_ROUND) <= 12


def test_no_files_import_each_other():
    """Inside functions and for type checking too. `lint-imports` checks the folders."""
    graph = grimp.build_graph("sitefold", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "sitefold.server.secure_sum" in imports["sitefold.server.rounds"]  # which is both of those kinds
    TopologicalSorter(imports).prepare()  # its error names a cycle


def test_no_file_compares_the_name_of_an_algorithm_a_task_or_a_kind_of_data():
    """What differs between them is declared on their classes."""
    found = []
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if not isinstance(node, ast.Compare):
                continue
            words = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
            is_about_data = "data.name" in ast.unparse(node)  # "text" is a kind of column too
            if words & {*ALGORITHMS.built_in, *TASKS.built_in, *(DATA_KINDS.built_in if is_about_data else ())}:
                found.append(f"{file.relative_to(PACKAGE)}: {ast.unparse(node)}")
    assert found == []


def test_only_migrate_compares_a_format_or_a_version_with_a_number():
    """All other files ask a run's `Rules` for a behaviour by its name."""
    found = set()
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if not isinstance(node, ast.Compare):
                continue
            has_number = any(isinstance(part, ast.Constant) and type(part.value) is int for part in ast.walk(node))
            if has_number and re.search(r"(\b|_)(format|version)\b(?!\()", ast.unparse(node), re.IGNORECASE):
                found.add(file.relative_to(PACKAGE).as_posix())
    assert found == {"runs/migrate.py"}


def test_the_built_in_declarations_import_no_torch():
    code = (
        "import sys; from sitefold.plugins import ALGORITHMS, DATA_KINDS, TASKS\n"
        "[registry.load(name) for registry in (ALGORITHMS, DATA_KINDS, TASKS) for name in registry.built_in]\n"
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
