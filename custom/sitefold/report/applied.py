"""Which of a run's settings had any effect on it."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from sitefold.report import formats
from sitefold.report.records import Record
from sitefold.settings.reading import flatten
from sitefold.settings.schema import BUILT_IN_DATA, EXCLUSIVE_TRAIN_KEYS

Flat = dict[str, Any]
_ADAPTIVE = ("adam", "yogi")
_OF_THE_TRAINER = (
    "train.compile train.batch_size train.rank_batch_size train.accumulation train.epochs train.steps train.max_steps "
    "train.optimizer train.lr train.momentum train.betas train.eps train.weight_decay train.clip train.schedule "
    "train.warmup_steps train.keep_optimizer train.log_every train.checkpoint_every train.precision model.name"
)


def _has_pictures(of: Flat) -> bool:
    return of["data.name"] in ("folder", *BUILT_IN_DATA) and of["data.name"] != "boolops"


# A key, or a section, applies unless one of its lines here says otherwise.
_CONDITIONS: list[tuple[str, Callable[[Flat], object]]] = [
    ("format", lambda of: False),
    (_OF_THE_TRAINER, lambda of: not of["train.script"]),
    ("data.augment data.normalize data.image_size", _has_pictures),
    ("data.padding", lambda of: _has_pictures(of) and of["data.augment"]),
    ("data.skip_unreadable data.max_pixels", lambda of: of["data.name"] == "folder"),
    ("data.holdout", lambda of: of["data.name"] not in ("cifar10", "mnist", "boolops") and not of["data.validation"]),
    ("data.alpha", lambda of: of["data.split"] == "dirichlet"),
    ("train.epochs", lambda of: not of["train.steps"]),
    ("train.batch_size", lambda of: not of["train.rank_batch_size"]),
    ("train.momentum", lambda of: of["train.optimizer"] == "sgd"),
    ("train.betas train.eps", lambda of: of["train.optimizer"] != "sgd"),
    ("deepspeed", lambda of: of["train.engine"] == "deepspeed"),
    ("federation.mu", lambda of: of["federation.strategy"] == "fedprox"),
    ("federation.weighting", lambda of: of["federation.strategy"] != "median"),
    ("federation.topk_fraction", lambda of: of["federation.compression"] == "topk"),
    ("federation.broadcast_fraction", lambda of: of["federation.broadcast_compression"] == "topk"),
    (
        "federation.server_optimizer federation.server_lr federation.server_momentum federation.server_betas "
        "federation.server_eps",
        lambda of: of["federation.strategy"] == "fedopt",
    ),
    ("federation.server_momentum", lambda of: of["federation.server_optimizer"] not in _ADAPTIVE),
    ("federation.server_betas federation.server_eps", lambda of: of["federation.server_optimizer"] in _ADAPTIVE),
]


def applied_settings(result: Record) -> dict[str, dict[str, str]]:
    """By section, as text. A setting for all sites is listed if it applied at any of them."""
    settings = result.get("settings") or {}
    common = flatten({key: value for key, value in settings.items() if key != "sites"})
    own = {site: flatten(table) for site, table in (settings.get("sites") or {}).items()}
    at_sites = {site: _with_own(common, own.get(site, {})) for site in result.get("sites") or own or [""]}
    listed = {
        key: value
        for key, value in common.items()
        if any(key not in own.get(site, ()) and _applies(key, merged) for site, merged in at_sites.items())
    }
    for site, merged in at_sites.items():
        listed |= {f"sites.{site}.{key}": value for key, value in own.get(site, {}).items() if _applies(key, merged)}
    sections: dict[str, dict[str, str]] = {"": {}}  # first, since it has no heading
    for key, value in listed.items():
        section, _, name = key.rpartition(".")
        if value is not None and value != []:
            sections.setdefault(section, {})[name] = formats.setting(value)
    return sections


def _with_own(common: Flat, own: Flat) -> Flat:
    displaced = {f"train.{second}": None for first, second in EXCLUSIVE_TRAIN_KEYS if f"train.{first}" in own}
    return defaultdict(lambda: None, common | displaced | own)


def _applies(key: str, settings: Flat) -> bool:
    names = {key, key.partition(".")[0]}
    return all(condition(settings) for keys, condition in _CONDITIONS if names.intersection(keys.split()))
