"""`model.local`: which of a model's tensors stay at each site."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import accumulate

from torch import nn

from sitefold.data.names import some_of
from sitefold.errors import InputError
from sitefold.models.zoos import nearest
from sitefold.tensors import Layout


def layout_of(model: nn.Module, patterns: Sequence[str]) -> Layout:
    """A pattern names a tensor, or a module with everything in it. A tied tensor stays if any of its names does."""
    layout = Layout.of(model)
    named: dict[str, set[str]] = {}
    fixed = {*layout.local, *layout.pinned}
    for key in (
        key for key in model.state_dict(keep_vars=True) if patterns and layout.aliases.get(key, key) not in fixed
    ):
        for name in accumulate(key.split("."), "{}.{}".format):
            named.setdefault(name, set()).add(layout.aliases.get(key, key))
    existing = f"The model has {some_of(list(named), 24)}."
    own: set[str] = set()
    for pattern in patterns:
        if not (matched := [keys for name, keys in named.items() if fnmatchcase(name, pattern)]):
            raise InputError(f"model.local: {pattern!r} matches no tensor.{nearest(pattern, named)} {existing}")
        own.update(*matched)
    if own and own.issuperset(layout.parameters):
        raise InputError(
            f"model.local leaves no trainable parameter to share, so the sites would learn nothing from each other. "
            f"Name fewer, or use `sitefold train` to train alone. {existing}"
        )
    return layout.keeping(own)
