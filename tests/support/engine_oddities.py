"""Checks for engine_ranks.py on models that an engine could silently train wrongly."""

import copy
import importlib
import tempfile
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint

from engine_checks import assert_same, settings_for
from sitefold.engines import attach, create_engine
from sitefold.errors import InputError


def rows(step, rank, part):
    return torch.randn(3, 8, generator=torch.Generator().manual_seed(100 * step + 10 * rank + part))


def part_of(ranks, step, rank, part, device="cpu"):
    return lambda forward: (forward(rows(step, rank, part).to(device), step, rank) - 1).square().mean() / ranks.count


def seeded(kind, *arguments):
    torch.manual_seed(0)
    return kind(*arguments)


def plain_backward(ranks, model, step, parts):
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    for rank in range(ranks.count):
        for part in range(parts):
            part_of(ranks, step, rank, part)(model).backward()


def plain_weights(ranks, model, steps, parts):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in range(steps):
        plain_backward(ranks, model, step, parts)
        optimizer.step()
    return model.state_dict()


def evaluate(ranks, engine):
    engine.model.eval()
    with torch.no_grad(), engine.evaluating() as forward:
        for part in range(2):
            part_of(ranks, 0, 0, part, ranks.device)(forward)
    engine.model.train()


def assert_trains_as_plain(ranks, engine, build, parts=1, steps=6, evaluated=False, train=None, tolerance=1e-5):
    trainer = create_engine(build, settings_for(engine, {"accumulation": parts} | (train or {})), ranks)
    trainer.load(build().state_dict())
    for step in range(steps):
        if evaluated and step % 4 == 0:
            evaluate(ranks, trainer)
        trainer.step([part_of(ranks, step, ranks.rank, part, ranks.device) for part in range(parts)], 0.05)
    expected = plain_weights(ranks, build(), steps, parts)
    assert_same(trainer.read(list(expected)), expected, tolerance)


class Constrained(nn.Module):
    """It clamps one layer and prunes another, in its forward pass or when it is told to."""

    def __init__(self, in_forward):
        super().__init__()
        self.stem, self.head = nn.Linear(8, 7), nn.Linear(7, 3)
        if in_forward:
            self.stem.register_forward_pre_hook(lambda *_: self.clamp())
            self.head.register_forward_pre_hook(lambda *_: self.prune())

    def clamp(self):
        self.stem.weight.data.clamp_(-0.125, 0.125)

    def prune(self):
        self.head.weight.data[:, ::2] = 0

    def forward(self, inputs, step, rank):
        return self.head(self.stem(inputs.to(self.stem.bias.dtype))).float()


def keeps_edits_in_forward(ranks, engine, precision="fp32"):
    options = {"train": {"precision": precision}, "tolerance": 1e-5 if precision == "fp32" else 0.01}
    assert_trains_as_plain(ranks, engine, lambda: seeded(Constrained, True), **options)


def keeps_a_scripts_edits(ranks, stage, precision="fp32", emptied=False, gathers=False):
    import deepspeed

    model, plain = seeded(Constrained, False), seeded(Constrained, False)
    zero = {
        "stage": int(stage[4]),
        "reduce_bucket_size": 1000,
        "stage3_param_persistence_threshold": 0 if emptied else 99,
    }
    config = {"train_batch_size": ranks.count, "bf16": {"enabled": precision == "bf16"}, "zero_optimization": zero}
    config |= {"gradient_clipping": 0, "zero_allow_untested_optimizer": True}
    optimizers = [torch.optim.SGD(one.parameters(), 0.05, 0.9) for one in (model, plain)]
    engine = deepspeed.initialize(model=model, optimizer=optimizers[0], config=config)[0]
    access = attach(engine, None, ranks)
    for step in range(3):
        engine.backward(part_of(ranks, step, ranks.rank, 0, ranks.device)(engine) * ranks.count)
        engine.step()
        if emptied and not gathers:
            with pytest.raises(InputError, match=r"stem\.weight is edited .*GatheredParameters"):
                model.clamp()
            assert access.read(["stem.weight"])  # which ends the watch
            return
        plain_backward(ranks, plain, step, 1)
        optimizers[1].step()
        with deepspeed.zero.GatheredParameters(list(model.parameters()), 0) if gathers else nullcontext():
            for one in (model, plain):
                one.clamp()
                one.prune()
    saved = access.read(list(plain.state_dict()))
    assert saved["stem.weight"].to(model.stem.weight.dtype).abs().max() == 0.125
    assert not saved["head.weight"][:, ::2].any()
    assert_same(saved, plain.state_dict(), 1e-5 if precision == "fp32" else 0.01)


def refuses_edits_that_would_be_lost(ranks, gathers=False):
    """With torch_autocast, as with quantised weights, the gathered values are rounded and cannot be written back."""
    import deepspeed

    model = seeded(Constrained, False)
    config = {"train_batch_size": ranks.count, "zero_optimization": {"stage": 3, "reduce_bucket_size": 1000}}
    config |= {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)[0]
    access = attach(engine, None, ranks)
    for step in range(2):  # training itself edits nothing
        engine.backward(part_of(ranks, step, ranks.rank, 0, ranks.device)(engine))
        engine.step()
    gathered = deepspeed.zero.GatheredParameters(list(model.parameters()), 0) if gathers else nullcontext()
    with gathered, pytest.raises(InputError, match=r"stem\.weight is edited .*NVMe offload, quantised weights"):
        model.clamp()
    assert access.read(["stem.weight"])  # which ends the watch


def averages_through_the_host(ranks, engine):
    """As on a GPU that ranks share, where DeepSpeed gives gloo copies of its tensors."""
    backend = importlib.import_module("deepspeed.comm.torch")

    class Elsewhere(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            is_staging = function is torch.Tensor.to and args[1:] == ("cpu",)
            return args[0].clone() if is_staging else function(*args, **(kwargs or {}))

    def staged(method):
        def call(*arguments, **named):
            with Elsewhere():
                return method(*arguments, **named)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "_needs_cpu_staging", lambda tensor, group=None: isinstance(tensor, torch.Tensor))
        for name in ("reduce_scatter_tensor", "all_gather_into_tensor", "all_reduce", "broadcast"):
            patch.setattr(backend.TorchBackend, name, staged(getattr(backend.TorchBackend, name)))
        build = partial(seeded, Constrained, False)
        assert_trains_as_plain(ranks, engine, build)
        patch.delattr(importlib.import_module("deepspeed.comm.comm").cdb, "reduce_scatter_tensor")
        patch.setattr("sitefold.engines.deepspeed_weights._reduce_scatter_from_copies", lambda: None)
        with pytest.raises(AssertionError, match="not close"):  # once this fails, DeepSpeed has mended it
            assert_trains_as_plain(ranks, engine, build)


class Recompute(torch.autograd.Function):
    """Reentrant checkpointing under another name, as reversible networks write it."""

    @staticmethod
    def forward(context, block, inputs):
        context.block, context.inputs = block, inputs.detach()
        return block(inputs)

    @staticmethod
    def backward(context, gradient):
        with torch.enable_grad():
            context.block(inputs := context.inputs.requires_grad_()).backward(gradient)
        return None, inputs.grad


class Checkpointed(nn.Module):
    def __init__(self, kind, use):
        super().__init__()
        self.kind, self.use = kind, use
        self.stem, self.head, self.never = nn.Linear(8, 8), nn.Linear(8, 2), nn.Linear(2, 2)
        self.block = nn.Sequential(nn.Unflatten(1, (2, 4)), nn.Conv1d(2, 2, 3, padding=1), nn.Flatten(), nn.Tanh())

    def saving(self, block, inputs):
        if self.kind == "own":
            return Recompute.apply(block, inputs)
        return checkpoint(block, inputs, use_reentrant=self.kind == "reentrant")

    def forward(self, inputs, step, rank):
        features = self.stem(inputs)
        if (self.use == "late" and step < 4) or (self.use == "one rank" and rank):
            return self.head(self.block(features))
        features = self.saving(self.block, features)
        if self.use in ("twice", "late"):
            features = self.saving(self.block, features)
        if self.use == "also outside":
            features = self.block(features)
        return self.saving(self.head, features) if self.use == "last" else self.head(features)


def checkpoints(ranks, engine, kind, use, parts=2, **options):
    assert_trains_as_plain(ranks, engine, lambda: seeded(Checkpointed, kind, use), parts, **options)


def refuses_two_gradients(ranks, engine, use, overlap=False):
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        print('{"zero_optimization": {"overlap_comm": true}}', file=file, flush=True)
        settings = settings_for(engine, {}, file.name if overlap else None)
        trainer = create_engine(lambda: seeded(Checkpointed, "reentrant", use), settings, ranks)
    with pytest.raises(InputError, match=r"block\.1\.\w+ under reentrant .*use_reentrant=False"):
        for step in range(6):
            trainer.step([part_of(ranks, step, ranks.rank, 0, ranks.device)], 0.05)


def overlaps(ranks):
    """DDP sends the head's gradients before the stem has any, also past a harmless function of the user's own."""
    events = []

    class Noted(torch.autograd.Function):
        @staticmethod
        def forward(context, inputs):
            return inputs.clone()

        @staticmethod
        def backward(context, gradient):
            events.append("backward")
            return gradient

    def send(_, bucket):
        events.append("sent")
        return allreduce_hook(None, bucket)

    model = nn.Sequential(nn.Linear(8, 600), nn.Linear(600, 600))  # the first bucket closes at 1 MB
    model[0].register_forward_hook(lambda _, inputs, outputs: Noted.apply(outputs))
    trainer = create_engine(lambda: model, settings_for("ddp", {}), ranks)
    trainer._ddp.register_comm_hook(None, send)
    for _ in range(2):
        events.clear()
        trainer.step([lambda forward: forward(rows(0, 0, 0)).sum()], 0.0)
    return events


PENALTIES = {
    "parameters": lambda model: sum(parameter.square().sum() for parameter in model.parameters()),
    "data": lambda model: sum(parameter.data.abs().sum() for parameter in model.parameters()),
    "foreach": lambda model: sum(torch._foreach_norm(list(model.parameters()))),
    "keyword": lambda model: torch.linalg.vector_norm(x=model.listed[0].detach()),
    "size": lambda model: sum(parameter.numel() for parameter in model.parameters()),
    "attribute": lambda model: model.stem.weight.norm() + model.never.weight.square().sum(),
    "facts": lambda model: (
        torch.ones(1).to(next(model.parameters())).to(next(model.parameters()).device).sum()
        + next(model.parameters()).data.new(2).zero_().type_as(model.listed[0]).sum()
    ),
}


class Penalised(nn.Module):
    def __init__(self, penalty, since=0):
        super().__init__()
        self.penalty, self.since = PENALTIES[penalty], since
        self.stem, self.head, self.never = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(400, 300)  # too big to persist
        self.attention = nn.MultiheadAttention(8, 2)
        self.head.weight = self.stem.weight
        self.listed = [self.never.weight]

    def forward(self, inputs, step, rank):
        penalty = 0.01 * self.penalty(self) if self.training and step >= self.since else 0
        features = self.stem(inputs)
        return self.head(self.attention(features, features, features)[0]) + penalty


def trains_with_penalty(ranks, engine, penalty):
    assert_trains_as_plain(ranks, engine, lambda: seeded(Penalised, penalty), evaluated=True)


def refuses_placeholders(ranks, penalty, since=0):
    trainer = create_engine(lambda: seeded(Penalised, penalty, since), settings_for("zero3", {}), ranks)
    evaluate(ranks, trainer)
    for step in range(since):
        trainer.step([part_of(ranks, step, ranks.rank, 0, ranks.device)], 0.05)
    key = "never" if since or penalty == "keyword" else "stem"
    with pytest.raises(InputError, match=rf"uses {key}\.weight .*zero_stage = 2"):
        trainer.step([part_of(ranks, since, ranks.rank, 0, ranks.device)], 0.05)


def refuses_placeholders_in_a_score(ranks):
    trainer = create_engine(lambda: seeded(Penalised, "facts"), settings_for("zero3", {}), ranks)
    with pytest.raises(InputError, match=r"uses never\.weight"), torch.no_grad(), trainer.evaluating() as forward:
        part_of(ranks, 0, 0, 0, ranks.device)(forward) + trainer.model.never.weight.norm()
    assert trainer.read(["never.weight"])  # the watch has ended


def trains_library_model(ranks, name, precision="fp32", engine="zero3"):
    library, _, name = name.partition(":")
    build = timm_model if library == "timm" else torchvision_model
    trainer = create_engine(lambda: seeded(build, name), settings_for(engine, {"precision": precision}), ranks)
    images = torch.randn(2, 3, 32, 32, device=ranks.device)
    for _ in range(2):
        with torch.no_grad(), trainer.evaluating() as forward:
            trainer.model.eval()
            forward(images)
        trainer.model.train()
        trainer.step([lambda forward: forward(images).square().mean()], 0.01)


def timm_model(name):
    import timm

    return timm.create_model(name, num_classes=2, **({"img_size": 32} if "vit" in name else {}))


def torchvision_model(name):
    import torchvision

    return torchvision.models.get_model(name, num_classes=2)


class Fourier(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter, self.mirrored, self.never = (nn.Parameter(torch.randn(5, dtype=torch.cfloat)) for _ in range(3))
        self.head = nn.Linear(8, 2)

    def forward(self, inputs, step, rank):
        return self.head(torch.fft.irfft(torch.fft.rfft(inputs) * self.filter * self.mirrored.conj()))


def real_pairs(tensor):
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def trains_complex(ranks, train, tolerance=1e-5):
    """With both corrections, and a new engine that takes over the optimizer's state halfway."""
    plain, model = seeded(Fourier), seeded(Fourier)
    control_variates = {key: 0.05 * torch.randn_like(parameter) for key, parameter in plain.named_parameters()}
    settings = settings_for("ddp", train)
    train, state = settings.train, None
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[train.optimizer]
    options = {"momentum": train.momentum} if train.optimizer == "sgd" else {"betas": train.betas, "eps": train.eps}
    optimizer = kind(plain.parameters(), lr=0.02, weight_decay=train.weight_decay, **options)
    for steps in (range(5), range(5, 10)):
        model, anchors = copy.deepcopy(model), copy.deepcopy(plain.state_dict())
        trainer = create_engine(lambda model=model: model, settings, ranks)
        if state is not None:
            trainer.load_state(state, buffers=True)
        trainer.correct_gradients(0.5, {key: real_pairs(control) for key, control in control_variates.items()})
        for step in steps:
            parts = range(train.accumulation)
            trainer.step([part_of(ranks, step, ranks.rank, part, ranks.device) for part in parts], 0.02)
            plain_backward(ranks, plain, step, len(parts))
            if train.clip:
                nn.utils.clip_grad_norm_(plain.parameters(), train.clip)
            for key, parameter in plain.named_parameters():
                parameter.grad += 0.5 * (parameter.detach() - anchors[key]) + control_variates[key]
            optimizer.step()
        state = trainer.state()
        assert not any(tensor.is_complex() for tensor in state.values())
    assert_same({key: value.cpu() for key, value in model.state_dict().items()}, plain.state_dict(), tolerance)


def refuses_complex(ranks):
    with pytest.raises(InputError, match=r'filter is complex.*"ddp"'):
        create_engine(Fourier, settings_for("zero1", {}), ranks)


class DerivedWeights(nn.Module):
    """Layers that keep a list of their weights, or compute them from others."""

    def __init__(self):
        super().__init__()
        self.recurrent, self.normed = nn.LSTM(8, 8), nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
        self.scales = nn.ParameterList([torch.ones(8), torch.ones(8)])

    def forward(self, inputs, step, rank):
        return self.normed(self.recurrent(inputs)[0]) * sum(self.scales)


def trains_derived_weights(ranks, engine):
    assert_trains_as_plain(ranks, engine, lambda: seeded(DerivedWeights), evaluated=True)
