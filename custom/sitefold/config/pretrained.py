"""Settings on `hf:` models, adapters and texts that contradict each other, or would do nothing."""

from sitefold.config.schema import Settings

_FOR_TEXT = ("text", "prompt", "completion", "max_length")
_NOT_FOR_TEXT = ("labels", "intensity", "image_size", "normalize", "skip_unreadable", "time", "event")


def pretrained_refusals(settings: Settings) -> list[str]:
    model, data = settings.model, settings.data
    for_hf = {
        "[lora]": settings.lora,
        "model.revision": model.revision,
        "model.dropout": model.dropout is not None,
        "train.gradient_checkpointing": settings.train.gradient_checkpointing,
        'data.name = "text"': data.name == "text",
    }
    is_text, generates = data.name == "text", model.task == "generate"
    unsound = {
        **{
            f'{what} needs a pretrained model from Hugging Face. Set model.name = "hf:NAME"': given and not model.hf
            for what, given in for_hf.items()
        },
        **{f'data.{key} is for data.name = "text". Remove it': getattr(data, key) and not is_text for key in _FOR_TEXT},
        **{f"data.{key} is not for texts. Remove it": getattr(data, key) and is_text for key in _NOT_FOR_TEXT},
        "train.script builds its own model, so an hf: model.name would do nothing. Load it in the script": (
            model.hf and settings.train.script
        ),
        "An hf: model has its own first weights. To go on from a run, write its model out with `sitefold export-model "
        '--merge`, and set model.name = "hf:FOLDER" in place of model.checkpoint': model.hf and model.checkpoint,
        "An hf: model classifies texts or images, or continues texts. For a table, masks or survival, take another": (
            model.hf and (data.name in ("table", "boolops") or model.task in ("segment", "survival"))
        ),
        "base.path and base.from_server are two sources of one model. Keep one": (
            settings.base.path and settings.base.from_server
        ),
        'data.collate is for a data set of your own, data.name = "my_file:load". Remove it': (
            data.collate and ":" not in data.name and not settings.train.script
        ),
        'model.task = "generate" needs data.name = "text", or a data set of your own': (
            generates and not is_text and ":" not in data.name and not settings.train.script
        ),
        "data.prompt and data.completion go together. Set both, or data.text alone": (
            bool(data.prompt) != bool(data.completion) or (data.prompt and data.text)
        ),
        "data.target is for classifying a text, and this job learns to write texts. Remove it, or set data.text and "
        "leave model.task out": is_text and data.target and (generates or data.prompt),
        f"The task {model.asked_task} needs data.target, the column or key to predict": (
            is_text and not data.target and model.asked_task not in (None, "generate")
        ),
        "data.classes needs data.target, the column or key that has them": is_text and data.classes and not data.target,
    }
    return [reason for reason, applies in unsound.items() if applies]
