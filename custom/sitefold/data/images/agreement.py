"""Checks that a mask's values and colours mean the same at every site. The server uses this, so no NumPy here."""

from collections.abc import Mapping
from itertools import combinations
from typing import Literal

from sitefold.errors import InputError
from sitefold.protocol.summaries import DataForm


def agree_on_white(summaries: Mapping[str, DataForm]) -> Literal["foreground", "void"] | None:
    """What 255 means in all sites' masks. Those of 0 and 255 go with 0 and 1, but not with void or more classes."""
    plain = [site for site, summary in summaries.items() if summary.white == "foreground"]
    numbered = [site for site, summary in summaries.items() if summary.white == "void" or summary.outputs > 2]
    if plain and numbered:
        raise InputError(
            f"The masks are black and white at {', '.join(plain)}, with 255 as the foreground. At "
            f"{', '.join(numbered)} they hold class numbers, and 255 would be void. Save them as class numbers at "
            "every site: 0 for the background, the classes from 1, and 255 for void."
        )
    return next((summary.white for summary in summaries.values() if summary.white), None)


def agree_on_palette(summaries: Mapping[str, DataForm]) -> dict[str, int]:
    """Each colour's class number. Palettes may differ, as long as no colour stands for two classes."""
    outputs, first = max(summary.outputs for summary in summaries.values()), dict[str, tuple[int, str]]()
    for owner, summary in summaries.items():
        for colour, number in summary.palette.items():
            other, at = first.setdefault(colour, (number, owner))
            if other != number and min(other, number) < outputs:
                raise InputError(
                    f"The colour {colour} is class {other} in the palette of {at}, and class {number} in that of "
                    f"{owner}. Save all masks with one palette; or, if the numbers are right, in greys with none."
                )
    painted = {owner: one.palette for owner, one in summaries.items() if one.white == "foreground" and one.palette}
    for (owner, paint), (at, others) in combinations(painted.items(), 2):
        if paint.keys().isdisjoint(others):
            raise InputError(
                f"The masks of {owner} are painted {min(paint)}, and those of {at} {min(others)}. If that is one "
                'class, set data.classes = ["background", "NAME"]. If not, save them as class numbers.'
            )
    return {colour: number for colour, (number, _) in first.items()}
