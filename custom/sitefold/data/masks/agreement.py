"""That a mask's value means the same at every site. The server uses this, so no NumPy here."""

from collections.abc import Mapping
from typing import Literal

from sitefold.errors import InputError
from sitefold.messages import Survey


def agree_on_white(surveys: Mapping[str, Survey]) -> Literal["foreground", "void"] | None:
    """Masks of 0 and 255 go with masks of 0 and 1. Beside void or more classes, nobody can tell what 255 is."""
    plain = [site for site, survey in surveys.items() if survey.white == "foreground"]
    numbered = [site for site, survey in surveys.items() if survey.white == "void" or survey.outputs > 2]
    if plain and numbered:
        raise InputError(
            f"The masks are black and white at {', '.join(plain)}, with 255 as the foreground. At "
            f"{', '.join(numbered)} they hold class numbers, and 255 would be void. Save them as class numbers at "
            "every site: 0 for the background, the classes from 1, and 255 for void."
        )
    return next((survey.white for survey in surveys.values() if survey.white), None)
