"""Finding the image that a table's cell means, whatever its slashes, case, Unicode form or leading folders."""

from bisect import bisect_left, bisect_right

from sitefold.data.images.walking import IMAGE_ENDINGS, Tree
from sitefold.data.names import folded, name_key

_LAST_CHARACTER = "\U0010ffff"


class FileIndex:
    def __init__(self, tree: Tree) -> None:
        # Sorted by the path read backwards, so a search stays quick where every folder has its own image.png.
        entries = sorted((_backwards(_path_parts(file)), file) for images in tree.images.values() for file in images)
        self._keys, self._files = [key for key, _ in entries], [file for _, file in entries]
        self._paths = set(self._files)
        self._deepest = max((key.count("/") for key in self._keys), default=0)
        self._crowded: dict[tuple[str, str, bool], list[str]] = {}  # or each row would go through all their files

    def matches(self, cell: str) -> list[str]:
        """The files whose path ends as the cell does, or the other way round. The extension may be left out."""
        path = cell.replace("\\", "/")
        if path in self._paths:
            return [path]
        wanted = _path_parts(path)
        ending = wanted[-1][wanted[-1].rfind(".") :] if wanted and wanted[-1].endswith(IMAGE_ENDINGS) else ""
        for start in range(max(0, len(wanted) - self._deepest), len(wanted)):
            if files := self._find(_backwards(wanted[start:]), ending, whole=start > 0):
                return files
        number = name_key(cell)  # an export may write the id 3 as 3.0
        return self._find(f"{number}/", "", whole=False) if number.isdigit() and not cell.isdigit() else []

    def _find(self, key: str, ending: str, whole: bool) -> list[str]:
        """The files whose whole path is `key` or, failing those and `whole`, whose path ends in it."""
        if (key, ending, whole) in self._crowded:
            return self._crowded[key, ending, whole]
        first = bisect_left(self._keys, key)
        end = bisect_right(self._keys, key if whole else key + _LAST_CHARACTER, first)
        found = [place for place in range(first, end) if self._files[place].lower().endswith(ending)]
        files = [self._files[place] for place in [place for place in found if self._keys[place] == key] or found]
        if end - first > 2:
            self._crowded[key, ending, whole] = files
        return files


def _path_parts(path: str) -> list[str]:
    return [part for part in folded(path).split("/") if part not in ("", ".", "..")]


def _backwards(parts: list[str]) -> str:
    """`scans/a.png` as `a/scans/`."""
    *folders, name = parts
    return "/".join([name.rpartition(".")[0] if name.endswith(IMAGE_ENDINGS) else name, *reversed(folders), ""])
