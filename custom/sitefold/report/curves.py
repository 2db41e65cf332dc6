"""The final model's ROC and calibration curves."""

from dataclasses import dataclass
from typing import ClassVar

from sitefold.report.charts import INK, colour
from sitefold.report.records import StoredRun

_KINDS = {
    "roc": ("ROC curve", "false positive rate", "true positive rate"),
    "calibration": ("Calibration", "predicted probability", "share that is positive"),
}


@dataclass(frozen=True)
class Curve:
    name: str
    colour: str
    points: list[list[float]]
    bold: bool = False


@dataclass(frozen=True)
class Square:
    """A chart whose axes both run from 0 to 1."""

    LEFT: ClassVar = 56
    TOP: ClassVar = 10
    SIDE: ClassVar = 300

    title: str
    across: str
    up: str
    curves: list[Curve]

    def x(self, value: float) -> float:
        return round(self.LEFT + value * self.SIDE, 1)

    def y(self, value: float) -> float:
        return round(self.TOP + (1 - value) * self.SIDE, 1)

    def path(self, curve: Curve) -> str:
        return "M" + "L".join(f"{self.x(across)},{self.y(up)}" for across, up in curve.points)


def squares(run: StoredRun) -> list[Square]:
    stored = run.curves or {"pooled": {}}
    return [Square(*labels, _curves(run, kind)) for kind, labels in _KINDS.items() if kind in stored["pooled"]]


def _curves(run: StoredRun, kind: str) -> list[Curve]:
    """Of one class, a curve for each site and one for all. Of several, one for each class over all sites."""
    assert run.curves
    pooled, names = run.curves["pooled"][kind], run.result.get("classes") or []
    if len(pooled) > 1:
        return [
            Curve(dict(enumerate(names)).get(int(index), index), colour(place), points)
            for place, (index, points) in enumerate(pooled.items())
        ]
    [(index, points)] = pooled.items()
    by_site = {site: curves.get(kind, {}).get(index) for site, curves in run.curves["sites"].items()}
    own = [Curve(site, colour(place), one) for place, site in enumerate(run.sites) if (one := by_site.get(site))]
    return [*own * (len(by_site) > 1), Curve("all sites", INK, points, bold=True)]
