"""The server's half: from each site's account of its columns to the one that all use. No torch or polars here."""

import math
from collections.abc import Mapping
from dataclasses import replace

from sitefold.data.names import FEW_CATEGORIES, column_key, some_of
from sitefold.data.tables.differences import check_alike
from sitefold.errors import InputError
from sitefold.messages import Feature, Features
from sitefold.settings.schema import Data


def agree_on_features(offers: Mapping[str, Features], data: Data, are_apart: bool = True) -> Features:
    """`offers` are by site. The columns come in the order of their names, so that no file's own order matters."""
    by_name: dict[str, dict[str, Feature]] = {}
    for site, offer in offers.items():
        for feature in offer.columns:
            by_name.setdefault(column_key(feature.name), {})[site] = feature
    lacking = [
        f"The column {next(iter(told.values())).name!r} is missing at {some_of([s for s in offers if s not in told])}, "
        f"though {next(iter(told))} has it."
        for told in by_name.values()
        if len(told) < len(offers)
    ]
    if lacking:
        raise InputError(
            f"{some_of(lacking, 8, ' ')} Give a column one name at every site, or leave it out with data.ignore."
        )
    listed, differing = listed_features(data), set(map(column_key, data.differs))
    agreed = Features([_merged(told, key in listed) for key, told in sorted(by_name.items())])
    for feature in agreed.columns if are_apart else ():  # shares of one file cannot differ in how they are written
        if feature.width and column_key(feature.name) not in differing:
            check_alike(by_name[column_key(feature.name)])
    if not agreed.width:
        reasons = some_of(remarks(agreed), 8, " ")
        raise InputError(f"No column is left for the model to learn from. {reasons}".rstrip())
    return agreed


def listed_features(data: Data) -> set[str]:
    """The keys of the columns that the job itself calls features."""
    return set(map(column_key, [*(data.features or ()), *data.categorical, *data.categories]))


def _merged(told: dict[str, Feature], is_listed: bool) -> Feature:
    name, kinds = next(iter(told.values())).name, {feature.kind for feature in told.values()} - {"empty"}
    if "identifier" in kinds:
        return Feature(name, "identifier")
    holders = {one.holds.removeprefix("free "): site for site, one in reversed(told.items()) if one.kind != "empty"}
    if len(holders) > 1:
        raise InputError(
            f"The column {name!r} holds {' and '.join(f'{what} at {site}' for what, site in sorted(holders.items()))}. "
            "Write it in one way at every site, or list it in data.categorical or data.ignore."
        )
    categories = sorted({category for feature in told.values() for category in feature.categories})
    are_many_together = len(categories) > FEW_CATEGORIES >= max(len(feature.categories) for feature in told.values())
    if "free text" in kinds or (are_many_together and not is_listed):
        return Feature(name, "free text")
    gaps = any(feature.gaps for feature in told.values())
    merged = Feature(name, min(kinds) if kinds else "empty", gaps, categories=categories)  # flags before numbers
    if not (parts := [feature for feature in told.values() if feature.rows]):
        return replace(merged, code=0.0 if any(feature.code == 0 for feature in told.values()) else None)
    # Around one site's mean, so that large means cost no digits and equal ones leave no deviation.
    rows, origin = sum(part.rows for part in parts), parts[0].mean
    shift = sum(part.rows * (part.mean - origin) for part in parts) / rows
    squares = sum(part.rows * (part.deviation**2 + (part.mean - origin - shift) ** 2) for part in parts)
    return replace(merged, kind="numbers", rows=rows, mean=origin + shift, deviation=math.sqrt(squares / rows))


def remarks(agreed: Features) -> list[str]:
    """What the user should know of the columns that are not used in the plain way."""
    found: dict[str, list[str]] = {}
    for feature in agreed.columns:
        if remark := _remark(feature):
            found.setdefault(remark, []).append(repr(feature.name))
    return [remark.format(some_of(names, 12)) for remark, names in found.items()]


def remarks_of_site(offer: Features, agreed: Features) -> list[str]:
    """What the user should know of the columns in use, as one site has them."""
    used = {column_key(feature.name) for feature in agreed.columns if feature.width}
    return [
        f"The feature {one.name!r} is missing in every training row."
        if one.kind == "empty"
        else f"The feature {one.name!r} alone all but gives the target away. If it is not known at the time of a "
        "prediction, list it in data.ignore."
        for one in offer.columns
        if column_key(one.name) in used and (one.kind == "empty" or one.foretells)
    ]


def _remark(feature: Feature) -> str | None:
    if feature.kind == "empty":
        return "Left out, since no site has a value in its training rows: {}."
    if feature.kind == "dates":
        return "Left out as dates: {}. To use one, turn it into a number, such as an age or the days since admission."
    if feature.kind == "identifier":
        return "Left out as identifiers: {}. To use one, list all the features in data.features."
    if feature.kind == "free text":
        return "Left out as text with more than ten values: {}. To use one, list it in data.categorical."
    if feature.kind == "text" and not feature.categories:
        return (
            "Left out, since no site names a category: {}. That is so for names and identifiers, for categories "
            "of under share.fewest_patients patients at each site, and with share.statistics = false."
        )
    if feature.kind == "numbers" and not feature.rows:
        return (
            "Not standardised, since no site may tell a mean (see share.fewest_patients and share.statistics): {}. "
            "They are put on a log scale, on which a missing value is 0."
        )
    if feature.kind == "numbers" and not feature.deviation:
        return "The same for all patients, or for all but a few at each site: {}. Little can be learned from that."
    return None
