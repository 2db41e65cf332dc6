"""What a new run fixes at its start: its preprocessing, training defaults, targets' scale and first model."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from sitefold.config.defaults import choose_defaults, fits_table_by_default
from sitefold.config.schema import Data, Settings
from sitefold.data.images.decoding import IMAGE_DATA
from sitefold.data.names import column_key, some_of
from sitefold.data.tables.centring import pooled_shares
from sitefold.data.target_scale import pooled_scale
from sitefold.errors import InputError
from sitefold.models.building import build_for, is_users_own
from sitefold.models.first_weights import published_preprocessing, read_checkpoint
from sitefold.models.hf.files import located, pin_model
from sitefold.protocol.messages import DataSummary, Preprocessing, Scale
from sitefold.runs.checkpoints import DamagedFile, load_notes
from sitefold.tasks.catalog import choose_task

_A_TRIAL = 50  # so few samples only try a job out


def first_model(
    settings: Settings, agreed: DataSummary, surveys: Sequence[DataSummary]
) -> tuple[nn.Module, DataSummary]:
    """The model to train, and `agreed` with all that the sites need to train it. `settings` are `located`."""
    agreed = replace(agreed, samples=sum(survey.samples for survey in surveys))
    agreed = _shaped(settings, replace(agreed, defaults=choose_defaults(settings, agreed)), surveys)
    model = build_for(settings, agreed, initial=True)
    scale = None if settings.model.loss == "own" else pooled_scale(surveys) or _from_bounds(settings, agreed)
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    name, head = layers.popitem() if layers else ("", None)
    if not scale or not head or head.out_features != len(scale.mean):
        return model, agreed
    has_own_code = is_users_own(settings.model) or ":" in settings.data.name + (settings.model.loss or "")
    is_moderate = max(map(abs, scale.mean + scale.deviation)) <= 100 and min(scale.deviation) >= 0.05
    if has_own_code and (is_moderate or not _measures_distance(settings, scale)):
        return model, agreed  # such code may count on plain targets, as with a sigmoid at its end or a log link
    if head.bias is None:
        scale = Scale([0.0] * len(scale.mean), list(map(math.hypot, scale.mean, scale.deviation)))
    if _is_trained(head, settings):  # in the targets' own unit, as every saved model is
        mean, deviation = torch.tensor(scale.mean), torch.tensor(scale.deviation)
        head.weight.data = head.weight / deviation[:, None]
        if head.bias is not None:
            head.bias.data = (head.bias - mean) / deviation
    return model, replace(agreed, scale=replace(scale, head=name))


def _measures_distance(settings: Settings, scale: Scale) -> bool:
    values = torch.tensor([scale.mean] * 2)
    return float(choose_task(settings.model, values, "regress").loss_of(values, values).sum) == 0


def _shaped(settings: Settings, agreed: DataSummary, surveys: Sequence[DataSummary]) -> DataSummary:
    """With centred inputs and the shortcut of `mlp`: for a table's default training, or as a checkpoint had them."""
    if not agreed.features:
        return agreed
    shortcut = fits_table_by_default(settings) and not settings.privacy
    shares = pooled_shares(surveys) if shortcut else {}
    if settings.model.checkpoint:
        shortcut, shares = False, {}
        with suppress(DamagedFile):  # which here means that no run wrote it
            notes = load_notes(Path(settings.model.checkpoint))
            shortcut, shares = bool(notes.get("shortcut")), (notes.get("features") or {}).get("shares", {})
    features = replace(agreed.features, shares=shares)
    even = "train.batch_size" in agreed.defaults
    return replace(agreed, features=features, even_batches=even, shortcut=shortcut and settings.model.name == "mlp")


def _from_bounds(settings: Settings, agreed: DataSummary) -> Scale | None:
    target, bounds = settings.data.target, {column_key(name): ends for name, ends in settings.data.bounds.items()}
    if agreed.task != "regress" or not target:
        return None
    names = [target] if isinstance(target, str) else target
    if not (lacking := [repr(name) for name in names if column_key(name) not in bounds]):
        ends = [bounds[column_key(name)] for name in names]  # as if it were spread evenly
        return Scale([(low + high) / 2 for low, high in ends], [(high - low) / 12**0.5 for low, high in ends])
    if settings.privacy or agreed.samples > _A_TRIAL:
        why = "With [privacy] no statistics leave a site" if settings.privacy else "No site may tell a mean ([share])"
        raise InputError(
            f"{why}, so the target {some_of(lacking)} needs its public range to be scaled by. "
            f"Add {lacking[0]} = [LOW, HIGH] under [data.bounds]."
        )
    return None


def _is_trained(head: nn.Linear, settings: Settings) -> bool:
    if settings.model.checkpoint:
        given = read_checkpoint(Path(settings.model.checkpoint)).values()
        return any(tensor.float().equal(head.weight) for tensor in given)
    if not settings.model.hf:
        return False
    from sitefold.data.text.pretrained import load_config

    config = load_config(settings.model.hf)
    return config.problem_type == "regression" and config.num_labels == head.out_features


def preprocessing_for(settings: Settings) -> Preprocessing:
    """Without what the job itself sets, so that all that is stored was also used."""
    data = settings.data
    pin = pin_model(settings) if settings.model.hf else None
    found = _of_first_weights(located(settings, pin, at_server=True)) if data.name in IMAGE_DATA else Preprocessing()
    found = replace(found, pin=pin)
    found = replace(found, size=None) if data.image_size else found
    return replace(found, mean=None, deviation=None) if data.normalize else found


def _of_first_weights(settings: Settings) -> Preprocessing:
    model = settings.model
    if model.hf:
        from sitefold.models.hf.images import image_preprocessing

        return image_preprocessing(Path(model.hf), any_size=bool(settings.data.image_size))
    if model.checkpoint:
        with suppress(DamagedFile):  # which here means that no run wrote it
            notes = load_notes(Path(model.checkpoint))
            earlier = DataSummary.stored(notes).preprocessing if "outputs" in notes else Preprocessing()
            return replace(earlier, version=Preprocessing().version)
    names_weights = model.checkpoint and model.name.startswith("timm:") and "." in model.name
    return published_preprocessing(model.name) if model.pretrained or names_weights else Preprocessing()


def notes_on(preprocessing: Preprocessing, data: Data) -> list[str]:
    if data.intensity and data.name not in IMAGE_DATA:
        return [f"data.intensity does nothing with {data.name}, which does its own preprocessing."]
    parts = [f"the size {preprocessing.size} (data.image_size)"] if preprocessing.size else []
    if preprocessing.mean and preprocessing.deviation:
        mean, deviation = (
            "/".join(f"{value:.3g}" for value in row) for row in (preprocessing.mean, preprocessing.deviation)
        )
        parts.append(f"the mean {mean} and deviation {deviation} (data.normalize)")
    parts += ["blue first"] * preprocessing.bgr
    return [f"Images get what the first weights were trained with: {', and '.join(parts)}."] if parts else []
