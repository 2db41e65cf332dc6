"""A chat as the model's own template writes it, and the places of the assistant's answers in that text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from sitefold.data.text.documents import Chat
from sitefold.errors import InputError

Spans = list[tuple[int, int]]  # of characters
_ASKS_THE_DATE = re.compile(r"""strftime_now\((["'])([^"']*)\1\)""")
_TODAY = datetime(2025, 1, 1)  # for templates that write the date in, whose scores would else change by the day
_MARK = "@@mark@@"


@dataclass(frozen=True)
class Template:
    """A tokenizer's chat template, with one row's arguments, such as `tools`."""

    tokenizer: Any
    arguments: dict[str, Any]
    where: str

    def rendered(self, chat: Chat, to_answer: bool = False) -> str:
        if not self.tokenizer.chat_template:
            raise InputError(
                f"{self.where} is a chat, and the model's tokenizer has no chat template. Take a model that was tuned "
                "to chat, or give data.prompt and data.completion."
            )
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

    def texts_to_learn(self, chat: Chat) -> Iterator[tuple[str, Spans]]:
        """The whole chat. An answer that the template changes once others follow gets a text of its own."""
        numbers = [number for number, turn in enumerate(chat) if turn["role"] == "assistant"]
        self.check_input(chat := chat[: numbers[-1] + 1])
        whole, spans, end = self.rendered(chat), [], self.tokenizer.eos_token or ""
        for number in numbers:
            (prompt, before, after), text = self.asking(chat[:number]), self.rendered(chat[: number + 1])
            start = len(commonprefix([prompt, before]))  # noqa: RUF071 (text)
            if before[start : start + 1].isspace():  # white space on both sides may become one token
                start = len(prompt[:start].rstrip())
            if not text.startswith(prompt[:start]):
                raise self._dropped(f"its own prompt before turn {number + 1}", "Set the row's enable_thinking")
            self._check_answer(chat[number], number, text[start:])
            stop = "" if self.closing_token(after) else end  # or the model would never learn to stop
            whole += stop * (number == numbers[-1])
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
        for number in (number for number, mark in marks.items() if mark not in text):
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
