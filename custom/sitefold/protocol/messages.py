"""What all messages between the server and a site have. Each file in rounds/ adds its own; see docs/privacy.md."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from sitefold.errors import InputError
from sitefold.metrics.score import Amount
from sitefold.version import PROTOCOL, __version__

BAD_INPUT = ("input", "classes", "base", "require", "filter", "patients", "unsafe", "path")
Note = Literal["let_pass", "unscored"]
EXTRA = "sitefold.extra/"  # the prefix of tensors that are not weights
MOVED = "sitefold.moved/"  # and that of the change in a tensor that was held to be fixed

ERROR_TEXT: dict[str, str] = {
    "input": "its settings or data are wrong",
    "crashed": "its trainer crashed",
    "disk": "its disk is full",
    "timeout": "it passed round_timeout",
    "version": "its Sitefold version is incompatible",
    "state": "it cannot read or write its saved state",
    "private": "it does not share a model trained on its data alone",
    "classes": "it has a class that the run began without. To take it in, start a new run with all in data.classes",
    "patients": "its data, or the steps of a round, have fewer patients than its share.fewest_patients",
    "unsafe": "it has not been made safe. Its owner must run `sitefold site init KIT`, and start it again",
    "path": "the job names a file outside its require.data_under. Its owner can name the data in local/sitefold.toml",
    "require": "the job does less than its [require] asks, or its privacy budget does not cover it",
    "filter": "it has NVFlare filters, which need plain updates: no compression, secure_aggregation or scaffold",
    "range": "its update is not finite, or is outside federation.secure_range or secure_buffer_range",
    "protocol": "it found the server's part of the secure sum to be false",
    "base": "it lacks the pretrained model, or its copy has another hash. See base.path and base.from_server",
}
ErrorKind = Annotated[str, Field(pattern=f"^({'|'.join(ERROR_TEXT)})$")]
NOTE_TEXT: dict[str, str] = {
    "let_pass": "This run goes on as an earlier version began it, but a new one would be refused: its loss, "
    "metrics or labels do not mean what they seem. `sitefold check` says why.",
    "unscored": "A site keeps a score to itself, as it would stand for fewer patients than its share.fewest_patients.",
}
MOST_FEATURES, MOST_CATEGORIES, LONGEST_NAME = 100_000, 200, 200  # that one site tells


@dataclass(frozen=True)
class Feature:
    """A table's column, as a site tells of it or as all have agreed. "flags" are numbers that are 0 or 1."""

    name: str
    kind: Literal["numbers", "flags", "text", "dates", "empty", "identifier", "free text"]
    gaps: bool = False  # enough patients lack a value for a flag to say so
    rows: Amount = 0  # behind the mean and the deviation; 0 where they are not told
    mean: Annotated[float, Field(ge=-1e101, le=1e101)] = 0.0
    deviation: Annotated[float, Field(ge=0, le=1e101)] = 0.0
    categories: list[Annotated[str, Field(max_length=LONGEST_NAME)]] = field(default_factory=list)
    code: Annotated[float, Field(ge=-1e9, le=1e9)] | None = None  # such as 0 or 99, apart from a site's other values
    foretells: bool = False  # at a site, it alone all but gives the target away

    @property
    def holds(self) -> str:
        return "numbers" if self.kind == "flags" else self.kind

    @property
    def width(self) -> int:
        """How many of the model's inputs it fills."""
        values = 1 if self.holds == "numbers" else len(self.categories)
        return values and values + self.gaps


Shares = dict[str, dict[str, Annotated[float, Field(ge=0, le=1.01)]]]  # by column, and by category


@dataclass(frozen=True)
class Features:
    columns: Annotated[list[Feature], Field(max_length=MOST_FEATURES)]
    format: Literal[1] = 1  # raised whenever the same figures would give other inputs
    shares: Shares = field(default_factory=dict)  # see data/tables/centring.py

    @property
    def width(self) -> int:
        return sum(feature.width for feature in self.columns)


FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


@dataclass(frozen=True)
class Pin:
    """The very files of an `hf:` model that a run began with. The weights are among them only with `[lora]`."""

    files: dict[FileName, Sha256]
    revision: Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")] | None = None  # the hub's commit


@dataclass(frozen=True)
class Preprocessing:
    """How a run treats inputs where its settings are silent. It is fixed at the start, and stored with the model."""

    version: Literal[1, 2, 3] = 3  # of the rules by which files become inputs and labels
    size: int | None = None  # these three as the first weights were trained
    mean: list[float] | None = None
    deviation: list[float] | None = None
    pin: Pin | None = None  # it has the tokenizer
    bgr: bool = False  # the model takes blue first; `mean` and `deviation` still begin with red


@dataclass(frozen=True)
class Scale:
    """Of a regression's targets: in training, an output `z` stands for `mean + deviation * z`."""

    mean: list[float]
    deviation: list[float]
    head: str = ""  # the layer that a saved model has it folded into


@dataclass(frozen=True)
class DataSummary:
    """What a site tells the server about its data, and what all then agree on, so that one model fits them all."""

    classes: list[str] | None  # None where the labels have no names
    outputs: Amount  # the classes, the largest label plus one, or the width of a regression target
    task: str | None = None  # where the data says more than its labels' type does
    inputs: list[Amount] | None = None  # the shape of one sample, where the model is built to fit it
    features: Features | None = None  # a table's
    white: Literal["foreground", "void"] | None = None  # what 255 means in a folder's masks, where any has it
    palette: dict[Annotated[str, Field(pattern=r"^#[0-9a-f]{6}$")], Amount] = field(default_factory=dict)  # of masks
    samples: Amount = 0  # for training; once agreed, at all sites
    targets: list[Feature] = field(default_factory=list)  # a site's own, for a regression
    is_share: bool = False  # a site's own: its data is dealt out from one set, so it is written as the others' is
    scale: Scale | None = None  # what those come to
    defaults: dict[str, int | float | str] = field(default_factory=dict)  # see config/defaults.py
    even_batches: bool = False  # as `Plan.even`
    shortcut: bool = False  # see `Mlp`
    preprocessing: Preprocessing = Preprocessing(version=1)  # the server's word; the default is for runs that had none

    @classmethod
    def of(cls, classes: list[str], task: str | None = None) -> "DataSummary":
        return cls(list(classes), len(classes), task)

    @classmethod
    def stored(cls, notes: Mapping[str, Any]) -> "DataSummary":
        """From the notes of a model's file."""
        try:
            return TypeAdapter(cls).validate_python(notes)
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"]))
            raise InputError(f"This Sitefold cannot read `{where}` in the model's file. Upgrade Sitefold.") from None


class Setup(BaseModel):
    """What ran. A value that the site's own file sets is left out unless the site shares it."""

    engine: str | None = None
    ranks: int | None = None
    precision: str | None = None
    precision_asked: str | None = None
    optimizer_elements: list[dict[str, int]] | None = None


class Spent(BaseModel):
    """A site's privacy budget for one run, as its ledger has it."""

    epsilon: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    delta: Annotated[float, Field(gt=0, lt=1)]
    noise_multiplier: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    sample_rate: Annotated[float, Field(gt=0, le=1)]
    steps: Amount
    unit: Literal["patient", "sample"] = "sample"  # whose guarantee it is, and what the site counts


class OwnTensors(BaseModel):
    """Which of a site's stored values of `model.local` go with the weights: those after its update of this round."""

    series: Literal["round", "alone"] = "round"
    round: int = 0  # 0: the first values
    best: int = 0  # the same for the best model, which the site must go on keeping


class Reply(BaseModel):
    round: int
    error: ErrorKind | None = None
    version: str = __version__
    seconds: dict[str, Annotated[float, Field(allow_inf_nan=False)]] = {}


class Instruction(BaseModel):
    """One phase of a round. A subclass names its `kind` and its type of reply, and says how a site answers."""

    model_config = ConfigDict(extra="allow")  # a site's agent passes on the fields of kinds that it does not know
    reply: ClassVar[type[Reply]] = Reply
    flare_task: ClassVar[str]  # the name by which NVFlare's filters know it
    starts_up: ClassVar[bool] = False  # it runs under federation.start_timeout

    kind: str
    protocol: int = PROTOCOL
    version: str = __version__
    run: Annotated[str, Field(pattern=r"^[\w-]+$")]
    site_index: int
    site_count: int
    sites: list[str] = []
    lineage: str = ""  # the first run's id, which one that goes on from an earlier round shares
    round: int = 0
    labels: DataSummary | None = None  # None in a hello: tell me yours
    preprocessing: Preprocessing = Preprocessing()  # until `labels` holds it
    first_format: int = 3  # of the run's checkpoints. A run keeps the rules that it began with.
    unfrozen: dict[str, bool] = {}  # as `Layout.unfrozen`
    base_hash: Sha256 | None = None  # of a script's base that does not travel
    own: OwnTensors = OwnTensors()
    timeout: float | None = None

    def answer(self, site: Any, tensors: Any) -> Any:
        """On every rank: reply, or return a `LocalRound` that will once it is trained. Rank 0 alone has `tensors`."""
        raise NotImplementedError


class StepLog(BaseModel):
    round: int
    step: int  # over the whole run
    done: int  # of this round's steps
    steps: int
    epoch: float
    loss: float | None
    lr: float
    samples_per_second: float
