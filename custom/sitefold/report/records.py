"""Reading a run's folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sitefold.errors import InputError
from sitefold.files import check_format, read_json
from sitefold.settings.job import in_order

NEWEST_FORMAT = 1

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


def read_run(folder: Path) -> StoredRun:
    if not (folder / "result.json").is_file():
        raise InputError(f"{folder} is not a run's folder: it has no result.json. Name the folder that --out named.")
    result, file = read_json(folder / "result.json", NEWEST_FORMAT), folder / "curves.json"
    curves = read_json(file, NEWEST_FORMAT) if result.get("final") and file.exists() else {}
    is_current = curves.get("round") == result.get("rounds_completed")
    return StoredRun(result, _read_rounds(folder / "metrics.jsonl"), curves if is_current else None)


def _read_rounds(path: Path) -> list[Record]:
    if not path.exists():
        return []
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
        check_format(path, dig(record, "format"), NEWEST_FORMAT)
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
