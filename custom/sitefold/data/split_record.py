"""A site's record of the samples that a run trained on and held out, so that no later score is of a trained one.

The data may have changed in any way since. A sample is known again by its digest. An unknown one may be a trained
sample that was edited, unless all of those are still there.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from sitefold.data.directories import cache_root
from sitefold.data.identities import Identities
from sitefold.data.splits import Indices
from sitefold.errors import RunError, StateError
from sitefold.files import PRIVATE, check_format, make_private_folder, replacing

FORMAT = 1
SPLIT_FILE = Path("state/split.npz")  # in a site's folder
Mask = NDArray[np.bool_]


def cached_split_file(run: str, site: str) -> Path:
    """A deployed site's second copy. The run's folder, which is all that `evaluate` is given, comes from the server."""
    return cache_root() / "splits" / run / f"{site}.npz"


@dataclass(frozen=True)
class SplitRecord:
    """The samples' digests, sorted. Identical samples have one each."""

    run: str  # its lineage: a run that failed at once may have left its folder to another
    trained: Identities = field(default_factory=lambda: np.empty(0, np.int64))
    held_out: Identities = field(default_factory=lambda: np.empty(0, np.int64))

    @classmethod
    def load(cls, file: Path) -> "SplitRecord":
        try:
            with np.load(file) as stored:
                check_format(file, int(stored["format"]), FORMAT)
                return cls(str(stored["run"]), stored["trained"], stored["held_out"])
        except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
            raise StateError(f"{file} is damaged ({error}). Put a whole copy there, or start a new run.") from None

    def save(self, file: Path) -> None:
        try:
            make_private_folder(file.parent)
            with replacing(file) as scratch:
                scratch.touch(PRIVATE)
                with scratch.open("wb") as content:
                    np.savez(content, format=FORMAT, run=self.run, trained=self.trained, held_out=self.held_out)
        except RunError as error:
            raise StateError(str(error)) from None

    def sides(
        self, digests: Identities, train: Indices, test: Indices, groups: Identities | None
    ) -> tuple[Indices, Indices]:
        """Today's training and test rows, with each known sample on its recorded side, and doubtful ones on neither."""
        rows = np.concatenate([train, test])
        is_trained = _among(digests[rows], self.trained)
        is_held = np.zeros(len(rows), np.bool_)
        rest = np.flatnonzero(~is_trained)[::-1]  # of identical samples, those on today's test side first
        is_held[rest] = _among(digests[rows[rest]], self.held_out)
        was_test = np.arange(len(rows)) >= len(train)
        none_is_missing = _among(self.trained, np.sort(digests)).all()
        scored = is_held | (was_test & ~is_trained & none_is_missing)
        if groups is not None:
            scored &= ~np.isin(groups[rows], groups[rows[is_trained]])
        return rows[is_trained | ~(was_test | scored)], rows[scored]

    def extended(self, train: Identities, test: Identities) -> "SplitRecord":
        """What was trained on stays on record, even when it has left the data."""
        trained = np.append(self.trained, train[~_among(train, self.trained)])
        return SplitRecord(self.run, np.sort(trained), np.sort(test))

    def trained_among(self, digests: Identities) -> Mask:
        """For data that is said to be new: the samples that were trained on.

        Where other patients have identical rows by chance, as the held-out ones show, a match alone says nothing.
        """
        values, counts = np.unique(self.trained, return_counts=True)
        singular = values[counts == 1]
        by_chance = np.isin(self.held_out, singular).mean() if len(self.held_out) else 0.0
        own = np.append(self.trained, self.held_out)
        is_a_copy = len(digests) < 2 * len(own) and _among(own, np.sort(digests)).all()
        is_telling = is_a_copy or np.isin(digests, singular).mean() > 2 * by_chance
        found = _among(digests, self.trained) & is_telling
        is_edited_copy = found.sum() > len(self.trained) / 2 or (found.sum() > 2 and len(digests) == len(own))
        if is_edited_copy and found.sum() < len(self.trained):  # any unknown row may be a trained one that was edited
            return found | ~np.isin(digests, self.held_out)
        return found


def stored_records(site_folders: Mapping[str, Path], run: str) -> dict[str, SplitRecord]:
    """Those that are on this machine, by site."""
    files = {site: (folder / SPLIT_FILE, cached_split_file(run, site)) for site, folder in site_folders.items()}
    found = {site: next(filter(Path.exists, places), None) for site, places in files.items()}
    return {site: SplitRecord.load(file) for site, file in found.items() if file}


def _among(digests: Identities, known: Identities) -> Mask:
    """Of identical ones, only the first are among the sorted `known`: as many as it has."""
    order = np.argsort(digests, kind="stable")
    ordered = digests[order]
    copy = np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
    found = np.empty(len(digests), np.bool_)
    found[order] = copy < np.searchsorted(known, ordered, "right") - np.searchsorted(known, ordered)
    return found
