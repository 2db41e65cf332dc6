"""The reference pages against the code that they describe."""

import re
import runpy
import sys
import tomllib
import types
from pathlib import Path

import pytest
import torch

from commands import examples, weights
from data_support import read
from in_memory import federate
from job_folders import write_job
from sitefold.config import schema
from sitefold.config.schema import Model, PrivateFile, Settings
from sitefold.data.source import open_source
from sitefold.models.building import build_model
from sitefold.tasks.objective import objective_for, score_batch

ROOT = Path(__file__).parents[1]
SETTINGS_PAGE = (ROOT / "docs/settings.md").read_text("utf-8")
PAGES = [*(ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")), *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(scope="module")
def reference():
    return types.SimpleNamespace(**runpy.run_path(str(ROOT / "docs/make_reference.py")))


def test_the_reference_pages_are_what_the_source_gives(reference):
    stale = [file.name for file, text in reference.pages().items() if file.read_text("utf-8") != text]
    assert not stale, "Run `make docs`."


def test_every_section_has_a_table_with_its_keys_and_their_defaults(reference):
    tables = {found[2]: found[0] for found in reference.TABLE.finditer(SETTINGS_PAGE)}
    sections = {section.__name__ for section in Model.__base__.__subclasses__()} - {"SiteSection"}
    assert set(tables) == {"Settings", *sections}
    for name in sections:
        cells = dict(re.findall(r"^\| `(\w+)` \| .*? \| (.*?) \|", tables[name], re.MULTILINE))
        fields = getattr(schema, name).model_fields
        assert list(cells) == list(fields)
        for key, field in fields.items():
            if field.default is not None and not field.is_required():
                assert tomllib.loads(f"value = {cells[key].strip('`')}")["value"] == field.default


def test_a_key_without_a_meaning_is_refused(reference):
    source = reference.Source(schema.__name__)
    source.comments.clear()
    with pytest.raises(ValueError, match=r"Lora\.rank .* has no meaning"):
        reference.settings_table(source, "Lora")


def test_every_documented_variable_is_read():
    source = "".join(file.read_text("utf-8") for file in (ROOT / "custom/sitefold").rglob("*.py"))
    variables = re.findall(r"^\| `(SITEFOLD_\w+)` \|", SETTINGS_PAGE, re.MULTILINE)
    assert variables
    assert [name for name in variables if f'"{name}"' not in source] == []


@pytest.mark.parametrize(
    "page", ["settings", "data", "tables", "models", "gpu", "language-models", "strategies", "deployment", "privacy"]
)
def test_the_examples_are_valid_settings(page):
    tables = [tomllib.loads(example) for example in examples(f"{page}.md", "toml")]
    assert [(PrivateFile if "require" in table else Settings).model_validate(table) for table in tables]


def test_the_regression_example_learns(monkeypatch):
    monkeypatch.setitem(sys.modules, "prices", module := types.ModuleType("prices"))
    exec(examples("models.md", "python")[0], vars(module))
    settings = Settings.model_validate(tomllib.loads(examples("models.md", "toml")[0]))
    source = open_source(settings.data, 0)
    site = source.site_data(source.summary(), 0, 1)
    model, task = (
        build_model(settings.model, source.summary().outputs, 0, True),
        objective_for(settings.model, site.train),
    )
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), read(site.train)
    for _ in range(100):
        optimizer.zero_grad()
        (task.run(model, batch)[0].sum / len(batch)).backward()
        optimizer.step()
    assert score_batch(task, model, read(site.test)).sums["mae"].sum / len(site.test) < 0.1


def test_the_strategy_example_is_fedavg_on_equal_sites(tmp_path):
    job = write_job(tmp_path / "job", code={"equal.py": examples("strategies.md", "python")[0]})
    own = federate(tmp_path / "own", {"federation.strategy": "equal:EqualShares"}, job)
    torch.testing.assert_close(weights(own), weights(federate(tmp_path / "fedavg")), rtol=0, atol=1e-5)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors, file
