"""What each rank runs for tests/engines. A check asserts for itself, or returns what the test compares."""

import gc
import json
import sys
import tempfile
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

from engine_model import batch, build, control_variates, lr_at, plain_loop, takes_detour
from sitefold.config.deepspeed_file import merge_deepspeed_file
from sitefold.config.schema import Settings
from sitefold.engines import attach, create_engine
from sitefold.errors import InputError
from sitefold.tensors import tensor_roles


def settings_for(engine, train, file=None):
    """`engine` is "ddp", "fsdp", or as "zero2" and "zero3+offload". "fsdp+layers" shards even tiny layers apart."""
    if engine.startswith("fsdp"):
        from sitefold.engines import fsdp_engine

        usual = vars(fsdp_engine).setdefault("usual_smallest_layer", fsdp_engine._SMALLEST_LAYER)
        fsdp_engine._SMALLEST_LAYER = 1 if engine == "fsdp+layers" else usual
        return Settings.model_validate({"train": train | {"engine": "fsdp"}})
    if engine == "ddp":
        return Settings.model_validate({"train": train})
    deepspeed = {"zero_stage": int(engine[4]), "offload_optimizer": engine.endswith("+offload"), "config": file}
    return Settings.model_validate({"train": train | {"engine": "deepspeed"}, "deepspeed": deepspeed})


def weights_of(seed, norm=False):
    """Full fp32 values in every tensor, so that a detour through 16 bits shows."""
    model = build(norm, seed)
    weights = model.state_dict()
    if norm:
        for name in ("weight", "bias", "running_mean", "running_var"):
            weights[f"norm.{name}"].uniform_(0.5, 1.5)
        weights["norm.num_batches_tracked"].fill_(2**40 + seed)
    layout = tensor_roles(model)
    return {key: weights[key] for key in layout.shared + layout.frozen}


def assert_same(actual, expected, tolerance=0.0):
    torch.testing.assert_close(actual, {key: expected[key] for key in actual}, rtol=0, atol=tolerance)


class Site:
    """Drives an engine as the trainer does."""

    def __init__(self, ranks, engine, train, norm=False, settings=None):
        self.ranks, self.train = ranks, train
        self.model = build(norm)
        self.layout = tensor_roles(self.model)
        self.engine = create_engine(lambda: self.model, settings or settings_for(engine, train), ranks)
        self.engine.load(weights_of(1, norm))

    def steps(self, steps, lr=None, uneven=False):
        self.model.train()
        count = self.train.get("accumulation", 1)
        for step in steps:
            parts = [self.part(step, index, count, uneven) for index in range(count)]
            self.engine.step(parts, lr_at(step, self.train) if lr is None else lr)
        return self.engine.read(self.layout.shared + self.layout.frozen)

    def part(self, step, index, count, uneven):
        images, tokens, labels = (tensor.to(self.ranks.device) for tensor in batch(step))
        mine = list(range(len(labels)))[self.ranks.rank :: self.ranks.count][index::count]
        rows = mine or [0]  # a filler, with no weight

        def loss(forward):
            outputs = forward(images[rows], tokens[rows], takes_detour(step, self.ranks.rank, uneven))
            return functional.cross_entropy(outputs, labels[rows], reduction="sum") * bool(mine) / len(labels)

        return loss

    def evaluate(self):
        images, tokens, _ = (tensor.to(self.ranks.device) for tensor in batch(0))
        self.model.eval()
        with torch.no_grad(), self.engine.evaluating() as forward:
            return forward(images, tokens, True).cpu()


def loads_exactly(ranks, engine, precision):
    site = Site(ranks, engine, {"precision": precision, "optimizer": "adamw", "weight_decay": 0.1}, norm=True)
    assert site.engine.precision == precision
    site.steps([0])
    site.evaluate()
    weights = weights_of(2, norm=True)
    site.engine.load(weights)
    assert_same(site.engine.read(list(weights)), weights)

    plain = build(norm=True).eval()
    plain.load_state_dict(weights, strict=False)
    expected = plain(*batch(0)[:2], True).detach()
    torch.testing.assert_close(site.evaluate(), expected, rtol=0, atol=1e-5 if precision == "fp32" else 0.1)

    after = site.steps([0], lr=0.0)
    assert_same({key: after[key] for key in site.layout.parameters + site.layout.frozen}, weights)
    assert after["norm.num_batches_tracked"] == weights["norm.num_batches_tracked"] + 1
    plain.train()(*(tensor[:: ranks.count] for tensor in batch(0)[:2]), True)  # rank 0's share
    assert_same(
        {key: after[key] for key in site.layout.buffers}, plain.state_dict(), 1e-6 if precision == "fp32" else 5e-3
    )
    for other in ranks.gather(after):
        assert_same(other, after)


def matches_plain_loop(ranks, engine, train, mu=0.0, control=False, uneven=False, tolerance=1e-5):
    site = Site(ranks, engine, train)
    site.engine.correct_gradients(3.0, control_variates(build()))  # the next call must replace it
    site.engine.correct_gradients(mu, control_variates(build()) if control else None)
    expected = plain_loop(train, 20, mu, control, ranks.count if uneven else 1)
    assert (expected["head.bias"] - weights_of(1)["head.bias"]).abs().max() > 2 * tolerance
    assert_same(site.steps(range(20), uneven=uneven), expected, tolerance)


def resumes_and_resets(ranks, engine, train):
    """A long-lived engine and a new one give the same bits, after `load_state` and after `reset_optimizer`."""
    old, new = Site(ranks, engine, train, norm=True), Site(ranks, engine, train, norm=True)
    old.model.train()
    parts = train.get("accumulation", 1)
    for step in range(3):
        old.engine.step([old.part(step, index, parts, False) for index in range(parts)], lr_at(step, train))
    state = safetensors.torch.load(safetensors.torch.save(old.engine.state()))
    if "step" in state and train.get("precision") != "fp16":  # which skips steps
        assert state["step"] == 3
    halfway = old.engine.read(old.layout.parameters)
    old.engine.load_state(state, buffers=True)
    new.engine.load(halfway)
    new.engine.load_state(state, buffers=True)
    assert_same(new.engine.state(), state)
    assert_same(new.steps(range(3, 6)), old.steps(range(3, 6)))

    kept = new.engine.read(new.layout.buffers)
    new.engine.load_state(state, buffers=False)
    assert_same(new.engine.read(new.layout.buffers), kept)
    with pytest.raises(InputError, match="saved training state has no buffer"):
        new.engine.load_state({key: value for key, value in state.items() if key != "buffer.mask"}, buffers=True)

    old.evaluate()
    old.engine.load(weights_of(1, norm=True))
    old.engine.reset_optimizer()
    assert_same(old.steps(range(3)), Site(ranks, engine, train, norm=True).steps(range(3)))


def memory_is_flat(ranks, engine):
    site = Site(ranks, engine, {"optimizer": "adam"}, norm=True)

    def live_after(rounds):
        for _ in range(rounds):
            site.engine.load(weights_of(1, norm=True))
            site.evaluate()
            site.engine.load_state(site.engine.state(), buffers=False)
            site.engine.reset_optimizer()
            site.engine.correct_gradients(0.1, control_variates(build(norm=True)))
            site.steps(range(2))
        time.sleep(0.02)
        gc.collect()
        tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
        return len(tensors), sum(tensor.numel() for tensor in tensors)

    # gloo's threads hold the last collective's tensors for a moment, so one count may be too high.
    early, late = min(live_after(2), live_after(1)), min(live_after(3), live_after(1), live_after(1))
    assert late <= early, (early, late)


def counts_elements(ranks, engine):
    settings = settings_for(engine, {"optimizer": "adam"})
    return create_engine(lambda: nn.Linear(32, 32), settings, ranks).optimizer_elements()


def runs_a_file(ranks):
    config = {
        "optimizer": {"type": "Adam", "params": {"lr": 0.003, "betas": [0.8, 0.99], "weight_decay": 0.1}},
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.3,
        "zero_optimization": {
            "sub_group_size": 20,
            "reduce_bucket_size": 30,
            "stage3_param_persistence_threshold": 0,
            "stage3_prefetch_bucket_size": "auto",
            "offload_param": {"device": "cpu", "pin_memory": False},
        },
    }
    train = {
        "optimizer": "adamw",
        "lr": 0.003,
        "betas": [0.8, 0.99],
        "weight_decay": 0.1,
        "accumulation": 2,
        "clip": 0.3,
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ds.json")
        path.write_text(json.dumps(config))
        site = Site(ranks, None, train, settings=merge_deepspeed_file(settings_for("zero3+offload", {}, str(path))))
        site.engine.correct_gradients(0.5, control_variates(build()))
        assert len([key for key in site.engine.state() if key.startswith("variance")]) > 1  # sub_group_size arrived
        assert_same(site.steps(range(10)), plain_loop(train, 10, mu=0.5, control=True), 1e-5)

        path.write_text('{"zero_optimization": {"overlap_com": true}}')
        with pytest.raises(InputError, match=r"(?s)ds\.json.*overlap_com"):
            create_engine(build, settings_for("zero1", {}, str(path)), ranks)


def attaches(ranks, wrapper, precision="fp32"):
    """A user's own model, optimizer and loop."""
    model = build().to(ranks.device)
    layout = tensor_roles(model)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam([{"params": trainable[:2]}, {"params": trainable[2:-1]}], lr=0.01)  # omits one
    if wrapper.startswith("zero"):
        import deepspeed

        config = {
            "train_batch_size": 2 * ranks.count,
            "bf16": {"enabled": precision != "fp32"},
            "zero_optimization": {"stage": int(wrapper[4]), "reduce_bucket_size": 1000},
        }
        if precision == "bf16+fp32 gradients":  # DeepSpeed has another optimizer class for this
            config["data_types"] = {"grad_accum_dtype": "fp32"}
        wrapped, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    else:
        wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    access = attach(torch.compile(wrapped) if wrapper == "compiled" else wrapped, optimizer, ranks)
    assert access.model is model

    def one_round(lr):
        access.load(weights_of(1))
        access.reset_optimizer()
        for group in optimizer.param_groups:
            group["lr"] = lr
        for step in range(2):
            images, tokens, labels = (tensor.to(ranks.device) for tensor in batch(step + 5 * ranks.rank))
            loss = functional.cross_entropy(wrapped(images.to(model.head.bias.dtype), tokens, True), labels)
            if wrapper.startswith("zero"):
                wrapped.backward(loss)
                wrapped.step()
            else:
                loss.backward()
                optimizer.step()
                model.zero_grad()
        return access.read(layout.shared + layout.frozen)

    first = one_round(0.01)
    assert not torch.equal(first["head.bias"], weights_of(1)["head.bias"])
    assert_same(one_round(0.0), weights_of(1))
    assert_same(one_round(0.01), first)


def trains_stock_layers(ranks, engine, precision):
    """Layers that use a child's parameters, an fp32 buffer that meets 16-bit weights, and other norms."""

    class Stock(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("shift", torch.full((8,), 0.1))
            self.instance = nn.InstanceNorm1d(4, affine=True, track_running_stats=True)
            self.linear = nn.Linear(8, 8)
            self.attention = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)

        def forward(self, inputs):
            return self.attention(self.linear(self.instance(inputs) - self.shift))

    torch.manual_seed(0)
    inputs = torch.randn(3, 4, 8, device=ranks.device)
    trainer = create_engine(lambda: Stock(), settings_for(engine, {"precision": precision}), ranks)
    losses = []

    def part(forward):
        losses.append((forward(inputs) - 1).square().mean())
        return losses[-1] / ranks.count

    for _ in range(4):
        trainer.step([part], 0.1)
    assert losses[-1].dtype == torch.float32
    assert losses[-1] < 0.9 * losses[0]


def survives_overflow(ranks, engine):
    """An fp16 step with infinite gradients changes no weight, and the lowered loss scale is saved and reset."""
    site = Site(ranks, engine, {"precision": "fp16", "optimizer": "adam"})
    first = site.engine.state()["loss_scale"]
    part = site.part(0, 0, 1, False)
    for _ in range(2):
        site.engine.step([lambda forward: part(forward) * 1e30], 0.1)
    assert_same(site.engine.read(site.layout.parameters), weights_of(1))
    lowered = site.engine.state()
    assert lowered["loss_scale"][0] < first[0]
    site.engine.reset_optimizer()
    assert torch.equal(site.engine.state()["loss_scale"], first)
    site.engine.load_state(lowered, buffers=False)
    assert_same(site.engine.state(), lowered)


def reports_precision(ranks, engine, precision="fp16"):
    site = Site(ranks, engine, {"precision": precision})
    assert site.steps([0])["head.bias"].isfinite().all()
    return site.engine.precision


def counts_fused_adams_steps(ranks):
    """FusedAdam's own `step`, on a CPU. Its kernel needs a GPU, so here it only notes the count that it is given."""
    from deepspeed.ops.adam import FusedAdam

    engine, given = Site(ranks, "zero0", {"optimizer": "adam"}).engine, []
    fused = FusedAdam.__new__(FusedAdam)
    torch.optim.Optimizer.__init__(fused, engine._shards, engine._optimizer.defaults | {"bias_correction": True})
    fused.adam_w_mode, fused._dummy_overflow_buf = 0, None
    fused.multi_tensor_adam = lambda *arguments: given.append(arguments[7])
    engine._optimizer = fused
    engine._create_optimizer_state()
    for shard in engine._shards:
        shard.grad = torch.zeros_like(shard)
    fused.step()
    fused.step()
    state = engine.state()
    engine._create_optimizer_state()
    engine.load_state(state, buffers=False)
    fused.step()
    assert given == [1, 2, 3]


def refuses(ranks, engine, train, words, max_norm=None):
    with pytest.raises(InputError, match=words):
        create_engine(
            lambda: nn.Sequential(nn.EmbeddingBag(3, 2, max_norm=max_norm)), settings_for(engine, train), ranks
        )


def refuses_uneven_paths(ranks, engine, since=0):
    (site := Site(ranks, engine, {})).steps(range(since))
    with pytest.raises(InputError, match=r"different layers .*model\.frozen against model\.sometimes"):
        site.steps([since], uneven=True)


def never_waits_for_a_timer(ranks):
    """On a GPU, each call would stop the host until the device has caught up."""
    from deepspeed.accelerator import get_accelerator

    site, waits = Site(ranks, "zero0", {}), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(get_accelerator(), "synchronize", lambda *_: waits.append(1))
        site.steps(range(4))
    assert not waits


def imported(ranks, names):
    return [name for name in names if name in sys.modules]
