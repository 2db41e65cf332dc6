"""The messages that start a run, train and score: each instruction, with a site's reply. See docs/privacy.md.

Tensors travel beside a message, not in it. Raise `version.PROTOCOL` when a message changes its meaning.
"""

import math
from typing import Annotated, ClassVar, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from sitefold.metrics.score import MOST_SAMPLES, Amount, Score, SubgroupScores
from sitefold.protocol.codes import ErrorKind, Note
from sitefold.protocol.summaries import AgreedSchema, DataSummary, FileName, Layout, Pin, Preprocessing, Rules, Sha256
from sitefold.version import PROTOCOL, __version__

EXTRA = "sitefold.extra/"  # the prefix of tensors that are not weights
MOVED = "sitefold.moved/"  # and that of the change in a frozen tensor
SUMS = "sums"  # the one tensor of a `LikelihoodReply`

Reach = Annotated[float, Field(ge=1e-30, le=1e30)]
Hex = Annotated[str, Field(pattern=r"^([0-9a-f]{2})+$", max_length=2**16)]


# What every message has


class RunInfo(BaseModel):
    """The run that an instruction belongs to, and the site's place in it."""

    id: Annotated[str, Field(pattern=r"^[\w-]+$")]
    lineage: str = ""  # the first run's id, which one that goes on from an earlier round shares
    sites: list[str] = []
    site_index: int
    site_count: int  # the shares of one data set; with federation.max_sites, some are for sites yet to join
    left_out: str | None = None  # in a fold of a cross-validation; the sites keep their places
    rules: Rules = Rules()


class Reply(BaseModel):
    """A site's answer to an instruction. This base class says only that the site is done, or why it failed."""

    model_config = ConfigDict(defer_build=True)

    round: int
    error: ErrorKind | None = None
    version: str = __version__
    seconds: dict[str, Annotated[float, Field(allow_inf_nan=False)]] = {}


R = TypeVar("R", bound=Reply, covariant=True)


class Instruction(BaseModel, Generic[R]):
    """What the server asks of a site, which answers with an `R`.

    Any Sitefold reads `protocol`, `version` and `round`, to say that it cannot read the rest.
    """

    model_config = ConfigDict(extra="forbid", defer_build=True)
    reply: ClassVar[type[Reply]] = Reply
    flare_task: ClassVar[str]  # the name by which NVFlare's filters know it
    starts_up: ClassVar[bool] = False  # it runs under federation.start_timeout

    kind: str
    protocol: int = PROTOCOL
    version: str = __version__
    round: int = 0
    timeout: float | None = None
    run: RunInfo


class DataInstruction(Instruction[R]):
    """An instruction that a site needs its data for. Each has the schema, since ranks may start afresh at any one."""

    data_schema: AgreedSchema | None = None  # None until it is agreed, and with a script


class PersonalVersion(BaseModel):
    """Which of a site's stored values of `model.local` go with the weights: those after its update of this round."""

    series: Literal["round", "alone"] = "round"
    round: int = 0  # 0: the first values
    best: int = 0  # the same for the best model, which the site must go on keeping


class ModelInfo(BaseModel):
    """What a site needs to make a whole model of the weights that it is sent."""

    unfrozen: dict[str, bool] = {}  # as `Layout.unfrozen`
    base_hash: Sha256 | None = None  # of a script's base that does not travel
    personal: PersonalVersion = PersonalVersion()
    forms: dict[str, tuple[list[int], str]] = {}  # shapes and types, for a script that may have no model to ask


class ModelInstruction(DataInstruction[R]):
    """An instruction that comes with a model's weights."""

    model: ModelInfo = ModelInfo()
    is_scored: bool = True  # False in the rounds that federation.score_every leaves out


# The start of a run


class HelloReply(Reply):
    """A site is ready, or lacks a pretrained model's files."""

    summary: DataSummary | None = None  # if it was sent no schema
    lacks: tuple[FileName, ...] = ()  # with base.from_server: send these, and say hello again


class Hello(DataInstruction[HelloReply]):
    """Read your data, and describe it unless the schema is agreed."""

    kind: str = "hello"
    flare_task, reply, starts_up = "hello", HelloReply, True
    preprocessing: Preprocessing = Preprocessing()  # until the schema holds it
    knows_classes: bool = False  # the job lists them, so no site need name its own
    files_are_sent: bool = False


class FilePiece(Instruction[Reply]):
    """Store a piece of an `hf:` model's file (`base.from_server`). Its one tensor is bytes, under the file's name."""

    kind: str = "base_files"
    flare_task, starts_up = "base_files", True
    pin: Pin
    offset: int
    is_last: bool


class WeightsReply(Reply):
    """A script's first weights, and the role of each."""

    layout: Layout | None  # None from a Client API script whose model is only `model.checkpoint`
    base_hash: Sha256 | None = None


class FirstWeights(Instruction[WeightsReply]):
    """Send the weights that your script has built."""

    kind: str = "weights"
    flare_task, reply = "submit_model", WeightsReply


class OfferReply(Reply):
    """Whether a site can do without the whole model."""

    holds: bool


class OfferModel(ModelInstruction[OfferReply]):
    """Say if you hold the shared weights with this hash: built from the seed, or kept from before a resume."""

    kind: str = "offer"
    flare_task, reply, starts_up = "hello", OfferReply, True
    sha256: Sha256


# Scoring and training


class Setup(BaseModel):
    """A site's engine, ranks and precision. What its own file sets is left out, unless the site shares it."""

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


class SiteFacts(BaseModel):
    """What a site tells of its data, its set-up and its privacy budget, with every score."""

    test_samples: Amount | None = 0
    test_is_drawn: bool | None = None  # at random, as the data marks no test part
    skipped_files: Amount = 0
    cut_texts: Amount = 0
    class_counts: list[Amount] | None = None
    notes: tuple[Note, ...] = ()
    setup: Setup = Setup()
    privacy: Spent | None = None


class ReceivedScores(BaseModel):
    """A site's scores of the weights that came with an instruction."""

    received: Score = Score()  # on its test data
    validation: Score = Score()  # with model.best_by or federation.patience
    confusion: list[tuple[Amount, Amount, Amount]] | None = None  # true class, predicted class, count
    subgroups: SubgroupScores = {}  # of its test data

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.received.sums.get("loss", 0.0))


class ScoreReply(Reply):
    """How the model that a site received does on its data."""

    scores: ReceivedScores = ReceivedScores()
    facts: SiteFacts = SiteFacts()


class Evaluate(ModelInstruction[ScoreReply]):
    """Score this model."""

    kind: str = "evaluate"
    flare_task, reply = "validate", ScoreReply
    details: bool = False  # add the detailed metrics, the subgroups, and counts by class if the site shares them
    is_final: bool = False  # the run's last model, whose figures by case a site keeps for itself
    is_global: bool = True  # False for a site's own model, whose score needs no histograms


class TrainingStats(BaseModel):
    """How a site's training went in one round."""

    samples: int = 0  # the update's weight
    steps: Amount | None = None  # a script need not tell
    reach: Reach | None = None  # with train.seconds: the steps, weighed by their rates and momentum
    checks: Amount | None = None  # with train.seconds: how often a script's `this.over` was false
    train_loss: float | None = None
    stuck: bool = False  # it trained, and no parameter changed
    finished: bool = False  # it trains no more: train.max_steps is reached, or its privacy budget is spent
    budget_is_spent: bool = False


class Announcement(BaseModel):
    """A site's signed public keys for one secure sum."""

    site: str
    context: Sha256  # of the run, its round, its sites and job, and the model that this site received
    samples: Annotated[int, Field(ge=1, le=MOST_SAMPLES)]
    peak: Annotated[float, Field(ge=0, le=1e12)]  # the largest change of a parameter, down to a power of two
    steps: Amount | None = None  # these two as in `TrainingStats`: the weights in the sum follow from them
    reach: Reach | None = None
    cipher_key: Sha256  # these two are X25519 keys, which have a hash's length
    mask_key: Sha256
    seed_hash: Sha256  # of its own mask's seed
    credential: Hex
    signature: Hex = "00"


class TrainReply(ScoreReply):
    """A site's update. Its tensors are the change in the weights."""

    training: TrainingStats = TrainingStats()
    local: Score = Score()  # of the site's model after training
    moved: dict[str, bool] = {}  # as `Layout.unfrozen`, for base tensors that this update changes
    announcement: Announcement | None = None  # with secure aggregation, in place of the tensors


class Train(ModelInstruction[TrainReply]):
    """Score this model, train it for a round, and send the change."""

    kind: str = "train"
    flare_task, reply = "train", TrainReply
    series: ClassVar[str] = "round"  # under which a site keeps its state
    origin: str = ""  # names the weights that this round starts from
    last_joined: int = 0  # the round whose site state to go on from
    keep_from: int = 0  # the oldest round that the server has a checkpoint of
    trains_next: bool = False  # with federation.overlap: this site is due to train in the next round too
    has_site_part: bool = False  # the strategy is an `Algorithm`; a bare one need not be installed at the sites


class TrainAlone(Train):
    """Train a model that no other site has trained, for `federation.compare_alone`."""

    kind: str = "alone"
    series = "alone"


class SavePersonalModel(ModelInstruction[Reply]):
    """Save this model at the site, together with its tensors of `model.local`."""

    kind: str = "hand_over"
    flare_task = "hand_over"
    files: list[Literal["model.safetensors", "best.safetensors"]]
    model_round: int


class StepLog(BaseModel):
    """A line of a site's training log, which it streams during a round."""

    round: int
    step: int  # over the whole run
    done: int  # of this round's steps
    steps: int
    epoch: float
    loss: float | None
    lr: float
    samples_per_second: float


class ScalarLog(BaseModel):
    """Numbers that a script logs under names of its own, for the run's curves."""

    round: int
    step: int
    scalars: dict[Annotated[str, Field(pattern=r"^[\w./ -]{1,200}$")], FiniteFloat | None] = Field(min_length=1)


# An exact fit


class LikelihoodReply(Reply):
    """A site's log-likelihood, score vector and information matrix. Its tensor is the packed `Sums`, in fp64."""

    samples: Amount = 0
    announcement: Announcement | None = None  # with secure aggregation, in place of the tensor


class SumLikelihood(DataInstruction[LikelihoodReply]):
    """Sum the likelihood of the schema's design over your training rows, at these coefficients."""

    kind: str = "likelihood"
    flare_task, reply = "likelihood", LikelihoodReply
    coefficients: list[FiniteFloat]
