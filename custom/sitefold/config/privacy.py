"""What would make a stated guarantee untrue, as far as the settings show it. docs/ has the reasons at length."""

from sitefold.config.schema import BUILT_IN_DATA, FederationSettings, Settings
from sitefold.errors import InputError

FEWEST_IN_A_SUM = 3  # with two, each would learn the other's update
_SUMMED = ("fedavg", "fedprox", "fedopt")


def threshold(federation: FederationSettings, sites: int) -> int:
    """How many sites a secure sum needs. Two sets of more than two thirds share more than a third."""
    return max(FEWEST_IN_A_SUM, 2 * sites // 3 + 1, federation.min_sites or 0)


def budgeted_rounds(settings: Settings) -> int | None:
    return settings.federation.rounds * (1 + settings.federation.compare_alone) if settings.privacy else None


def check_budget(budgeted: int | None, settings: Settings) -> None:
    """On a resume. Each site's ledger holds it to the budget in any case."""
    if budgeted and (asked := budgeted_rounds(settings) or 0) > budgeted:
        raise InputError(
            f"This run's noise was worked out for {budgeted} round(s) within privacy.epsilon, and its rounds and "
            f"compare_alone now come to {asked}. Give the earlier values again. A new run spends a budget of its own."
        )


def check_no_private_validation(settings: Settings) -> None:
    if settings.privacy and settings.validates():
        raise InputError(
            "model.best_by and federation.patience need each round's score, which [privacy] keeps at the site. Remove "
            "them: the last model is then the best."
        )


def privacy_refusals(settings: Settings) -> list[str]:
    found = _on_bounds(settings)
    if settings.privacy:
        found += [f"[privacy] {reason}" for reason, applies in _on_noise(settings).items() if applies]
    if settings.federation.secure_aggregation:
        found += [f"federation.secure_aggregation {why}" for why, applies in _on_masks(settings).items() if applies]
    return found


def _on_bounds(settings: Settings) -> list[str]:
    data = settings.data
    found = [
        f"data.bounds.{name} should run from low to high"
        for name, (low, high) in data.bounds.items()
        if not -1e100 < low < high < 1e100
    ]
    if ((data.bounds and not data.target) or data.categories) and data.name != "table":
        found.append('data.bounds and data.categories are for data.name = "table". Remove them')
    return found


def _on_noise(settings: Settings) -> dict[str, object]:
    train, model, data = settings.train, settings.model, settings.data
    has_no_classes = model.asked_task in ("regress", "generate") or (data.name == "text" and not data.target)
    return {
        "clips each sample's gradient, and train.script takes its own steps. Use the built-in trainer": train.script,
        "cannot train for survival: Cox's loss ties each patient's gradient to the others'. Classify the event at a "
        "fixed time instead": model.task == "survival" or data.time,
        "needs whole parameters on each rank. Set deepspeed.zero_stage to 2 or less": (
            train.engine == "deepspeed" and settings.deepspeed.zero_stage == 3
        ),
        'sums clipped gradients in fp32, since rounding could pass the bound. Set train.precision = "fp32" or "tf32"': (
            train.precision in ("bf16", "fp16")
        ),
        "takes each sample's gradient from hooks, which train.compile and train.gradient_checkpointing would skip or "
        "run twice. Turn them off, and raise train.accumulation to save memory": (
            train.compile or train.gradient_checkpointing
        ),
        'cannot take model.class_weights = "balanced", which counts the private labels. Give them by name': (
            model.class_weights == "balanced"
        ),
        'takes the classes from the job, as public. List them in data.classes, or set model.task = "regress"': (
            not (data.classes or data.name in BUILT_IN_DATA or has_no_classes)
        ),
    }


def _on_masks(settings: Settings) -> dict[str, object]:
    federation = settings.federation
    return {
        'sums equally scaled numbers, and compression gives each site its own scale. Use compression = "none"': (
            federation.compression != "none"
        ),
        "hides each site's own model, and compare_alone would send it. Remove that": federation.compare_alone,
        f"shows the server only the sum, and {federation.strategy} needs single updates, or sends more beside them. "
        f"Use {', '.join(_SUMMED)}": federation.strategy not in _SUMMED,
        "needs more than two thirds of all sites in each round. Remove federation.sites_per_round": (
            federation.sites_per_round
        ),
    }
