"""Checks for engine_ranks.py on FSDP2: the engine's layers and memory, and scripts that call `fully_shard`."""

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

from engine_checks import Site, assert_same, settings_for, weights_of
from engine_model import batch, build, control_variates, lr_at, plain_loop, takes_detour
from engine_oddities import Checkpointed, Fourier, Penalised, assert_trains_as_plain, part_of, seeded
from sitefold.engines import attach, create_engine
from sitefold.errors import InputError
from sitefold.scripts.learner import KeptState


class Branching(nn.Module):
    """Each rank uses another of two like parameters. The output is a view, which the next layer edits in place."""

    def __init__(self):
        super().__init__()
        self.linear, self.left, self.right = nn.Linear(8, 8), nn.Parameter(torch.ones(8)), nn.Parameter(torch.ones(8))

    def forward(self, inputs, rank):
        return self.linear(inputs * (self.right if rank else self.left)).view(-1, 8)


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Branching() for _ in range(9))

    def forward(self, inputs, step, rank):
        for block in (*self.blocks, self.blocks[0]):
            inputs = inputs + block(inputs, rank).relu_()
        return inputs / 10


def trains_uneven_layers(ranks):
    assert_trains_as_plain(ranks, "fsdp+layers", lambda: seeded(Stacked), steps=3)


def gathers_a_layer_at_a_time(ranks, precision):
    """The most elements that this rank held of the gathered weights and their gradients, as a share of the model."""
    model = nn.Sequential(*(nn.Linear(320, 320) for _ in range(12)))
    engine = create_engine(lambda: model, settings_for("fsdp", {"precision": precision}), ranks)
    gathered, held = {}, []

    def measure(*_):
        tensors = [*gathered, *(one.grad for one in gathered if one.grad is not None)]
        held.append(sum(one.untyped_storage().nbytes() // one.element_size() for one in tensors))

    def watch(layer, _):
        gathered[layer.weight] = layer.weight.register_post_accumulate_grad_hook(measure)
        measure()

    for layer in model:
        layer.register_forward_pre_hook(watch)
    engine.step([lambda forward: forward(torch.ones(2, 320, device=ranks.device)).sum()], 0.0)
    assert len(held) == 24
    return max(held) / (12 * 320 * 320)


def spares_personal_parameters(ranks):
    """Those of `model.local` get no correction, and the server has no control variate for them."""
    found = []
    for engine in ("ddp", "fsdp+layers"):
        site, control = Site(ranks, engine, {}), control_variates(build())
        del control["head.bias"]
        site.engine.correct_gradients(0.5, control, exempt={"head.bias"})
        found.append(site.steps(range(3)))
    assert_same(*found, 1e-6)


def refuses_what_fsdp_cannot_train(ranks):
    for model, words in ((Fourier(), "filter is complex"), (nn.ParameterList([torch.ones(())]), "0 is .* a scalar")):
        with pytest.raises(InputError, match=words):
            create_engine(lambda model=model: model, settings_for("fsdp", {}), ranks)
    for penalty in ("parameters", "data", "attribute", "keyword"):
        engine = create_engine(lambda penalty=penalty: Penalised(penalty), settings_for("fsdp", {}), ranks)
        with pytest.raises(InputError, match=r"uses never\.weight .*FSDP2 leaves only a shard"):
            engine.step([part_of(ranks, 0, ranks.rank, 0, ranks.device)], 0.05)


def refuses_a_missed_gradient(ranks, use):
    engine = create_engine(lambda: Checkpointed("reentrant", use), settings_for("fsdp+layers", {}), ranks)
    with pytest.raises(InputError, match=r"gradient of model\.block\.1, .*use_reentrant=False"):
        engine.step([part_of(ranks, 0, ranks.rank, 0, ranks.device)], 0.05)


def mesh_of(ranks, *shape):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(ranks.device.type, shape or (ranks.count,), mesh_dim_names=("a", "b")[: len(shape) or 1])


def attaches_to_fsdp(ranks, layout):
    """A script with FedProx, scored between rounds, and started anew halfway from its kept optimizer."""
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    options = {"mesh": mesh_of(ranks, 1, ranks.count) if layout == "hybrid" else mesh_of(ranks)}
    if layout == "offloaded":
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=False)

    def start():
        model = build()
        for module in (model.convolution, model.frozen, model):
            fully_shard(module, **options)
        optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], weight_decay=0.0)
        access = attach(model, optimizer, ranks)
        return model, optimizer, access, KeptState({}, access.optimizers, True, ranks.device)

    def train(model, optimizer, access, weights, steps, mu):
        for prepare in (lambda: access.load(weights), lambda: access.correct_gradients(mu, None)):
            with torch.no_grad():  # which leaves the root gathered
                model(*(tensor.to(ranks.device) for tensor in batch(0)[:2]), True)
            prepare()
        for step in steps:
            images, tokens, labels = (tensor.to(ranks.device) for tensor in batch(step))
            outputs = model(images, tokens, takes_detour(step, 0, False))
            optimizer.zero_grad(set_to_none=False)
            functional.cross_entropy(outputs, labels).backward()
            optimizer.param_groups[0]["lr"] = lr_at(step, {})
            optimizer.step()
        return access.read(list(weights))

    *old, old_state = start()
    assert old[2].name == "fsdp"
    halfway = train(*old, weights_of(1), range(3), mu=0.5)
    assert_same(halfway, plain_loop({"optimizer": "adamw"}, 3, mu=0.5), 1e-5)
    *new, new_state = start()
    new_state.restore(safetensors.torch.load(safetensors.torch.save(old_state.take())))
    assert_same(train(*new, halfway, [3], mu=0.0), train(*old, halfway, [3], mu=0.0))
    old[2].reset_optimizer()
    assert_same(train(*old, weights_of(1), range(3), mu=0.5), halfway)


def refuses_a_scripts_missed_gradient(ranks):
    """At the optimizer's step or, if the Session has none, as the weights are read. Accumulating is no such fault."""
    from torch.distributed.fsdp import fully_shard

    def train(kind, use, gives_optimizer):
        model = Checkpointed(kind, use)
        for module in (model.block, model):
            fully_shard(module, mesh=mesh_of(ranks))
        optimizer = torch.optim.SGD(model.parameters())
        access = attach(model, optimizer if gives_optimizer else None, ranks)
        for is_last in (False, True):
            model.set_requires_gradient_sync(is_last)
            model(torch.ones(2, 8, device=ranks.device), 0, 0).sum().backward()
        optimizer.step()
        assert not gives_optimizer or kind != "reentrant"
        access.read([])

    train("not reentrant", "twice", gives_optimizer=True)
    for use, gives_optimizer in (("twice", True), ("also outside", False)):
        with pytest.raises(InputError, match=r"gradient of model\.block, .*use_reentrant=False"):
            train("reentrant", use, gives_optimizer)


def names_other_sharding(ranks):
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    def refused(model, words, optimizer=None):
        with pytest.raises(InputError, match=words):
            attach(model, optimizer, ranks)

    mesh, grid = mesh_of(ranks), mesh_of(ranks, 1, ranks.count)
    refused(FullyShardedDataParallel(nn.Linear(4, 4), device_id=ranks.device), r"FullyShardedDataParallel \(FSDP1\)")
    refused(parallelize_module(nn.Linear(4, 4), mesh, ColwiseParallel()), "weight is a DTensor .* tensor parallelism")
    both = fully_shard(parallelize_module(nn.Linear(4, 4), grid["b"], ColwiseParallel()), mesh=grid["a"])
    refused(both, "weight is a DTensor laid out as .* tensor or pipeline")
    refused(
        nn.Sequential(fully_shard(nn.Linear(4, 4), mesh=mesh), nn.Linear(4, 4)), r"not manage the model's 1\.weight"
    )
    early = torch.optim.SGD((model := nn.Linear(4, 4)).parameters())
    refused(fully_shard(model, mesh=mesh), "Make it after fully_shard", early)
    with pytest.raises(InputError, match="holds a DTensor"):
        KeptState({"average": model}, attach(model, None, ranks).optimizers, False, ranks.device)
