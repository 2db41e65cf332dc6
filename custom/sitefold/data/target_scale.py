"""Regression targets are learned in deviations from their mean. A saved model has that folded into its last layer."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from sitefold.config.schema import Data, Model
from sitefold.data.base import LabelledRows, LoadedData, Request
from sitefold.data.disclosure import Disclosure
from sitefold.data.splits import Indices
from sitefold.data.wrapped import WrappedDataset
from sitefold.plugins import Target
from sitefold.protocol.summaries import AgreedSchema, DataSummary, Feature, Scale
from sitefold.tensors import Weights

_MOST_READ = 1000  # samples of a user's data set, which has to be read for its labels


def is_regression(loaded: LoadedData, model: Model) -> bool:
    """Named as one, or a user's data set with floats for labels and the built-in loss."""
    if form := loaded.summary.task:
        return form == Target.VALUES
    return (
        not model.loss
        and isinstance(pool := loaded.pool, WrappedDataset)
        and pool.contents.first_label.is_floating_point()
    )


def describe_targets(
    loaded: LoadedData, rows: Indices, data: Data, rule_for: Callable[[Indices], Disclosure]
) -> list[Feature]:
    """Each target's mean and deviation in these training rows, within the rule of ten; or none at all."""
    if isinstance(pool := loaded.pool, LabelledRows):
        labels = pool.labels[rows]
    elif loaded.summary.outputs <= _MOST_READ:
        rows = rows[:: math.ceil(len(rows) / _MOST_READ)]
        requests = map(Request, torch.from_numpy(rows).split(1))
        labels = torch.cat([batch.labels for batch in pool.batches(requests, torch.device("cpu"))])
    else:
        return []
    if labels.ndim > 2 or not labels.isfinite().all():
        return []
    rule, columns = rule_for(rows), labels.double().reshape(len(rows), -1).T.numpy()
    names = [data.target] if isinstance(data.target, str) else data.target or map(str, range(len(columns)))
    told = [
        Feature(name, "numbers", rows=len(values), mean=float(values.mean()), deviation=float(values.std()))
        for name, column in zip(names, columns, strict=False)
        if (values := rule.summable(column)) is not None
    ]
    return told if len(told) == len(columns) else []


def pooled_scale(summaries: Sequence[DataSummary]) -> Scale | None:
    """Over the sites that tell theirs."""
    told = [
        [(one.rows, one.mean, one.deviation) for one in summary.targets] for summary in summaries if summary.targets
    ]
    if not told or summaries[0].task == Target.EVENT or len(set(map(len, told))) > 1:
        return None
    rows, means, deviations = np.array(told).transpose(2, 0, 1)
    mean = np.average(means, 0, rows)
    deviation = np.sqrt(np.average(deviations**2 + (means - mean) ** 2, 0, rows))
    is_constant = deviation <= 1e-7 * np.abs(mean)
    return Scale(mean.tolist(), np.where(is_constant, np.maximum(np.abs(mean), 1), deviation).tolist())


def in_own_unit(weights: Weights, schema: AgreedSchema | None) -> Weights:
    """From the weights that train to those that are saved."""
    if not schema or not (scale := schema.scale):
        return weights
    weight, bias = f"{scale.head}.weight".lstrip("."), f"{scale.head}.bias".lstrip(".")
    mean, deviation = torch.tensor(scale.mean), torch.tensor(scale.deviation)
    folded = {weight: lambda old: old * deviation[:, None], bias: lambda old: old * deviation + mean}
    return {key: folded[key](tensor) if key in folded else tensor for key, tensor in weights.items()}
