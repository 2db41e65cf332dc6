"""Escaping control characters in output, so that no text from data, files or sites can steer the terminal."""

import re
import sys
from pathlib import Path
from typing import Any, TextIO

# Controls but for tabs and line ends; bidirectional overrides; and the raw bytes in a file's name.
_UNSAFE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]|\r(?!\n)")


def printable(text: str) -> str:
    """The text with each unsafe character escaped as JSON does, so that JSON keeps its meaning."""
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def short_path(path: Path) -> Path:
    """A path for display: relative to the working folder, if it is inside that."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


class _Guarded:
    def __init__(self, stream: TextIO) -> None:
        self.unguarded = stream

    def write(self, text: str) -> int:
        redraws = text.startswith("\r") and self.unguarded is sys.__stderr__  # as a library's progress bar does
        self.unguarded.write(text[:redraws] + printable(text[redraws:]))
        return len(text)

    def isatty(self) -> bool:
        return False  # or libraries would send colours

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unguarded, name)


def guard_output() -> None:
    """Escape all that this process prints or logs from now on."""
    sys.stdout, sys.stderr = _Guarded(sys.stdout), _Guarded(sys.stderr)


def unguarded(stream: TextIO) -> TextIO:
    """The stream without the escaping, for Sitefold's own control codes."""
    return getattr(stream, "unguarded", stream)
