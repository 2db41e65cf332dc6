"""Every key of `job.toml` and `local/sitefold.toml`. docs/settings.md says what each one means."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from sitefold.plugins import ALGORITHMS, DATA_KINDS, TASKS

TABLE_MODELS, MODELS_WITH_WIDTHS = ("linear", "mlp"), ("mlp", "unet")
SIZED_BY_THE_DATA = (*TABLE_MODELS, "unet")
BUILT_IN_MODELS = ("lenet", "mnist_cnn", "scattering", "digits_cnn", "boolops", "resnet9", *SIZED_BY_THE_DATA)
BUILT_IN_LOSSES = ("cross_entropy", "nll", "mse", "l1", "own")

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
Betas = Annotated[list[Decay], Field(min_length=2, max_length=2)]
Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], Field(min_length=1)]
Cells = list[str | int | float]
Precision = Literal["fp32", "tf32", "bf16", "fp16"]


def _one_of(*names: str, other: str) -> AfterValidator:
    def check(value: str) -> str:
        if value not in names and not re.fullmatch(r"[\w.]+:[\w./:-]+" + "|hf:.+" * ("hf:" in other), value):
            raise ValueError(f"should be {', '.join([*names, ''])}{'or ' if names else ''}{other}")
        return value

    return AfterValidator(check)


def _check_ranks(value: Any) -> Any:
    if value != "auto" and (type(value) is not int or value < 1):
        raise ValueError('should be "auto" or a whole number from 1')
    return value


def _as_written(value: Any) -> Any:
    """A class may be typed as a number or a truth value."""
    return str(value).lower() if isinstance(value, int | float) else value


def _check_group(value: Any) -> Any:
    if value is not None and value is not False and not (value and isinstance(value, str)):
        raise ValueError("should be the column that names the patient, or false if each row is another patient")
    return value


def _check_intensity(value: Any) -> Any:
    is_pair = isinstance(value, list) and len(value) == 2 and all(type(end) in (int, float) for end in value)
    if value not in (None, "percentile") and not (is_pair and -1e38 < value[0] < value[1] < 1e38):
        raise ValueError('should be "percentile", or a window from its low to its high end, such as [-1000, 400]')
    return value


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class Model(Section):
    name: Annotated[str, _one_of(*BUILT_IN_MODELS, other="torchvision:NAME, timm:NAME, hf:NAME, my_file:build")] = (
        "lenet"
    )
    revision: Name | None = None
    dropout: Decay | None = None  # None: as an hf: model's configuration has it
    widths: Annotated[list[Annotated[Count, Field(le=100_000)]], Field(min_length=1, max_length=32)] | None = None
    task: Annotated[str, _one_of(*TASKS.built_in, other="my_file:MyTask")] | None = None  # None: as the data says
    best_by: Name | None = None  # None: the last model is the best; with patience, the task's usual metric
    class_weights: Literal["balanced"] | dict[str, NonNegative] | None = None
    loss: Annotated[str, _one_of(*BUILT_IN_LOSSES, other="my_file:loss")] | None = None  # None: the model's usual one
    metrics: Annotated[str, _one_of(other="my_file:metrics")] | None = None
    outputs: Count | None = None  # None: as the data says
    returns: Literal["logits", "probabilities", "log_probabilities"] | None = None  # None: as its last layer gives
    pretrained: bool = False
    checkpoint: str | None = None
    freeze: list[str] = []
    local: list[str] = []

    @property
    def hf(self) -> str | None:
        """Its name on the Hugging Face hub, or its folder."""
        return self.name.removeprefix("hf:") if self.name.startswith("hf:") else None

    @property
    def hf_folder(self) -> str | None:
        """Loading a job makes a folder's path absolute, if it exists."""
        return self.hf if self.hf and self.hf.startswith(("/", ".", "~")) else None

    @property
    def is_users_own(self) -> bool:
        return self.name not in BUILT_IN_MODELS and not self.name.startswith(("torchvision:", "timm:", "hf:"))

    @model_validator(mode="after")
    def _one_start(self) -> Self:
        if self.pretrained and self.checkpoint:
            raise ValueError("pretrained and checkpoint both give the first weights: keep one")
        if self.pretrained and not self.name.startswith(("torchvision:", "timm:", "hf:")):
            raise ValueError("pretrained needs a torchvision: or timm: model; for another, give a checkpoint")
        return self


class Lora(Section):
    rank: Annotated[Count, Field(le=4096)] = 8
    alpha: Positive = 16.0
    dropout: Decay = 0.0
    targets: Names | None = None  # None: peft's for that model
    frozen_a: bool = False


class Base(Section):
    """Where a site gets the files of an `hf:` model, if not from where the job says."""

    path: str | None = None
    from_server: bool = False


class Data(Section):
    name: Annotated[str, _one_of(*DATA_KINDS.built_in, other="my_file:load")] = "cifar10"
    path: str | None = None
    split: Literal["iid", "dirichlet", "none"] | None = None  # None until `Job.site_settings` decides
    alpha: Positive = 0.5
    limit: Count | None = None
    validation: Fraction | None = None  # score on this part of the training data, and leave the test data alone
    augment: bool = True
    flip: bool | None = None  # None: only CIFAR-10 is mirrored
    crop: bool = False  # for photographs: random crops in training, and the centre in scoring
    padding: Literal["zeros", "reflect"] = "zeros"
    normalize: Literal["symmetric", "unit", "imagenet", "mnist"] | None = None  # None: the data set's usual one
    image_size: Count | None = None  # None: 224 for folders, else the data set's own
    classes: Annotated[list[str], Field(min_length=1)] | None = None
    labels: str | None = None  # a table, relative to `path`
    target: Name | Names | None = None
    time: Name | None = None
    event: Name | None = None
    censored: Name | None = None  # in place of event
    positive: Annotated[Name | None, BeforeValidator(_as_written)] = None
    encoding: Name | None = None
    missing: Cells | dict[Name, Cells] = []
    differs: list[Name] = []
    features: Names | None = None  # None: all columns that have no other role
    ignore: list[Name] = []
    categorical: list[Name] = []
    bounds: dict[Name, Annotated[list[float], Field(min_length=2, max_length=2)]] = {}
    categories: dict[Name, Names] = {}
    group: Annotated[Name | Literal[False] | None, BeforeValidator(_check_group)] = None  # False: no patient repeats
    text: Name | None = None
    prompt: Name | None = None
    completion: Name | None = None
    max_length: Annotated[int, Field(ge=2)] | None = None  # None: the model's own limit, up to 1,024
    collate: Annotated[str, _one_of(other="my_file:collate")] | None = None
    intensity: Annotated[Literal["percentile"] | list[float] | None, BeforeValidator(_check_intensity)] = None
    holdout: Fraction = 0.2
    skip_unreadable: bool = False
    max_pixels: Count = 100_000_000
    workers: Annotated[int, Field(ge=0)] | None = None  # for each rank; None: by the rank's threads


class Train(Section):
    engine: Literal["ddp", "deepspeed"] = "ddp"
    script: str | None = None
    args: list[Annotated[str, Field(pattern=r"^[^\x00]*$")]] = []
    seed_script: bool = True
    ranks: Annotated[Literal["auto"] | int, BeforeValidator(_check_ranks)] = "auto"  # on each node
    nodes: Count = 1
    rendezvous: Annotated[str, Field(pattern=r"^.+:\d+$")] | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    backend: Literal["auto", "gloo", "nccl"] = "auto"
    threads: Count | None = None
    precision: Precision = "fp32"
    compile: bool = False
    gradient_checkpointing: bool = False
    batch_size: Count = 64
    rank_batch_size: Count | None = None
    accumulation: Count = 1  # a batch is taken in this many parts
    epochs: Count = 2
    steps: Count | None = None
    max_steps: Count | None = None
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    lr: NonNegative = 0.01
    momentum: Decay = 0.9
    betas: Betas = [0.9, 0.999]
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    clip: Positive | None = None
    schedule: Literal["constant", "cosine"] = "constant"
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    keep_optimizer: bool = False
    log_every: Count = 100
    checkpoint_every: Count | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for pair in EXCLUSIVE_TRAIN_KEYS:
            if self.model_fields_set.issuperset(pair):
                raise ValueError(f"{pair[0]} and {pair[1]} are two ways to say one thing: keep one")
        if self.nodes > 1 and not self.rendezvous:
            raise ValueError('nodes above 1 needs rendezvous = "HOST:PORT", an address of the first node')
        return self

    def site_batch_size(self, ranks: int) -> int:
        """Samples in one optimizer step, over all of the site's ranks."""
        return self.rank_batch_size * ranks if self.rank_batch_size else self.batch_size


EXCLUSIVE_TRAIN_KEYS = (("epochs", "steps"), ("batch_size", "rank_batch_size"))


class Scheduler(Section):
    """One of DeepSpeed's, with its own names and defaults. `train.warmup_steps` is its `warmup_num_steps`."""

    type: Literal["WarmupLR", "WarmupDecayLR", "WarmupCosineLR"]
    warmup_type: Literal["log", "linear"] = "log"
    warmup_min_lr: NonNegative = 0.0
    warmup_max_lr: NonNegative | None = None  # None: train.lr
    warmup_min_ratio: NonNegative = 0.0
    cos_min_ratio: NonNegative = 1e-4
    total_num_steps: Count | None = None  # None: the run's


class DeepSpeed(Section):
    zero_stage: Annotated[int, Field(ge=0, le=3)] = 1
    offload_optimizer: bool = False
    config: str | None = None  # an absolute path once loaded
    scheduler: Scheduler | None = None  # as that file gives it


class FederationSettings(Section):
    sites: Count = 2
    rounds: Count = 5
    strategy: Annotated[str, _one_of(*ALGORITHMS.built_in, other="my_file:MyStrategy")] = "fedavg"
    weighting: Literal["samples", "sqrt", "equal"] = "samples"
    mu: NonNegative = 0.01
    server_optimizer: Literal["momentum", "nesterov", "adam", "yogi"] = "momentum"
    server_lr: Positive | None = None  # None: the usual one for the server optimizer
    server_momentum: Decay = 0.9
    server_betas: Betas = [0.9, 0.99]
    server_eps: Positive = 1e-3
    max_update_norm: Positive | None = None
    compression: Literal["none", "int8", "topk"] = "none"
    topk_fraction: Fraction = 0.11
    broadcast_compression: Literal["none", "int8", "topk"] = "none"
    broadcast_fraction: Fraction = 0.22
    sites_per_round: Count | None = None
    patience: Count | None = None
    min_sites: Count | None = None
    round_timeout: Positive | None = None
    site_timeout: Annotated[float, Field(ge=5)] = 60.0
    start_timeout: Positive = 3600.0
    keep_checkpoints: Annotated[int, Field(ge=2)] = 2  # the one before the newest may be needed to fall back on
    compare_alone: bool = False
    secure_aggregation: bool = False
    secure_range: Annotated[float, Field(ge=1e-12, le=1e12)] = 8.0
    secure_buffer_range: Annotated[float, Field(ge=1e-12, le=1e30)] = 1e9


class Privacy(Section):
    epsilon: Annotated[float, Field(ge=0.01, le=1000)] = 3.0
    delta: Annotated[float, Field(ge=1e-30, lt=1)] = 1e-5
    clip: Annotated[float, Field(ge=1e-12, le=1e12)] = 1.0


class Require(Section):
    """What a site asks of every job."""

    data_under: list[Name] | None = None  # None: data/ in the kit
    max_epsilon: Positive | None = None
    max_delta: Fraction | None = None
    secure_aggregation: bool = False
    peers: Names | None = None
    ledger: str | None = None  # an absolute path once loaded

    @property
    def asks_privacy(self) -> bool:
        return bool(self.max_epsilon or self.max_delta)

    @property
    def delta(self) -> float:
        """A limit on epsilon alone would mean nothing."""
        return self.max_delta or 1e-5


class Wandb(Section):
    project: str | None = None


class Share(Section):
    """What a deployed site chooses to send."""

    class_counts: bool = False
    setup: bool = False
    own_model: bool = False
    statistics: bool = True
    fewest_patients: Annotated[int, Field(ge=1)] = 10  # behind any name, figure, update or score


class Host(Section):
    shared: bool | None = None  # None: only in the simulator and in a POC
    own_gpus: bool | None = None  # None: where NVFlare has assigned them


class SiteSection(Section):
    data: Data = Data()
    train: Train = Train()
    deepspeed: DeepSpeed = DeepSpeed()
    base: Base = Base()


class PrivateFile(SiteSection):
    format: Literal[1] = 1
    share: Share = Share()
    host: Host = Host()
    require: Require = Require()


class Settings(SiteSection):
    format: Literal[1] = 1
    seed: Annotated[int, Field(ge=0)] = 0
    model: Model = Model()
    lora: Lora | None = None
    privacy: Privacy | None = None
    federation: FederationSettings = FederationSettings()
    wandb: Wandb = Wandb()
    sites: dict[str, SiteSection] = {}

    def validates(self, first_format: int = 3) -> bool:
        """Whether sites set training samples aside to choose the best model on. Earlier formats had none."""
        return first_format >= 3 and bool(self.model.best_by or self.federation.patience)
