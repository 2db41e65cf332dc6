"""Keeps text from data, files and sites from steering the terminal."""

import re
import sys
from pathlib import Path
from typing import Any, TextIO

# Controls but for tabs and line ends; bidirectional overrides; and the raw bytes in a file's name.
_UNSAFE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]|\r(?!\n)")


def printable(text: str) -> str:
    """With each unsafe character spelled out as JSON does, so that JSON keeps its meaning."""
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def short_path(path: Path) -> Path:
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
    """From now on, all that this process prints or logs is `printable`."""
    sys.stdout, sys.stderr = _Guarded(sys.stdout), _Guarded(sys.stderr)


def unguarded(stream: TextIO) -> TextIO:
    return getattr(stream, "unguarded", stream)
