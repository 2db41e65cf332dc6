"""All that travels between the server and a site beside the tensors. docs/privacy.md lists the same fields."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from sitefold.metrics.score import Amount, Score
from sitefold.version import PROTOCOL, __version__

ErrorKind = Literal["input", "crashed", "timeout", "version", "state", "private"]
EXTRA = "sitefold.extra/"  # the prefix of tensors that are not weights

ERROR_TEXT: dict[str, str] = {
    "input": "its settings or data are wrong",
    "crashed": "its trainer crashed",
    "timeout": "it passed round_timeout",
    "version": "its Sitefold version is incompatible",
    "state": "it cannot read or write its saved state",
    "private": "it does not share a model trained on its data alone",
}


class Labels(BaseModel):
    classes: list[str] | None
    outputs: Amount


class Instruction(BaseModel):
    kind: Literal["hello", "weights", "train", "evaluate"]
    protocol: int = PROTOCOL
    version: str = __version__
    run: Annotated[str, Field(pattern=r"^[\w-]+$")]
    site_index: int
    site_count: int
    round: int = 0
    labels: Labels | None = None  # None in a hello: tell me yours
    timeout: float | None = None
    origin: str = ""  # names the weights that this round starts from
    last_joined: int = 0  # the round whose site state to go on from
    keep_from: int = 0  # no checkpoint needs site state older than this round
    alone: bool = False  # the weights are the site's own, not the federation's
    details: bool = False  # add per-class counts, if the site shares them


class Setup(BaseModel):
    """What ran. A value that the site's own file sets is left out unless the site shares it."""

    engine: str | None = None
    ranks: int | None = None
    precision: str | None = None
    precision_asked: str | None = None
    optimizer_elements: list[dict[str, int]] | None = None


class Reply(BaseModel):
    round: int
    error: ErrorKind | None = None
    version: str = __version__
    samples: int = 0  # the update's weight
    test_samples: Amount = 0
    skipped_files: Amount = 0
    steps: Amount = 0
    finished: bool = False  # train.max_steps is reached
    train_loss: float | None = None
    received: Score = Score()
    local: Score = Score()
    seconds: dict[str, Annotated[float, Field(allow_inf_nan=False)]] = {}
    setup: Setup | None = None
    labels: Labels | None = None
    layout: dict[str, Any] | None = None
    class_counts: list[Amount] | None = None
    confusion: list[tuple[Amount, Amount, Amount]] | None = None  # true class, predicted class, count


class StepLog(BaseModel):
    round: int
    step: int  # over the whole run
    done: int  # of this round's steps
    steps: int
    epoch: float
    loss: float | None
    lr: float
    samples_per_second: float
