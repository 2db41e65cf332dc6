"""Every `section.key` that a message, a comment in a job or a page names is a real setting."""

import ast
import re
from pathlib import Path

from pydantic import BaseModel

from sitefold.config.schema import Lora, Privacy, PrivateFile, Settings

ROOT = Path(__file__).parents[1]
SECTIONS = [*Settings(), *PrivateFile(), ("lora", Lora()), ("privacy", Privacy())]
KEYS = {f"{name}.{key}" for name, one in SECTIONS if isinstance(one, BaseModel) for key in type(one).model_fields}
ANY_SECTION = "|".join({key.partition(".")[0] for key in KEYS})
NAMED = re.compile(rf"(?<![\w./-])((?:{ANY_SECTION})\.[a-z_]\w*)\b(?![(/]|:[A-Z])")  # no call, path or module:Class
# Files, and libraries' own names.
NO_KEYS = re.compile(r"\.(py|md|jsonl?|csv|pt|safetensors|toml|txt|onnx|db|initialize|zero|generation_config|module)$")


def texts():
    for file in (ROOT / "custom/sitefold").rglob("*.py"):
        nodes = ast.walk(ast.parse(file.read_text("utf-8")))
        yield from ((file, node.value) for node in nodes if isinstance(getattr(node, "value", None), str))
    for file in (ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("jobs/*/app/config/job.toml")):
        yield file, re.sub(r"(?s)```(python|diff).*?```", "", file.read_text("utf-8"))


def test_every_key_that_is_named_exists():
    named = {(file.name, name) for file, text in texts() for name in NAMED.findall(text) if not NO_KEYS.search(name)}
    assert ("huggingface.py", "model.best_by") in named
    assert sorted((file, name) for file, name in named if name not in KEYS) == []
