"""`[require]`: a site refuses a job that does less. Nothing here reads any of its data."""

from collections.abc import Sequence
from unicodedata import normalize

from sitefold.config.declarations import asked_target, asks_for_masks, kind_of
from sitefold.config.job import Job
from sitefold.config.reading import as_table, flatten
from sitefold.config.schema import PrivateFile, Require, Settings
from sitefold.errors import Refused

# Each of these bears on which records are trained on and which are scored.
_THE_SITES_OWN = ("limit", "labels", "group", "max_pixels", "skip_unreadable")
_DECIDE_A_HOLD_OUT = ("name", "target", "features", "categorical", "text", "prompt", "completion")
_SIDE_COLUMNS = ("split", "set", "subset")  # as tables and tables of images' labels head them
_WHERE_THE_BASE_IS = (".base.path", ".base.from_server")
_LEAVE_AN_UPDATE_ALONE = (".data.path", ".data.workers", ".train.ranks", ".train.threads", ".train.device")


def check_requirements(job: Job, settings: Settings, private: PrivateFile) -> None:
    """`settings` are this site's, with its own file laid on."""
    require = private.require
    _check_sections(job.settings, require)
    if not (require.asks_privacy or require.secure_aggregation or require.peers):
        return
    unmet = {"it runs a script of its own, which no check could hold to anything": bool(settings.train.script)}
    if require.asks_privacy or require.secure_aggregation:
        is_named = "path" in private.data.model_fields_set or kind_of(settings.data.name).is_public
        unmet["this site's own file does not name its data.path"] = not is_named
    if require.asks_privacy:
        unmet |= _on_budget(settings, require) | _on_records(job, settings, private)
    if require.secure_aggregation:
        unmet["it has no federation.secure_aggregation"] = not settings.federation.secure_aggregation
    if reasons := [reason for reason, applies in unmet.items() if applies]:
        raise Refused(f"This site's [require] refuses the job: {'; '.join(reasons)}.")


def check_peers(require: Require, site: str, sites: Sequence[str]) -> None:
    if require.peers and {site, *require.peers} != set(sites):
        raise Refused(
            f"This site's [require] refuses the job: its sites are {', '.join(sites) or 'not named'}, and "
            f"require.peers has {', '.join(require.peers)}."
        )


def _on_budget(settings: Settings, require: Require) -> dict[str, bool]:
    if not (privacy := settings.privacy):
        return {"it has no [privacy]": True}
    most = require.max_epsilon
    return {
        f"its privacy.epsilon is {privacy.epsilon:g}, above {most}": bool(most and privacy.epsilon > most),
        f"its privacy.delta is {privacy.delta:g}, above {require.delta:g}": privacy.delta > require.delta,
    }


def _on_records(job: Job, settings: Settings, private: PrivateFile) -> dict[str, bool]:
    model, data, own = settings.model, settings.data, private.data.model_fields_set
    keys = _THE_SITES_OWN + _DECIDE_A_HOLD_OUT * ("holdout" in own)
    targets = data.target if isinstance(data.target, list) else [data.target]
    columns = [*targets, *(data.features or ()), *data.ignore, *data.categorical, data.group]
    columns += [data.text, data.prompt, data.completion]
    return {
        "data.validation would score training records": data.validation is not None,
        "it gives a column such as `split` another role, which would move records between training and scoring": any(
            "".join(filter(str.isalnum, normalize("NFKC", name or "").casefold())) in _SIDE_COLUMNS for name in columns
        ),
        "its task decides whether the images have masks, which moves the hold-out. Give them a test folder": (
            "holdout" in own
            and kind_of(data.name).has_own_images
            and bool(model.task or asked_target(model) or asks_for_masks(model))
        ),
        "data.split would deal this site's own data out": "path" in own and data.split != "none",
        **{
            f"it sets data.{key}, which only this site's own file may": key in data.model_fields_set - own
            for key in keys
        },
    }


def _check_sections(asked: Settings, require: Require) -> None:
    """What no site takes from a job, with or without `[require]`."""
    if any(section.train.nodes > 1 or section.train.rendezvous for section in (asked, *asked.sites.values())):
        raise Refused(
            "The job sets train.nodes or train.rendezvous, and only a site's own file may add a node or open a port. "
            "Move both to that site's local/sitefold.toml."
        )
    harmless = _WHERE_THE_BASE_IS + _LEAVE_AN_UPDATE_ALONE * (not require.secure_aggregation)
    for key in flatten({site: as_table(section) for site, section in asked.sites.items()}):
        if asked.federation.secure_aggregation and not key.endswith(harmless):
            raise Refused(
                f"The job's sites.{key} treats one site apart, which could single an update out of the secure sum. "
                "Set it for all sites, or in that site's own local/sitefold.toml."
            )
