"""`evaluate` and `predict`."""

from argparse import Namespace
from importlib import import_module

from sitefold.cli.arguments import overrides
from sitefold.errors import InputError
from sitefold.launch.trained import TrainedModel
from sitefold.metrics.catalog import metric_names
from sitefold.metrics.score import overall
from sitefold.runs.events import describe_score


def evaluate(arguments: Namespace) -> None:
    model = TrainedModel(arguments.run, arguments.best, overrides(arguments))
    scores = model.scores()
    if not (total := overall(scores)):
        raise InputError("There is no test data to score on. Give some with --set data.path=FOLDER.")
    for note in model.notes:
        print(f"Note: {note}")
    for site, score in scores.items() if len(scores) > 1 else ():
        print(f"{site}: {describe_score(figures := score.figures(), metric_names([figures]))}")
    print(f"{model.file.name} (round {model.round}): {describe_score(total, metric_names([total]))}")


def predict(arguments: Namespace) -> None:
    model = TrainedModel(arguments.run, arguments.best, {})
    kind = "tables" if model.settings.data.name == "table" else "masks" if model.task.name == "segment" else "images"
    import_module(f"sitefold.cli.predictions.{kind}").predict(model, arguments)
