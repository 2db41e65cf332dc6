"""What a new run fixes about its inputs: a pretrained model's files, and how its first weights saw images."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sitefold.data.images.decoding import IMAGE_DATA
from sitefold.messages import Preprocessing, Survey
from sitefold.models.hf.files import located, pin_model
from sitefold.models.zoos import published_preprocessing
from sitefold.runs.tensor_files import DamagedFile, load_notes
from sitefold.settings.schema import Data, Settings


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
            earlier = Survey.stored(notes).preprocessing if "outputs" in notes else Preprocessing()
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
