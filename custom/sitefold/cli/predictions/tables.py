"""A table's rows, each with its prediction."""

from argparse import Namespace

import torch

from sitefold.cli.predictions.rows import named_outputs, the_one_file, write_rows
from sitefold.data.base import Request
from sitefold.data.tables.columns import read_column
from sitefold.data.tables.encoding import encode
from sitefold.data.tables.questions import fitting
from sitefold.data.tables.reader import read_table
from sitefold.launch.trained import TrainedModel


def predict(model: TrainedModel, arguments: Namespace) -> None:
    file, features = the_one_file(model, arguments, "table"), model.survey.features
    assert features
    used = tuple(feature.name for feature in features.columns if feature.width)
    table = read_table(file, used, model.settings.data, every_row=True)
    data = model.settings.data.model_copy(update={"path": str(file)})
    rows, notes = encode(
        features, lambda one: fitting(read_column([table], one.name, one.holds), one, data), torch.zeros(len(table))
    )
    requests = map(Request, torch.arange(len(rows)).split(model.batch_size))
    outputs = torch.cat([model.outputs(batch.inputs[0]) for batch in rows.batches(requests, torch.device("cpu"))])
    write_rows(table, named_outputs(model, outputs.float().numpy()), notes, arguments.out)
