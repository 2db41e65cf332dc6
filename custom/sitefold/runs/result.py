"""A finished run, as `sitefold.run` returns it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from sitefold.metrics.score import NOT_METRICS
from sitefold.runs.folder import RunFolder


@dataclass(frozen=True)
class Scores:
    """Over test samples. A value is None where it does not apply, or was not finite."""

    samples: int
    loss: float | None
    accuracy: float | None  # a fraction
    metrics: dict[str, float | None]  # all others, such as auc, and those of `model.metrics`


@dataclass(frozen=True)
class SiteResult:
    """A value is None where the site did not share it."""

    engine: str | None
    ranks: int | None
    precision: str | None
    train_samples: int | None
    rounds_joined: int
    bytes_sent: int
    bytes_received: int
    final: Scores | None  # the final model on this site's test data


@dataclass(frozen=True)
class Result:
    folder: Path
    status: Literal["running", "completed", "failed", "interrupted"]
    rounds_completed: int
    final: Scores | None
    best: Scores | None
    best_round: int | None
    classes: list[str] | None
    sites: dict[str, SiteResult]

    @property
    def model(self) -> Path:
        """The final weights, as a safetensors file. With `model.local`, only each site's own file is whole."""
        return RunFolder(self.folder).model

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        path = Path(folder).resolve()
        stored = RunFolder(path).read_result()
        best = stored.get("best")
        return cls(
            folder=path,
            status=stored["status"],
            rounds_completed=stored["rounds_completed"],
            final=_scores(stored["final"]),
            best=_scores(best),
            best_round=best["round"] if best else None,
            classes=stored.get("classes"),
            sites={name: _site(site) for name, site in stored["sites"].items()},
        )


def _scores(stored: dict[str, Any] | None) -> Scores | None:
    if not stored:
        return None
    own = {name: value for name, value in stored.items() if name not in ("loss", "accuracy", *NOT_METRICS)}
    return Scores(stored["samples"], stored.get("loss"), stored.get("accuracy"), own)


def _site(stored: dict[str, Any]) -> SiteResult:
    keys = ("engine", "ranks", "precision", "train_samples", "rounds_joined", "bytes_sent", "bytes_received")
    return SiteResult(**{key: stored[key] for key in keys}, final=_scores(stored["score"]))
