"""Settings that are each valid, and wrong together."""

from pathlib import Path

from sitefold.errors import InputError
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
