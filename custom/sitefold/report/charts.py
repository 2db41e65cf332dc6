"""The geometry of charts over rounds. The templates turn it into SVG, and so escape all text."""

import colorsys
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

INK = "#1b2430"
PALETTE = ("#2f6fde", "#e8833a", "#1f9e78", "#d1467c", "#8459d9", "#b39100", "#19a2c4", "#8d5b3f")


def colour(index: int) -> str:
    if index < len(PALETTE):
        return PALETTE[index]
    # Steps of the golden angle keep any number of hues apart.
    channels = colorsys.hls_to_rgb(index * 0.381966 % 1, (0.68, 0.36)[index // len(PALETTE) % 2 == 0], 0.55)
    return "#" + "".join(f"{round(channel * 255):02x}" for channel in channels)


@dataclass(frozen=True)
class Series:
    name: str
    colour: str
    values: dict[int, float]  # by round
    bold: bool = False


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[float]

    @classmethod
    def around(cls, values: Iterable[float]) -> "Axis":
        """The shortest axis between round numbers that holds all values."""
        low, *_, high = sorted(list(values) * 2)
        if high - low <= 1e-4 * abs(high):
            margin = abs(high) * 0.05 or 1
            low, high = low - margin if low else 0, high + margin
        step = _round_step((high - low) / 5)
        ticks = [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]
        return cls(ticks[0], ticks[-1], ticks)

    @classmethod
    def of_rounds(cls, rounds: Iterable[int], margin: float) -> "Axis":
        first, *_, last = sorted(list(rounds) * 2)
        step = max(1, int(_round_step(max(1, last - first) / 10)))
        margin = margin if last > first else 2
        return cls(first - margin, last + margin, [tick for tick in range(first, last + 1) if tick % step == 0])

    def place(self, value: float, start: float, end: float) -> float:
        return round(start + (value - self.low) / (self.high - self.low) * (end - start), 1)


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least * 0.999)


@dataclass(frozen=True)
class Chart:
    WIDTH: ClassVar = 520
    HEIGHT: ClassVar = 220
    LEFT: ClassVar = 56
    RIGHT: ClassVar = 508
    TOP: ClassVar = 10
    BOTTOM: ClassVar = 186

    title: str
    series: list[Series]
    rounds: Axis
    values: Axis
    label: Callable[[float], str]

    def x(self, round_number: float) -> float:
        return self.rounds.place(round_number, self.LEFT, self.RIGHT)

    def y(self, value: float) -> float:
        return self.values.place(value, self.BOTTOM, self.TOP)

    def path(self, series: Series) -> str:
        """A line that breaks at each round with no value. A lone point is a stroke of no length: a dot."""
        return "".join(
            f"L{self.x(number)},{self.y(value)}"
            if number - 1 in series.values
            else f"M{self.x(number)},{self.y(value)}h0"
            for number, value in series.values.items()
        )

    def stacks(self) -> list[tuple[Series, str]]:
        """Each series as one path of bars, which stand on those of the series before it."""
        tops: dict[int, float] = {}
        paths = []
        for series in self.series:
            bars = []
            for number, value in series.values.items():
                base = tops.get(number, 0)
                tops[number] = base + value
                left, right = self.x(number - 0.4), self.x(number + 0.4)
                bars.append(f"M{left},{self.y(base)}V{self.y(base + value)}H{right}V{self.y(base)}Z")
            paths.append((series, "".join(bars)))
        return paths


def line_chart(title: str, series: Sequence[Series], label: Callable[[float], str]) -> Chart | None:
    """None if there is nothing to draw."""
    drawn = [one for one in series if one.values]
    if not drawn:
        return None
    rounds = Axis.of_rounds((number for one in drawn for number in one.values), margin=0.1)
    return Chart(title, drawn, rounds, Axis.around(value for one in drawn for value in one.values.values()), label)


def bar_chart(title: str, series: Sequence[Series], label: Callable[[float], str]) -> Chart | None:
    """None if there is nothing to draw."""
    drawn = [one for one in series if any(one.values.values())]
    if not drawn:
        return None
    rounds = {number for one in drawn for number in one.values}
    totals = [sum(one.values.get(number, 0) for one in drawn) for number in rounds]
    return Chart(title, drawn, Axis.of_rounds(rounds, margin=0.6), Axis.around([0, *totals]), label)
