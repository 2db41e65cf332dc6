"""`data.name = "table"`: a site's rows, with each column in its role."""

from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sitefold.config.declarations import asked_target
from sitefold.config.schema import Data, Model
from sitefold.data.base import Labels, LoadedData, Pool, ResidentSamples
from sitefold.data.disclosure import Disclosure
from sitefold.data.kinds import target_columns
from sitefold.data.names import column_key, some_of
from sitefold.data.splits import Identities, Indices, choose
from sitefold.data.tables import offer
from sitefold.data.tables.agreement import listed_features
from sitefold.data.tables.centring import site_shares
from sitefold.data.tables.columns import Column, cell_identities, read_column, row_identities, side_by_side
from sitefold.data.tables.encoding import encode
from sitefold.data.tables.files import table_files
from sitefold.data.tables.patients import asks_about_patients, check_columns, find_patients, with_copies_together
from sitefold.data.tables.reader import read_table
from sitefold.data.tables.rows import Rows, given_sides
from sitefold.data.tables.table import Table
from sitefold.data.tables.targets import Targets
from sitefold.errors import InputError
from sitefold.plugins import Target
from sitefold.protocol.summaries import MOST_FEATURES, DataForm, DataSummary, Feature, Features


@dataclass(frozen=True, eq=False)
class RawTable:
    """A site's columns before the sites have agreed how to encode them. It is a `Preprocessor`."""

    features: list[Column]
    left_out: dict[str, offer.LeftOut]  # by name
    targets: list[Column]
    labels: Labels
    data: Data
    files: list[Path]

    def summarize(self, own: DataSummary, rows: Indices, rule: Disclosure) -> DataSummary:
        labels = self.labels.values.numpy()[rows]
        own = DataSummary.of(rule.named(own, labels), own.task) if self.labels.names_from_cells else own
        once = np.sort(np.unique(rule.patients, return_index=True)[1])[: offer.ROWS_FOR_LEAKS]
        ranks = offer.ranks_of(labels[once]) if rule.allows() else []

        def account(column: Column) -> Feature:
            if self.left_out.get(column.name) != "identifier":
                offer.check_cells(column, self.data)
            if column.name in self.left_out:
                return Feature(column.name, self.left_out[column.name])
            return replace(offer.describe(column, rows, rule), foretells=offer.foretells(column, rows[once], ranks))

        for target in self.targets if own.task in (Target.VALUES, Target.EVENT) else ():
            offer.check_cells(target, self.data)
        time = [offer.describe(self.targets[0], rows, rule)] if own.task == Target.EVENT else []
        told = side_by_side(account, self.features)
        return replace(own, targets=time, features=Features(told, shares=site_shares(self.features, told, rows, rule)))

    def transform(self, pool: Pool, agreed: DataForm) -> tuple[Pool, list[str]]:
        assert isinstance(pool, ResidentSamples)
        if not agreed.features:
            raise InputError('This run did not train on a table, so data.name cannot be "table".')
        columns = self._as_agreed(agreed)
        return encode(agreed.features, lambda one: offer.fitting(columns[one.name], one, self.data), pool.labels)

    def digests(self, agreed: DataForm) -> Identities:
        """From the targets and the features that the run uses, so that no other column counts."""
        return cell_identities([*self._as_agreed(agreed).values(), *self.targets], len(self.labels.values))

    def _as_agreed(self, agreed: DataForm) -> dict[str, Column]:
        own = {(column_key(column.name), column.kind): column for column in self.features}
        tables = cache(lambda: _open(self.files, self.data)[0])
        return {
            one.name: own.get((column_key(one.name), one.holds)) or read_column(tables(), one.name, one.holds)
            for one in (agreed.features.columns if agreed.features else ())
            if one.width
        }


def read_site_table(data: Data, seed: int, model: Model) -> LoadedData:
    files = table_files(Path(data.path or ""))
    tables, is_test, file_notes = _open(files, data)

    def labels_for(form: str) -> Labels:
        return Targets(Rows(_open(files, data)[0]), data.target, data).labels(form)

    rows = Rows(tables)
    labels, groups = Targets(rows, data.target, data).labels(asked_target(model)), rows.groups(data.group, is_test)
    split = tables[0].find("split")
    names = [name for name in tables[0].columns if name != split and not name.startswith("Unnamed: ")]  # an index
    shared = [name for name in tables[0].columns if name != split and all(table.find(name) for table in tables)]
    columns = dict(zip(shared, side_by_side(partial(read_column, tables), shared), strict=True))
    identities = row_identities((columns[name] for name in names if name in columns), len(is_test))
    order, (features, notes) = np.argsort(identities, kind="stable"), _features(tables, names, columns, data)
    targets = [columns.pop(tables[0].require(name, "data.target")) for name in target_columns(data)]
    listed = listed_features(data)
    unlisted = (column for column in features if column_key(column.name) not in listed)
    left_out = {column.name: why for column in unlisted if (why := offer.left_out_as(column))}
    if len(features) == 1 and features[0].kind == "numbers":  # what else could the job mean?
        left_out = {}
    if groups is not None:
        identities = groups
    elif asks_about_patients(data):
        check_columns(rows, list(columns.values()), labels.values.numpy())
        used = [column for column in features if column.name not in left_out]
        identities = with_copies_together(rows, used + targets, is_test, identities)
    # In the order of their identities, so that the order in the file changes no bit of a run.
    sides = choose(np.zeros(len(order), np.int64), is_test[order], data, seed, lambda: identities[order])
    raw = RawTable(features, left_out, targets, labels, data, files)
    return LoadedData(
        ResidentSamples.of((), labels.values),
        order[sides.train],
        order[sides.test],
        labels.summary,
        file_notes + labels.notes + notes + sides.notes,
        held_out=not is_test.any(),
        groups=groups,
        preprocessor=raw,
        digests=raw.digests,
        labels_for=cache(labels_for),
        unnamed_label=labels.unnamed,
        find_patients=lambda: find_patients(Rows(_open(files, data)[0]), shared, has_inputs=True),
        check_header=tables[0].check_header,
    )


def _open(files: list[Path], data: Data) -> tuple[list[Table], NDArray[np.bool_], list[str]]:
    named = (*_roles(data), *(data.features or []), *data.categorical)
    texts = set(map(column_key, [*_roles(data), *data.categorical, *data.categories]))
    tables = [read_table(file, named, data, may_parse=lambda name: column_key(name) not in texts) for file in files]
    has_other_role = "split" in map(column_key, [*named, *data.ignore])
    used, is_test, notes = given_sides(tables, None if has_other_role else "split")
    return used, is_test, [note for table in tables for note in table.notes] + notes


def _roles(data: Data) -> list[str]:
    return [*target_columns(data), *([data.group] if data.group else [])]


def _features(
    tables: list[Table], names: list[str], columns: dict[str, Column], data: Data
) -> tuple[list[Column], list[str]]:
    first, notes = tables[0], []
    if absent := [repr(name) for name in data.ignore if not first.find(name)]:  # another site may have them
        notes.append(f"data.ignore names columns that {first.path} does not have: {some_of(absent)}.")
    if data.features:
        chosen = list(dict.fromkeys(first.require(name, "data.features") for name in data.features))
    else:
        taken = {first.find(name) for name in (*_roles(data), *data.ignore)}
        chosen = [name for name in names if name not in taken]
    if not 0 < len(chosen) <= MOST_FEATURES:
        raise InputError(
            f"{first.path} has {len(chosen):,} columns that could be features, and 1 to {MOST_FEATURES:,} are needed. "
            "Check data.features and data.ignore."
        )
    categorical = {first.require(name, "data.categorical") for name in data.categorical}
    return [
        read_column(tables, name, "text") if name in categorical else columns.get(name) or read_column(tables, name)
        for name in chosen
    ], notes
