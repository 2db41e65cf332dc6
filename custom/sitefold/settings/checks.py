"""Settings that are each valid, and wrong together or wrong for the run that they would continue."""

from pathlib import Path

from sitefold.errors import InputError
from sitefold.settings.deepspeed_file import merge_deepspeed_file
from sitefold.settings.reading import Table, flatten
from sitefold.settings.schema import Settings


def check_combination(settings: Settings, code: Path) -> None:
    """Refuse one site's settings where they are unsound, with the reason."""
    train, federation, model = settings.train, settings.federation, settings.model
    scaffold = federation.strategy == "scaffold"
    unsound = {
        'strategy = "scaffold" needs train.optimizer = "sgd": it reads the mean gradient off the change in weights, '
        "which an adaptive optimizer rescales": scaffold and train.optimizer != "sgd",
        'strategy = "scaffold" cannot keep the optimizer: momentum from the last round would be read as '
        "this round's gradient. Remove train.keep_optimizer": scaffold and train.keep_optimizer,
        'strategy = "scaffold" cannot be compressed: its control variates are as large as the model and must arrive '
        'exactly, so little would be saved. Use compression = "none"': scaffold and federation.compression != "none",
        'strategy = "scaffold" cannot be capped: a bad site would still steer every other through its control '
        "variate. Remove federation.max_update_norm": scaffold and federation.max_update_norm,
        'strategy = "median" cannot take compression = "topk": most entries of each update are zero, so nearly '
        'every median would be. Use "int8"': federation.strategy == "median" and federation.compression == "topk",
        f'strategy = "{federation.strategy}" changes the gradients of each step, and train.script takes its own '
        'steps. Use the built-in trainer, or "fedavg"': train.script and federation.strategy in ("scaffold", "fedprox"),
        "train.script builds its own model, so model.pretrained, model.checkpoint and model.freeze would do "
        "nothing. Do these in the script": train.script and (model.pretrained or model.checkpoint or model.freeze),
        f'train.script = "{train.script}": there is no such file in {code}': train.script
        and (
            ".." in Path(train.script).parts or Path(train.script).is_absolute() or not (code / train.script).is_file()
        ),
        "train.script may be started again between rounds, which loses its optimizer. "
        "Remove train.keep_optimizer": train.script and train.keep_optimizer,
    }
    for reason, applies in unsound.items():
        if applies:
            raise InputError(f"{reason}.")


def check_site_count(settings: Settings, sites: int) -> None:
    federation = settings.federation
    for key, value in (("min_sites", federation.min_sites), ("sites_per_round", federation.sites_per_round)):
        if value and value > sites:
            raise InputError(f"federation.{key} is {value}, but the run has {sites} site(s). Lower it, or add sites.")
    if federation.sites_per_round and (federation.min_sites or 0) > federation.sites_per_round:
        raise InputError("federation.min_sites is above federation.sites_per_round, so no round could count.")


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
