"""When the server last heard from each site. These come too often to be events, so one small file is replaced."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress

from sitefold.errors import InputError
from sitefold.files import read_json
from sitefold.runs.folder import RunFolder

FORMAT = 1
_NAME = "presence.json"


def write_presence(folder: RunFolder, silent_seconds: Mapping[str, float]) -> None:
    heard = {site: round(time.time() - seconds, 1) for site, seconds in silent_seconds.items()}
    scratch = folder.logs / f".{_NAME}.partial"
    with suppress(OSError):  # not worth a run, nor a wait for the disk
        scratch.write_text(json.dumps({"format": FORMAT, "heard": heard}), "utf-8")
        scratch.replace(folder.logs / _NAME)


def read_presence(folder: RunFolder) -> dict[str, float]:
    """In seconds since 1970. Nothing for a run with no server, or after a power cut."""
    try:
        return dict(read_json(folder.logs / _NAME, FORMAT)["heard"])
    except InputError:
        return {}
