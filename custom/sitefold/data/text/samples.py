"""Tokenised texts. A batch is padded on the right, to its own longest."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from sitefold.data.base import LabelledRows, Request
from sitefold.data.loading import send
from sitefold.tensors import Batch

if TYPE_CHECKING:
    from sitefold.data.text.tokens import Tokens

_IGNORED = -100


@dataclass(frozen=True, eq=False)
class TextSamples(LabelledRows):
    """A sample is a window of a text. `subset` takes texts, so that a text's windows are never parted."""

    ids: Tensor  # all windows', one after another
    learned: Tensor | None  # for each of those; None where a text has labels of its own
    starts: Tensor  # and the end of the last
    texts: Tensor  # each window's
    is_cut: Tensor
    padding: int

    @classmethod
    def of(cls, texts: Iterable[list["Tokens"]], labels: Tensor, generates: bool, padding: int) -> "TextSamples":
        ids, learned, starts, owners, is_cut = array("i"), array("b"), [0], [], []
        for row, window in ((row, window) for row, windows in enumerate(texts) for window in windows):
            ids.extend(window.ids)
            learned.extend(window.learned)
            starts.append(len(ids))
            owners.append(row)
            is_cut.append(window.cut)
        return cls(
            labels[owners],
            torch.arange(len(owners)),
            torch.frombuffer(ids, dtype=torch.int32),
            torch.frombuffer(learned, dtype=torch.bool) if generates else None,
            torch.tensor(starts),
            torch.tensor(owners),
            torch.tensor(is_cut),
            padding,
        )

    def subset(self, indices: Tensor) -> Self:
        first, ends = (torch.searchsorted(self.texts, indices, side=side) for side in ("left", "right"))
        counts = ends - first
        return replace(self, rows=(ends - counts.cumsum(0)).repeat_interleave(counts) + torch.arange(int(counts.sum())))

    def text_rows(self) -> Tensor:
        return self.texts[self.rows]

    def lengths(self, indices: Tensor) -> Tensor:
        rows = self.rows[indices]
        return self.starts[rows + 1] - self.starts[rows]

    def count_cut(self) -> int:
        return int(self.is_cut[self.rows].sum())

    def batches(self, requests: Iterable[Request], device: torch.device) -> Iterator[Batch]:
        for request in requests:
            rows, lengths = self.rows[request.indices], self.lengths(request.indices)
            columns = torch.arange(int(lengths.max()))
            is_real = columns < lengths[:, None]
            places = (self.starts[rows, None] + columns) * is_real
            ids = self.ids[places].long().where(is_real, self.padding)
            labels = self.labels[rows] if self.learned is None else ids.where(self.learned[places] & is_real, _IGNORED)
            tensors = {"input_ids": ids, "attention_mask": is_real.long(), "labels": labels}
            yield Batch({name: send(tensor, device) for name, tensor in tensors.items()}, by_name=True)
