"""Every key of `job.toml` and `local/sitefold.toml`, with its type, default and meaning.

A key's meaning is its trailing comment, or the string below it where the line is full. What follows "Unset:" there
describes a default of None. `make docs` writes the tables of docs/settings.md from these.
"""

import re
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from sitefold.plugins import ALGORITHMS, DATA_KINDS, TASKS
from sitefold.protocol.volumes import Millimetres, Modality, Voxels

TABLE_MODELS = ("linear", "mlp")
SIZED_BY_THE_DATA = (*TABLE_MODELS, "unet")
BUILT_IN_MODELS = ("lenet", "mnist_cnn", "scattering", "digits_cnn", "boolops", "resnet9", *SIZED_BY_THE_DATA)
BUILT_IN_LOSSES = ("cross_entropy", "nll", "mse", "l1", "own")
EXCLUSIVE_TRAIN_KEYS = (("epochs", "steps", "seconds"), ("batch_size", "rank_batch_size"))
_LIBRARIES = ("torchvision:", "timm:", "hf:")


def _check_name(choices: tuple[str, ...], value: str) -> str:
    is_hf = "hf:NAME" in choices and re.fullmatch("hf:.+", value)
    if value not in choices and not is_hf and not re.fullmatch(r"[\w.]+:[\w./:-]+", value):
        raise ValueError(f"should be one of: {', '.join(choices)}")
    return value


def _one_of(*choices: str) -> AfterValidator:
    """A built-in name, or any `module:name`. The choices with a colon are examples of that."""
    return AfterValidator(partial(_check_name, choices))


def _check_ranks(value: Any) -> Any:
    if value != "auto" and (type(value) is not int or value < 1):
        raise ValueError('should be "auto" or a whole number from 1')
    return value


def _class_name(value: Any) -> Any:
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


Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
Betas = Annotated[list[Decay], Field(min_length=2, max_length=2)]
Interval = Annotated[list[float], Field(min_length=2, max_length=2)]
Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], Field(min_length=1)]
Cells = list[str | int | float]
Precision = Literal["fp32", "tf32", "bf16", "fp16"]
SparseBits = Annotated[float, Field(gt=0, le=3)]
Compression = Literal["none", "int8", "topk", "sparse"]
ModelName = Annotated[str, _one_of(*BUILT_IN_MODELS, "torchvision:NAME", "timm:NAME", "hf:NAME", "my_file:build")]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class Model(_Section):
    """`[model]`: the network, its task and its first weights."""

    name: ModelName = "lenet"  # A built-in network, a library's, or your own. `hf:` also takes a folder
    revision: Name | None = None  # A branch, tag or commit of an `hf:` model on the hub. Unset: the newest
    dropout: Decay | None = None  # Every dropout rate in an `hf:` model's configuration. Unset: the model's own
    widths: Annotated[list[Annotated[Count, Field(le=100_000)]], Field(min_length=1, max_length=32)] | None = None
    """The hidden layers of `mlp`, the channels at each level of `unet`, or your own `widths`. Unset: by the model"""
    task: Annotated[str, _one_of(*TASKS.built_in, "my_file:Class")] | None = None  # What it learns. Unset: by the data
    best_by: Name | None = None  # The metric that chooses the best model; one of your own as `max:NAME` or `min:NAME`
    class_weights: Literal["balanced"] | dict[str, NonNegative] | None = None  # For the training loss, by class name
    loss: Annotated[str, _one_of(*BUILT_IN_LOSSES, "my_file:loss")] | None = None
    """What training lowers. Unset: by model and labels"""
    metrics: Annotated[str, _one_of("my_file:metrics", "my_file:Class")] | None = None  # Reported beside the task's own
    threshold: Fraction = 0.5  # The probability from which the positive class, or a label, is predicted
    outputs: Count | None = None  # The size of the model's head. Unset: by the data
    returns: Literal["logits", "probabilities", "log_probabilities"] | None = None
    """What the model's outputs are. Unset: by its last layer"""
    penalty: NonNegative = 0.0  # For `newton`: the strength of a ridge on the standardised coefficients
    pretrained: bool = False  # Start a torchvision or timm model from its published weights
    checkpoint: str | None = None  # Start from this file of weights, or this run's folder. Not with `pretrained`
    freeze: list[str] = []  # Modules or parameters that do not train, by name or `*` pattern
    local: list[str] = []  # Modules or tensors that stay at each site, by name or `*` pattern

    @property
    def hf(self) -> str | None:
        """Its name on the Hugging Face hub, or its folder."""
        return self.name.removeprefix("hf:") if self.name.startswith("hf:") else None

    @property
    def hf_folder(self) -> str | None:
        """The folder of an `hf:` model. Loading a job makes that path absolute, if it exists."""
        return self.hf if self.hf and self.hf.startswith(("/", ".", "~")) else None

    @property
    def is_users_own(self) -> bool:
        return self.name not in BUILT_IN_MODELS and not self.name.startswith(_LIBRARIES)

    @model_validator(mode="after")
    def _one_start(self) -> Self:
        if self.pretrained and self.checkpoint:
            raise ValueError("pretrained and checkpoint both give the first weights: keep one")
        if self.pretrained and not self.name.startswith(_LIBRARIES):
            raise ValueError("pretrained needs a torchvision: or timm: model; for another, give a checkpoint")
        return self


class Lora(_Section):
    """`[lora]`: low-rank adapters on an `hf:` model."""

    rank: Annotated[Count, Field(le=4096)] = 8  # The rank of each adapter
    alpha: Positive = 16.0  # An adapter's product is scaled by `alpha / rank`
    dropout: Decay = 0.0  # The dropout rate on an adapter's input
    targets: Names | None = None  # The layers to adapt, by the ends of their names, or `["all-linear"]`. Unset: peft's
    frozen_a: bool = False  # Train B alone, on one shared A, so that averaging is exact


class Base(_Section):
    """`[base]`: where a site gets the files of an `hf:` model, if not from where the job says."""

    path: str | None = None  # A folder with a copy of the model's files
    from_server: bool = False  # Ask the server for the files, once


class Data(_Section):
    """`[data]`: what a site trains on, and how it is read."""

    name: Annotated[str, _one_of(*DATA_KINDS.built_in, "my_file:load", "my_file:Class")] = "cifar10"  # The kind of data
    path: str | None = None  # Where the data is; `folder`, `volumes`, `table` and `text` need it
    split: Literal["iid", "dirichlet", "none"] | None = None
    """How one set is shared out among the sites; with `none` each uses all that it has. Unset: by where the data is"""
    alpha: Positive = 0.5  # The Dirichlet concentration. Smaller is more skewed
    limit: Count | None = None  # Use this many training and as many test samples, drawn by the seed before the split
    validation: Fraction | None = None  # Score on about this part of the training data, and leave the test data alone
    augment: bool = True  # In training, shrink each image a little, to a random place in its frame; shift built-in sets
    flip: bool | None = None  # Mirror images at random in training. Unset: only for `cifar10`
    crop: bool = False  # For photographs: random crops in training, and the centre in scoring. Masks are shifted
    padding: Literal["zeros", "reflect"] = "zeros"  # What fills the margin that augmentation leaves
    normalize: Literal["symmetric", "unit", "imagenet", "mnist"] | None = None
    """The scale of pixels: `symmetric` is -1 to 1, and `unit` 0 to 1. Unset: by the weights, or the data"""
    image_size: Count | None = None  # The square input's side. Unset: the weights', or 224 for `folder`, or the set's
    classes: Annotated[list[str], Field(min_length=1)] | None = None  # Their names, in order. Unset: the sites agree
    labels: str | None = None  # A table of labels, relative to `path`; `""` insists on class folders. Unset: looked for
    target: Name | Names | None = None  # The column or columns to predict, in a table, a label table or texts
    time: Name | None = None  # For survival: the column of times to the event or the last visit
    event: Name | None = None  # For survival: the column that says whether the event happened
    censored: Name | None = None  # In place of `event`, for a column in which 1 means that nothing happened
    positive: Annotated[Name | None, BeforeValidator(_class_name)] = None
    """The class that sensitivity is about; with `event`, the value that means the event. Unset: 1 or yes"""
    encoding: Name | None = None  # The encoding of a table or of texts, such as `"cp1251"`. Unset: detected
    missing: Cells | dict[Name, Cells] = []  # More cells that mean "missing", as `[-999]`; by column, as `{chol = [0]}`
    differs: list[Name] = []  # Columns whose far-out values, or whose differences between the sites, are real
    features: Names | None = None  # The columns that the model sees. Unset: those with no other role
    ignore: list[Name] = []  # Columns that the model does not see
    categorical: list[Name] = []  # Columns of numbers, or of text with over ten values, that are categories
    subgroups: list[Name] = []  # Columns of a table for each of whose values the final model is scored too
    reference: dict[Name, Annotated[Name, BeforeValidator(_class_name)]] = {}
    """The category that an exact fit compares a column's others with, as `{arm = "placebo"}`; else the first"""
    bounds: dict[Name, Interval] = {}  # With `[privacy]`: each feature's and target's public range, as `age = [0, 120]`
    categories: dict[Name, Names] = {}  # A column's public values, for `[privacy]` or an exact fit's rare ones
    group: Annotated[Name | Literal[False] | None, BeforeValidator(_check_group)] = None
    """The column that names the patient; `"/"` for a folder each; `false` if none repeats. Unset: DICOM's patient"""
    site: Name | None = None  # To simulate: one site for each value of this column, which is no feature
    text: Name | None = None  # The column or JSON key with the text or the chat. Unset: by the file
    prompt: Name | None = None  # In place of `text`: the column or key with a prompt
    completion: Name | None = None  # The column or key with the prompt's completion, which alone is learned
    max_length: Annotated[int, Field(ge=2)] | None = None  # The tokens in one window of a text. Unset: the model's
    pack: bool = False  # Train on several texts in one window, none attending to another
    collate: Annotated[str, _one_of("my_file:collate")] | None = None  # Makes a batch of a list of your own samples
    intensity: Annotated[Literal["percentile"] | list[float] | None, BeforeValidator(_check_intensity)] = None
    """For images of more than 8 bits: a window such as `[-1000, 400]`, or each image's own by percentiles. For
    volumes: CT's window"""
    modality: Modality | Annotated[list[Modality], Field(min_length=1)] | None = None
    """For volumes, or each of their channels: `ct` has a fixed scale, and `mr` each scan's own. Unset: by the scans"""
    spacing: Millimetres | None = None  # Volumes are resampled to these mm, as `[x, y, z]`. Unset: by the plan
    patch_size: Voxels | None = None  # The voxels of a volume that the model sees at once. Unset: by the plan
    holdout: Decay = 0.2  # About this part is held out where there is no test data; with 0, nothing is scored
    skip_unreadable: bool = False  # Go on without images that cannot be read, and count them
    max_pixels: Count = 100_000_000  # A larger image counts as unreadable
    workers: Whole | None = None  # Loader processes for each rank. Unset: by the data


class Train(_Section):
    """`[train]`: how a site trains within a round."""

    engine: Literal["ddp", "deepspeed", "fsdp"] = "ddp"  # What spreads training over the site's ranks
    script: str | None = None  # Your own script in `app/custom/`, in place of the built-in trainer
    args: list[Annotated[str, Field(pattern=r"^[^\x00]*$")]] = []  # The script's command line
    params_exchange_format: Literal["pytorch", "numpy"] | None = None
    """What `flare.receive()` gives a Client API script. Unset: arrays if the script uses NumPy and not PyTorch"""
    seed_script: bool = True  # Seed the script from `seed`; `false` seeds it from a secret
    ranks: Annotated[Literal["auto"] | Count, BeforeValidator(_check_ranks)] = "auto"
    """Processes on each node. `auto` is one for each of the site's GPUs, or on a CPU 2, and 1 for volumes; 1 for
    `linear` or `mlp` on a table, and for a Client API script that starts no process group"""
    nodes: Count = 1  # Machines in the site
    rendezvous: Annotated[str, Field(pattern=r"^.+:\d+$")] | None = None  # `"HOST:PORT"` of the first of several nodes
    device: Literal["auto", "cpu", "cuda"] = "auto"  # Where the model trains
    backend: Literal["auto", "gloo", "nccl"] = "auto"  # How ranks talk. `auto` is NCCL where each has a GPU of its own
    threads: Count | None = None  # CPU threads for each rank. Unset: the host's cores, shared among its sites and ranks
    precision: Precision = "fp32"  # The number format that the model computes in
    compile: bool = False  # Use `torch.compile`; DDP only
    gradient_checkpointing: bool = False  # An `hf:` model computes each layer twice, and keeps few activations
    batch_size: Count = 64  # Samples in a step, for the whole site. An epoch's last, short batch is kept
    rank_batch_size: Count | None = None  # In place of `batch_size`: samples in a step for each rank
    accumulation: Count = 1  # Take each batch in this many parts, to save memory. The batch stays the same size
    epochs: Count = 2  # Passes over the site's data in a round
    steps: Count | None = None  # In place of `epochs`: steps in a round
    seconds: Positive | None = None  # In place of `epochs` or `steps`: a round's length, however fast a site is
    replay: list[Whole] = []  # With `seconds`: each round's steps, in place of the clock. `--replay` fills it in
    max_steps: Count | None = None  # A site stops after this step of the run; the run ends when all have
    optimizer: Literal["sgd", "adam", "adamw", "newton"] = "sgd"  # At the site; `newton` fits a regression exactly
    lr: NonNegative = 0.01  # The learning rate
    momentum: Decay = 0.9  # SGD's momentum
    betas: Betas = [0.9, 0.999]  # Adam's decay rates
    eps: Positive = 1e-8  # Adam's epsilon
    weight_decay: NonNegative = 0.0  # Added to the gradient, except under `adamw`, which decouples it
    clip: Positive | None = None  # A cap on the gradient's global norm
    schedule: Literal["constant", "cosine"] = "constant"  # Of the learning rate. `cosine` falls to 0 over the whole run
    warmup_steps: Whole = 0  # The learning rate rises in a line over the run's first steps
    keep_optimizer: bool = False  # Keep optimizer state from round to round
    log_every: Count = 100  # Steps between logs of loss, learning rate, epoch and samples a second
    checkpoint_every: Count | None = None  # Steps between checkpoints inside a round. Each round's end is always saved

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for keys in EXCLUSIVE_TRAIN_KEYS:
            if len(given := [key for key in keys if key in self.model_fields_set]) > 1:
                raise ValueError(f"{given[0]} and {given[1]} are two ways to say one thing: keep one")
        if self.nodes > 1 and not self.rendezvous:
            raise ValueError('nodes above 1 needs rendezvous = "HOST:PORT", an address of the first node')
        return self

    def site_batch_size(self, ranks: int) -> int:
        """Samples in one optimizer step, over all of the site's ranks."""
        return self.rank_batch_size * ranks if self.rank_batch_size else self.batch_size


class Scheduler(_Section):
    """`[deepspeed.scheduler]`: one of DeepSpeed's learning-rate schedules, with its own names and defaults."""

    type: Literal["WarmupLR", "WarmupDecayLR", "WarmupCosineLR"]  # After the warm-up: constant, linear or cosine
    warmup_type: Literal["log", "linear"] = "log"  # How the rate rises over `train.warmup_steps`
    warmup_min_lr: NonNegative = 0.0  # The lowest rate; not for the cosine
    warmup_max_lr: NonNegative | None = None  # The highest rate; not for the cosine. Unset: `train.lr`
    warmup_min_ratio: NonNegative = 0.0  # For the cosine: the first rate, as a part of `train.lr`
    cos_min_ratio: NonNegative = 1e-4  # For the cosine: the last rate, as a part of `train.lr`
    total_num_steps: Count | None = None  # The step at which the decay ends. Unset: the run's last


class DeepSpeed(_Section):
    """`[deepspeed]`: the options of that engine."""

    zero_stage: Annotated[Whole, Field(le=3)] = 1  # ZeRO shards 1 optimizer state, 2 gradients too, 3 parameters too
    offload_optimizer: bool = False  # Keep optimizer state in host memory; stages 1 to 3
    config: str | None = None  # Your own DeepSpeed JSON
    scheduler: Scheduler | None = None  # That file's `scheduler`, which takes the place of `train.schedule`


class FederationSettings(_Section):
    """`[federation]`: the rounds, and how the server combines updates."""

    sites: Count = 2  # How many sites `sitefold run` starts, unless `--sites` or `data.site` says
    max_sites: Count | None = None  # New sites may join in mid-run, until the run has this many. Unset: no new site
    rounds: Count = 5  # Rounds in the run
    strategy: Annotated[str, _one_of(*ALGORITHMS.built_in, "my_file:Class")] = "fedavg"  # The federated algorithm
    weighting: Literal["samples", "sqrt", "equal"] = "samples"  # A site's weight in the mean
    mu: NonNegative = 0.01  # The strength of FedProx's proximal term
    server_optimizer: Literal["momentum", "nesterov", "adam", "yogi"] = "momentum"  # The optimizer of `fedopt`
    server_lr: Positive | None = None  # Its learning rate. Unset: 1 for `momentum`, 0.7 for `nesterov`, else 0.01
    server_momentum: Decay = 0.9  # The momentum of `momentum` and `nesterov`
    server_betas: Betas = [0.9, 0.99]  # The decay rates of `adam` and `yogi`
    server_eps: Positive = 1e-3  # The epsilon of `adam` and `yogi`
    max_update_norm: Positive | None = None  # Scale an update down to this L2 norm
    compression: Compression = "none"  # How updates are compressed
    topk_fraction: Fraction = 0.11  # The part of an update's entries that `topk` sends, at about a byte each
    broadcast_compression: Compression = "none"
    """How the global model is compressed on its way to the sites. `compression = "sparse"` changes the default too"""
    broadcast_fraction: Fraction = 0.22  # As `topk_fraction`, for that way; larger, as sites choose different entries
    sparse_bits: SparseBits = 0.22  # The bits that `sparse` spends on an update, for each weight; fp32 takes 32
    sparse_broadcast_bits: SparseBits = 0.38  # The same for the change in the global model
    sparse_lookahead: Annotated[float, Field(ge=0, le=1)] = 0.5  # The part of its residual that a site trains from
    transfer: Literal["fp32", "bf16"] = "fp32"  # How weights and updates travel where they are not compressed
    overlap: bool = False  # Sites train the next round while updates and the model travel
    sites_per_round: Count | None = None  # Train on a seeded sample of this many sites each round. Unset: all
    patience: Count | None = None  # Stop after this many rounds with no new best, by `best_by` or the task's metric
    min_sites: Count | None = None  # The good updates that a round needs. Unset: all that train
    round_timeout: Positive | None = None  # Seconds that a site has for a round; start-up is not counted
    site_timeout: Annotated[float, Field(ge=5)] = 60.0  # Seconds of silence after which a site counts as lost
    start_timeout: Positive = 3600.0  # Seconds for a site to leave its scheduler's queue, read its data and get ready
    keep_checkpoints: Annotated[int, Field(ge=2)] = 2  # The newest rounds to resume from. Sites keep state for as many
    score_every: Count = 1  # Score the global model only after every this many rounds, and at the end
    score_local: bool = False  # Also score each site's model before averaging, in every round. A script's always is
    compare_alone: bool = False  # Also train each site alone on the same budget, and score every model at every site
    cross_validation: Literal["sites"] | None = None  # Also leave each site out in turn, and score on all of its rows
    secure_aggregation: bool = False  # The server learns only the mean of the updates
    secure_range: Annotated[float, Field(ge=1e-12, le=1e12)] = 8.0  # The most that a parameter may then move in a round
    secure_buffer_range: Annotated[float, Field(ge=1e-12, le=1e30)] = 1e9  # The same for a buffer

    @model_validator(mode="after")
    def _sparse_both_ways(self) -> Self:
        if self.compression == "sparse" and "broadcast_compression" not in self.model_fields_set:
            self.__dict__["broadcast_compression"] = "sparse"  # not as if stated, so that it follows `compression`
        return self

    @property
    def rounds_updates(self) -> bool:
        """Whether updates travel in bf16. Compressed ones and a secure sum's have forms of their own."""
        return self.transfer == "bf16" and self.compression == "none" and not self.secure_aggregation


class Privacy(_Section):
    """`[privacy]`: differential privacy at each site, by DP-SGD."""

    epsilon: Annotated[float, Field(ge=0.01, le=1000)] = 3.0  # The budget for one patient of one site, over the run
    delta: Annotated[float, Field(ge=1e-30, lt=1)] = 1e-5  # The budget's δ. Keep it well under 1 / the site's samples
    clip: Annotated[float, Field(ge=1e-12, le=1e12)] = 1.0  # The largest norm of a patient's gradient


class Require(_Section):
    """`[require]`: what a site asks of every job."""

    data_under: list[Name] | None = None  # The folders in which a job may name files. Unset: `data/` in the kit
    max_epsilon: Positive | None = None  # The highest epsilon for each job, and for all of them together
    max_delta: Fraction | None = None  # The highest δ of each job, and that sum's δ. Unset: 1e-5, beside `max_epsilon`
    secure_aggregation: bool = False  # Send only masked updates
    peers: Names | None = None  # The run's other sites must be exactly these. Unset: any
    ledger: str | None = None  # The file of the privacy budget spent. Unset: beside the runs' folders

    @property
    def asks_privacy(self) -> bool:
        return bool(self.max_epsilon or self.max_delta)

    @property
    def delta(self) -> float:
        """`max_delta` or its default, since a limit on epsilon alone would mean nothing."""
        return self.max_delta or 1e-5


class Wandb(_Section):
    """`[wandb]`: logging to Weights & Biases."""

    project: str | None = None  # The server also logs to this Weights & Biases project. It needs `pip install wandb`


class Mlflow(_Section):
    """`[mlflow]`: logging to MLflow."""

    experiment: str | None = None  # The server also logs to this experiment, where its `MLFLOW_TRACKING_URI` points


class Share(_Section):
    """`[share]`: what a deployed site chooses to send."""

    class_counts: bool = False  # Send counts by class and histograms of scores, for pooled metrics and the report
    setup: bool = False  # Report engine, ranks and precision even where this file sets them
    own_model: bool = False  # Let others get this site's own model: `compare_alone`, or folds of two sites
    statistics: bool = True  # Answer `sitefold stats`, and add to a table's agreed means and categories
    fewest_patients: Count = 10  # No name or figure, and at a real site no update or score, stands for fewer patients


class Host(_Section):
    """`[host]`: whether sites share a machine."""

    shared: bool | None = None  # All sites divide this machine's GPUs, cores and data. Unset: in the simulator or a POC
    own_gpus: bool | None = None  # The GPUs that this site sees there are its own. Unset: if NVFlare assigned them


class SiteSection(_Section):
    """The sections that may differ from site to site."""

    data: Data = Data()
    train: Train = Train()
    deepspeed: DeepSpeed = DeepSpeed()
    base: Base = Base()


class PrivateFile(SiteSection):
    """A site's own `local/sitefold.toml`."""

    format: Literal[1] = 1  # The version of the file's format
    share: Share = Share()
    host: Host = Host()
    require: Require = Require()


class Settings(SiteSection):
    """A job's `job.toml`."""

    format: Literal[1] = 1  # The version of the file's format, in `local/sitefold.toml` too
    seed: Whole = 0  # Decides the first weights, hold-outs, shares, batch order and augmentation
    model: Model = Model()
    lora: Lora | None = None
    privacy: Privacy | None = None
    federation: FederationSettings = FederationSettings()
    wandb: Wandb = Wandb()
    mlflow: Mlflow = Mlflow()
    sites: dict[str, SiteSection] = {}  # `[sites.NAME.data]`, and likewise `train`, `deepspeed` and `base`

    def scores_local(self) -> bool:
        """Whether a site scores the model that it has trained. `Session.send` returns that score to a script."""
        return self.federation.score_local or bool(self.train.script)

    def validates(self) -> bool:
        """Whether sites set training samples aside to choose the best model on."""
        return bool(self.model.best_by or self.federation.patience)
