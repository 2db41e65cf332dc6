"""The reference pages against the code that they describe."""

import re
import sys
import tomllib
import types
from pathlib import Path

import pytest
import torch
from pydantic import BaseModel

from commands import examples, weights
from data_support import read
from in_memory import federate
from job_folders import write_job
from sitefold.config.schema import Lora, Privacy, PrivateFile, Settings
from sitefold.data.source import open_source
from sitefold.models.building import build_model
from sitefold.tasks.objective import objective_for
from sitefold.tasks.scoring import score_batch

ROOT = Path(__file__).parents[1]
SETTINGS_PAGE = (ROOT / "docs/settings.md").read_text("utf-8")
DEFAULTS = dict(Settings()) | dict(PrivateFile())
TABLES = {f"`[{name}]`": dict(value) for name, value in DEFAULTS.items() if isinstance(value, BaseModel)}
TABLES |= {"`[lora]`": dict(Lora()), "`[privacy]`": dict(Privacy())}
TABLES["Top level"] = DEFAULTS | {"sites": None, "lora": Lora(), "privacy": Privacy()}


def documented(heading):
    """The first two columns of the table under a heading."""
    section = SETTINGS_PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", section, re.MULTILINE))


@pytest.mark.parametrize("heading", TABLES)
def test_every_key_is_on_the_settings_page_with_its_default(heading):
    # A default in words, such as "by the data", stands for None.
    written = {
        key: tomllib.loads(f"value = {cell.strip('`')}")["value"] if cell.startswith("`") else None
        for key, cell in documented(heading).items()
    }
    assert written == {key: value for key, value in TABLES[heading].items() if not isinstance(value, BaseModel)}


def test_every_documented_variable_is_read():
    source = "".join(file.read_text("utf-8") for file in (ROOT / "custom/sitefold").rglob("*.py"))
    variables = documented("Environment variables")
    assert variables
    assert [name for name in variables if f'"{name}"' not in source] == []


@pytest.mark.parametrize(
    "page", ["settings.md", "data.md", "models.md", "engines.md", "language-models.md", "differential-privacy.md"]
)
def test_the_examples_are_valid_settings(page):
    assert [Settings.model_validate(tomllib.loads(example)) for example in examples(page, "toml")]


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


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
