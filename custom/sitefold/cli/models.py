"""`evaluate` and `predict`."""

from argparse import Namespace
from itertools import islice

from sitefold.cli.arguments import overrides
from sitefold.errors import InputError
from sitefold.launch.trained import TrainedModel
from sitefold.metrics.score import Score
from sitefold.runs.events import describe_score


def evaluate(arguments: Namespace) -> None:
    model = TrainedModel(arguments.run, arguments.best, overrides(arguments))
    scores = model.scores()
    if not (total := Score.total(scores.values()).figures()):
        raise InputError("There is no test data to score on. Give some with --set data.path=FOLDER.")
    for site, score in scores.items() if len(scores) > 1 else ():
        print(f"{site}: {describe_score(score.figures())}")
    print(f"{model.file.name} (round {model.round}): {describe_score(total)}")


def predict(arguments: Namespace) -> None:
    model = TrainedModel(arguments.run, arguments.best, {})
    for file, classes in zip(arguments.files, model.predict(arguments.files), strict=True):
        print(f"{file}: {', '.join(f'{name} {p:.1%}' for name, p in islice(classes.items(), arguments.top))}")
