"""Untimed preparation: the peers get Sitefold's own shares of the data, decoded, and its first weights."""

from pathlib import Path

import numpy as np
import torch

from sitefold.config.schema import Settings
from sitefold.data.base import ResidentSamples
from sitefold.data.source import open_source
from sitefold.models.building import build_model


def prepare(settings: Settings, folder: Path) -> int:
    """Returns the number of training samples. This warms Sitefold's cache too."""
    folder.mkdir()
    source, sites = open_source(settings.data, settings.seed), settings.federation.sites
    for site in range(sites):
        share = source.site_data(source.summary(), site, sites)
        for part, samples in (("train", share.train), ("test", share.test)):
            assert isinstance(samples, ResidentSamples)
            np.save(folder / f"{part}-{site}-pixels.npy", samples.inputs[0][samples.rows].numpy())
            np.save(folder / f"{part}-{site}-labels.npy", samples.class_labels().numpy())
    model = build_model(settings.model, source.summary().outputs, settings.seed, initial=True)
    torch.save(model.state_dict(), folder / "start.pt")
    return len(source.site_data(source.summary(), 0, 1).train)
