"""The DeepSpeed engine: ZeRO stages 0 to 3, and its configuration from the settings."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator, set_accelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
from deepspeed.ops.adam import FusedAdam
from torch import Tensor, nn

from sitefold.config.deepspeed_file import DeepSpeedFile
from sitefold.config.schema import Precision, Settings
from sitefold.engines import deepspeed_internals as internals
from sitefold.engines.base import Caller, Engine, Forward, Loss
from sitefold.engines.deepspeed_weights import DeepSpeedWeights
from sitefold.engines.model_checks import NestedBackward, RefuseStandIns, same_layers_on_all_ranks
from sitefold.engines.optimizers import moment_names
from sitefold.engines.precision import DTYPES, runnable_precision, with_16_bit_weights
from sitefold.errors import InputError
from sitefold.runtime.ranks import Ranks
from sitefold.runtime.stalls import note_step
from sitefold.tensors import Weights, made_whole

log = logging.getLogger(__name__)

_LARGEST_BUCKET = 50_000_000
_GATHERED = 2**23, 2**28  # the least and the most parameters that stage 3 may keep gathered
_STEPS_TO_WATCH = 3  # at stage 3, where comparing the ranks' layers costs a collective for each

# Two warnings that a user can do nothing about. The first would come with each collective of stage 3.
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning)
logging.getLogger("DeepSpeed").addFilter(lambda record: "untested optimizer" not in record.getMessage())  # of SGD


class DeepSpeedEngine(DeepSpeedWeights, Engine):
    def __init__(self, build: Callable[[], nn.Module], settings: Settings, ranks: Ranks) -> None:
        if settings.train.compile:
            raise InputError('train.compile works only with train.engine = "ddp". Turn it off for this site.')
        precision = runnable_precision(settings.train.precision, ranks.device)
        model = build()
        self._train, self._stage = settings.train, settings.deepspeed.zero_stage
        _refuse_complex(model, self._stage)
        # DeepSpeed switches off an autocast begun outside its engine, so ours begins inside.
        caller = Caller(model, with_16_bit_weights(model, precision, ranks.device))
        super().__init__(model, ranks, _initialize(caller, settings, precision, ranks))
        self.precision = precision
        self._trainable = {key: parameter for key, parameter in model.named_parameters() if parameter.requires_grad}
        self._optimizer: torch.optim.Optimizer = self._engine.basic_optimizer
        self._shards, self._shards_optimizer = internals.master_shards(self._engine), self._stage > 0
        self._steps = self._evaluations = 0
        reduces_during_backward = self._stage > 1 or (self._stage == 1 and self._engine.zero_overlap_comm())
        self._nested = NestedBackward(self._trainable) if reduces_during_backward else None
        self._create_optimizer_state()
        if not settings.model.name.startswith(("hf:", "timm:", "torchvision:")):  # these edit nothing, and are large
            self.follow_edits(watched=False)

    def _create_optimizer_state(self) -> None:
        """Before the first step, so that a new, a reset and a restored optimizer all run the same kernels."""
        names = moment_names(self._train).values()
        for shard in self._shards:
            self._optimizer.state[shard] = {name: torch.zeros_like(shard) for name in names}
        self._set_counters({} if self._train.optimizer == "sgd" else {"step": 0})

    def step(self, parts: Sequence[Loss], lr: float) -> None:
        assert len(parts) == self._train.accumulation
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        if self._stage == 1 and self.ranks.count > 1:
            # Stage 1 reduces only the gradients that a rank has, and ranks may have used different parameters.
            for parameter in self._trainable.values():
                parameter.grad = torch.zeros_like(parameter)
        self._steps += 1
        if self._stage == 3 and self._steps == 1:
            # What an evaluation left gathered would hide a use of a stand-in that fails after the next `load`.
            internals.forget_gathered_parameters(self._engine)
        stand_ins = self._watching_stand_ins(self._steps)
        for part in parts:
            at_each_layer = self._stage == 3 and self._steps <= _STEPS_TO_WATCH
            lockstep = same_layers_on_all_ranks(self.model, self.ranks, at_each_layer)
            with lockstep if self._stage > 1 and self.ranks.count > 1 else nullcontext(), stand_ins:
                loss = self._run(part)
            with self._nested.one_gradient_each(loss) if self._nested else nullcontext():
                self._engine.backward(loss * self.ranks.count, scale_wrt_gas=False)  # DeepSpeed averages
            self._engine.step()
            note_step()

    def _run(self, use: Callable[[Forward], Any]) -> Any:
        with _local_rank_of(self.ranks.device):  # stage 3 reads it again whenever it records the order of the layers
            return self._engine(use)

    def _watching_stand_ins(self, number: int) -> AbstractContextManager[Any]:
        """Watching slows every operation. So only passes 1, 2, 4, 8 and so on are, which also finds a later use."""
        is_due = self._stage == 3 and number.bit_count() == 1
        return RefuseStandIns(self.model, internals.is_stand_in) if is_due else nullcontext()

    @contextmanager
    def evaluating(self) -> Iterator[Forward]:
        """It watches from the first call to the second: the loss comes between, and a loader's workers before."""
        self._evaluations += 1
        due = [self._watching_stand_ins(self._evaluations)]
        with ExitStack() as watch:

            def call(*inputs: Any, **named: Any) -> Any:
                watch.close()
                if due:
                    watch.enter_context(due.pop())
                return self._run(lambda forward: forward(*inputs, **named))

            yield call

    def _counters(self) -> Weights:
        counters = {}
        if self._train.optimizer != "sgd":  # FusedAdam counts only in the state of a group's last tensor
            counters["step"] = torch.tensor(int(self._optimizer.state[self._shards[-1]]["step"]))
        if loss_scale := internals.loss_scale(self._engine):
            counters["loss_scale"] = torch.tensor(loss_scale, dtype=torch.float32)
        return counters

    def _set_counters(self, counters: dict[str, Any]) -> None:
        state, step, fused = self._optimizer.state, counters.get("step"), isinstance(self._optimizer, FusedAdam)
        if step is not None:
            for shard in self._shards:
                state[shard]["step"] = int(step) if fused else torch.tensor(float(step), device=shard.device)
        if "loss_scale" in counters:
            internals.set_loss_scale(self._engine, counters["loss_scale"])

    def _moments(self) -> dict[str, Tensor]:
        """Named by stage, since shards of equal size hold different weights at different stages."""
        return {
            f"{role}.zero{self._stage}.{index}": self._optimizer.state[shard][name]
            for role, name in moment_names(self._train).items()
            for index, shard in enumerate(self._shards)
        }


def _refuse_complex(model: nn.Module, stage: int) -> None:
    for key, parameter in model.named_parameters():
        if parameter.is_complex() and (parameter.requires_grad or stage == 3):
            raise InputError(
                f"The model's {key} is complex, and DeepSpeed's master weights and shards are real. Set train.engine = "
                '"ddp", or store it as real pairs of shape (..., 2) and call torch.view_as_complex in forward.'
            )


def _initialize(module: nn.Module, settings: Settings, precision: Precision, ranks: Ranks) -> Any:
    _choose_accelerator(ranks.device, precision)
    internals.forbid_shared_memory_op()
    deepspeed.init_distributed(dist.get_backend(), verbose=False)
    file = DeepSpeedFile(settings.deepspeed.config) if settings.deepspeed.config else None
    trainable: list[Tensor] = [parameter for parameter in module.parameters() if parameter.requires_grad]
    config = _config(settings, precision, ranks, file, list(module.parameters()))
    if file:
        try:
            deepspeed.DeepSpeedConfig(config)  # alone, so that a bad key can be told from any other failure
        except Exception as error:  # DeepSpeed raises anything from AssertionError to pydantic's own
            raise InputError(f"DeepSpeed refuses {file.path}. Correct what it names: {error}") from None
    with _local_rank_of(ranks.device):
        if settings.deepspeed.zero_stage == 3:
            internals.shard_one_by_one(module, config, DTYPES[precision], ranks.device, ranks.rank)
            for buffer in module.buffers():
                buffer.data = buffer.data.to(ranks.device)
        else:
            for parameter in made_whole(module, ranks.device).parameters():
                parameter.data = parameter.data.contiguous()  # DeepSpeed cannot flatten channels_last weights
        optimizer = _optimizer(trainable, settings, ranks, torch_adam=bool(file and file.torch_adam))
        return deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]


def _config(
    settings: Settings, precision: Precision, ranks: Ranks, file: DeepSpeedFile | None, parameters: list[Tensor]
) -> dict[str, Any]:
    train, stage = settings.train, settings.deepspeed.zero_stage
    config = file.passed_through() if file else {}
    zero = config.setdefault("zero_optimization", {})
    zero["stage"] = stage
    elements = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    zero.setdefault("reduce_bucket_size", min(2 * elements, _LARGEST_BUCKET))  # the default takes 2 GB for any model
    # DeepSpeed's own limits of 10^9 would keep most models whole on every rank.
    most = min(max(sum(map(torch.numel, parameters)) // ranks.count // 8, _GATHERED[0]), _GATHERED[1])
    for name in ("max_live_parameters", "max_reuse_distance", "prefetch_bucket_size"):
        if stage == 3 and name not in zero:  # DeepSpeed takes either spelling
            zero.setdefault(f"stage3_{name}", most)
    offload = zero.pop("offload_optimizer", {})
    if settings.deepspeed.offload_optimizer:
        if stage == 0:
            raise InputError("deepspeed.offload_optimizer needs deepspeed.zero_stage 1, 2 or 3, and it is 0.")
        zero["offload_optimizer"] = {"pin_memory": ranks.device.type == "cuda"} | offload | {"device": "cpu"}
    for name in ("fp16", "bf16"):
        config.setdefault(name, {})["enabled"] = precision == name
    micro_batch = train.site_batch_size(ranks.count) // ranks.count // train.accumulation
    return config | {
        "train_micro_batch_size_per_gpu": max(1, micro_batch),  # only for DeepSpeed's log: a part may have any size
        "gradient_accumulation_steps": train.accumulation,
        "gradient_clipping": train.clip or 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def _optimizer(parameters: list[Tensor], settings: Settings, ranks: Ranks, torch_adam: bool) -> torch.optim.Optimizer:
    train = settings.train
    shared: dict[str, Any] = {"lr": train.lr, "weight_decay": train.weight_decay}
    if train.optimizer == "sgd":
        return torch.optim.SGD(parameters, momentum=train.momentum, fused=True, **shared)
    shared |= {"betas": tuple(train.betas), "eps": train.eps}
    if ranks.device.type == "cuda" and not settings.deepspeed.offload_optimizer and not torch_adam:
        try:
            fused, failure = FusedAdam(parameters, adam_w_mode=train.optimizer == "adamw", **shared), None
        except Exception as error:  # a missing or mismatched toolchain fails in many ways
            fused, failure = None, f"{type(error).__name__}: {error}".splitlines()[0]
        failures = [failure for failure in ranks.gather(failure) if failure]  # all ranks must run the same one
        if fused is not None and not failures:
            return fused
        if ranks.first:
            log.warning("DeepSpeed's FusedAdam could not be built (%s). PyTorch's Adam runs instead.", failures[0])
    return (torch.optim.AdamW if train.optimizer == "adamw" else torch.optim.Adam)(parameters, fused=True, **shared)


def _choose_accelerator(device: torch.device, precision: Precision) -> None:
    """DeepSpeed picks one when it is imported, and takes a GPU wherever it sees one."""
    accelerator = get_accelerator()
    if (chosen := accelerator.device_name()) != device.type:
        if device.type != "cpu":
            raise InputError(f"This site trains on {device.type}, and DeepSpeed chose {chosen}. Unset DS_ACCELERATOR.")
        set_accelerator(CPU_Accelerator())
    supported = {"fp16": accelerator.is_fp16_supported, "bf16": accelerator.is_bf16_supported}.get(precision)
    if device.type == "cuda" and supported and not supported():
        raise InputError(f'DeepSpeed cannot run {precision} on this GPU. Set train.precision = "fp32" for this site.')


@contextmanager
def _local_rank_of(device: torch.device) -> Iterator[None]:
    """DeepSpeed takes LOCAL_RANK for the GPU's index, which it is not when ranks share a GPU."""
    before = os.environ["LOCAL_RANK"]
    if device.type == "cuda":
        os.environ["LOCAL_RANK"] = str(torch.cuda.current_device() if device.index is None else device.index)
    try:
        yield
    finally:
        os.environ["LOCAL_RANK"] = before
