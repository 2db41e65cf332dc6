"""Tokenised texts. A batch is padded on the right, to its own longest."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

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
    ids: Tensor  # all texts', one after another
    learned: Tensor | None  # for each of those; None where a text has labels of its own
    starts: Tensor  # and the end of the last
    is_cut: Tensor
    padding: int

    @classmethod
    def of(cls, texts: Iterable["Tokens"], labels: Tensor, generates: bool, padding: int) -> "TextSamples":
        ids, learned, starts, is_cut = array("i"), array("b"), [0], []
        for text in texts:
            ids.extend(text.ids)
            learned.extend(text.learned)
            starts.append(len(ids))
            is_cut.append(text.cut)
        return cls(
            labels,
            torch.arange(len(labels)),
            torch.frombuffer(ids, dtype=torch.int32),
            torch.frombuffer(learned, dtype=torch.bool) if generates else None,
            torch.tensor(starts),
            torch.tensor(is_cut),
            padding,
        )

    def lengths(self, indices: Tensor) -> Tensor:
        rows = self.rows[indices]
        return self.starts[rows + 1] - self.starts[rows]

    def count_cut(self) -> int:
        return int(self.is_cut[self.rows].sum())

    def with_nothing_to_learn(self) -> list[int]:
        """Rows of the whole. A text's first token follows nothing, and is never predicted."""
        if self.learned is None:
            return []
        so_far = self.learned.cumsum(0)
        return (so_far[self.starts[1:] - 1] == so_far[self.starts[:-1]]).nonzero().flatten().tolist()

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
