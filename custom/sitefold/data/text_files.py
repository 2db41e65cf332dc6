"""A user's text file, from its bytes to UTF-8."""

import codecs
import io
from itertools import islice
from pathlib import Path

import chardet

from sitefold.data.preprocessing import preprocessing_of
from sitefold.data.tables.sheets import NotATable
from sitefold.errors import InputError
from sitefold.settings.schema import Data

_OF_STORED_RUNS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]  # they knew no others, and their classes are named so
_LEAST_CONFIDENCE = 0.0035  # tables are far from prose: right answers seldom get 0.1, and most below this are wrong


def read_utf8(path: Path, data: Data) -> tuple[bytes, list[str]]:
    """The file's content, and a note that names its encoding if that was detected and is not Unicode."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    encoding = data.encoding or _detected(path, content, preprocessing_of(data).version < 3)
    try:
        codec = codecs.lookup(encoding).name
        content = content if codec == "utf-8" else content.decode(codec).encode()
    except UnicodeError:
        raise not_text(path, encoding) from None
    except (LookupError, ValueError):
        raise InputError(f'data.encoding: {encoding!r} is no encoding. Name one such as "cp1252" or "utf-8".') from None
    notes = [] if data.encoding or codec.startswith("utf") else [f"{path} is read as {codec} (data.encoding)."]
    return content.removeprefix(codecs.BOM_UTF8), notes


def _detected(path: Path, content: bytes, is_stored_run: bool) -> str:
    found = chardet.detect(
        b"".join(islice((line for line in io.BytesIO(content) if not line.isascii()), 1000)),  # the rest tell nothing
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        prefer_superset=True,
        include_encodings=_OF_STORED_RUNS if is_stored_run else None,
    )
    if not found["encoding"] or (found["confidence"] < _LEAST_CONFIDENCE and not is_stored_run):
        raise not_text(path)
    return found["encoding"]


def not_text(path: Path, encoding: str = "an encoding that is plain to see") -> InputError:
    return NotATable(f'{path} is not text in {encoding}. Save it as UTF-8, or name its own: data.encoding = "cp1252".')
