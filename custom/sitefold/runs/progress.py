"""How far a run has come: all that a checkpoint holds beside its tensors."""

from typing import Any, Literal

from pydantic import BaseModel

from sitefold.messages import Setup, Spent, Survey
from sitefold.metrics.score import Score


class SiteRecord(BaseModel):
    setup: Setup = Setup()
    train_samples: int | None = None
    test_samples: int | None = None
    skipped_files: int = 0
    cut_texts: int = 0
    rounds_joined: int = 0
    last_joined: int = 0
    scored_finite: bool = True  # the last model that it scored
    finished: bool = False
    budget_is_spent: bool = False
    bytes_sent: int = 0
    bytes_received: int = 0
    class_counts: list[int] | None = None
    privacy: Spent | None = None
    model: Literal["global", "own"] = "global"  # whose scores it reports
    saved: list[str] = []  # the files of its own model that it has written. That comes after the last checkpoint.


class Best(BaseModel):
    round: int
    scores: dict[str, Score]  # those that chose it, without their bulky states
    figures: dict[str, Any] | None = None  # of all these sites, as pooled with those states


class Progress(BaseModel):
    settings: dict[str, Any]  # as `settings.resuming.fingerprint` gives them
    sites: dict[str, SiteRecord]  # in the order that numbers their shares
    round: int = 0
    origin: str = ""
    lineage: str = ""  # the id of the run that began it
    budgeted_rounds: int | None = None  # with [privacy]: those that its noise was worked out for, alone ones included
    labels: Survey | None = None
    layout: dict[str, Any] = {}
    base_hash: str | None = None  # of a script's base that does not travel
    learned: bool = True  # some round has changed a weight, or had a rate of zero
    unscored: dict[str, Any] | None = None  # this round's line of metrics.jsonl, until the next task scores its model
    suspect: str | None = None  # the site whose update dwarfed all else in this round
    best: Best | None = None
    joined_at_best: dict[str, int] = {}  # with model.local: each site's `last_joined` in the best model's round
    first_format: int = 1  # of its checkpoints. A run keeps the rules that it began with.
    stopped_by: Literal["patience", "max_steps", "the privacy budget"] | None = None
    warnings: list[str] = []
    seconds: float = 0.0
