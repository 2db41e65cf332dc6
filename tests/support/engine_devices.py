"""Checks for engine_ranks.py on what differs from one device to another: kernels, rounding, and where tensors lie."""

import safetensors.torch
import torch
from torch import nn

from engine_checks import Site, assert_same, settings_for
from engine_model import plain_loop
from engine_oddities import seeded
from sitefold.engines import create_engine


def measures_rounding(ranks, engine, precision):
    """Relative errors against fp64, in layers large enough for tensor cores. TF32's are near 3e-4."""
    layers = {"product": (nn.Linear, (256, 256), (256, 256)), "convolution": (nn.Conv2d, (64, 64, 3), (32, 64, 16, 16))}
    errors = {}
    for name, (kind, arguments, shape) in layers.items():
        model, plain, inputs = seeded(kind, *arguments), seeded(kind, *arguments), torch.randn(shape)
        trainer = create_engine(lambda model=model: model, settings_for(engine, {"precision": precision}), ranks)
        trainer.load(plain.state_dict())
        with torch.no_grad(), trainer.evaluating() as forward:
            found, exact = forward(inputs.to(ranks.device)).cpu(), plain.double()(inputs.double())
        errors[name] = float((found - exact).norm() / exact.norm())
    return errors


def keeps_adams_state(ranks, engine, train):
    """A new engine takes over halfway. With a wrong step count, its bias correction would leave the plain loop."""
    old, new = Site(ranks, engine, train), Site(ranks, engine, train)
    old.steps(range(10))
    state = safetensors.torch.load(safetensors.torch.save(old.engine.state()))
    new.engine.load(old.engine.read(old.layout.parameters))
    new.engine.load_state(state, buffers=True)
    assert_same(new.steps(range(10, 20)), plain_loop(train, 20), 1e-5)
    return type(new.engine._optimizer).__name__


def places_tensors(ranks, engine):
    site = Site(ranks, engine, {"optimizer": "adam"})
    site.steps([0])
    groups = {"model": site.model.parameters(), "optimizer": site.engine._moments().values()}
    return {name: sorted({tensor.device.type for tensor in tensors}) for name, tensors in groups.items()}
