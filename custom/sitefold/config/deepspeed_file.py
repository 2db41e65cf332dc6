"""The user's own DeepSpeed JSON: the keys that become settings, and the rest, which DeepSpeed gets as it is."""

import copy
import difflib
import json
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sitefold.config.reading import check_settings, read_json_object, shortened
from sitefold.config.schema import Scheduler, Settings
from sitefold.errors import InputError

_TOTAL, _MICRO, _PARTS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
_OFFLOAD, _HPZ = "zero_optimization.offload_optimizer", "zero_optimization.zero_hpz_partition_size"
_SECTIONS = (
    "optimizer", "optimizer.params", "scheduler", "scheduler.params", "fp16", "bf16", "data_types",
    "zero_optimization", _OFFLOAD, "zero_optimization.offload_param",
)  # fmt: skip
# The keys that DeepSpeed reads, by what Sitefold does with them.
_TAKEN = (_TOTAL, _MICRO, _PARTS, "gradient_clipping", "optimizer", "scheduler")
_PASSED_THROUGH = (
    "zero_optimization", "fp16", "bf16", "data_types", "communication_data_type", "disable_allgather", "aio",
    "prescale_gradients", "gradient_predivide_factor", "activation_checkpointing", "disable_python_gc", "checkpoint",
    "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "steps_per_print", "wall_clock_breakdown",
    "memory_breakdown", "dump_state", "log_level", "timers", "flops_profiler", "comms_logger", "tensorboard", "wandb",
    "csv_monitor", "comet",
)  # fmt: skip
_REFUSED = (
    "amp", "autotuning", "compile", "compression_training", "curriculum_learning", "data_efficiency", "eigenvalue",
    "elasticity", "expert_parallel", "graph_harvesting", "hifloat8", "hybrid_engine", "low_precision", "nebula",
    "managed_gradient_accumulation", "pipeline", "progressive_layer_drop", "quantization", "quantize_training",
    "sparse_attention", "sparse_gradients", "tensor_parallel", "torch_autocast", "weight_quantization",
    "gradient_allreduce_op", "sequence_parallel_size", "data_parallel_size", "deterministic_mode",
)  # fmt: skip
_LEFT_OUT = (  # they would round what is exchanged, or serve what Sitefold does itself
    "dataloader_drop_last", "datastates_ckpt", "vocabulary_size", "seq_parallel_communication_data_type",
    "use_data_before_expert_parallelism", _HPZ, "zero_optimization.zero_quantized_weights",
    "zero_optimization.zero_quantized_nontrainable_weights",
)  # fmt: skip
_FP32_MASTERS = "Updates are taken from fp32 master weights."
_WHOLE_OFFLOAD = 'Only a whole offload to "cpu" is supported.'
_LIMITED: dict[str, tuple[tuple[Any, ...], str]] = {  # key: its harmless values, and what to know about the others
    "torch_autocast.enabled": ((False,), "Set bf16.enabled or fp16.enabled instead."),
    "fp16.fp16_master_weights_and_grads": ((False,), _FP32_MASTERS),
    "bf16.bf16_master_weights_and_grads": ((False,), _FP32_MASTERS),
    "data_types.buffer_dtype": (("fp32",), "Buffers stay fp32, and BatchNorm works with that."),
    f"{_OFFLOAD}.device": (("none", "cpu"), _WHOLE_OFFLOAD),
    f"{_OFFLOAD}.ratio": ((1,), _WHOLE_OFFLOAD),
    f"{_OFFLOAD}.super_offload": ((False,), _WHOLE_OFFLOAD),
    "zero_optimization.offload_param.device": (("none", "cpu"), _WHOLE_OFFLOAD),
    "zero_optimization.zenflow": ((), _WHOLE_OFFLOAD),
    "zero_optimization.reflow": ((), _WHOLE_OFFLOAD),
}
_SCHEDULER_KEYS = {
    "WarmupLR": ("warmup_min_lr", "warmup_max_lr"),
    "WarmupDecayLR": ("warmup_min_lr", "warmup_max_lr", "total_num_steps"),
    "WarmupCosineLR": ("warmup_min_ratio", "cos_min_ratio", "total_num_steps"),
}
_OPTIMIZER_FIXED = {"bias_correction": True, "amsgrad": False, "nesterov": False, "dampening": 0}
_OPTIMIZER_DEFAULTS = {"lr": 1e-3, "momentum": 0.0}  # DeepSpeed's, where they are not ours
_MOST_NOTES = 20


class DeepSpeedFile:
    """A DeepSpeed configuration file. Reading it refuses what Sitefold cannot run."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._written = read_json_object(Path(path), "Correct deepspeed.config.")
        self.content = _without_unset(self._written)
        if "bfloat16" in self.content and "bf16" not in self.content:  # DeepSpeed's older name
            self.content["bf16"] = self.content.pop("bfloat16")
        for key in _SECTIONS:
            if not isinstance(self.get(key), dict | None):
                raise self.error(key, "It should be an object: {...}.")
        for key, (harmless, cure) in _LIMITED.items():
            if self.get(key) not in (None, *harmless):
                raise self.error(key, f"Sitefold cannot run that. {cure}")
        for key in _REFUSED:
            enabled = bool(self.get("compile.deepcompile")) if key == "compile" else self.get(f"{key}.enabled")
            if self.get(key) and enabled is not False:
                raise InputError(f'{path} has the key "{key}", which Sitefold does not run. Remove it.')

    def get(self, key: str, *, with_auto: bool = False) -> Any:
        """The value of a dotted key; None if it is absent, null or "auto"."""
        value: Any = self._written if with_auto else self.content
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

    def passed_through(self) -> dict[str, Any]:
        """The part of the file that DeepSpeed gets as it is."""
        config = copy.deepcopy({key: value for key, value in self.content.items() if key in _PASSED_THROUGH})
        for key in ("cpu_offload", *_LEFT_OUT):
            config.get("zero_optimization", {}).pop(key.removeprefix("zero_optimization."), None)
        return config

    def says(self, key: str) -> str:
        """`key = value`, for a message."""
        return f"{shortened(key)} = {shortened(json.dumps(self.get(key)))}"

    def error(self, key: str, cure: str) -> InputError:
        return InputError(f"{self.path} has {self.says(key)}. {cure}")


def file_notes(settings: Settings) -> list[str]:
    """A note for each key of the settings' DeepSpeed file that does nothing."""
    if not settings.deepspeed.config:
        return []
    file, name, notes = DeepSpeedFile(settings.deepspeed.config), Path(settings.deepspeed.config).name, []
    known = [*_TAKEN, *_PASSED_THROUGH, *_REFUSED, *_LEFT_OUT]
    known += ["optimizer.type", "optimizer.params", "scheduler.type", "scheduler.params"]
    keys = [*file.content, *(f"{part}.{key}" for part in ("optimizer", "scheduler") for key in file.get(part) or ())]
    for key in islice((shortened(key) for key in keys if key not in known), _MOST_NOTES):
        same_depth = [one for one in known if one.count(".") == key.count(".")]
        close = difflib.get_close_matches(key, same_depth, n=1, cutoff=0.85)
        hint = f' Did you mean "{close[0]}"?' if close else ""
        notes.append(f'{name} has the key "{key}", which DeepSpeed ignores, and so does Sitefold.{hint}')
    for key in _LEFT_OUT:
        if file.get(key) not in (None, False) and (key, file.get(key)) != (_HPZ, 1):  # a partition of 1 is none
            notes.append(f"{name} has {file.says(key)}, which Sitefold does not use.")
    return notes


def merge_deepspeed_file(settings: Settings) -> Settings:
    """Take what the file says into [train] and [deepspeed]. A conflict is an `InputError` that names both sides."""
    if settings.deepspeed.config is None:
        return settings
    file = DeepSpeedFile(settings.deepspeed.config)
    ranks = None if settings.train.ranks == "auto" else settings.train.ranks * settings.train.nodes
    merge = _Merge(settings, file)
    merge.take_scheduler()  # first: its highest rate comes before DeepSpeed's default one
    merge.take_optimizer()
    merge.take_precision_and_clipping()
    merge.take("zero_optimization.stage", "deepspeed.zero_stage")
    merge.take(f"{_OFFLOAD}.device", "deepspeed.offload_optimizer", file.get(f"{_OFFLOAD}.device") == "cpu")
    merge.take("zero_optimization.cpu_offload", "deepspeed.offload_optimizer")  # DeepSpeed's older key
    merge.take_batch_sizes(ranks)
    try:
        merged = Settings.model_validate(merge.values)
    except ValidationError as error:
        problem = error.errors()[0]
        raise file.error(merge.sources[".".join(map(str, problem["loc"][:2]))], f"{problem['msg']}.") from None
    check_settings(merge.values, file.path)
    check_batch_sizes(merged, ranks)
    return merged


def check_batch_sizes(settings: Settings, ranks: int | None) -> None:
    """Refuse a batch size for each rank that does not fit the one for the site. `ranks` is None while unknown."""
    if not settings.deepspeed.config:
        return
    file, train = DeepSpeedFile(settings.deepspeed.config), settings.train
    total, micro = file.count(_TOTAL), file.count(_MICRO)
    if total and train.rank_batch_size:
        key, whole, share = _TOTAL, total, train.rank_batch_size
        other = f"train.rank_batch_size = {share}"
    elif micro and not train.rank_batch_size:
        key, whole, share = _MICRO, train.batch_size, micro * train.accumulation
        other = file.says(_TOTAL) if total else f"train.batch_size = {whole}"
    else:
        return
    if whole != share * (ranks or whole // share):
        raise InputError(
            f"{file.path} has {file.says(key)}, which does not fit {other} with an accumulation of "
            f"{train.accumulation} on {ranks or 'any number of'} rank(s). Keep one size, or make them agree."
        )


class _Merge:
    """The explicit settings, as the file's values join them."""

    def __init__(self, settings: Settings, file: DeepSpeedFile) -> None:
        self.file = file
        self.values = settings.model_dump(exclude_unset=True)
        self.train = self.values.setdefault("train", {})
        self.sources: dict[str, str] = {}  # the file's key for each setting that it gave

    def take(self, key: str, setting: str, value: Any = None, note: str = "") -> None:
        """The file's `key`, if it has one, sets `setting`: to `value`, or else to its own value."""
        if self.file.get(key) is None:
            return
        value = self.file.get(key) if value is None else value
        section, name = setting.split(".")
        if name in self.values[section] and self.values[section][name] != value:
            raise self.conflict(key, setting, note)
        self.values[section][name] = value
        self.sources[setting] = key

    def conflict(self, key: str, setting: str, note: str = "") -> InputError:
        section, name = setting.split(".")
        other = f"the settings have {setting} = {json.dumps(self.values[section][name])}"
        if setting in self.sources:
            other = self.file.says(self.sources[setting])
        both = f"{self.file.says(key)}{note}, but {other}"
        return InputError(f"{self.file.path} has {both}. Keep one, or make them agree.")

    def take_optimizer(self) -> None:
        file, train = self.file, self.train
        if file.get("optimizer.params") and not file.get("optimizer.type", with_auto=True):
            raise InputError(f'{file.path} has optimizer.params and no optimizer.type. Add "SGD", "Adam" or "AdamW".')
        name = str(file.get("optimizer.type") or train.get("optimizer", "sgd")).lower()
        if name not in ("sgd", "adam", "adamw"):
            raise file.error("optimizer.type", "Sitefold runs SGD, Adam and AdamW.")
        taken = ("lr", "weight_decay", "momentum") if name == "sgd" else ("lr", "weight_decay", "betas", "eps")
        for parameter, value in (file.get("optimizer.params") or {}).items():
            key = f"optimizer.params.{parameter}"
            if parameter in taken:
                self.take(key, f"train.{parameter}")
            elif name != "sgd" and parameter in ("adam_w_mode", "torch_adam"):
                file.flag(key)
            elif value != _OPTIMIZER_FIXED.get(parameter):
                raise file.error(key, f"Sitefold cannot run that: its {name} takes {', '.join(taken)}.")
        if file.get("optimizer.type") is None:
            return
        for parameter, default in _OPTIMIZER_DEFAULTS.items():
            if parameter in taken and file.get(f"optimizer.params.{parameter}", with_auto=True) is None:
                train.setdefault(parameter, default)
        note = ""
        if name != "sgd" and not train.get("weight_decay") and train.get("optimizer") in ("adam", "adamw"):
            name = train["optimizer"]  # without weight decay the two are one
        elif name == "adam" and train.get("weight_decay") and file.flag("optimizer.params.adam_w_mode") is not False:
            name, note = "adamw", " (to DeepSpeed that is AdamW, unless optimizer.params.adam_w_mode is false)"
        self.take("optimizer.type", "train.optimizer", name, note)

    def take_scheduler(self) -> None:
        file, kind = self.file, str(self.file.get("scheduler.type"))
        if not file.get("scheduler"):
            return
        if kind not in _SCHEDULER_KEYS:
            raise file.error("scheduler.type", f"Sitefold runs {', '.join(_SCHEDULER_KEYS)}, or train.schedule.")
        if self.train.get("schedule", "constant") != "constant" and kind != "WarmupCosineLR":
            raise self.conflict("scheduler.type", "train.schedule")
        taken = (*_SCHEDULER_KEYS[kind], "warmup_type", "warmup_num_steps")
        params = {}
        for name, value in (file.get("scheduler.params") or {}).items():
            if name == "warmup_num_steps":
                self.take("scheduler.params.warmup_num_steps", "train.warmup_steps")
            elif name in taken:
                params[name] = value
            elif (name, value) != ("last_batch_iteration", -1):  # which says to begin at the beginning
                raise file.error(f"scheduler.params.{name}", f"Sitefold's {kind} takes {', '.join(taken)}.")
        if file.get("scheduler.params.warmup_num_steps", with_auto=True) is None:
            self.train.setdefault("warmup_steps", 1000)  # DeepSpeed's default
        if "warmup_max_lr" in params and file.get("optimizer.params.lr") is None:
            self.take("scheduler.params.warmup_max_lr", "train.lr")
        elif kind == "WarmupDecayLR" and file.get("scheduler.params.warmup_max_lr", with_auto=True) is None:
            params["warmup_max_lr"] = 1e-3  # DeepSpeed's default, whatever the optimizer's rate
        try:
            scheduler = Scheduler.model_validate({"type": kind, **params})
        except ValidationError as error:
            problem = error.errors()[0]
            raise file.error(f"scheduler.params.{problem['loc'][0]}", f"{problem['msg']}.") from None
        self.take("scheduler", "deepspeed.scheduler", scheduler.model_dump(exclude_unset=True))

    def take_precision_and_clipping(self) -> None:
        for name in ("fp16", "bf16"):
            if enabled := self.file.flag(f"{name}.enabled"):
                self.take(f"{name}.enabled", "train.precision", name)
            elif enabled is False and self.train.get("precision") == name:
                raise self.conflict(f"{name}.enabled", "train.precision")
        if self.file.get("gradient_clipping") != 0:
            self.take("gradient_clipping", "train.clip")
        elif self.train.get("clip"):
            raise self.conflict("gradient_clipping", "train.clip", " (no clipping)")

    def take_batch_sizes(self, ranks: int | None) -> None:
        total, micro, _ = (self.file.count(key) for key in (_TOTAL, _MICRO, _PARTS))
        self.take(_PARTS, "train.accumulation")
        if "rank_batch_size" not in self.train:
            self.take(_TOTAL, "train.batch_size")
        if micro and total and ranks and total % (micro * ranks) == 0:
            self.train.setdefault("accumulation", total // (micro * ranks))  # as DeepSpeed works it out
        if micro and "batch_size" not in self.train:
            parts = self.train.get("accumulation", 1)
            note = f" (in each of {parts} parts)" if parts > 1 else ""
            self.take(_MICRO, "train.rank_batch_size", micro * parts, note)


def _without_unset(value: Any) -> Any:
    """Without null and "auto" values, and without keys such as "_comment"."""
    if isinstance(value, dict):
        return {key: _without_unset(one) for key, one in value.items() if one not in (None, "auto") and key[:1] != "_"}
    return int(value) if isinstance(value, float) and value.is_integer() else value  # JSON has one type of number
