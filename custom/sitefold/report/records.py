"""What a run has stored, as the report reads it."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sitefold.errors import InputError
from sitefold.files import check_format, read_json
from sitefold.metrics.best_by import Criterion
from sitefold.metrics.catalog import metric_named, metric_names
from sitefold.runs.folder import FORMAT, RunFolder
from sitefold.settings.job import in_order

Record = dict[str, Any]


@dataclass(frozen=True)
class StoredRun:
    result: Record
    rounds: list[Record]
    curves: Record | None = None  # of the final model

    @property
    def sites(self) -> list[str]:
        names = set(self.result.get("sites") or {})
        for record in self.rounds:
            names.update(record.get("sites") or {}, record.get("missed") or {})
        return in_order(list(names))

    def series(self, *path: str) -> dict[int, float]:
        """One number of each round that has it."""
        return {record["round"]: value for record in self.rounds if (value := dig(record, *path)) is not None}


def read_run(path: Path) -> StoredRun:
    folder = RunFolder(path)
    result = folder.read_result()
    curves = read_json(folder.curves, FORMAT) if result.get("final") and folder.curves.exists() else {}
    is_current = curves.get("round") == result.get("rounds_completed")
    rounds = _read_rounds(folder.metrics) if folder.metrics.exists() else []
    return StoredRun(result, rounds, curves if is_current else None)


def _read_rounds(path: Path) -> list[Record]:
    rounds = []
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line, parse_constant=lambda _: None)
        except ValueError as error:
            if not line.endswith(b"\n"):
                break  # the run is writing this line now, or was killed while it did
            raise InputError(f"{path}, line {number}, is damaged ({error}). Mend or delete that line.") from None
        check_format(path, dig(record, "format"), FORMAT)
        rounds.append(record)
    return rounds


def site_total(record: Record, key: str) -> int:
    """Over the sites of one round, or of the whole result."""
    return sum(site.get(key) or 0 for site in (record.get("sites") or {}).values())


def dig(record: Any, *path: str) -> Any:
    """The value at `path`, or None if any step is absent or null."""
    for key in path:
        record = record.get(key) if isinstance(record, dict) else None
    return record


def criterion(result: Record) -> Criterion:
    return Criterion.of(result.get("best_by"), None)


def direction(result: Record, name: str) -> int:
    return by.direction if (by := criterion(result)).name == name else metric_named(name).direction


def headline_names(result: Record, score: Record | None) -> list[str]:
    """The few metrics that fit a line."""
    return [name for name in metric_names([score]) if metric_named(name).brief or name == criterion(result).name]


def by_site(result: Record, name: str) -> dict[str, float]:
    values = {site: dig(facts, "score", name) for site, facts in (result.get("sites") or {}).items()}
    return {site: value for site, value in values.items() if value is not None}


def worst_site(result: Record, name: str) -> str | None:
    values, sign = by_site(result, name), direction(result, name)
    return min(values, key=lambda site: sign * values[site]) if sign and len(values) > 1 else None


def scored_on(result: Record) -> str:
    """What the samples are called that the run's scores are of."""
    return "validation" if dig(result, "settings", "data", "validation") else "test"


def confusion_counts(result: Record) -> Counter[tuple[int, int]]:
    """By true and predicted class."""
    counts = Counter[tuple[int, int]]()
    for true, guess, count in dig(result, "confusion", "counts") or []:
        counts[true, guess] += count
    return +counts


def class_names(result: Record, at_least: int) -> list[str]:
    """A class with no name goes by its number."""
    named = result.get("classes") or []
    return [*named, *map(str, range(len(named), max(at_least, result.get("outputs") or 0)))]
