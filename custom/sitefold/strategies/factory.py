"""From the `[federation]` settings to a strategy."""

import inspect
from collections.abc import Mapping, Sequence

from sitefold.errors import InputError
from sitefold.settings.schema import FederationSettings
from sitefold.strategies.base import Strategy
from sitefold.strategies.fedavg import FedAvg
from sitefold.strategies.fedopt import FedOpt
from sitefold.strategies.median import Median
from sitefold.strategies.norm_cap import NormCap
from sitefold.strategies.scaffold import Scaffold
from sitefold.usercode import load_object


def create_strategy(
    federation: FederationSettings, parameters: Sequence[str], site_samples: Mapping[str, int]
) -> Strategy:
    """`site_samples` is live: the caller adds each site's number of training samples as it learns of it."""
    strategy: Strategy
    match federation.strategy:
        case "fedavg" | "fedprox":
            strategy = FedAvg(parameters)
        case "fedopt":
            strategy = FedOpt(parameters, federation)
        case "scaffold":
            strategy = Scaffold(parameters, site_samples)
        case "median":
            strategy = Median(parameters)
        case reference:
            strategy = load_strategy_class(reference)(parameters)
    if federation.max_update_norm is None:
        return strategy
    return NormCap(strategy, parameters, federation.max_update_norm)


def load_strategy_class(reference: str) -> type[Strategy]:
    found = load_object(reference, "federation.strategy")
    if not (isinstance(found, type) and issubclass(found, Strategy)):
        raise InputError(f'federation.strategy = "{reference}" must be a subclass of sitefold.Strategy.')
    if inspect.isabstract(found):
        missing = " and ".join(f"{name}()" for name in sorted(found.__abstractmethods__))
        raise InputError(f'federation.strategy = "{reference}": the class must define {missing}.')
    return found
