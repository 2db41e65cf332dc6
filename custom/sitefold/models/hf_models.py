"""Building an `hf:` model with the task's head and its LoRA adapters, and reading and writing its image processor."""

import copy
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from accelerate import init_empty_weights
from PIL import Image
from safetensors import safe_open
from torch import nn
from transformers.pytorch_utils import Conv1D

from sitefold.config.declarations import kind_of, named_target
from sitefold.config.reading import read_json_object
from sitefold.config.schema import Lora, Settings
from sitefold.data.images.decoding import EVALUATION_CROP
from sitefold.data.images.preprocessing import ImagePreprocessing
from sitefold.data.names import name_key, some_of
from sitefold.data.text.tokens import explaining, has_tokenizer, load_config, load_tokenizer
from sitefold.errors import InputError
from sitefold.models.hf_files import weight_files
from sitefold.plugins import Target, is_own
from sitefold.protocol.summaries import AgreedSchema, Preprocessing
from sitefold.tensors import PINNED, placeholder

PROCESSOR_FILE = "preprocessor_config.json"
_STORED_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}
_PROBLEMS = {Target.VALUES: "regression", Target.FLAGS: "multi_label_classification"}
_GENERATOR, _TEXT_CLASSIFIER = transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification
_ADAPTABLE = (nn.Linear, Conv1D, nn.Conv2d, nn.Embedding)
_DRAWN_AT_RANDOM = (".lora_A.", ".lora_embedding_B.")  # an adapter's other factor starts as zero
_COLOUR = (51, 102, 204)


def build_pretrained(settings: Settings, agreed: AgreedSchema, initial: bool) -> nn.Module:
    """Build the model of `located` settings. Its weights stay in their mapped files until an engine takes them.

    Unless it is the `initial` one, what the server will send has no values yet.
    """
    folder, form = str(settings.model.hf), named_target(settings.model) or agreed.task or Target.CLASS
    config = load_config(folder)
    if settings.model.dropout is not None:
        for name, value in config.to_dict().items():
            if ("dropout" in name or name.endswith("_pdrop")) and type(value) in (int, float):
                setattr(config, name, settings.model.dropout)
    auto = _class_for(config, form, settings.data.name, folder)
    old_classes = list(config.id2label.values())
    if form != Target.TOKENS:
        names, outputs = agreed.classes or [], settings.model.outputs or agreed.outputs
        config.id2label = dict(enumerate([*names, *map(str, range(len(names), outputs))]))
        config.label2id = {name: label for label, name in config.id2label.items()}
        config.problem_type = _PROBLEMS.get(form)
    if auto is _TEXT_CLASSIFIER and has_tokenizer(folder):
        _set_padding(config, load_tokenizer(folder).pad_token_id)
    with explaining(folder, "the model"):
        with init_empty_weights(include_buffers=False):
            model = auto.from_config(config, dtype=torch.float32, trust_remote_code=False)
        model.generation_config = getattr(model, "generation_config", None)
        if Path(folder, "generation_config.json").exists() and model.can_generate():  # it names the end of a turn
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder, local_files_only=True)
        empty = {key: placeholder(one.shape) if one.is_meta else one for key, one in model.state_dict().items()}
        values, fresh = _read(auto, config, folder) if initial or settings.lora else (empty, set())
        _check_trunk(model, fresh, folder)
        if initial:
            _order_head(model, values, old_classes)
            _check_ties(model, values, folder)
        model.load_state_dict(values, assign=True)
        model.tie_weights()
    model.config.use_cache = False
    if settings.train.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise InputError(f"{type(model).__name__} does not support train.gradient_checkpointing. Remove it.")
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return _with_adapters(model, settings.lora, _new_modules(model, fresh, form), auto) if settings.lora else model


def _class_for(config: Any, form: str, data: str, folder: str) -> Any:
    """The class of transformers for the task, which the model must be able to do."""
    kind = type(config)
    if config.model_type == "xlnet":
        raise InputError(f"{folder} is an XLNet, which reads a text from its padded end. Take another model.")
    reads_text = kind in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if form == Target.TOKENS:
        # An encoder would see the token that it is to predict, and score a perplexity that means nothing.
        is_encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
        fits = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not is_encoder and not config.is_encoder_decoder
        auto, purpose = _GENERATOR, "continue a text, as GPT-2 or Llama can. To classify texts, set data.target"
    elif kind_of(data).has_texts or (is_own(data) and reads_text):
        auto, fits, purpose = _TEXT_CLASSIFIER, reads_text, "classify texts"
    else:
        auto = transformers.AutoModelForImageClassification
        fits = kind in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
        purpose = 'classify images. For texts, set data.name = "text"'
    if not fits:
        raise InputError(f"{folder} is a {config.model_type} model, which cannot {purpose}. Or take another model.")
    return auto


def _set_padding(config: Any, token: int) -> None:
    """Name the token that batches are padded with, since a decoder finds a text's last token by it."""
    for part in (config, config.get_text_config()):
        is_encoder = type(part) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if not is_encoder or getattr(part, "pad_token_id", None) is None:
            part.pad_token_id = token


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
            cure = f'Set "tie_word_embeddings": false in the config.json of {folder}'
            raise InputError(f"The model ties {tied} to {source}, and its weights differ there. {cure}.")


def _check_trunk(model: Any, fresh: set[str], folder: str) -> None:
    trunk = f"{model.base_model_prefix}."
    if lacking := sorted(key for key in fresh if key.startswith(trunk) and ".pooler." not in key):
        cause = f"{some_of(lacking, 3)} is missing, or has another shape"
        raise InputError(f"The weights in {folder} do not fit its config.json: {cause}. Download or save it again.")


def _new_modules(model: Any, fresh: set[str], form: str) -> list[str]:
    """The modules that train whole beside adapters: a classifier's head, and any that the files have no weights for."""
    trunk = model.base_model_prefix
    heads = [name for name, child in model.named_children() if name != trunk and list(child.parameters())]
    heads = [name for name in heads if form != Target.TOKENS or any(key.startswith(f"{name}.") for key in fresh)]
    return heads + sorted({key.rpartition(".")[0] for key in fresh if key.startswith(f"{trunk}.")})


def _with_adapters(model: Any, lora: Lora, trained_whole: list[str], auto: Any) -> nn.Module:
    """Wrap a model so that only its LoRA adapters and the modules in `trained_whole` train, in fp32."""
    import peft

    layers = {name: module for name, module in model.named_modules() if isinstance(module, _ADAPTABLE)}
    kinds = sorted({name.rpartition(".")[2] for name in layers if not name[-1].isdigit()})
    choice = f'Its layers are {some_of(kinds, 20)}; ["all-linear"] takes all linear ones.'
    is_all = lora.targets == ["all-linear"]
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    for target in lora.targets if lora.targets and not is_all else ():  # peft would pass over one that matches nothing
        if not (matched := [layer for name, layer in layers.items() if f".{name}".endswith(f".{target}")]):
            raise InputError(f"lora.targets: {target!r} matches no layer of the model. {choice}")
        if any(uses[id(layer.weight)] > 1 for layer in matched):
            raise InputError(f"lora.targets: {target!r} shares its weights, so it cannot be merged. Leave it out.")
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules="all-linear" if is_all else lora.targets,
        modules_to_save=trained_whole or None,
        task_type={_GENERATOR: "CAUSAL_LM", _TEXT_CLASSIFIER: "SEQ_CLS"}.get(auto),
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it for each layer as that needs it
            adapted = peft.get_peft_model(model, config)
    except ValueError as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise InputError(f"peft cannot adapt the model: {cause}. Set lora.targets. {choice}") from None
    trained = {key: parameter for key, parameter in adapted.named_parameters() if parameter.requires_grad}
    setattr(adapted, PINNED, adapted.state_dict(keep_vars=True).keys() - trained.keys())
    for key, parameter in trained.items():
        parameter.data = parameter.data.float()
        parameter.requires_grad_(not (lora.frozen_a and any(part in key for part in _DRAWN_AT_RANDOM)))
    return adapted


def image_preprocessing(folder: Path, any_size: bool) -> Preprocessing:
    """The processor's size, mean and deviation, measured on flat pictures, since its file omits most of its steps."""
    config = read_json_object(folder / "config.json")
    size = config.get("image_size")
    if not any(folder.glob("*processor_config.json")) and "pretrained_cfg" not in config:  # the last is timm's
        return Preprocessing(size=size if isinstance(size, int) else None)
    black, white, colour = _processed(folder, "L" if config.get("num_channels") == 1 else "RGB")
    if black.ndim != 3 or len(black) not in (1, 3):
        raise _unsupported(folder, f"gives inputs of the shape {list(black.shape)}, which are no pictures")
    if black.shape == white.shape:  # else it keeps each picture's own size
        size = black.shape[1]
        if black.shape[2] != size and not any_size:
            cure = "If the model takes squares too, set data.image_size. Or use"
            raise _unsupported(folder, f"gives pictures of {black.shape[2]} × {size}, which are not square", cure)
    low, high = (picture[:, picture.shape[1] // 2, picture.shape[2] // 2] for picture in (black, white))
    span = high - low
    shades = (colour - low[:, None, None]) / span[:, None, None] * 255
    grey = Image.new("RGB", (1, 1), _COLOUR).convert("L").getpixel((0, 0))
    given = np.array(_COLOUR if len(low) == 3 else [grey])
    order = next((step for step in (1, -1) if np.allclose(shades, given[::step, None, None], atol=0.1)), None)
    if order is None:
        raise _unsupported(folder, "pads pictures, or does more to their colours than scale and reorder them")
    mean, deviation = ([float(f"{value:.6g}") + 0 for value in row[::order]] for row in (-low / span, 1 / span))
    return Preprocessing(size=size if isinstance(size, int) else None, mean=mean, deviation=deviation, bgr=order < 0)


def _processed(folder: Path, mode: str) -> list[np.ndarray]:
    """What the processor makes of a black picture, a white one of another size, and a coloured one."""
    pictures = [Image.new("RGB", (side, side), fill) for side, fill in ((64, "black"), (96, "white"), (64, _COLOUR))]
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        inputs = [processor(one.convert(mode), return_tensors="pt") for one in pictures]
        return [one["pixel_values"][0].double().numpy() for one in inputs]
    except Exception as error:  # each processor has its own
        raise _unsupported(folder, f"gives no pixel_values here ({error!r})") from None


def _unsupported(folder: Path, reason: str, cure: str = "Use") -> InputError:
    cause = f"Sitefold cannot prepare images as the processor in {folder} does: it {reason}"
    return InputError(f'{cause}. {cure} it in a loader of your own: data.name = "my_file:load".')


def processor_config(steps: ImagePreprocessing) -> dict[str, Any]:
    """The config of a processor that does as the run does: BiT's, or MobileViT's to put blue first."""
    side, (mean, deviation) = steps.input_size, steps.normalize
    if steps.bgr and ({*mean}, {*deviation}) != ({0}, {1}):
        raise InputError("No processor of transformers both normalises and puts blue first, as this run does.")
    square, shorter = {"height": side, "width": side}, side if steps.small else round(side / EVALUATION_CROP)
    return {
        "image_processor_type": "MobileViTImageProcessor" if steps.bgr else "BitImageProcessor",
        "size": {"shortest_edge": shorter} if steps.crop else square,
        "crop_size": square,
        "resample": 2,  # bilinear
        "do_convert_rgb": steps.channels == 3 or len(mean) == 3,
        "image_mean": mean[0] if len(mean) == 1 else list(mean),
        "image_std": deviation[0] if len(deviation) == 1 else list(deviation),
    }
