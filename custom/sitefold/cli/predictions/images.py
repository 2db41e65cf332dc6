"""A line for each image."""

from argparse import Namespace
from itertools import islice

from sitefold.cli.predictions.files import image_files
from sitefold.errors import InputError
from sitefold.launch.trained import TrainedModel


def predict(model: TrainedModel, arguments: Namespace) -> None:
    if arguments.out:
        raise InputError("--out is for a table's predictions and for masks. This run's are printed: leave it out.")
    files = image_files(arguments.files)
    for file, found in zip(files, model.predict(files), strict=True):
        if model.task.name in ("regress", "survival"):
            line = ", ".join(f"{found[name]:.6g}" for name in model.survey.classes or map(str, range(len(found))))
        elif model.task.name == "multilabel":
            held = sorted(name for name, probability in found.items() if probability >= 0.5)
            line = f"{'|'.join(held) or 'no label'} ({_likeliest(found, max(arguments.top, len(held)))})"
        else:
            line = _likeliest(found, arguments.top)
        print(f"{file}: {line}")


def _likeliest(found: dict[str, float], count: int) -> str:
    return ", ".join(f"{name} {probability:.1%}" for name, probability in islice(found.items(), count))
