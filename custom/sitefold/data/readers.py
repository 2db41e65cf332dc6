"""The older kinds of data, with the arguments that `catalog.KINDS` gives every reader."""

from pathlib import Path

from sitefold.data.base import LoadedData
from sitefold.data.built_in import read_built_in
from sitefold.data.holdout import HoldOutRule
from sitefold.data.images.folder import read_folder
from sitefold.data.masks.pairs import asks_for_masks, means_masks
from sitefold.data.user_loader import read_user_data
from sitefold.settings.schema import Data, Model


def built_in(data: Data, seed: int, hold_out: HoldOutRule, model: Model) -> LoadedData:
    return read_built_in(data, seed, hold_out)


def folder(data: Data, seed: int, hold_out: HoldOutRule, model: Model) -> LoadedData:
    if means_masks(data, model):
        from sitefold.data.masks.folder import read_masked_folder

        return read_masked_folder(Path(data.path or ""), data, seed, model)
    return read_folder(Path(data.path or ""), data, seed, hold_out, model)


def users_own(data: Data, seed: int, hold_out: HoldOutRule, model: Model) -> LoadedData:
    return read_user_data(data, seed, hold_out, "segment" if asks_for_masks(model) else model.task)
