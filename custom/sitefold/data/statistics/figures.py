"""What a site tells of its data for `sitefold stats`, and the stored whole. No torch or polars here."""

import math
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from sitefold.data.names import folded
from sitefold.errors import InputError
from sitefold.files import read_json
from sitefold.metrics.score import Amount

FORMAT = 1
MOST_VALUES = 12  # a column of numbers with no more is told value by value
MOST_NAMED = 200
Number = Annotated[float, Field(ge=-1e101, le=1e101)]
Edges = Annotated[list[Number], Field(min_length=1, max_length=24)]  # a bin holds its lower edge; the outer are open
Role = Literal["target", "feature"]


class Figures(BaseModel):
    """One column at one site. Counts are of samples, and 0 stands for any number of patients under the site's limit."""

    name: str
    role: Role = "feature"
    kind: Literal["numbers", "text", "dates"]
    missing: Amount | None = None  # None: too few patients have a value, and too few lack one
    counts: Annotated[list[tuple[Number | str, Amount]], Field(max_length=MOST_NAMED)] = []
    other: Amount = 0  # the values that are too rare to name, together
    rounded: bool = False
    mean: Number | None = None
    deviation: Annotated[Number, Field(ge=0)] | None = None
    histogram: list[Amount] | None = None

    @property
    def key(self) -> str:
        return f"{self.role} {folded(self.name)}"


class Totals(BaseModel):
    withheld: Literal["forbidden", "too few"] | None = None
    fewest_patients: Amount | None = None
    samples: Amount | None = None
    patients: Amount | None = None  # with data.group
    test_samples: Amount | None = None  # None where either side has too few patients
    withholds_classes: bool = False


class Compared(BaseModel):
    name: str
    role: Role
    edges: Edges | None = None
    sites: dict[str, Figures] = {}


class Statistics(BaseModel):
    """statistics.json."""

    format: int = FORMAT
    job: str
    time: str
    sites: dict[str, Totals]
    missed: dict[str, str] = {}
    columns: list[Compared]

    @classmethod
    def read(cls, file: Path) -> Self:
        try:
            return cls.model_validate(read_json(file, FORMAT))
        except ValidationError as error:
            raise InputError(f"{file} is damaged: {error.errors()[0]['msg']}. Run `sitefold stats` again.") from None


def decimals(deviation: float) -> int:
    """To which a mean and its deviation are rounded: in steps of a twentieth to a two-hundredth of the deviation."""
    return -math.floor(math.log10(deviation) - math.log10(20))
