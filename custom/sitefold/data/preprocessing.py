"""Hands a run's fixed `Preprocessing` to the readers of data, along with the `[data]` settings."""

from sitefold.config.schema import Data, Settings
from sitefold.protocol.summaries import Preprocessing


class _DataOfRun(Data):
    preprocessing: Preprocessing


def in_run(settings: Settings, preprocessing: Preprocessing) -> Settings:
    """The settings with a run's stored `preprocessing`. Without it, they stand for a new run from random weights."""
    values = dict(settings.data) | {"preprocessing": preprocessing}
    return settings.model_copy(update={"data": _DataOfRun.model_construct(settings.data.model_fields_set, **values)})


def preprocessing_of(data: Data) -> Preprocessing:
    return data.preprocessing if isinstance(data, _DataOfRun) else Preprocessing()
