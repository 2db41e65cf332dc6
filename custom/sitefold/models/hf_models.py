"""An `hf:` model with the task's head. Its weights stay in their mapped files until an engine takes them."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from safetensors import safe_open
from torch import nn

from sitefold.config.declarations import kind_of, named_target
from sitefold.config.schema import Settings
from sitefold.data.names import name_key, some_of
from sitefold.data.text.pretrained import explaining, has_tokenizer, load_config, load_tokenizer
from sitefold.errors import InputError
from sitefold.models.hf_files import weight_files
from sitefold.plugins import Target, is_own
from sitefold.protocol.summaries import AgreedSchema
from sitefold.tensors import placeholder

_STORED_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}
_PROBLEMS = {Target.VALUES: "regression", Target.FLAGS: "multi_label_classification"}
_PEFT_TASKS = {
    transformers.AutoModelForCausalLM: "CAUSAL_LM",
    transformers.AutoModelForSequenceClassification: "SEQ_CLS",
}


def build_pretrained(settings: Settings, agreed: AgreedSchema, initial: bool) -> nn.Module:
    """`settings` are `located`. Without `initial`, what the server will send has no values yet."""
    folder, form = str(settings.model.hf), named_target(settings.model) or agreed.task or Target.CLASS
    config = load_config(folder)
    if settings.model.dropout is not None:
        _set_dropout(config, settings.model.dropout)
    auto = _class_for(config, form, settings.data.name, folder)
    old_classes = list(config.id2label.values())
    if form != Target.TOKENS:
        _describe_head(config, form, agreed, settings.model.outputs or agreed.outputs)
    classifies_text = auto is transformers.AutoModelForSequenceClassification
    if classifies_text and has_tokenizer(folder):
        _set_padding(config, load_tokenizer(folder).pad_token_id)
    with explaining(folder, "the model"):
        with init_empty_weights(include_buffers=False):
            model = auto.from_config(config, dtype=torch.float32, trust_remote_code=False)
            model.generation_config = _generation_config(model, folder)
        empty = {key: placeholder(one.shape) if one.is_meta else one for key, one in model.state_dict().items()}
        values, fresh = _read(auto, config, folder) if initial or settings.lora else (empty, set())
        if initial:
            _order_head(model, values, old_classes)
            _check_ties(model, values, folder)
        model.load_state_dict(values, assign=True)
        model.tie_weights()
    _check_trunk(model, fresh, folder)
    model.config.use_cache = False
    if settings.train.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise InputError(
                f"{type(model).__name__} has no gradient checkpointing. Remove train.gradient_checkpointing."
            )
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if not settings.lora:
        return model
    from sitefold.models.hf.lora import with_adapters

    return with_adapters(model, settings.lora, _new_modules(model, fresh, form), _PEFT_TASKS.get(auto))


def _class_for(config: Any, form: str, data: str, folder: str) -> Any:
    kind = type(config)
    if config.model_type == "xlnet":
        raise InputError(f"{folder} is an XLNet, which reads a text from its padded end. Take another model.")
    reads_text = kind in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if form == Target.TOKENS:
        # An encoder would see the token that it is to predict, and score a perplexity that means nothing.
        is_encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
        fits = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not is_encoder and not config.is_encoder_decoder
        auto, purpose = transformers.AutoModelForCausalLM, "continue a text, as GPT-2 or Llama can"
        purpose += ". To classify texts, set data.target"
    elif kind_of(data).has_texts or (is_own(data) and reads_text):
        auto, fits, purpose = transformers.AutoModelForSequenceClassification, reads_text, "classify texts"
    else:
        fits = kind in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
        auto, purpose = (
            transformers.AutoModelForImageClassification,
            'classify images. For texts, set data.name = "text"',
        )
    if not fits:
        raise InputError(f"{folder} is a {config.model_type} model, which cannot {purpose}. Or take another model.")
    return auto


def _set_dropout(config: Any, rate: float) -> None:
    for name, value in config.to_dict().items():
        if ("dropout" in name or name.endswith("_pdrop")) and type(value) in (int, float):
            setattr(config, name, rate)


def _set_padding(config: Any, token: int) -> None:
    """A decoder finds a text's last token by it, so it must be the one that batches are padded with."""
    for part in (config, config.get_text_config()):
        is_encoder = type(part) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if not is_encoder or getattr(part, "pad_token_id", None) is None:
            part.pad_token_id = token


def _describe_head(config: Any, form: str, agreed: AgreedSchema, outputs: int) -> None:
    names = agreed.classes or []
    config.id2label = dict(enumerate([*names, *map(str, range(len(names), outputs))]))
    config.label2id = {name: label for label, name in config.id2label.items()}
    config.problem_type = _PROBLEMS.get(form)


def _generation_config(model: Any, folder: str) -> Any:
    """It names the tokens that end a chat's turn."""
    if Path(folder, "generation_config.json").exists() and model.can_generate():
        return transformers.GenerationConfig.from_pretrained(folder, local_files_only=True)
    return getattr(model, "generation_config", None)


def _read(auto: Any, config: Any, folder: str) -> tuple[dict[str, torch.Tensor], set[str]]:
    """The tensors under the model's own names, and the keys of those that the files do not have.

    Asked for the type that the files hold, transformers gives views of them and copies nothing.
    """
    stored = set()
    for path in weight_files(Path(folder)):
        with safe_open(path, "pt") as file:
            stored |= {kind for key in file.keys() if "F" in (kind := file.get_slice(key).get_dtype())}  # noqa: SIM118
    loaded, report = auto.from_pretrained(
        folder,
        config=copy.deepcopy(config),
        dtype=_STORED_TYPES.get(stored.pop(), torch.float32) if len(stored) == 1 else torch.float32,
        use_safetensors=True,
        trust_remote_code=False,
        local_files_only=True,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    values = loaded.state_dict()
    for key, buffer in loaded.named_buffers():
        if key in values:  # a view would keep the whole file mapped
            values[key] = buffer.to(torch.float32 if buffer.is_floating_point() else buffer.dtype, copy=True)
    loaded.to_empty(device="meta")  # it lives until the next collection of garbage, and must not hold the files
    return values, {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}


def _order_head(model: Any, values: dict[str, torch.Tensor], old_classes: list[str]) -> None:
    """A head that was trained on the same classes in another order keeps what it knows of each."""
    old, new = ([name_key(name) for name in names] for names in (old_classes, model.config.id2label.values()))
    if old == new or sorted(old) != sorted(new):
        return
    layers = (name for name, part in model.named_modules() if getattr(part, "out_features", None) == len(new))
    if (last := [*layers][-1:]) and not last[0].startswith(f"{model.base_model_prefix}."):
        for key in {f"{last[0]}.weight", f"{last[0]}.bias"} & values.keys():
            values[key] = values[key][[old.index(name) for name in new]]


def _check_ties(model: Any, values: dict[str, torch.Tensor], folder: str) -> None:
    for tied, source in model.all_tied_weights_keys.items():
        if values[tied].data_ptr() != values[source].data_ptr() and not values[tied].equal(values[source]):
            raise InputError(
                f"The config.json in {folder} ties {tied} to {source}, and the weights have other values for it. "
                'Set "tie_word_embeddings": false there.'
            )


def _check_trunk(model: Any, fresh: set[str], folder: str) -> None:
    trunk = f"{model.base_model_prefix}."
    if lacking := sorted(key for key in fresh if key.startswith(trunk) and ".pooler." not in key):
        raise InputError(
            f"The weights in {folder} do not fit its config.json: {some_of(lacking, 3)} is missing, or has another "
            "shape. Download or save the model again."
        )


def _new_modules(model: Any, fresh: set[str], form: str) -> list[str]:
    """Those that train whole beside the adapters: a classifier's head, and whatever the files have no weights for."""
    trunk = model.base_model_prefix
    heads = [name for name, child in model.named_children() if name != trunk and list(child.parameters())]
    heads = [name for name in heads if form != Target.TOKENS or any(key.startswith(f"{name}.") for key in fresh)]
    return heads + sorted({key.rpartition(".")[0] for key in fresh if key.startswith(f"{trunk}.")})
