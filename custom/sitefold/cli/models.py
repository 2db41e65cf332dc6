"""`evaluate`, `predict` and `export-model`."""

from argparse import Namespace
from importlib import import_module

from sitefold.cli.arguments import overrides
from sitefold.errors import InputError
from sitefold.launch.saved_models import find_models, one_model
from sitefold.launch.script_trials import TrainedScript
from sitefold.launch.trained import TrainedModel, names_other_data
from sitefold.metrics.catalog import metric_names
from sitefold.metrics.score import Score, overall
from sitefold.runs.events import describe_score

_PREDICTIONS = {"table": "tables", "text": "texts"}


def evaluate(arguments: Namespace) -> None:
    """With `model.local` and no site named, each site's own model is scored on that site's data."""
    where, sites = (arguments.run, arguments.best, changes := overrides(arguments)), [arguments.site]
    if not arguments.site and not names_other_data(changes):
        sites = [saved.owner for saved in find_models(*where)]
    scores: dict[str, Score] = {}
    for site in sites:
        saved = one_model(*where, site)
        is_script = saved.job.settings.train.script
        model = TrainedScript(saved, names_other_data(changes)) if is_script else TrainedModel(*where, site)
        scores |= model.scores()
        for note in model.notes:
            print(f"Note: {note}")
    if not (total := overall(scores)):
        raise InputError("There is no test data to score on. Give some with --set data.path=FOLDER.")
    for site, score in scores.items() if len(scores) > 1 else ():
        print(f"{site}: {describe_score(figures := score.figures(), metric_names([figures]))}")
    whose = f"{'each site' if len(sites) > 1 else model.owner}'s own " if model.owner else ""
    print(f"{whose}{model.file.name} (round {model.round}): {describe_score(total, metric_names([total]))}")


def predict(arguments: Namespace) -> None:
    model = TrainedModel(arguments.run, arguments.best, overrides(arguments), arguments.site)
    kind = _PREDICTIONS.get(model.settings.data.name) or ("masks" if model.task.name == "segment" else "images")
    import_module(f"sitefold.cli.predictions.{kind}").predict(model, arguments)


def export_model(arguments: Namespace) -> None:
    from sitefold.launch.exporting import export

    model = TrainedModel(arguments.run, arguments.best, overrides(arguments), arguments.site)
    library = export(model, arguments.folder, arguments.merge)
    print(f"Wrote {arguments.folder}, for {library}. Its README.md shows how to load it.")
