"""`model.local`: which of a model's tensors stay at each site."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import accumulate

from torch import nn

from sitefold.data.names import some_of
from sitefold.errors import InputError
from sitefold.models.zoos import nearest
from sitefold.tensors import Layout


def layout_of(model: nn.Module, patterns: Sequence[str]) -> Layout:
    """A tied tensor stays at its site if any of its names does."""
    layout = Layout.of(model)
    fixed = {*layout.local, *layout.pinned}
    keys = [key for key in model.state_dict(keep_vars=True) if layout.aliases.get(key, key) not in fixed]
    own = {layout.aliases.get(key, key) for pattern in patterns for key in matching(pattern, keys, "model.local")}
    if own and own.issuperset(layout.parameters):
        raise InputError(
            "model.local leaves no trainable parameter to share, so the sites would learn nothing from each other. "
            f"Name fewer, or use `sitefold train` to train alone. The model has {some_of(list(_named(keys)), 24)}."
        )
    return layout.keeping(own)


def matching(pattern: str, keys: Iterable[str], setting: str) -> list[str]:
    """The keys that a pattern names: a tensor's, or all those of a module."""
    named = _named(keys)
    if matched := [key for name in named if fnmatchcase(name, pattern) for key in named[name]]:
        return matched
    existing = f"The model has {some_of(list(named), 24)}."
    raise InputError(f"{setting}: {pattern!r} matches no tensor.{nearest(pattern, named)} {existing}")


def _named(keys: Iterable[str]) -> dict[str, list[str]]:
    named: dict[str, list[str]] = {}
    for key in keys:
        for name in accumulate(key.split("."), "{}.{}".format):
            named.setdefault(name, []).append(key)
    return named
