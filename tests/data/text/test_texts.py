"""Texts as users save them, and the tokens that they become."""

import json

import pytest
import torch

from commands import result, weights
from data_support import CPU
from hf_support import records, tiny_model, write_lines
from in_memory import federate
from job_folders import write_own_job
from sitefold.config.schema import Data, Model
from sitefold.data.base import Request
from sitefold.data.source import open_source
from sitefold.errors import InputError

pytestmark = pytest.mark.xdist_group("hf")
CHAT = [
    {"role": "system", "content": "be brief"},
    {"role": "user", "content": "yes"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "and?"},
    {"role": "assistant", "content": "no"},
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("base"), "llama")


def everything(path, base, **data):
    source = open_source(Data(name="text", path=str(path), **data), 0, model=Model(name=f"hf:{base}"))
    site = source.site_data(source.summary(), 0, 1)
    return [next(part.batches([Request(torch.arange(len(part)))], CPU)).tensors for part in (site.train, site.test)]


ROWS = [{"text": f'{row["a"]}, "{number}" é', "label": row["colour"]} for number, row in enumerate(records(20, 0))]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def as_csv(separator, header="text,label"):
    cells = ((f'"{row["text"].replace(chr(34), 2 * chr(34))}"', row["label"]) for row in ROWS)
    return "\n".join([header.replace(",", separator), *map(separator.join, cells)])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("windows.jsonl", ("\r\n".join(LINES) + "\r\n\r\n").encode("utf-8-sig")),
        ("gaps.JSONL", "\n\n".join(LINES[::-1]).encode()),
        ("wide.jsonl", "\n".join(LINES).encode("utf-16")),
        ("case.ndjson", "\n".join(LINES[:5] + [line.replace('"text"', '"Text"') for line in LINES[5:]]).encode()),
        ("array.json", json.dumps(ROWS, indent=2).encode()),
        ("plain.csv", as_csv(",").encode()),
        ("excel.csv", f"Export of May\n\n{as_csv(';', 'TEXT,Label')}\n;\n".encode("cp1252")),
    ],
)
def test_files_as_users_save_them_give_the_same_samples(tmp_path, base, name, content):
    (tmp_path / name).write_bytes(content)
    clean = everything(write_lines(tmp_path / "clean.jsonl", ROWS), base, target="label")
    torch.testing.assert_close(everything(tmp_path / name, base, target="label"), clean)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"text": "cut', "line 3 is not JSON"),
        ('"only text"', "line 3 is not an object"),
        ('{"txt": "a"}', "line 3: 'text' is missing or empty"),
        ('{"text": " "}', "line 3: 'text' is missing or empty"),
        ('{"text": "a", "TEXT": "b"}', "line 3 has the key 'TEXT' twice"),
        ('{"text": "\\ud83d"}', "line 3 holds half of a character"),
        ('{"text": {"a": 1}}', "line 3: 'text' is not text"),
        ("[" * 100_000, "line 3 is nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named(tmp_path, base, line, words):
    (file := tmp_path / "texts.jsonl").write_text("\n".join([LINES[0], "", line, *LINES]))
    with pytest.raises(InputError, match=words):
        everything(file, base)


@pytest.mark.parametrize(
    ("chat", "words"),
    [(CHAT[:2], "line 2 has no turn"), ([{"from": "human"}], "line 2: turn 1"), ("hello", "line 2: the chat is not")],
)
def test_a_bad_chat_is_named(tmp_path, base, chat, words):
    with pytest.raises(InputError, match=words):
        everything(write_lines(tmp_path / "chats.jsonl", [{"messages": CHAT}, {"messages": chat}]), base)


@pytest.mark.parametrize("target", [{}, {"target": "colour"}])
def test_a_column_that_could_name_patients_is_asked_about(tmp_path, base, target):
    rows = [{"text": row["q"], "colour": row["colour"], "akte": f"K-{n // 3}"} for n, row in enumerate(records(90, 0))]
    file = write_lines(tmp_path / "notes.jsonl", rows)
    with pytest.raises(InputError, match=r'data\.group = "akte"'):
        everything(file, base, **target)
    assert sum(len(side["labels"]) for side in everything(file, base, group=False, **target)) == 90
    assert all(len(side["labels"]) % 3 == 0 for side in everything(file, base, group="akte", **target))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("flags.jsonl", lambda text, flags: json.dumps({"text": text, "labels": flags})),
        ("flags.jsonl", lambda text, flags: json.dumps({"text": text, "labels": list(map(bool, flags))})),
        ("flags.csv", lambda text, flags: f'{text},"{list(map(float, flags))}"'),
    ],
)
def test_a_list_of_flags_has_a_place_for_each_label(tmp_path, base, name, write):
    flags = [[number & 1, number >> 1 & 1, number >> 2] for number in range(8)]
    lines = ["text,labels"] * name.endswith("csv") + [write("a" * size, one) for size, one in enumerate(flags, 1)]
    (tmp_path / name).write_text("\n".join(lines))
    sides = everything(tmp_path / name, base, target="labels", classes=["rash", "cough", "fever"])
    found = {
        int(n): one.tolist()
        for side in sides
        for n, one in zip(side["attention_mask"].sum(1), side["labels"], strict=True)
    }
    assert [found[size] for size in sorted(found)] == flags


OWN_DICTS = """
class Two(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.layer = nn.Linear(8, n)
    def forward(self, left, right):
        return self.layer(left - 2 * right)
build = Two

def load(path, train):
    return [{"right": x, "label": int(x[0] > 0), "left": x.flip(0)} for x in noise(train, 24, 8)]
"""


def test_a_dicts_keys_name_the_models_arguments(tmp_path):
    job, mine = write_own_job(tmp_path / "job", OWN_DICTS)
    run, model = federate(tmp_path / "run", job=job), mine.build(2)
    model.load_state_dict(weights(run))
    batch = torch.utils.data.default_collate(mine.load(None, False))
    loss = torch.nn.functional.cross_entropy(model(batch["left"], batch["right"]), batch["label"])
    assert result(run)["final"]["loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("code", "settings", "words"),
    [
        ("load = lambda path, train: [{'x': [1.0], 'y': 0}] * 9", {}, "one of `labels` and `label`"),
        ("load = lambda path, train: [{'x': [1.0] * n, 'label': 0} for n in (1, 2, 3)]", {}, "data.collate"),
        (
            "collate = lambda rows: (torch.zeros(8, len(rows)), torch.zeros(len(rows)))",
            {"data.collate": "MINE:collate"},
            "batch first",
        ),
    ],
)
def test_a_bad_sample_or_collate_is_explained(tmp_path, code, settings, words):
    with pytest.raises(InputError, match=words):
        federate(tmp_path / "run", job=write_own_job(tmp_path / "job", code, settings)[0])
