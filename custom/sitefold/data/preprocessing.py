"""Hands a run's fixed `Preprocessing` and `Rules` to the readers of data, along with the `[data]` settings."""

from sitefold.config.schema import Data, Settings
from sitefold.protocol.rules import Rules
from sitefold.protocol.summaries import Preprocessing


class _DataOfRun(Data):
    preprocessing: Preprocessing
    rules: Rules


def in_run(settings: Settings, preprocessing: Preprocessing = Preprocessing(), rules: Rules = Rules()) -> Settings:
    """The settings with what a run has fixed. Without that, they stand for a new run from random weights."""
    values = dict(settings.data) | {"preprocessing": preprocessing, "rules": rules}
    return settings.model_copy(update={"data": _DataOfRun.model_construct(settings.data.model_fields_set, **values)})


def preprocessing_of(data: Data) -> Preprocessing:
    """The preprocessing of the run that these settings belong to."""
    return data.preprocessing if isinstance(data, _DataOfRun) else Preprocessing()


def rules_of(data: Data) -> Rules:
    """The rules of the run that these settings belong to."""
    return data.rules if isinstance(data, _DataOfRun) else Rules()
