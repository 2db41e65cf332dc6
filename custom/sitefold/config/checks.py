"""Settings that are each valid, and wrong together."""

import os
from pathlib import Path

from sitefold.config.columns import table_refusals
from sitefold.config.pretrained import pretrained_refusals
from sitefold.config.privacy import FEWEST_IN_A_SUM, privacy_refusals
from sitefold.config.schema import ALGORITHMS, Settings
from sitefold.errors import InputError
from sitefold.metrics.catalog import built_in_for, check_best_by


def check_combination(settings: Settings, code: Path) -> None:
    """Refuse one site's settings where they are unsound, with the reason."""
    train, federation, model = settings.train, settings.federation, settings.model
    refusals = ALGORITHMS.get(federation.strategy, {})
    unsound = {
        **dict.fromkeys(pretrained_refusals(settings) + table_refusals(settings) + privacy_refusals(settings), True),
        **{f'strategy = "{federation.strategy}" {reason}': applies(settings) for reason, applies in refusals.items()},
        "train.script builds its own model, so model.pretrained, model.checkpoint and model.freeze would do "
        "nothing. Do these in the script": train.script and (model.pretrained or model.checkpoint or model.freeze),
        "train.script has its own loss, so model.class_weights would do nothing. Weigh the classes there": train.script
        and model.class_weights is not None,
        f"model.widths is for mlp and unet, and the model is {model.name}. Remove it": model.widths
        and model.name not in ("mlp", "unet"),
        f'train.script = "{train.script}": there is no such file in {code}': train.script
        and (
            ".." in Path(train.script).parts
            or Path(train.script).is_absolute()
            or not os.path.isfile(code / train.script)  # noqa: PTH113 (pathlib raises on a name that is too long)
        ),
        "train.args is the command line of a train.script, and there is none. Remove it": train.args
        and not train.script,
    }
    for reason, applies in unsound.items():
        if applies:
            raise InputError(f"{reason}.")
    check_best_by(model.best_by, built_in_for(model.task), None if model.metrics or train.script else [])


def check_site_count(settings: Settings, sites: int) -> None:
    federation = settings.federation
    if federation.secure_aggregation and sites < FEWEST_IN_A_SUM:
        raise InputError(
            f"federation.secure_aggregation needs {FEWEST_IN_A_SUM} sites or more, and the run has {sites}: of two, "
            "each would learn the other's update from the sum. Add sites."
        )
    for key, value in (("min_sites", federation.min_sites), ("sites_per_round", federation.sites_per_round)):
        if value and value > sites:
            raise InputError(f"federation.{key} is {value}, but the run has {sites} site(s). Lower it, or add sites.")
    if federation.sites_per_round and (federation.min_sites or 0) > federation.sites_per_round:
        raise InputError("federation.min_sites is above federation.sites_per_round, so no round could count.")
