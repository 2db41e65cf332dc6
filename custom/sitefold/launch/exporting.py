"""`sitefold export-model`: a trained `hf:` model as a folder that peft or transformers loads."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from sitefold.errors import InputError
from sitefold.files import write_error, write_json
from sitefold.launch.trained import TrainedModel
from sitefold.report.model_card import CLASSES_FILE, Card, write_card


def export(model: TrainedModel, folder: Path, merge: bool) -> str:
    """The library that loads it. The folder appears whole, or not at all."""
    if not model.settings.model.hf:
        raise InputError(f"export-model is for hf: models. This run's {model.file} is a plain state dict: load that.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder. Choose a new one.")
    is_adapter, folder = bool(model.settings.lora) and not merge, folder.resolve()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
            _write(model, draft := Path(scratch, "model"), is_adapter)
            if folder.exists():  # it may be the user's working folder, which must stay the same one
                for file in draft.iterdir():
                    shutil.move(file, folder)
            else:
                draft.rename(folder)
    except OSError as error:
        raise write_error(folder, error) from error
    return "peft" if is_adapter else "transformers"


def _write(model: TrainedModel, folder: Path, is_adapter: bool) -> None:
    from sitefold.data.images.decoding import IMAGE_DATA
    from sitefold.data.images.recipe import Recipe
    from sitefold.data.text.pretrained import has_tokenizer, load_tokenizer
    from sitefold.data.text.tokens import Tokenizer
    from sitefold.models.hf import images

    settings, pin = model.settings, model.survey.preprocessing.pin
    assert pin and settings.model.hf
    module: Any = model.module
    base, plain = model.name.removeprefix("hf:"), module.get_base_model() if settings.lora else module
    if is_adapter:
        adapter = module.active_peft_config
        adapter.base_model_name_or_path, adapter.revision = base, pin.revision
        module.save_pretrained(folder, save_embedding_layers=False)
    else:
        plain.config.use_cache = True
        (module.merge_and_unload(safe_merge=True) if settings.lora else module).save_pretrained(folder)
    tokenizer = load_tokenizer(settings.model.hf) if has_tokenizer(settings.model.hf) else None
    if tokenizer:
        tokenizer.padding_side = tokenizer.padding_side if model.task.name == "generate" else "right"
        tokenizer.save_pretrained(folder)
    if tokenizer and model.task.name == "generate":
        generation = plain.generation_config
        generation.eos_token_id = Tokenizer(settings.model.hf, None).end_tokens(generation.eos_token_id) or None
        generation.to_json_file(folder / "generation_config.json")
    if settings.data.name in IMAGE_DATA:
        write_json(folder / images.FILE, images.processor_config(Recipe.of(settings.data)))
    classes = None if model.task.name == "generate" else list(plain.config.id2label.values())
    if classes:
        write_json(folder / CLASSES_FILE, classes)
    card = Card(
        base=base,
        revision=pin.revision,
        model_class=type(plain).__name__,
        is_adapter=is_adapter,
        task=model.task.name,
        classes=classes,
        padding=getattr(plain.config, "pad_token_id", None) if tokenizer and classes else None,
        round=model.round,
        score=model.score,
        settings=settings,
    )
    write_card(folder / "README.md", card)
