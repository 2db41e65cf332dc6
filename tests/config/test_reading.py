"""Settings that are far too large or too deep: a short InputError, never a traceback or a long wait."""

import json
import os

import pytest

from job_folders import write_job
from sitefold.config.deepspeed_file import file_notes
from sitefold.config.job import open_job, read_private_file
from sitefold.config.reading import nest, parse_assignment
from sitefold.errors import InputError
from sitefold.runs.job_copy import copy_job

MANY = 100_000
TOML = {
    "large": ("# filler\n" * 300_000, "2 MB"),
    "deep array": ("a = " + "[" * MANY + "]" * MANY, "32 levels"),
    "deep table": ("a = " + "{a=" * MANY + "1" + "}" * MANY, "32 levels"),
    "deep after quotes": ('a = ["""x"""", ' + "[" * MANY, "32 levels"),
    "dotted key": ("a." * MANY + "a = 1", "32 levels"),
    "quoted dotted key": ('"=".' * MANY + "a = 1", "32 levels"),
    "dotted header": ("[" + "a . " * MANY + "a]", "32 levels"),
    "dotted keys in tables": ("a = " + ("{" + "a." * 30 + "a=") * 30 + "1" + "}" * 30, "32 levels"),
    "decimal": ("[train]\nsteps = " + "9" * MANY, "40 digits"),
    "hexadecimal": ("[train]\nsteps = 0x" + "f" * MANY, "40 digits"),
    "unknown keys": ("".join(f"key{n} = 1\n" for n in range(20_000)), "19,990 more"),
    "long key": ("k" * MANY + " = 1", "unknown key"),
    "long header twice": (f"[{'k' * MANY}]\n" * 2, "not valid TOML"),
    "open strings": ('a = "' + '\\"' * MANY, "not valid TOML"),
    "long list": (f"[train]\nlr = {[1] * MANY}", "train.lr"),
    "long text": (f"[data]\npath = '{'p' * MANY}'", "1,000 characters"),
    "long file name": (f"[data]\npath = '{'p' * 300}'", "no usable path"),
    "null in a path": ('[data]\npath = "a\\u0000b"', "no usable path"),
    "ranks": ("[train]\nranks = 1_000_000_000", "limit is 10,000"),
    "batch": (f"[train]\nbatch_size = {10**30}", "Lower it"),
}
JSON = {
    "large": (" " * 2_000_001 + "{}", "2 MB"),
    "deep array": ('{"a":' + "[" * MANY + "]" * MANY + "}", "32 levels"),
    "deep object": ('{"a":' * MANY + "1" + "}" * MANY, "32 levels"),
    "number": ('{"a":' + "9" * MANY + "}", "40 digits"),
    "no object": ("[]", "one JSON object"),
}
DEEPSPEED = JSON | {
    "long value": (json.dumps({"fp16": [1] * MANY}), "should be an object"),
    "parts": ('{"gradient_accumulation_steps": 1e12}', "limit is 100,000"),
}


def refusal(action, *arguments):
    with pytest.raises(InputError) as caught:
        action(*arguments)
    assert len(str(caught.value)) < 3000
    return str(caught.value)


@pytest.fixture
def job(tmp_path):
    return write_job(tmp_path / "job", {"deepspeed.config": str(write(tmp_path / "ds.json", "{}"))})


def write(file, text):
    file.write_text(text)
    return file


def use(job):
    opened = open_job(job)
    opened.check_sites()
    copy_job(opened, job.parent / "copy")


@pytest.mark.parametrize("case", TOML)
def test_a_settings_file(job, case):
    text, cause = TOML[case]
    file = write(job / "app/config/job.toml", text)
    assert cause in refusal(open_job, job)
    assert cause in refusal(read_private_file, file)


@pytest.mark.parametrize("case", DEEPSPEED)
def test_a_deepspeed_file(job, case):
    text, cause = DEEPSPEED[case]
    write(job / "app/config/job-ds.json", text)
    assert cause in refusal(use, job)


@pytest.mark.parametrize("keys", [[f"key{n}" for n in range(MANY)], ["k" * MANY]], ids=["many", "long"])
def test_the_notes_on_keys_that_deepspeed_ignores_stay_short(job, keys):
    write(job / "app/config/job-ds.json", json.dumps(dict.fromkeys(keys, 1)))
    assert 0 < len("".join(file_notes(open_job(job).site_settings("site-1")))) < 3000


@pytest.mark.parametrize("case", JSON)
def test_the_meta_file(job, case):
    text, cause = JSON[case]
    write(job / "meta.json", text)
    assert cause in refusal(use, job)


@pytest.mark.parametrize(
    "name",
    [
        "meta.json",
        "app/custom/x.py",
        *(f"app/config/{n}" for n in ("job.toml", "job-ds.json", "config_fed_server.json")),
    ],
)
def test_a_pipe_is_never_opened(job, name):
    (job / name).unlink(missing_ok=True)
    os.mkfifo(job / name)
    assert "a pipe" in refusal(use, job)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("seed=" + "[" * MANY, "32 levels"),
        ("a." * MANY + "a=1", "32 levels"),
        ("seed=" + "9" * MANY, "40 digits"),
        ("s" * MANY, "KEY=VALUE"),
        ("federation.sites=1000000000", "limit is 10,000"),
    ],
    ids=["deep", "dotted", "number", "no value", "sites"],
)
def test_a_flag(flag, cause):
    assert cause in refusal(lambda: open_job("digits_ddp", dict([parse_assignment(flag)])))


def test_settings_from_python():
    endless = {}
    endless["train"] = endless
    for settings, cause in [
        (endless, "32 levels"),
        ({"seed": 10**5000}, "40 digits"),
        ({"data.classes": ["cat"] * 10**6}, "2 MB"),
        ({f"key{n}": 1 for n in range(MANY)}, "99,990 more"),
        ({1: 1}, "should be text"),
    ]:
        assert cause in refusal(open_job, "digits_ddp", settings)


def test_real_use_is_far_inside_the_limits(job):
    classes = [f"n{number:08d} [a.k.a. {{'#\"" for number in range(22_000)]
    sites = {f"sites.site-{number}.train.lr": 0.1 for number in range(1, 1001)}
    copy_job(open_job(job, {"data.classes": classes, "seed": 2**127} | sites), job.parent / "large")
    with (job.parent / "large/app/config/job.toml").open("a") as file:
        file.write("# " + ".[" * 100)
    assert open_job(job.parent / "large").site_settings("site-1000").data.classes == classes


def test_a_later_override_displaces_an_earlier_one_and_leaves_the_callers_tables_alone():
    train = {"epochs": 1}
    assert nest({"train": train, "train.steps": 2}) == {"train": {"steps": 2}}
    assert train == {"epochs": 1}
