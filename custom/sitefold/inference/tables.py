"""A table's rows, each with its prediction."""

from argparse import Namespace
from functools import partial

import torch

from sitefold.config.schema import Data
from sitefold.data.base import Request
from sitefold.data.tables.agreement import as_real
from sitefold.data.tables.columns import FURTHEST, Column, are_far, encode, read_column
from sitefold.data.tables.reader import read_table
from sitefold.data.tables.summary import checked_against_run, is_unanswered
from sitefold.data.tables.table import Rows, Table
from sitefold.inference.rows import named_outputs, the_one_file, write_rows
from sitefold.inference.saved_model import TrainedModel
from sitefold.protocol.summaries import Feature


def predict(model: TrainedModel, arguments: Namespace) -> None:
    file, features = the_one_file(model, arguments, "table"), model.schema.features
    assert features
    used = tuple(feature.name for feature in features.columns if feature.width)
    table = read_table(file, used, model.settings.data, every_row=True)
    data = model.settings.data.model_copy(update={"path": str(file)})
    rows, notes = encode(features, partial(_column, table, data), torch.zeros(len(table)))
    requests = map(Request, torch.arange(len(rows)).split(model.batch_size))
    outputs = torch.cat([model.outputs(batch.inputs[0]) for batch in rows.batches(requests, torch.device("cpu"))])
    write_rows(table, named_outputs(model, outputs.float().numpy()), notes, arguments.out)


def _column(table: Table, data: Data, feature: Feature) -> Column:
    """Among training rows a mistyped value does little harm. Here it would be all that its row's prediction says."""
    column = checked_against_run(read_column([table], feature.name, feature.holds), feature, data)
    if not column.fault and is_unanswered(column, data, data.differs):
        refuse, cure = Rows([table]).refuse, f"Correct it, or list it in data.missing. {as_real(column.name)}"
        if feature.kind == "numbers":
            refuse(are_far(column, feature), column.name, f"is over {FURTHEST:.0f} deviations from the mean", cure)
        elif feature.kind == "flags":
            refuse(abs(column.values * (column.values - 1)) > 0, column.name, "is not 0 or 1, as in training", cure)
        elif len(column.levels) > 1 and set(column.levels).isdisjoint(feature.categories):
            refuse(~column.missing(), column.name, "is no category of the run, and nor is any other", cure)
    return column
