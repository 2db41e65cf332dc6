"""From documents to windows of tokens, with the places whose token is to be predicted."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from sitefold.data.text.chats import Spans, Template
from sitefold.data.text.documents import Document
from sitefold.data.text.pretrained import load_config, load_tokenizer
from sitefold.errors import InputError

USUAL_WINDOW = 1024  # of a plain text
_AT_ONCE = 1000
_COUNT_PLACES_FROM_TWO = ("roberta", "camembert", "mpnet", "longformer", "data2vec-text", "xmod", "esm", "luke")


class Tokens(NamedTuple):
    ids: list[int]
    learned: list[bool]
    cut: bool = False


Windows = list[Tokens]


class Tokenizer:
    def __init__(self, folder: str, max_length: int | None) -> None:
        self.inner, config = load_tokenizer(folder), load_config(folder).get_text_config()
        positions = max(getattr(config, "max_position_embeddings", None) or 0, 0) or self.inner.model_max_length
        self.limit: int = positions - 2 * any(kind in config.model_type for kind in _COUNT_PLACES_FROM_TWO)
        if max_length and max_length > self.limit:
            raise InputError(f"data.max_length is {max_length:,}, and the model takes {self.limit:,} tokens. Lower it.")
        self.max_length, self.padding = max_length, self.inner.pad_token_id
        self._known = getattr(config, "vocab_size", len(self.inner))
        self.inner.truncation_side = "right"
        added = self.inner("a", return_special_tokens_mask=True)
        self._begin = added["input_ids"][: [*added["special_tokens_mask"], 0].index(0)]

    def encode(self, documents: Sequence[Document], generates: bool, where: Callable[[int], str]) -> Iterator[Windows]:
        """For each document, its windows. One that is to be classified has one."""
        for start in range(0, len(documents), _AT_ONCE):
            some = documents[start : start + _AT_ONCE]
            texts = self._ids([(one.prompt or "") + one.text * (not one.chat) for one in some], not generates)
            for row, (document, ids) in enumerate(zip(some, texts, strict=True), start):
                windows = list((self._to_learn if generates else self._to_classify)(document, ids, where(row)))
                if not windows or any(not one.ids or max(one.ids) >= self._known for one in windows):
                    raise InputError(f"{where(row)} gives no token, or one that the model does not have. Correct it.")
                yield windows

    def opening(self, document: Document, where: str) -> list[int]:
        """The tokens that an answer follows, in training and after it. A last space may join the answer."""
        prompt, answered = document.prompt or document.text, []
        if document.chat:
            template = Template(self.inner, document.arguments or {}, where)
            prompt, before, _ = template.asking(document.chat)
            template.check_input([*document.chat, {"role": "assistant", "content": "0"}])
            answered = [f"{before}0"]
        ways = [prompt + (self._word or "a"), f"{prompt}0"] if prompt[-1:].isspace() else [prompt]
        ids: Any = commonprefix(self._ids(ways + answered))  # noqa: RUF071 (tokens)
        return ids if document.chat else self._begun(ids)

    def end_tokens(self, configured: int | list[int] | None) -> list[int]:
        """Those that stop generation: the model's own, the tokenizer's, and the one that closes a chat's turn."""
        ends = [*(configured if isinstance(configured, list) else [configured]), self.inner.eos_token_id]
        with suppress(InputError):  # a model with no template
            template = Template(self.inner, {}, "")
            closing = template.closing_token(template.asking([{"role": "user", "content": "?"}])[2])
            ends.append(self.inner.added_tokens_encoder.get(closing))
        return [end for end in dict.fromkeys(ends) if end is not None]

    def window(self, ids: list[int], end: int, size: int) -> list[int]:
        """The last tokens before `end`. Models lean on the token that begins a text, so it stays."""
        kept = int(end > size > 4 and ids[0] == self.inner.bos_token_id)
        return ids[:kept] + ids[max(end - size, 0) + kept : end]

    def _to_classify(self, document: Document, ids: list[int], where: str) -> Iterator[Tokens]:
        if not self.max_length and len(ids) > self.limit:
            raise InputError(
                f"{where} has {len(ids):,} tokens, and the model takes {self.limit:,}. Take a model for longer texts, "
                f"or set data.max_length = {self.limit} to classify each text by its beginning alone."
            )
        if cut := len(ids) > (self.max_length or self.limit):  # by the tokenizer, which keeps its closing token
            ids = self._ids(document.text, True, truncation=True, max_length=self.max_length)
        yield Tokens(ids, [False] * len(ids), cut)

    def _to_learn(self, document: Document, ids: list[int], where: str) -> Iterator[Tokens]:
        if document.chat:
            for text, spans in Template(self.inner, document.arguments or {}, where).texts_to_learn(document.chat):
                spans = [(start - (text[start - 1] == " " and bool(self._word)), end) for start, end in spans]
                yield from self._windows(self._of_spans(text, spans), self.limit)
            return
        ids, opening = self._begun(ids), self.opening(document, where) if document.prompt else []
        if ids[: len(opening)] != opening:  # one token joins the two, and no prompt ends in half a token
            end = self.inner.eos_token or ""  # after it, SentencePiece adds no space
            ids = opening + self._ids(end + document.text)[len(self._ids(end)) :]
        tokens = Tokens(ids := self._ended(ids), [place >= len(opening) for place in range(len(ids))])
        yield from self._windows(tokens, self.limit if document.prompt else min(self.limit, USUAL_WINDOW))

    def _windows(self, tokens: Tokens, usual: int) -> Iterator[Tokens]:
        """Each token is learned in one. At least a quarter of a later window is what came before, as context."""
        size = min(self.max_length or usual, len(tokens.ids))
        left = np.flatnonzero(tokens.learned[1:]) + 1
        while len(left):
            now, left = np.split(left, [left.searchsorted(max(size, left[0] + size * 3 // 4))])
            ids, learned = self.window(tokens.ids, end := int(now[-1]) + 1, size), tokens.learned[now[0] : end]
            yield Tokens(ids, [False] * (len(ids) - len(learned)) + learned)

    def _of_spans(self, text: str, spans: Spans) -> Tokens:
        found = self.inner(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if "offset_mapping" not in found:
            raise InputError("Chats need a tokenizer with a tokenizer.json. Save it again with save_pretrained.")
        places = found["offset_mapping"]
        learned = [any(first < end and max(last, first + 1) > start for start, end in spans) for first, last in places]
        return Tokens(found["input_ids"], learned)

    @cached_property
    def _word(self) -> str:
        """A word that is one token with the space before it, if the vocabulary has any."""
        words = (token[1:] for token in self.inner.get_vocab() if re.fullmatch("[ Ġ▁][A-Za-z]+", token))
        return min(words, key=lambda word: (len(word), word), default="")

    def _begun(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._begin)] == self._begin else self._begin + ids

    def _ended(self, ids: list[int]) -> list[int]:
        return ids if self.inner.eos_token_id in (None, *ids[-1:]) else [*ids, self.inner.eos_token_id]

    def _ids(self, text: str | list[str], special: bool = False, **options: Any) -> Any:
        return self.inner(text, add_special_tokens=special, verbose=False, **options)["input_ids"]
