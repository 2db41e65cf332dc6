"""From documents to tokens, with the places whose token is to be predicted."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from sitefold.data.text.chats import assistants_spans, rendered
from sitefold.data.text.documents import Document
from sitefold.data.text.pretrained import load_config, load_tokenizer
from sitefold.errors import InputError

USUAL_MOST = 1024
_AT_ONCE = 1000
_COUNT_PLACES_FROM_TWO = ("roberta", "camembert", "mpnet", "longformer", "data2vec-text", "xmod", "esm", "luke")


class Tokens(NamedTuple):
    ids: list[int]
    learned: list[bool]
    cut: bool


class Tokenizer:
    def __init__(self, folder: str, max_length: int | None) -> None:
        self.inner, config = load_tokenizer(folder), load_config(folder).get_text_config()
        positions = max(getattr(config, "max_position_embeddings", None) or 0, 0) or self.inner.model_max_length
        self.limit: int = positions - 2 * any(kind in config.model_type for kind in _COUNT_PLACES_FROM_TWO)
        if max_length and max_length > self.limit:
            raise InputError(f"data.max_length is {max_length:,}, and the model takes {self.limit:,} tokens. Lower it.")
        self.max_length, self.padding = max_length or min(self.limit, USUAL_MOST), self.inner.pad_token_id
        self._known = getattr(config, "vocab_size", len(self.inner))
        self.inner.truncation_side = "right"

    def encode(self, documents: Sequence[Document], generates: bool, where: Callable[[int], str]) -> Iterator[Tokens]:
        for start in range(0, len(documents), _AT_ONCE):
            some = documents[start : start + _AT_ONCE]
            texts = self._ids([document.text * (not document.chat) for document in some])
            for row, (document, ids) in enumerate(zip(some, texts, strict=True), start):
                tokens = self._to_learn(document, ids, where(row)) if generates else self._to_classify(document, ids)
                if not tokens.ids or max(tokens.ids) >= self._known:
                    raise InputError(f"{where(row)} gives no token, or one that the model does not have. Correct it.")
                yield tokens

    def opening(self, document: Document, where: str) -> list[int]:
        """The tokens that a completion follows, in training and after it."""
        if document.chat is not None:
            return self._ids(rendered(self.inner, document.chat, where, to_answer=True), add_special_tokens=False)
        ids = self._ids(document.prompt or document.text)
        return ids[:-1] if len(ids) > 1 and ids[-1] == self.inner.eos_token_id else ids

    def _to_classify(self, document: Document, ids: list[int]) -> Tokens:
        if cut := len(ids) > self.max_length:  # by the tokenizer, which keeps its closing token
            ids = self._ids(document.text, truncation=True, max_length=self.max_length)
        return Tokens(ids, [False] * len(ids), cut)

    def _to_learn(self, document: Document, ids: list[int], where: str) -> Tokens:
        if document.chat:
            ids, learned = self._of_chat(document, where)
        else:
            opening = self.opening(document, where) if document.prompt else []
            ids = opening + self._ids(document.text, add_special_tokens=False) if document.prompt else ids
            if (end := self.inner.eos_token_id) is not None and ids[-1:] != [end]:
                ids = [*ids, end]
            learned = [place >= len(opening) for place in range(len(ids))]
        return Tokens(ids[: self.max_length], learned[: self.max_length], len(ids) > self.max_length)

    def _of_chat(self, document: Document, where: str) -> tuple[list[int], list[bool]]:
        text, spans = assistants_spans(self.inner, document.chat or [], where)
        found = self.inner(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if "offset_mapping" not in found:
            raise InputError("Chats need a tokenizer with a tokenizer.json. Save it again with save_pretrained.")
        return found["input_ids"], [
            any(first < end and max(last, first + 1) > start for start, end in spans)
            for first, last in found["offset_mapping"]
        ]

    def _ids(self, text: str | list[str], **options: Any) -> Any:
        return self.inner(text, verbose=False, **options)["input_ids"]
