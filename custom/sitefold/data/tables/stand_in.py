"""Until targets.py is there."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from sitefold.data.groups import identify_groups
from sitefold.data.tables.columns import read_column
from sitefold.messages import Survey


def read_targets(tables: Any, data: Any, model: Any) -> Any:
    is_test = np.concatenate([np.full(len(table), bool(index)) for index, table in enumerate(tables)])
    if len(tables) == 1 and (split := tables[0].find("split")):
        is_test = (tables[0].text(split) == "test").to_numpy()
    if data.time or model.asked_task == "regress":
        names = [data.time, data.event] if data.time else [data.target]
        labels = torch.tensor(np.stack([read_column(tables, name).values for name in names], 1)).float()
        survey = Survey(None, 1, "survival" if data.time else "regress")
    else:
        column = read_column(tables, data.target, "text")
        labels, survey = torch.tensor(column.values).long(), Survey.of(column.levels)
    groups = None
    if data.group:
        groups = identify_groups([c for t in tables for c in t.text(t.require(data.group, "data.group"))], is_test, "")
    return SimpleNamespace(labels=labels, survey=survey, is_test=is_test, groups=groups, names_from_cells=True)
