"""A line for each image."""

from argparse import Namespace
from itertools import islice

from sitefold.errors import InputError
from sitefold.launch.trained import TrainedModel


def predict(model: TrainedModel, arguments: Namespace) -> None:
    if arguments.out:
        raise InputError("--out is for a table's predictions and for masks. This run's are printed: leave it out.")
    for file, found in zip(arguments.files, model.predict(arguments.files), strict=True):
        if model.task.name in ("regress", "survival"):
            shown = [f"{found[name]:.6g}" for name in model.survey.classes or map(str, range(len(found)))]
        else:
            shown = [f"{name} {probability:.1%}" for name, probability in islice(found.items(), arguments.top)]
        print(f"{file}: {', '.join(shown)}")
