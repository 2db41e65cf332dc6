"""Federated training on NVFlare, with DDP, FSDP2 or DeepSpeed inside each site.

The names in `__all__` are the public API. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sitefold.errors import InputError, RunError, SitefoldError
from sitefold.version import __version__

if TYPE_CHECKING:
    from sitefold.algorithms.base import Algorithm, Strategy
    from sitefold.config.declarations import DataKind, Task
    from sitefold.flare.recipe import SitefoldRecipe
    from sitefold.launch.control import run
    from sitefold.metrics import Metric
    from sitefold.plugins import Target
    from sitefold.runs.status import Result, Scores, SiteResult
    from sitefold.scripts.scoring import Metrics
    from sitefold.scripts.session import Round, Session, data_path, share, site_name
    from sitefold.scripts.trainers import federate
    from sitefold.tensors import Update

__all__ = [
    "Algorithm",
    "DataKind",
    "InputError",
    "Metric",
    "Metrics",
    "Result",
    "Round",
    "RunError",
    "Scores",
    "Session",
    "SiteResult",
    "SitefoldError",
    "SitefoldRecipe",
    "Strategy",
    "Target",
    "Task",
    "Update",
    "__version__",
    "data_path",
    "federate",
    "run",
    "share",
    "site_name",
]

# Imported on first use: most of these need torch, which takes seconds.
_HOMES = {
    "run": "launch.control",
    "SitefoldRecipe": "flare.recipe",
    **dict.fromkeys(("Result", "Scores", "SiteResult"), "runs.status"),
    **dict.fromkeys(("Round", "Session", "data_path", "share", "site_name"), "scripts.session"),
    "Metrics": "scripts.scoring",
    "federate": "scripts.trainers",
    **dict.fromkeys(("Algorithm", "Strategy"), "algorithms.base"),
    **dict.fromkeys(("DataKind", "Task"), "config.declarations"),
    "Metric": "metrics",
    "Target": "plugins",
    "Update": "tensors",
}

if not TYPE_CHECKING:  # a type checker would take any misspelt name for granted

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'sitefold' has no attribute {name!r}")
        return getattr(import_module(f"sitefold.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
