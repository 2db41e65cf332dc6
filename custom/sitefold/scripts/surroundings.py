"""What a script can learn of the site that it runs at."""

from pathlib import Path
from typing import TypeVar

from torch.utils.data import Dataset, Subset

from sitefold.data.splits import dirichlet_shares, iid_shares
from sitefold.data.wrapped import wrap_dataset
from sitefold.errors import InputError
from sitefold.seeds import derive_seed
from sitefold.site.spec import SiteSpec

T = TypeVar("T")


def site_name() -> str | None:
    """None where the script runs alone."""
    spec = SiteSpec.from_environment()
    return (spec.joins or spec.site) if spec else None


def share(train: Dataset[T], test: Dataset[T]) -> tuple[Dataset[T], Dataset[T]]:
    """This site's share of two data sets, as `data.split` says. Alone, or on a site's own data, they stay whole."""
    spec = SiteSpec.from_environment()
    if spec and spec.role == "joining":
        raise InputError("sitefold.share() simulates sites on one machine; it cannot serve a site of several nodes.")
    if spec is None or spec.site_count == 1 or spec.settings.data.split == "none":
        return train, test
    data, seed = spec.settings.data, derive_seed(spec.settings.seed, "shares")
    whole = [wrap_dataset(part, collate=data.collate) for part in (train, test)]
    if data.split == "iid":
        shares = [iid_shares(len(samples), spec.site_count, seed + part) for part, samples in enumerate(whole)]
    else:
        train_labels, test_labels = (samples.class_labels() for samples in whole)
        if train_labels is None or test_labels is None:
            raise InputError('data.split = "dirichlet" skews classes, and these labels are not classes. Use "iid".')
        shares = list(dirichlet_shares(train_labels.numpy(), test_labels.numpy(), spec.site_count, data.alpha, seed))
    return Subset(train, shares[0][spec.site_index].tolist()), Subset(test, shares[1][spec.site_index].tolist())


def data_path() -> Path | None:
    """This site's `data.path`; None where it is not set, or the script runs alone."""
    spec = SiteSpec.from_environment()
    path = spec.settings.data.path if spec else None
    return Path(path) if path else None
