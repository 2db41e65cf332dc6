"""The README.md of an exported model. It names no site, and quotes no class or column, which are users' text."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sitefold.metrics.catalog import METRICS
from sitefold.runs.events import describe_score
from sitefold.settings.schema import Settings

CLASSES_FILE = "classes.json"


@dataclass(frozen=True)
class Card:
    base: str  # its name on the hub, or its folder
    revision: str | None
    model_class: str
    is_adapter: bool
    task: str
    classes: list[str] | None
    padding: int | None
    round: int
    score: dict[str, Any] | None
    settings: Settings


def write_card(path: Path, card: Card) -> None:
    lora, data, on_hub = card.settings.lora, card.settings.data, bool(card.revision)
    head = [f"library_name: {'peft' if card.is_adapter else 'transformers'}", "tags: [federated-learning]"]
    head += [f"base_model: {json.dumps(card.base)}"] * on_hub
    origin = f"`{card.base}` at revision `{card.revision}`" if on_hub else "a model in a local folder"
    method = f"LoRA of rank {lora.rank}{'' if card.is_adapter else ', merged into the base'}" if lora else "all weights"
    facts = [
        f"Task: {card.task}. Trained: {method}. Federated with Sitefold; this is the model after round {card.round}."
    ]
    if card.score:
        figures = describe_score(card.score, [name for name in METRICS if name in card.score])
        facts.append(f"On the sites' own {'validation' if data.validation else 'test'} data: {figures}.")
    if card.classes:
        facts.append(f"`{CLASSES_FILE}` names its {len(card.classes):,} outputs, in order.")
    if data.prompt:
        facts.append("A prompt and its completion were joined with nothing between them.")
    if data.max_length:
        facts.append(f"It was shown at most {data.max_length:,} tokens at once.")
    facts.append("The base's licence and limits apply. A model can give away what it was trained on.")
    lines = ["---", *head, "---", "", f"# Fine-tuned from {origin}", "", *(f"- {fact}" for fact in facts), ""]
    path.write_text("\n".join([*lines, "```python", *_loading(card), "```", ""]), "utf-8")


def _loading(card: Card) -> list[str]:
    stops = card.is_adapter and card.task == "generate"  # the base may not know the token that ends an answer
    start = [f"from transformers import {'GenerationConfig, ' * stops}{card.model_class}", ""]
    folder = 'folder = "."  # where this file is'
    if not card.is_adapter:
        return [*start, folder, f"model = {card.model_class}.from_pretrained(folder)"]
    arguments = [repr(card.base), *[f"revision={card.revision!r}"] * bool(card.revision), 'dtype="float32"']
    arguments += ["id2label=dict(enumerate(classes))", "ignore_mismatched_sizes=True"] * bool(card.classes)
    arguments += [f"pad_token_id={card.padding}"] * (card.padding is not None)
    return [
        *["import json", "from pathlib import Path", ""] * bool(card.classes),
        "from peft import PeftModel",
        *start,
        folder,
        *[f'classes = json.loads(Path(folder, "{CLASSES_FILE}").read_text("utf-8"))'] * bool(card.classes),
        f"base = {card.model_class}.from_pretrained(",
        *(f"    {argument}," for argument in arguments),
        ")",
        *["base.generation_config = GenerationConfig.from_pretrained(folder)"] * stops,
        "model = PeftModel.from_pretrained(base, folder)",
    ]
