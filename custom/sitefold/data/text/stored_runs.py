"""Tokenising as in runs that began before format 3: a pair's halves apart, and long texts cut."""

from collections.abc import Iterator
from os.path import commonprefix

from sitefold.data.preprocessing import preprocessing_of
from sitefold.data.text.chats import Spans, Template
from sitefold.data.text.documents import Chat, Document
from sitefold.data.text.tokens import USUAL_WINDOW, Tokenizer, Tokens
from sitefold.settings.schema import Data


def tokenizer_of_run(folder: str, data: Data) -> Tokenizer:
    if preprocessing_of(data).version >= 3:
        return Tokenizer(folder, data.max_length)
    tokenizer = _CuttingTokenizer(folder, data.max_length)
    tokenizer.max_length = data.max_length or min(tokenizer.limit, USUAL_WINDOW)
    return tokenizer


class _CuttingTokenizer(Tokenizer):
    def opening(self, document: Document, where: str) -> list[int]:
        if document.chat:
            return self._ids(Template(self.inner, {}, where).rendered(document.chat, to_answer=True))
        ids = self._ids(document.prompt or document.text, special=True)
        return ids[:-1] if len(ids) > 1 and ids[-1] == self.inner.eos_token_id else ids

    def _to_learn(self, document: Document, ids: list[int], where: str) -> Iterator[Tokens]:
        if document.chat:
            ids, learned, _ = self._of_spans(*_answers(Template(self.inner, {}, where), document.chat))
        else:
            opening = self.opening(document, where) if document.prompt else []
            ids = self._ended(opening + self._ids(document.text, special=not document.prompt))
            learned = [place >= len(opening) for place in range(len(ids))]
        yield Tokens(ids[: self.max_length], learned[: self.max_length], bool(ids[self.max_length :]))


def _answers(template: Template, chat: Chat) -> tuple[str, Spans]:
    whole, spans = template.rendered(chat), Spans()
    for number in (number for number, turn in enumerate(chat) if turn["role"] == "assistant"):
        prompt = template.rendered(chat[:number], to_answer=True)
        start, is_moved = len(commonprefix([whole, prompt])), not whole.startswith(prompt)  # noqa: RUF071 (text)
        if not is_moved and whole.startswith(through := template.rendered(chat[: number + 1])):
            spans.append((start, len(through)))
            continue
        content, asked = chat[number]["content"].strip(), chat[number - 1]["content"].strip() * bool(number)
        after = spans[-1][1] if spans else 0
        found = whole.find(content, max(whole.find(asked, after), after) + len(asked) if is_moved else start)
        end = found + len(content)
        closing = (len(token) for token in template.tokenizer.get_added_vocab() if whole.startswith(token, end))
        spans.append((found if is_moved else start, end + max(closing, default=0)))
    return whole, spans
