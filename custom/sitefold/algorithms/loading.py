"""From `federation.strategy` to an algorithm."""

import inspect
from importlib import import_module

from sitefold.algorithms.base import Algorithm, SiteHalf, Strategy
from sitefold.errors import InputError
from sitefold.settings.algorithms import ALGORITHMS
from sitefold.usercode import load_object


def load_algorithm(name: str) -> Algorithm:
    if name in ALGORITHMS:
        return import_module(f"sitefold.algorithms.{name}").ALGORITHM
    found = load_object(name, "federation.strategy")
    if not (isinstance(found, type) and issubclass(found, Strategy)):
        raise InputError(f'federation.strategy = "{name}" must be a subclass of sitefold.Strategy.')
    if inspect.isabstract(found):
        missing = " and ".join(f"{method}()" for method in sorted(found.__abstractmethods__))
        raise InputError(f'federation.strategy = "{name}": the class must define {missing}.')
    return Algorithm(lambda parameters, _: found(parameters), averages=False)


def load_site_half(name: str) -> type[SiteHalf]:
    """A user's strategy has none, and need not be installed at the sites."""
    return load_algorithm(name).site if name in ALGORITHMS else SiteHalf
