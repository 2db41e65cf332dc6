"""A pretrained model's tokenizer and chat template, which turn documents into windows of tokens to learn."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import transformers
from jinja2 import TemplateError

from sitefold.config.schema import Data
from sitefold.data import rules_of
from sitefold.data.text.documents import Chat, Document
from sitefold.errors import InputError

os.environ.setdefault("USE_HUB_KERNELS", "0")  # else some architectures download code, and run it
transformers.logging.disable_progress_bar()

_Spans = list[tuple[int, int]]  # of characters
_ASKS_THE_DATE = re.compile(r"""strftime_now\((["'])([^"']*)\1\)""")
_TODAY = datetime(2025, 1, 1)  # for templates that write the date in, whose scores would else change by the day
_MARK = "@@mark@@"
_USUAL_WINDOW = 1024  # of a plain text
_AT_ONCE = 1000
_COUNT_PLACES_FROM_TWO = ("roberta", "camembert", "mpnet", "longformer", "data2vec-text", "xmod", "esm", "luke")


@contextmanager
def explaining(folder: str, what: str) -> Iterator[None]:
    """Turn a failure to load from a model's folder into an `InputError`, and keep transformers' reports quiet."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a damaged or unknown model raises anything
        cause = " ".join(str(error).split())[:300].rstrip(".")
        if "trust_remote_code" in str(error):
            cause = "it needs code from its own repository, which Sitefold never runs"
        cure = f"Take a model that transformers {transformers.__version__} has built in, with all its files"
        raise InputError(f"Cannot load {what} from {folder}: {cause}. {cure}.") from None
    finally:
        transformers.logging.set_verbosity(verbosity)


def load_config(folder: str) -> Any:
    """A model's configuration, without the entries that would load code, or other files than the pinned ones."""
    with explaining(folder, "the configuration"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    if getattr(config, "quantization_config", None):
        raise InputError(f"{folder} is quantised, which Sitefold cannot train. Take the model that it was made from.")
    for name in ("auto_map", "transformers_weights"):
        vars(config).pop(name, None)
    config._attn_implementation = config._experts_implementation = None  # either may name a kernel on the hub
    return config


def has_tokenizer(folder: str) -> bool:
    """Whether a model's folder has a tokenizer's files."""
    names = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json")
    return any(Path(folder, name).exists() for name in names)


def load_tokenizer(folder: str) -> Any:
    """A model's tokenizer. One with no padding token pads with its end token."""
    with explaining(folder, "the tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder without its files
        raise InputError(f"{folder} has no tokenizer. Write it there with the tokenizer's save_pretrained.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    return tokenizer


@dataclass(frozen=True)
class _Template:
    """A tokenizer's chat template, with one row's arguments, such as `tools`."""

    tokenizer: Any
    arguments: dict[str, Any]
    where: str

    def rendered(self, chat: Chat, to_answer: bool = False) -> str:
        if not self.tokenizer.chat_template:
            cure = "Take a model that was tuned to chat, or give data.prompt and data.completion"
            raise InputError(f"{self.where} is a chat, and the model's tokenizer has no chat template. {cure}.")
        source = self.tokenizer.get_chat_template(tools=self.arguments.get("tools"))
        source = _ASKS_THE_DATE.sub(lambda found: repr(_TODAY.strftime(found[2])), source)
        options = self.arguments | {"tokenize": False, "add_generation_prompt": to_answer, "chat_template": source}
        try:
            return self.tokenizer.apply_chat_template(chat, **options) if chat else ""
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"{self.where}: the model's chat template refuses it: {error}. Correct it.") from None

    def asking(self, chat: Chat) -> tuple[str, str, str]:
        """The prompt for the next answer, and all that is written before and after a plain answer's content."""
        before, _, after = self.rendered([*chat, {"role": "assistant", "content": _MARK}]).partition(_MARK)
        prompt = self.rendered(chat, to_answer=True)
        is_rewritten = not before.startswith(prompt) and not before.startswith(self.rendered(chat))
        return before if is_rewritten or not chat else prompt, before, after

    def closing_token(self, after: str) -> str | None:
        """The token that ends a turn, in what follows its content."""
        tokens = (token for token in self.tokenizer.added_tokens_encoder if token in after and token.strip())
        return min(tokens, key=after.index, default=None)

    def texts_to_learn(self, chat: Chat) -> Iterator[tuple[str, _Spans]]:
        """The whole chat with its answers' spans. An answer that later turns would change gets a text of its own."""
        numbers = [number for number, turn in enumerate(chat) if turn["role"] == "assistant"]
        chat = chat[: numbers[-1] + 1]
        self.check_input(chat)
        whole, spans, end = self.rendered(chat), [], self.tokenizer.eos_token or ""
        for number in numbers:
            prompt, before, after = self.asking(chat[:number])
            text = self.rendered(chat[: number + 1])
            start = len(commonprefix([prompt, before]))  # noqa: RUF071 (text)
            if before[start : start + 1].isspace():  # white space on both sides may become one token
                start = len(prompt[:start].rstrip())
            if not text.startswith(prompt[:start]):
                raise self._dropped(f"its own prompt before turn {number + 1}", "Set the row's enable_thinking")
            self._check_answer(chat[number], number, text[start:])
            stop = "" if self.closing_token(after) else end  # or the model would never learn to stop
            if number == numbers[-1]:
                whole += stop
            # A last turn alone may get empty thoughts before its content, or the end token after it.
            bare = text[:start] + text[len(before) :] if text.startswith(before) else text
            if found := next(filter(whole.startswith, (text + stop, text, bare, text.removesuffix(end))), None):
                spans.append((start, len(found)))
            else:
                yield text + stop, [(start, len(text + stop))]
        yield whole, spans

    def check_input(self, chat: Chat) -> None:
        """Refuse a turn, a list of tools or a document that the model would never be shown."""
        marks = {number: f"@@{number}@@" for number, turn in enumerate(chat) if turn["role"] != "assistant"}
        marked = [turn | {"content": marks.get(number, turn["content"])} for number, turn in enumerate(chat)]
        text = self.rendered(marked)
        for number, mark in marks.items():
            if mark not in text:
                raise self._dropped(f"turn {number + 1}, of the role {chat[number]['role'][:40]!r}", "Change the role")
        for name in filter(self.arguments.get, ("tools", "documents")):
            if replace(self, arguments=self.arguments | {name: None}).rendered(marked) == text:
                raise self._dropped(f"its {name!r}", "Write them into a turn")

    def _check_answer(self, turn: dict[str, Any], number: int, written: str) -> None:
        parts = [(key, turn.get(key)) for key in ("content", "reasoning_content", "reasoning", "thinking")]
        try:
            calls = [call.get("function", call) for call in turn.get("tool_calls") or ()]
            parts += [(f"tool call's {key}", call.get(key)) for call in calls for key in ("name", "arguments")]
        except (AttributeError, TypeError):
            raise InputError(f"{self.where}: write the tool_calls of turn {number + 1} as a list of objects.") from None
        if not any(part for _, part in parts):
            raise InputError(f"{self.where}: turn {number + 1} has no content and no tool_calls. Fill it in.")
        for name, part in parts:
            if isinstance(part, str) and "".join(part.split()) not in "".join(written.split()):
                cure = "Write them as an object" if name.endswith("arguments") else "Remove it"
                raise self._dropped(f"or rewrites the {name} in turn {number + 1}", cure)

    def _dropped(self, what: str, cure: str) -> InputError:
        return InputError(f"{self.where}: the model's chat template drops {what}. {cure}, or take another model.")


class Tokens(NamedTuple):
    """One window of a document's tokens, and which of them the model learns."""

    ids: list[int]
    learned: list[bool]
    cut: bool = False


class Tokenizer:
    """The tokenizer in a model's folder, with the most tokens that the model takes as its `limit`."""

    def __init__(self, folder: str, max_length: int | None) -> None:
        self.inner, config = load_tokenizer(folder), load_config(folder).get_text_config()
        positions = max(getattr(config, "max_position_embeddings", None) or 0, 0) or self.inner.model_max_length
        reserved = 2 if any(kind in config.model_type for kind in _COUNT_PLACES_FROM_TWO) else 0
        self.limit: int = positions - reserved
        if max_length and max_length > self.limit:
            raise InputError(f"data.max_length is {max_length:,}, and the model takes {self.limit:,} tokens. Lower it.")
        self.max_length, self.padding = max_length, self.inner.pad_token_id
        self._known = getattr(config, "vocab_size", len(self.inner))
        self.inner.truncation_side = "right"
        added = self.inner("a", return_special_tokens_mask=True)
        self._begin = added["input_ids"][: [*added["special_tokens_mask"], 0].index(0)]

    def encode(self, documents: list[Document], generates: bool, where: Callable[[int], str]) -> Iterator[list[Tokens]]:
        """For each document, its windows. One that is to be classified has one."""
        for start in range(0, len(documents), _AT_ONCE):
            some = documents[start : start + _AT_ONCE]
            texts = self._ids(["" if one.chat else (one.prompt or "") + one.text for one in some], not generates)
            for row, (document, ids) in enumerate(zip(some, texts, strict=True), start):
                windows = list((self._to_learn if generates else self._to_classify)(document, ids, where(row)))
                if not windows or any(not one.ids or max(one.ids) >= self._known for one in windows):
                    raise InputError(f"{where(row)} gives no token, or one that the model does not have. Correct it.")
                yield windows

    def opening(self, document: Document, where: str) -> list[int]:
        """A prompt's tokens, the same in training and in generation. A last space may join the answer."""
        prompt, answered = document.prompt or document.text, []
        if document.chat:
            template = _Template(self.inner, document.arguments or {}, where)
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
            template = _Template(self.inner, {}, "")
            closing = template.closing_token(template.asking([{"role": "user", "content": "?"}])[2])
            ends.append(self.inner.added_tokens_encoder.get(closing))
        return [end for end in dict.fromkeys(ends) if end is not None]

    def window(self, ids: list[int], end: int, size: int) -> list[int]:
        """The last tokens before `end`. Models lean on the token that begins a text, so it stays."""
        kept = int(end > size > 4 and ids[0] == self.inner.bos_token_id)
        return ids[:kept] + ids[max(end - size, 0) + kept : end]

    def _to_classify(self, document: Document, ids: list[int], where: str) -> Iterator[Tokens]:
        if not self.max_length and len(ids) > self.limit:
            cure = f"Take a model for longer texts, or set data.max_length = {self.limit} to read only the beginning"
            raise InputError(f"{where} has {len(ids):,} tokens, and the model takes {self.limit:,}. {cure}.")
        if cut := len(ids) > (self.max_length or self.limit):  # by the tokenizer, which keeps its closing token
            ids = self._ids(document.text, True, truncation=True, max_length=self.max_length)
        yield Tokens(ids, [False] * len(ids), cut)

    def _to_learn(self, document: Document, ids: list[int], where: str) -> Iterator[Tokens]:
        if document.chat:
            for text, spans in _Template(self.inner, document.arguments or {}, where).texts_to_learn(document.chat):
                spans = [(start - (text[start - 1] == " " and bool(self._word)), end) for start, end in spans]
                yield from self._windows(self._of_spans(text, spans), self.limit)
            return
        ids, opening = self._begun(ids), self.opening(document, where) if document.prompt else []
        if ids[: len(opening)] != opening:  # one token joins the two, and no prompt ends in half a token
            end = self.inner.eos_token or ""  # after it, SentencePiece adds no space
            ids = opening + self._ids(end + document.text)[len(self._ids(end)) :]
        ids = self._ended(ids)
        tokens = Tokens(ids, [place >= len(opening) for place in range(len(ids))])
        yield from self._windows(tokens, self.limit if document.prompt else min(self.limit, _USUAL_WINDOW))

    def _windows(self, tokens: Tokens, usual: int) -> Iterator[Tokens]:
        """Each token is learned in one. At least a quarter of a later window is what came before, as context."""
        size = min(self.max_length or usual, len(tokens.ids))
        left = np.flatnonzero(tokens.learned[1:]) + 1
        while len(left):
            now, left = np.split(left, [left.searchsorted(max(size, left[0] + size * 3 // 4))])
            end = int(now[-1]) + 1
            ids, learned = self.window(tokens.ids, end, size), tokens.learned[now[0] : end]
            yield Tokens(ids, [False] * (len(ids) - len(learned)) + learned)

    def _of_spans(self, text: str, spans: _Spans) -> Tokens:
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


def tokenizer_of_run(folder: str, data: Data) -> Tokenizer:
    """The tokenizer that follows a run's rules."""
    if rules_of(data).whole_inputs:
        return Tokenizer(folder, data.max_length)
    tokenizer = _CuttingTokenizer(folder, data.max_length)
    tokenizer.max_length = data.max_length or min(tokenizer.limit, _USUAL_WINDOW)
    return tokenizer


class _CuttingTokenizer(Tokenizer):
    """Without `Rules.whole_inputs`: a pair's halves are tokenised apart, and long texts are cut."""

    def opening(self, document: Document, where: str) -> list[int]:
        if document.chat:
            return self._ids(_Template(self.inner, {}, where).rendered(document.chat, to_answer=True))
        ids = self._ids(document.prompt or document.text, special=True)
        return ids[:-1] if len(ids) > 1 and ids[-1] == self.inner.eos_token_id else ids

    def _to_learn(self, document: Document, ids: list[int], where: str) -> Iterator[Tokens]:
        if document.chat:
            ids, learned, _ = self._of_spans(*_answers(_Template(self.inner, {}, where), document.chat))
        else:
            opening = self.opening(document, where) if document.prompt else []
            ids = self._ended(opening + self._ids(document.text, special=not document.prompt))
            learned = [place >= len(opening) for place in range(len(ids))]
        yield Tokens(ids[: self.max_length], learned[: self.max_length], bool(ids[self.max_length :]))


def _answers(template: _Template, chat: Chat) -> tuple[str, _Spans]:
    """A chat's text with its answers' spans. An answer that the template moves is found by its content."""
    whole, spans = template.rendered(chat), _Spans()
    for number in (number for number, turn in enumerate(chat) if turn["role"] == "assistant"):
        prompt = template.rendered(chat[:number], to_answer=True)
        start, is_moved = len(commonprefix([whole, prompt])), not whole.startswith(prompt)  # noqa: RUF071 (text)
        if not is_moved and whole.startswith(through := template.rendered(chat[: number + 1])):
            spans.append((start, len(through)))
            continue
        content, asked = chat[number]["content"].strip(), chat[number - 1]["content"].strip() if number else ""
        after = spans[-1][1] if spans else 0
        found = whole.find(content, max(whole.find(asked, after), after) + len(asked) if is_moved else start)
        end = found + len(content)
        closing = (len(token) for token in template.tokenizer.get_added_vocab() if whole.startswith(token, end))
        spans.append((found if is_moved else start, end + max(closing, default=0)))
    return whole, spans
