"""The libraries that only some jobs need."""

from importlib.util import find_spec

from sitefold.config.schema import Settings
from sitefold.errors import InputError


def require_extras(settings: Settings) -> None:
    for what, wanted, extra, libraries in (
        (settings.model.name, settings.model.hf, "hf", ("transformers", "peft")),
        ("[privacy]", settings.privacy, "privacy", ("opacus",)),
    ):
        if wanted and not all(map(find_spec, libraries)):
            raise InputError(
                f'{what} needs {" and ".join(libraries)}: pip install ".[{extra}]" in a clone of Sitefold.'
            )
