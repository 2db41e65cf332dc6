"""Whether settings may continue a stored run."""

from pathlib import Path

from sitefold.config.deepspeed_file import merge_deepspeed_file
from sitefold.config.defaults import KEYS, kept_defaults, with_defaults
from sitefold.config.job import Job
from sitefold.config.moved_data import SAMPLE, data_paths, sample_of, stored_data
from sitefold.config.reading import Table, flatten
from sitefold.config.schema import Settings
from sitefold.errors import InputError

_FREE_TO_CHANGE = {
    *(f"federation.{key}" for key in ("sites", "rounds", "min_sites", "round_timeout", "site_timeout", "patience")),
    *(f"train.{key}" for key in ("log_every", "checkpoint_every", "threads", "backend", "rendezvous")),
    *(
        "federation.compare_alone",
        "federation.secure_range",
        "federation.secure_buffer_range",
        "federation.keep_checkpoints",
        "federation.start_timeout",
        "train.compile",
        "train.seed_script",
        "train.gradient_checkpointing",
        "base.path",
        "base.from_server",
        "data.workers",
        "data.differs",
        "deepspeed.config",
        "wandb.project",
    ),
    "model.checkpoint",  # read only at the start, and a deployment gives each job's copy another path
}
# These leave the maths as it is, unless optimizer state or the batch size hangs on them.
_HOW_IT_RUNS = {
    "train.device",
    "train.ranks",
    "train.nodes",
    "train.engine",
    "deepspeed.zero_stage",
    "deepspeed.offload_optimizer",
}


def fingerprint(job: Job, defaults: Table | None = None) -> Table:
    """What a run stores of its job, to judge a later one by."""
    defaults = defaults or {}
    flat = _flat(job.settings, defaults) | {key: None for key in defaults if defaults[key] is None}  # not yet chosen
    paths = data_paths(flat) if job.data_is_here else {}
    return flat | {key + SAMPLE: sample_of(path) for key, path in paths.items()}


def _flat(settings: Settings, defaults: Table) -> Table:
    """All settings as one flat table, defaults and the DeepSpeed file's values included."""
    merged = with_defaults(merge_deepspeed_file(settings), defaults)
    sites = {name: section.model_dump(exclude_unset=True) for name, section in settings.sites.items()}
    return flatten(merged.model_dump() | {"sites": sites})


def check_resumable(before: Table, job: Job, run: Path, rounds_done: int) -> None:
    """`before` is the fingerprint of the run whose folder is now at `run`."""
    settings = job.settings
    now = _flat(settings, kept_defaults(settings, before))
    before = {key: value for key, value in before.items() if value is not None or key not in KEYS}  # never chosen
    # A key that an older release did not know had its default.
    before = _flat(Settings(), {}) | before | _moved_paths(before, now, job, run)
    if settings.model.hf and before["model.name"].startswith("hf:/"):  # its hash tells whether it only moved
        before["model.name"] = now["model.name"]
    tied = any(value and key.endswith(("keep_optimizer", "rank_batch_size")) for key, value in now.items())
    free = tuple(_FREE_TO_CHANGE if tied else _FREE_TO_CHANGE | _HOW_IT_RUNS)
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
    changed = {key: path for key, path in data_paths(now).items() if job.data_is_here and now[key] != before.get(key)}
    stored = stored_data(before) if changed else {}
    return {
        key: now[key] for key, path in changed.items() if key in stored and stored[key].moved_to(path, [run, job.app])
    }
