"""`data.name = "text"`: a site's texts, with their labels if they are to be classified."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch

from sitefold.data.base import Labels, LoadedData, Pool
from sitefold.data.disclosure import Disclosure
from sitefold.data.holdout import HoldOutRule, choose
from sitefold.data.identities import of_names
from sitefold.data.resident import ResidentSamples
from sitefold.data.splits import Indices
from sitefold.data.tables.files import table_files
from sitefold.data.tables.patients import check_patients
from sitefold.data.tables.rows import Rows, given_sides
from sitefold.data.tables.targets import Targets
from sitefold.data.text.documents import Document, open_texts, other_columns, read_documents
from sitefold.data.text.samples import TextSamples
from sitefold.messages import Survey
from sitefold.settings.schema import Data, Model


@dataclass(frozen=True, eq=False)
class RawTexts:
    """A `Preparer`, so that statistics need no tokenizer."""

    documents: list[Document]
    where: Callable[[int], str]
    data: Data
    model: Model

    def offer(self, own: Survey, rows: Indices, rule: Disclosure) -> Survey:
        return own

    def prepared(self, pool: Pool, agreed: Survey) -> tuple[Pool, list[str]]:
        from sitefold.data.text.stored_runs import tokenizer_of_run

        assert isinstance(pool, ResidentSamples)
        tokenizer, generates = tokenizer_of_run(str(self.model.hf), self.data), not self.data.target
        encoded = tokenizer.encode(self.documents, generates, self.where)
        return TextSamples.of(encoded, pool.labels, generates, tokenizer.padding), []


def read_texts(data: Data, seed: int, hold_out: HoldOutRule, model: Model) -> LoadedData:
    opened = [open_texts(file, data) for file in table_files(Path(data.path or ""))]
    roles = [data.text, data.prompt, data.completion, data.target, data.group]
    tables, is_test, side_notes = given_sides(opened, None if "split" in roles else "split")
    rows, documents = Rows(tables), [document for table in tables for document in read_documents(table, data)]
    targets = Targets(rows, data.target, data, most_numbered_classes=1000)
    writes = Labels(torch.zeros(len(documents), 0), Survey(None, 1, "generate"))
    labels = targets.labels(model.asked_task) if data.target else writes
    check_patients(rows, other_columns(tables[0], data), labels.values.numpy(), data)
    contents = [f"{document.prompt or ''}\0{document.text}" for document in documents]
    groups, identities = rows.groups(data.group, is_test), of_names(contents)  # copies of a text stay on one side
    # By length, so that a batch to score needs little padding; and so that the order in the file changes nothing.
    order = np.lexsort((identities, np.array(list(map(len, contents)))))
    units = identities if groups is None else groups
    sides = choose(np.zeros(len(order), np.int64), is_test[order], data, seed, lambda: units[order])
    return LoadedData(
        ResidentSamples.of((), labels.values),
        order[sides.train],
        order[sides.test],
        labels.survey,
        [note for table in opened for note in table.notes] + side_notes + labels.notes + sides.notes,
        held_out=not is_test.any(),
        groups=groups,
        preparer=RawTexts(documents, rows.where, data, model),
        labels_for=cache(targets.labels) if data.target else None,
        unnamed_label=labels.unnamed,
        digests=lambda agreed: identities,
    )
