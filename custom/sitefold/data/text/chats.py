"""A chat as the tokenizer's template writes it, and the stretches of that which the assistant says."""

import re
from datetime import datetime
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from sitefold.data.text.documents import Chat
from sitefold.errors import InputError

_ASKS_THE_DATE = re.compile(r"""strftime_now\((["'])([^"']*)\1\)""")
_TODAY = datetime(2025, 1, 1)  # for templates that write the date in, whose scores would else change by the day


def rendered(tokenizer: Any, chat: Chat, where: str, to_answer: bool = False) -> str:
    if not tokenizer.chat_template:
        raise InputError(
            f"{where} is a chat, and the model's tokenizer has no chat template. Take a model that was tuned to chat, "
            "or give data.prompt and data.completion."
        )
    template = _ASKS_THE_DATE.sub(lambda found: repr(_TODAY.strftime(found[2])), tokenizer.get_chat_template())
    options = {"tokenize": False, "add_generation_prompt": to_answer, "chat_template": template}
    try:
        return tokenizer.apply_chat_template(chat, **options) if chat else ""
    except TemplateError as error:
        raise InputError(f"{where}: the model's chat template refuses it: {error}. Correct the turns.") from None


def assistants_spans(tokenizer: Any, chat: Chat, where: str) -> tuple[str, list[tuple[int, int]]]:
    """Each runs from where the model would begin to write to the end of its turn, the closing token included.

    Few templates mark these themselves, so they are found by writing the chat out up to each turn.
    """
    whole, spans = rendered(tokenizer, chat, where), []
    for number, turn in enumerate(chat):
        if turn["role"] != "assistant":
            continue
        prompt = rendered(tokenizer, chat[:number], where, to_answer=True)
        start = len(commonprefix([whole, prompt]))  # noqa: RUF071 (text)
        if whole.startswith(prompt) and whole.startswith(through := rendered(tokenizer, chat[: number + 1], where)):
            spans.append((start, len(through)))
            continue
        # Some templates write the last turn in another way than the earlier ones, or move the system's words to it.
        content, asked = turn["content"].strip(), chat[number - 1]["content"].strip() * bool(number)
        if is_moved := not whole.startswith(prompt):
            after = spans[-1][1] if spans else 0
            start = max(whole.find(asked, after), after) + len(asked)
        if (found := whole.find(content, start)) < 0:
            raise InputError(f"{where}: the model's chat template rewrites turn {number + 1}. End the chat with it.")
        end = found + len(content)
        closing = (len(token) for token in tokenizer.get_added_vocab() if whole.startswith(token, end))
        spans.append((found if is_moved else start, end + max(closing, default=0)))
    return whole, spans
