"""The user's own DeepSpeed JSON: what it says about our settings, and the rest, which DeepSpeed gets as it is."""

import copy
import difflib
import json
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sitefold.config.limits import check_settings, read_json_object, shortened
from sitefold.config.schema import Scheduler, Settings, Train
from sitefold.errors import InputError

_TOTAL, _MICRO, _PARTS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
_TAKEN = (_TOTAL, _MICRO, _PARTS, "gradient_clipping", "optimizer", "scheduler")
_SECTIONS = (
    *(
        "optimizer",
        "optimizer.params",
        "scheduler",
        "scheduler.params",
        "fp16",
        "bf16",
        "data_types",
        "zero_optimization",
    ),
    *("zero_optimization.offload_optimizer", "zero_optimization.offload_param"),
)
_PASSED_THROUGH = (
    *("zero_optimization", "fp16", "bf16", "data_types", "communication_data_type", "disable_allgather"),
    *("prescale_gradients", "gradient_predivide_factor", "activation_checkpointing", "disable_python_gc", "aio"),
    *("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "checkpoint"),
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "log_level", "timers"),
    *("flops_profiler", "comms_logger", "tensorboard", "wandb", "csv_monitor", "comet"),
)
# DeepSpeed reads these too. Any other key at the top it ignores.
_NOT_RUN = (
    *("amp", "autotuning", "compile", "compression_training", "curriculum_learning", "data_efficiency", "eigenvalue"),
    *("elasticity", "expert_parallel", "graph_harvesting", "hifloat8", "hybrid_engine", "low_precision", "nebula"),
    *("managed_gradient_accumulation", "pipeline", "progressive_layer_drop", "quantization", "quantize_training"),
    *("sparse_attention", "sparse_gradients", "tensor_parallel", "torch_autocast", "weight_quantization"),
    *("gradient_allreduce_op", "sequence_parallel_size", "data_parallel_size", "deterministic_mode"),
)
_NEEDLESS = (  # they would round what is exchanged, or serve what Sitefold does itself
    *("dataloader_drop_last", "datastates_ckpt", "vocabulary_size", "seq_parallel_communication_data_type"),
    "use_data_before_expert_parallelism",
    *(f"zero_optimization.zero_{name}" for name in ("hpz_partition_size", "quantized_weights")),
    "zero_optimization.zero_quantized_nontrainable_weights",
)
_SCHEDULER_KEYS = {
    "WarmupLR": ("warmup_min_lr", "warmup_max_lr"),
    "WarmupDecayLR": ("warmup_min_lr", "warmup_max_lr", "total_num_steps"),
    "WarmupCosineLR": ("warmup_min_ratio", "cos_min_ratio", "total_num_steps"),
}
_OFF = {"zero_optimization.zero_hpz_partition_size": 1}
_MOST_NOTES = 20
_CLOSE = 0.85  # as difflib measures it
_MASTERS = "Updates are taken from fp32 master weights."
_OFFLOAD = 'Only a whole offload to "cpu" is supported.'
_LIMITED: dict[str, tuple[tuple[Any, ...], str]] = {  # key: its harmless values, and what to know about the others
    "torch_autocast.enabled": ((False,), "Set bf16.enabled or fp16.enabled instead."),
    "fp16.fp16_master_weights_and_grads": ((False,), _MASTERS),
    "bf16.bf16_master_weights_and_grads": ((False,), _MASTERS),
    "data_types.buffer_dtype": (("fp32",), "Buffers stay fp32, and BatchNorm works with that."),
    "zero_optimization.offload_optimizer.device": (("none", "cpu"), _OFFLOAD),
    "zero_optimization.offload_optimizer.ratio": ((1,), _OFFLOAD),
    "zero_optimization.offload_optimizer.super_offload": ((False,), _OFFLOAD),
    "zero_optimization.offload_param.device": (("none", "cpu"), _OFFLOAD),
    "zero_optimization.zenflow": ((), _OFFLOAD),
    "zero_optimization.reflow": ((), _OFFLOAD),
}
_OPTIMIZER_SETTINGS = {"sgd": ("lr", "weight_decay", "momentum"), "adam": ("lr", "weight_decay", "betas", "eps")}
_OPTIMIZER_FIXED = {"bias_correction": True, "amsgrad": False, "nesterov": False, "dampening": 0}
_OPTIMIZER_DEFAULTS = {"lr": 1e-3, "momentum": 0.0}  # DeepSpeed's, where they are not ours


class DeepSpeedFile:
    def __init__(self, path: str) -> None:
        self.path = path
        self._written = read_json_object(Path(path), "Correct deepspeed.config.")
        self._content = _without_unset(self._written)
        if "bfloat16" in self._content and "bf16" not in self._content:  # DeepSpeed's older name
            self._content["bf16"] = self._content.pop("bfloat16")
        self._check()

    def notes(self) -> list[str]:
        """On the keys that do nothing."""
        known = (*_TAKEN, *_PASSED_THROUGH, *_NOT_RUN, *_NEEDLESS)
        ignored = {key: known for key in self._content if key not in known} | {
            f"{section}.{key}": (f"{section}.type", f"{section}.params")
            for section in ("optimizer", "scheduler")
            for key in self.get(section) or ()
            if key not in ("type", "params")
        }
        notes = [
            f'{Path(self.path).name} has the key "{shortened(key)}", which DeepSpeed ignores, and so does Sitefold.'
            + "".join(
                f' Did you mean "{close}"?' for close in difflib.get_close_matches(shortened(key), keys, 1, _CLOSE)
            )
            for key, keys in islice(ignored.items(), _MOST_NOTES)
        ]
        unused = (key for key in _NEEDLESS if self.get(key) not in (None, False) and self.get(key) != _OFF.get(key))
        return notes + [f"{Path(self.path).name} has {self.says(key)}, which Sitefold does not use." for key in unused]

    def get(self, key: str, *, with_auto: bool = False) -> Any:
        """The value of a dotted key; None if it is absent, null or "auto"."""
        value: Any = self._written if with_auto else self._content
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def flag(self, key: str) -> bool | None:
        if not isinstance(value := self.get(key), bool | None):
            raise self.error(key, "It should be true or false, without quotes.")
        return value

    def count(self, key: str) -> int | None:
        if (value := self.get(key)) is not None and (type(value) is not int or value < 1):
            raise self.error(key, "It should be a whole number from 1.")
        return value

    @property
    def torch_adam(self) -> bool:
        return bool(self.flag("optimizer.params.torch_adam"))

    def passed_through(self) -> dict[str, Any]:
        """The start of an engine's configuration; the settings complete it."""
        config = copy.deepcopy({key: value for key, value in self._content.items() if key in _PASSED_THROUGH})
        config.get("zero_optimization", {}).pop("cpu_offload", None)
        for key in _NEEDLESS:
            config.get("zero_optimization", {}).pop(key.removeprefix("zero_optimization."), None)
        return config

    def says(self, key: str) -> str:
        return f"{shortened(key)} = {shortened(json.dumps(self.get(key)))}"

    def error(self, key: str, cure: str) -> InputError:
        return InputError(f"{self.path} has {self.says(key)}. {cure}")

    def _check(self) -> None:
        for key in _SECTIONS:
            if not isinstance(self.get(key), dict | None):
                raise self.error(key, "It should be an object: {...}.")
        for key, (harmless, cure) in _LIMITED.items():
            if self.get(key) not in (None, *harmless):
                raise self.error(key, f"Sitefold cannot run that. {cure}")
        for key in _NOT_RUN:
            switch = self.get("compile.deepcompile") or False if key == "compile" else self.get(f"{key}.enabled")
            if self.get(key) and switch is not False:
                raise InputError(f'{self.path} has the key "{key}", which Sitefold does not run. Remove it.')


def file_notes(settings: Settings) -> list[str]:
    return DeepSpeedFile(settings.deepspeed.config).notes() if settings.deepspeed.config else []


def _without_unset(section: dict[str, Any]) -> dict[str, Any]:
    """Without null and "auto" values, and without keys such as "_comment"."""
    return {
        key: _without_unset(value) if isinstance(value, dict) else _whole(value)
        for key, value in section.items()
        if value not in (None, "auto") and not key.startswith("_")
    }


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value  # JSON has one type of number


class _Merge:
    """The explicit settings, as the file's values join them."""

    def __init__(self, settings: Settings, file: DeepSpeedFile) -> None:
        self.file = file
        self.values = settings.model_dump(exclude_unset=True)
        self.train = self.values.setdefault("train", {})
        self._sources: dict[str, str] = {}

    def take(self, key: str, setting: str, value: Any = None, note: str = "") -> None:
        """The file's `key`, if it has one, sets `setting`: to `value`, or else to its own value."""
        if self.file.get(key) is None:
            return
        value = self.file.get(key) if value is None else value
        section, name = setting.split(".")
        if name in self.values[section] and self.values[section][name] != value:
            raise self.conflict(key, setting, note)
        self.values[section][name] = value
        self._sources[setting] = key

    def conflict(self, key: str, setting: str, note: str = "") -> InputError:
        section, name = setting.split(".")
        other = self.file.says(self._sources[setting]) if setting in self._sources else None
        ours = other or f"the settings have {setting} = {json.dumps(self.values[section][name])}"
        return InputError(
            f"{self.file.path} has {self.file.says(key)}{note}, but {ours}. Keep one, or make them agree."
        )

    def settings(self) -> Settings:
        try:
            settings = Settings.model_validate(self.values)
        except ValidationError as error:
            problem = error.errors()[0]
            raise self.file.error(self._sources[".".join(map(str, problem["loc"][:2]))], f"{problem['msg']}.") from None
        check_settings(self.values, self.file.path)
        return settings


def merge_deepspeed_file(settings: Settings) -> Settings:
    """Take over what the file says into [train] and [deepspeed]; a conflict is an `InputError` that names both."""
    if settings.deepspeed.config is None:
        return settings
    merge = _Merge(settings, DeepSpeedFile(settings.deepspeed.config))
    ranks = None if settings.train.ranks == "auto" else settings.train.ranks * settings.train.nodes
    _take_scheduler(merge)  # first: its highest rate comes before DeepSpeed's default one
    _take_optimizer(merge)
    _take_precision(merge)
    _take_zero(merge)
    _take_batch_sizes(merge, ranks)
    if merge.file.get("gradient_clipping") != 0:
        merge.take("gradient_clipping", "train.clip")
    elif settings.train.clip:
        raise merge.conflict("gradient_clipping", "train.clip", " (no clipping)")
    merged = merge.settings()
    _check_batch_sizes(merge.file, merged.train, ranks)
    return merged


def check_batch_sizes(settings: Settings, ranks: int) -> None:
    """With `ranks = "auto"`, only the real count shows whether a size for each rank fits a size for the site."""
    if settings.deepspeed.config:
        _check_batch_sizes(DeepSpeedFile(settings.deepspeed.config), settings.train, ranks)


def _take_optimizer(merge: _Merge) -> None:
    file = merge.file
    if file.get("optimizer.params") and not file.get("optimizer.type", with_auto=True):
        raise InputError(f'{file.path} has optimizer.params and no optimizer.type. Add "SGD", "Adam" or "AdamW".')
    name = str(file.get("optimizer.type") or merge.train.get("optimizer", "sgd")).lower()
    if name not in ("sgd", "adam", "adamw"):
        raise file.error("optimizer.type", "Sitefold runs SGD, Adam and AdamW.")
    taken = _OPTIMIZER_SETTINGS["sgd" if name == "sgd" else "adam"]
    switches = () if name == "sgd" else ("adam_w_mode", "torch_adam")
    for parameter, value in (file.get("optimizer.params") or {}).items():
        key = f"optimizer.params.{parameter}"
        if parameter in taken:
            merge.take(key, f"train.{parameter}")
        elif parameter in switches:
            file.flag(key)
        elif value != _OPTIMIZER_FIXED.get(parameter):
            raise file.error(key, f"Sitefold cannot run that: its {name} takes {', '.join(taken)}.")
    if file.get("optimizer.type") is None:
        return
    for parameter, default in _OPTIMIZER_DEFAULTS.items():
        if parameter in taken and file.get(f"optimizer.params.{parameter}", with_auto=True) is None:
            merge.train.setdefault(parameter, default)
    note = ""
    if name != "sgd" and not merge.train.get("weight_decay") and merge.train.get("optimizer") in ("adam", "adamw"):
        name = merge.train["optimizer"]  # without weight decay the two are one
    elif name == "adam" and merge.train.get("weight_decay") and file.flag("optimizer.params.adam_w_mode") is not False:
        name, note = "adamw", " (to DeepSpeed that is AdamW, unless optimizer.params.adam_w_mode is false)"
    merge.take("optimizer.type", "train.optimizer", name, note)


def _take_scheduler(merge: _Merge) -> None:
    file = merge.file
    if not file.get("scheduler"):
        return
    if (kind := str(file.get("scheduler.type"))) not in _SCHEDULER_KEYS:
        raise file.error(
            "scheduler.type", f"Sitefold runs {', '.join(_SCHEDULER_KEYS)}. Or remove it, and set train.schedule."
        )
    if merge.train.get("schedule", "constant") != "constant" and kind != "WarmupCosineLR":
        raise merge.conflict("scheduler.type", "train.schedule")
    params, taken = (
        dict(file.get("scheduler.params") or {}),
        (*_SCHEDULER_KEYS[kind], "warmup_type", "warmup_num_steps"),
    )
    if params.get("last_batch_iteration") == -1:  # the start
        del params["last_batch_iteration"]
    if other := [name for name in params if name not in taken]:
        raise file.error(f"scheduler.params.{other[0]}", f"Sitefold's {kind} takes {', '.join(taken)}.")
    params.pop("warmup_num_steps", None)
    merge.take("scheduler.params.warmup_num_steps", "train.warmup_steps")
    if file.get("scheduler.params.warmup_num_steps", with_auto=True) is None:
        merge.train.setdefault("warmup_steps", 1000)  # DeepSpeed's default
    if "warmup_max_lr" in params and file.get("optimizer.params.lr") is None:
        merge.take("scheduler.params.warmup_max_lr", "train.lr")
    elif kind == "WarmupDecayLR" and file.get("scheduler.params.warmup_max_lr", with_auto=True) is None:
        params["warmup_max_lr"] = 1e-3  # DeepSpeed's default, whatever the optimizer's rate
    try:
        scheduler = Scheduler.model_validate({"type": kind, **params})
    except ValidationError as error:
        problem = error.errors()[0]
        raise file.error(f"scheduler.params.{problem['loc'][0]}", f"{problem['msg']}.") from None
    merge.take("scheduler", "deepspeed.scheduler", scheduler.model_dump(exclude_unset=True))


def _take_precision(merge: _Merge) -> None:
    for name in ("fp16", "bf16"):
        key = f"{name}.enabled"
        if merge.file.flag(key):
            merge.take(key, "train.precision", name)
        elif merge.file.flag(key) is False and merge.train.get("precision") == name:
            raise merge.conflict(key, "train.precision")


def _take_zero(merge: _Merge) -> None:
    merge.take("zero_optimization.stage", "deepspeed.zero_stage")
    device = "zero_optimization.offload_optimizer.device"
    merge.take(device, "deepspeed.offload_optimizer", merge.file.get(device) == "cpu")
    merge.take("zero_optimization.cpu_offload", "deepspeed.offload_optimizer")  # DeepSpeed's older key


def _take_batch_sizes(merge: _Merge, ranks: int | None) -> None:
    train = merge.train
    total, micro, _ = (merge.file.count(key) for key in (_TOTAL, _MICRO, _PARTS))
    merge.take(_PARTS, "train.accumulation")
    if "rank_batch_size" not in train:
        merge.take(_TOTAL, "train.batch_size")
    if micro and total and ranks and total % (micro * ranks) == 0:
        train.setdefault("accumulation", total // (micro * ranks))  # as DeepSpeed works it out
    if micro and "batch_size" not in train:
        parts = train.get("accumulation", 1)
        merge.take(_MICRO, "train.rank_batch_size", micro * parts, f" (in each of {parts} parts)" if parts > 1 else "")


def _check_batch_sizes(file: DeepSpeedFile, train: Train, ranks: int | None) -> None:
    total, micro = file.count(_TOTAL), file.count(_MICRO)
    name = "rank_batch_size" if train.rank_batch_size else "batch_size"
    if total and train.rank_batch_size:
        key, whole, share = _TOTAL, total, train.rank_batch_size
    elif micro and not train.rank_batch_size:
        key, whole, share = _MICRO, train.batch_size, micro * train.accumulation
    else:
        return
    if whole != share * (ranks or whole // share):
        other = file.says(_TOTAL) if key == _MICRO and total else f"train.{name} = {getattr(train, name)}"
        raise InputError(
            f"{file.path} has {file.says(key)}, which does not fit {other} with an accumulation of "
            f"{train.accumulation} on {ranks or 'any number of'} rank(s). Keep one size, or make them agree."
        )
