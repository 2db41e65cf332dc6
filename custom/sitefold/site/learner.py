"""What a site asks of whoever has the model and the data: the built-in trainer, or a user's script."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from sitefold.engines.base import WeightAccess
from sitefold.evaluate import Evaluation
from sitefold.messages import Instruction, Survey
from sitefold.metrics.score import Score
from sitefold.tensors import Weights


class Learner(Protocol):
    """It is only called, and calls nothing back. Every method is collective."""

    def greet(self, instruction: Instruction) -> Survey | None:
        """Get ready, so that bad data shows before training starts. Return its own labels if it was told none."""

    def prepare(self, instruction: Instruction) -> WeightAccess:
        """Called once, before anything but `greet`."""

    def facts(self, details: bool) -> dict[str, Any]:
        """What it holds and runs, as fields of a `ScoreReply`."""

    def evaluate(self, confusion: bool) -> Evaluation: ...

    def validate(self) -> Score:
        """The score on the validation data. Only called where `Settings.validates`."""


@dataclass(frozen=True)
class Work:
    """What a round's training was."""

    samples: int
    could_learn: bool  # it took steps at a rate above zero, as far as is known
    lrs: Sequence[float] | None = None  # of each step; a script does not tell
    finished: bool = False
    loss: float | None = None
    engine_state: Weights | None = None  # this rank's, for the next round
    budget_is_spent: bool = False
