"""Keeping a patient's samples together: `data.group`. To `holdout.choose`, a sample's identity is its group's."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from sitefold.data.identities import Identities, of_names
from sitefold.data.names import counted, name_key, some_of
from sitefold.data.splits import Indices
from sitefold.errors import InputError

Shares = tuple[list[Indices], list[Indices]]


def identify_groups(names: Sequence[str], is_test: NDArray[np.bool_], where: str) -> Identities:
    """From each sample's cell in the group's column. `is_test` is the split that the user gave."""
    places: dict[str, int] = {}
    rows = [places.setdefault(name, len(places)) for name in names]
    groups = of_names(map(name_key, places))[rows]  # a name is hashed once, however many rows have it
    if torn := np.flatnonzero(is_test & np.isin(groups, groups[~is_test])).tolist():
        both = list({name_key(names[row]): repr(names[row]) for row in torn}.values())
        raise InputError(
            f"{where}: both the training and the test data have {counted(len(both), 'group')} of data.group "
            f"({some_of(both)}). Put each on one side, or remove the split so that whole groups are held out."
        )
    return groups


def shares_of_groups(deal: Callable[[Indices, Indices], Shares], sides: list[tuple[Indices, Identities]]) -> Shares:
    """Deal out whole groups, each with the label of its first sample. `sides` has each side's labels and groups."""
    found = [np.unique(groups, return_index=True, return_inverse=True)[1:] for _, groups in sides]
    dealt = deal(*(labels[first] for (labels, _), (first, _) in zip(sides, found, strict=True)))
    train, test = (
        [np.flatnonzero(np.isin(group_of_row, share)) for share in shares]
        for (_, group_of_row), shares in zip(found, dealt, strict=True)
    )
    return train, test
