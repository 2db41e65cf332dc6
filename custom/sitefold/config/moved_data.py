"""Recognising a run's own data after it has moved: by a sample of its files, and by its place beside the run."""

import hashlib
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from sitefold.config.job import Job
from sitefold.config.reading import Table, as_table
from sitefold.config.schema import Settings

SAMPLE = ".sample"  # in a fingerprint, after the key of a data path
_FILES, _FILES_A_FOLDER, _FOLDERS, _BYTES_A_FILE = 32, 8, 200, 64 * 1024


def sample_of(data: Path) -> list[str]:
    """Short digests of a few files. They give away no name, and cost little however large the data is."""
    digests = []
    for file in islice(_some_files(data), _FILES):
        with suppress(OSError), file.open("rb") as content:  # reading the data reports what is wrong with it
            name_and_size = os.fsencode(f"{file.relative_to(data)} {file.stat().st_size} ")
            digests.append(hashlib.sha256(name_and_size + content.read(_BYTES_A_FILE)).hexdigest()[:8])
    return digests


def _some_files(data: Path) -> Iterator[Path]:
    if os.path.isfile(data):  # noqa: PTH113 (pathlib raises where it may not look)
        yield data
    for folder, folders, files in islice(os.walk(data, followlinks=True), _FOLDERS):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(folder, name) for name in sorted(files) if not name.startswith("."))
        yield from islice(filter(os.path.isfile, paths), _FILES_A_FOLDER)


@dataclass(frozen=True)
class StoredData:
    """One data path of a stored run."""

    path: Path
    sample: list[str]  # empty where the run stored none and its data has gone

    def looks_like(self, data: Path) -> bool:
        """Most of the sample is enough: files come and go in a run's own folder too."""
        return 2 * len(set(self.sample) & set(sample_of(data))) > len(self.sample)

    def places(self, anchors: Sequence[Path]) -> Iterator[Path]:
        """Where the data lies if it moved with an anchor: the end of its old path, under a folder above that."""
        parts = self.path.parts
        for above in dict.fromkeys(folder for anchor in anchors for folder in anchor.resolve().parents[:-1]):
            tails = (above.joinpath(*parts[start:]) for start in range(1, len(parts)))
            for place in filter(os.path.exists, tails):
                if self.looks_like(place) or not self.sample:
                    yield place.resolve()

    def find(self, anchors: Sequence[Path]) -> Path | None:
        old = self.path.resolve() if os.path.lexists(self.path) else None
        if old and (not self.sample or self.looks_like(old)):
            return old
        return next(self.places(anchors), old)

    def moved_to(self, data: Path, anchors: Sequence[Path]) -> bool:
        """A look-alike does not count while the data itself is at hand: it may be a larger or corrected set."""
        if not (found := self.find(anchors)):
            return self.looks_like(data)
        copied_along = bool(self.sample) and data == next(self.places(anchors), None)
        return data in (found, self.path.resolve()) or copied_along


def data_paths(flat: Table) -> dict[str, Path]:
    """The job's and each site's. A relative one is a deployment's, and means nothing on this machine."""
    paths = {key: Path(value) for key, value in flat.items() if key.endswith("data.path") and value}
    return {key: path for key, path in paths.items() if path.is_absolute()}


def stored_data(fingerprint: Table) -> dict[str, StoredData]:
    return {
        key: StoredData(path, fingerprint.get(key + SAMPLE) or sample_of(path))
        for key, path in data_paths(fingerprint).items()
    }


def with_moved_data(job: Job, fingerprint: Table, run: Path, given: Collection[str] = ()) -> Job:
    """The run's own job, with each data path that is not among the `given` keys set to where that data is now."""
    table, stored = as_table(job.settings), stored_data(fingerprint)
    scopes = {"": table} | {f"sites.{site}.": own for site, own in table.get("sites", {}).items()}
    for prefix, scope in scopes.items():
        key = f"{prefix}data.path"
        if key in stored and key not in given and (found := stored[key].find([run])):
            scope.setdefault("data", {})["path"] = str(found)
    return replace(job, settings=Settings.model_validate(table))


def is_own_data(path: str | None, fingerprint: Table, run: Path) -> bool:
    """Whether the run trained on this data, here or elsewhere. If so, only what it held out is fair to score."""
    if not path:
        return False
    data = Path(path)
    return any(own.looks_like(data) or own.moved_to(data, [run]) for own in stored_data(fingerprint).values())


def has_changed(path: str | None, fingerprint: Table) -> bool:
    """Whether the data differs from all that the run is known to have read."""
    stored = stored_data(fingerprint).values()
    return bool(path and stored and not any(own.looks_like(Path(path)) for own in stored))
