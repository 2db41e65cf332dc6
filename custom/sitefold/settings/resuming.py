"""Whether settings may continue a stored run."""

from sitefold.errors import InputError
from sitefold.settings.deepspeed_file import merge_deepspeed_file
from sitefold.settings.reading import Table, flatten
from sitefold.settings.schema import Settings

_FREE_TO_CHANGE = {
    *(f"federation.{key}" for key in ("sites", "rounds", "min_sites", "round_timeout", "site_timeout", "patience")),
    *(f"train.{key}" for key in ("log_every", "checkpoint_every", "threads", "backend", "rendezvous")),
    *(
        "federation.compare_alone",
        "federation.start_timeout",
        "train.compile",
        "data.workers",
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


def fingerprint(settings: Settings) -> Table:
    """All settings as one flat table, defaults and the DeepSpeed file's values included."""
    merged = merge_deepspeed_file(settings) if settings.deepspeed.config else settings
    sites = {name: section.model_dump(exclude_unset=True) for name, section in settings.sites.items()}
    return flatten(merged.model_dump() | {"sites": sites})


def check_resumable(before: Table, settings: Settings, rounds_done: int) -> None:
    now = fingerprint(settings)
    # A key that an older release did not know had its default.
    before = fingerprint(Settings()) | before
    tied = any(value and key.endswith(("keep_optimizer", "rank_batch_size")) for key, value in now.items())
    free = tuple(_FREE_TO_CHANGE if tied else _FREE_TO_CHANGE | _HOW_IT_RUNS)
    changes = [
        f"  {key} was {before.get(key)!r} and is now {now.get(key)!r}"
        for key in sorted(before | now)
        if before.get(key) != now.get(key) and not key.endswith(free)
    ]
    if changes:
        lines = ["Cannot resume with these settings changed:", *changes]
        raise InputError("\n".join([*lines, "Give the earlier values again, or start a new run with another --out."]))
    if settings.federation.rounds < rounds_done:
        raise InputError(f"federation.rounds is {settings.federation.rounds}, but {rounds_done} are already done.")
