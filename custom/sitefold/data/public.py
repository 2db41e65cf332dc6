"""With `[privacy]`, what a site tells of its data comes from the job, which is public."""

from dataclasses import replace

from sitefold.config.declarations import asked_target
from sitefold.config.schema import Data, Settings, Share
from sitefold.data.catalog import known_summary
from sitefold.data.names import column_key, name_key, some_of
from sitefold.data.source import Source
from sitefold.errors import InputError
from sitefold.plugins import Target, is_own
from sitefold.protocol.summaries import MOST_CATEGORIES, DataSummary, Feature, Features


def public_summary(source: Source, settings: Settings, site_index: int, site_count: int) -> DataSummary:
    """Of the data itself it has only the form: the columns' names, a sample's shape, and what 255 means in a mask."""
    data, own = settings.data, source.summary(site_index, site_count, Share(statistics=False))
    form = asked_target(settings.model) or (own.task if own.task in (Target.MASK, Target.TOKENS) else None)
    if not (known := known_summary(data)) and not _has_no_classes(own, settings):
        raise InputError("With [privacy] the classes come from the job, as public. List them in data.classes.")
    agreed = known or DataSummary(None, own.outputs)
    features = own.features and _features([feature.name for feature in own.features.columns], data)
    agreed = replace(agreed, white=own.white, palette=own.palette)
    return replace(agreed, task=None if form == Target.CLASS else form, inputs=own.inputs, features=features)


def as_the_site_decides(settings: Settings, own_hold_out: bool) -> Settings:
    """To read data with: no job's seed moves the site's hold-out, and there is none unless its own file says so."""
    data = settings.data if own_hold_out else settings.data.model_copy(update={"holdout": 0.0})
    return settings.model_copy(update={"data": data, "seed": 0})


def _has_no_classes(own: DataSummary, settings: Settings) -> bool:
    """Only then are its `outputs` a width, and no count of what the data holds. A user's loader is told the task."""
    form = asked_target(settings.model) if is_own(settings.data.name) else own.task
    return form in (Target.VALUES, Target.TOKENS) and own.classes is None


def _features(names: list[str], data: Data) -> Features:
    bounds = {column_key(name): ends for name, ends in data.bounds.items()}
    listed = {column_key(name): values for name, values in data.categories.items()}
    if lacking := [repr(name) for name in names if column_key(name) not in {*bounds, *listed}]:
        raise InputError(
            f"With [privacy] no statistics leave a site, so each feature needs its public range in data.bounds, as in "
            f"age = [0, 120], or its values in data.categories. These have neither: {some_of(lacking, 20)}."
        )
    numbered, columns = set(map(column_key, data.categorical)), []
    for name in names:
        if (key := column_key(name)) in listed:
            columns.append(Feature(name, "text", categories=sorted(set(map(name_key, listed[key])))))
            continue
        low, high = bounds[key]
        if key not in numbered:  # as if it were spread evenly
            columns.append(Feature(name, "numbers", rows=1, mean=(low + high) / 2, deviation=(high - low) / 12**0.5))
        elif low % 1 or high % 1 or high - low >= MOST_CATEGORIES:
            raise InputError(
                f"The categories of {name!r} are not the few whole numbers of its bounds. Use data.categories."
            )
        else:
            columns.append(Feature(name, "text", categories=sorted(map(str, range(int(low), int(high) + 1)))))
    return Features(columns)
