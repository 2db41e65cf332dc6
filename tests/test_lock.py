"""requirements.lock against pyproject.toml. `make lock` mends a failure here."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
LOCK = (ROOT / "requirements.lock").read_text("utf-8")
LINES = [line.partition("#") for line in LOCK.splitlines() if not line.startswith("#")]
PINS = [(Requirement(pin), needed_by) for pin, _, needed_by in LINES]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
DECLARED = [
    requirement
    for group in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values())
    for requirement in map(Requirement, group)
    if requirement.name != PROJECT["name"]
]


def test_the_lock_was_made_for_exactly_the_declared_packages():
    direct = {pin.name for pin, needed_by in PINS if "(pyproject.toml)" in needed_by}
    assert direct == {canonicalize_name(requirement.name) for requirement in DECLARED}, "run `make lock`"


def test_each_pin_is_in_its_declared_range():
    outside = [
        f"{pin} is not {requirement}"
        for requirement in DECLARED
        for pin, _ in PINS
        if pin.name == canonicalize_name(requirement.name)
        and str(pin.specifier).removeprefix("==") not in requirement.specifier
    ]
    assert not outside, "run `make lock`"


def test_the_lock_holds_exact_versions_and_no_address_or_path():
    assert {tuple(clause.operator for clause in pin.specifier) for pin, _ in PINS} == {("==",)}
    assert "/" not in LOCK
