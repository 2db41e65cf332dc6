"""Finding `my_file:name` in a job's `app/custom/` folder."""

import importlib
import sys
from pathlib import Path
from typing import Any

from sitefold.errors import InputError


def add_code_folder(folder: Path) -> None:
    """First, though NVFlare has put it last: a file of the same name in the working folder is not the job's."""
    sys.path[:] = dict.fromkeys([str(folder), *sys.path])


def load_object(reference: str, key: str) -> Any:
    """The object that the setting `key` names. An error inside the user's file keeps its own traceback."""
    module_name, _, name = reference.partition(":")
    module_name = module_name.removesuffix(".py")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise InputError(f'{key} = "{reference}": there is no {module_name}.py in the job\'s app/custom/.') from None
    if not hasattr(module, name):
        raise InputError(f'{key} = "{reference}": {module.__file__} defines no `{name}`.')
    return getattr(module, name)
