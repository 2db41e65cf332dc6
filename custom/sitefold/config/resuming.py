"""Whether a job may continue a stored run: the run's fingerprint, and recognising its data after that has moved."""

import hashlib
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from sitefold.config.deepspeed_file import merge_deepspeed_file
from sitefold.config.defaults import KEYS, kept_defaults, with_defaults
from sitefold.config.job import Job
from sitefold.config.reading import Table, as_table, flatten
from sitefold.config.schema import Settings
from sitefold.errors import InputError

SAMPLE = ".sample"  # in a fingerprint, after the key of a data path
_FILES, _FILES_A_FOLDER, _FOLDERS, _BYTES_A_FILE = 32, 8, 200, 64 * 1024
_FREE_TO_CHANGE = (
    *(f"federation.{key}" for key in ("sites", "rounds", "min_sites", "patience", "compare_alone", "keep_checkpoints")),
    *(f"federation.{key}" for key in ("round_timeout", "site_timeout", "start_timeout", "cross_validation")),
    *("federation.secure_range", "federation.secure_buffer_range", "federation.score_local", "federation.score_every"),
    *(f"train.{key}" for key in ("log_every", "checkpoint_every", "threads", "backend", "rendezvous")),
    *("train.compile", "train.seed_script", "train.gradient_checkpointing", "train.replay"),
    *("base.path", "base.from_server", "data.workers", "data.differs", "data.subgroups", "deepspeed.config"),
    *("wandb.project", "mlflow.experiment"),
    "model.checkpoint",  # read only at the start, and a deployment gives each job's copy another path
)
# These leave the maths as it is, unless optimizer state or the batch size hangs on them.
_HOW_IT_RUNS = (
    *("train.device", "train.ranks", "train.nodes", "train.engine"),
    *("deepspeed.zero_stage", "deepspeed.offload_optimizer"),
)


def fingerprint(job: Job, defaults: Table | None = None) -> Table:
    """What a run stores of its job, to judge a later one by: all settings, and digests of some of its data."""
    defaults = defaults or {}
    flat = _flat(job.settings, defaults) | {key: None for key in defaults if defaults[key] is None}  # not yet chosen
    paths = data_paths(flat) if job.data_is_here else {}
    return flat | {key + SAMPLE: _digests(path) for key, path in paths.items()}


def _flat(settings: Settings, defaults: Table) -> Table:
    """All settings as one flat table, defaults and the DeepSpeed file's values included."""
    merged = with_defaults(merge_deepspeed_file(settings), defaults)
    sites = {name: section.model_dump(exclude_unset=True) for name, section in settings.sites.items()}
    return flatten(merged.model_dump() | {"sites": sites})


def check_resumable(before: Table, job: Job, run: Path, rounds_done: int, sites: Collection[str] = ()) -> None:
    """Refuse settings that would change the run in the folder `run`, whose fingerprint is `before`.

    Where sites may join, the section of one that is not yet among the run's `sites` may change.
    """
    settings = job.settings
    now = _flat(settings, kept_defaults(settings, before))
    before = {key: value for key, value in before.items() if value is not None or key not in KEYS}  # never chosen
    # A key that an older release did not know had its default.
    before = _flat(Settings(), {}) | before | _moved_paths(before, now, job, run)
    if settings.model.hf and before["model.name"].startswith("hf:/"):  # its hash tells whether it only moved
        before["model.name"] = now["model.name"]
    tied = any(value and key.endswith(("keep_optimizer", "rank_batch_size")) for key, value in now.items())
    free = _FREE_TO_CHANGE if tied else _FREE_TO_CHANGE + _HOW_IT_RUNS
    if settings.federation.max_sites and sites:
        own = tuple(f"sites.{site}." for site in sites)
        free += tuple(key for key in before | now if key.startswith("sites.") and not key.startswith(own))
    changes = [
        f"  {key} was {before.get(key)!r} and is now {now.get(key)!r}"
        for key in sorted(before | now)
        if before.get(key) != now.get(key) and not key.endswith((*free, SAMPLE))
    ]
    if changes:
        lines = ["Cannot resume with these settings changed:", *changes]
        raise InputError("\n".join([*lines, "Give the earlier values again, or start a new run with another --out."]))
    kept = before["federation.keep_checkpoints"]
    if kept > settings.federation.keep_checkpoints and "keep_checkpoints" not in settings.federation.model_fields_set:
        raise InputError(
            f"This run keeps {kept} checkpoints, and the default would delete the older ones. "
            f"Give --set federation.keep_checkpoints={kept} again, or the number that you want."
        )
    if (rounds := now["federation.rounds"]) < rounds_done:
        raise InputError(f"federation.rounds is {rounds}, but {rounds_done} are already done.")


def _moved_paths(before: Table, now: Table, job: Job, run: Path) -> Table:
    """The data paths that have changed and still lead to the run's own data."""
    changed = {key: path for key, path in data_paths(now).items() if job.data_is_here and now[key] != before.get(key)}
    stored = _stored_data(before) if changed else {}
    anchors = [run, job.app]
    return {key: now[key] for key, path in changed.items() if key in stored and stored[key].moved_to(path, anchors)}


def with_moved_data(job: Job, fingerprint: Table, run: Path, given: Collection[str] = ()) -> Job:
    """The run's own job, with each data path that is not among the `given` keys set to where that data is now."""
    table, stored = as_table(job.settings), _stored_data(fingerprint)
    scopes = {"": table} | {f"sites.{site}.": own for site, own in table.get("sites", {}).items()}
    for prefix, scope in scopes.items():
        key = f"{prefix}data.path"
        if key in stored and key not in given and (found := stored[key].find([run])):
            scope.setdefault("data", {})["path"] = str(found)
    return replace(job, settings=Settings.model_validate(table))


def is_own_data(path: str | None, fingerprint: Table, run: Path) -> bool:
    """Whether the run trained on this data, here or elsewhere. If so, only what it held out is fair to score."""
    stored = _stored_data(fingerprint).values()
    return bool(path and any(own.looks_like(Path(path)) or own.moved_to(Path(path), [run]) for own in stored))


def has_changed(path: str | None, fingerprint: Table) -> bool:
    """Whether the data differs from all that the run is known to have read."""
    stored = _stored_data(fingerprint).values()
    return bool(path and stored and not any(own.looks_like(Path(path)) for own in stored))


def data_paths(flat: Table) -> dict[str, Path]:
    """The job's and each site's `data.path`, but for relative ones: those are a deployment's, and mean nothing here."""
    paths = {key: Path(value) for key, value in flat.items() if key.endswith("data.path") and value}
    return {key: path for key, path in paths.items() if path.is_absolute()}


class _StoredData:
    """One data path of a stored run. `anchors` are folders that the data may have moved along with."""

    def __init__(self, path: Path, digests: list[str] | None) -> None:
        self.path = path
        self.digests = digests or _digests(path)  # empty where the run stored none and its data has gone

    def looks_like(self, data: Path) -> bool:
        """Whether most of the digests match. That is enough, since files come and go."""
        return 2 * len(set(self.digests) & set(_digests(data))) > len(self.digests)

    def places(self, anchors: Sequence[Path]) -> Iterator[Path]:
        """Where the data lies if it moved with an anchor: the end of its old path, under a folder above that."""
        parts = self.path.parts
        for above in dict.fromkeys(folder for anchor in anchors for folder in anchor.resolve().parents[:-1]):
            tails = (above.joinpath(*parts[start:]) for start in range(1, len(parts)))
            for place in filter(os.path.exists, tails):
                if self.looks_like(place) or not self.digests:
                    yield place.resolve()

    def find(self, anchors: Sequence[Path]) -> Path | None:
        old = self.path.resolve() if os.path.lexists(self.path) else None
        if old and (not self.digests or self.looks_like(old)):
            return old
        return next(self.places(anchors), old)

    def moved_to(self, data: Path, anchors: Sequence[Path]) -> bool:
        """A look-alike does not count while the data itself is at hand: it may be a larger or corrected set."""
        if not (found := self.find(anchors)):
            return self.looks_like(data)
        copied_along = bool(self.digests) and data == next(self.places(anchors), None)
        return data in (found, self.path.resolve()) or copied_along


def _stored_data(fingerprint: Table) -> dict[str, _StoredData]:
    return {key: _StoredData(path, fingerprint.get(key + SAMPLE)) for key, path in data_paths(fingerprint).items()}


def _digests(data: Path) -> list[str]:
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
