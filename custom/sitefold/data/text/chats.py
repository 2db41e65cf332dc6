"""A chat as the tokenizer's template writes it, and the stretches of that which the assistant says."""

from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from sitefold.data.text.documents import Chat
from sitefold.errors import InputError


def rendered(tokenizer: Any, chat: Chat, where: str, to_answer: bool = False) -> str:
    if not tokenizer.chat_template:
        raise InputError(
            f"{where} is a chat, and the model's tokenizer has no chat template. Take a model that was tuned to chat, "
            "or give data.prompt and data.completion."
        )
    try:
        return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=to_answer) if chat else ""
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
        start = len(commonprefix([whole, rendered(tokenizer, chat[:number], where, to_answer=True)]))  # noqa: RUF071 (text)
        if whole.startswith(through := rendered(tokenizer, chat[: number + 1], where)):
            spans.append((start, len(through)))
            continue
        # Some templates write the last turn in another way than the earlier ones.
        content = turn["content"].strip()
        if (found := whole.find(content, start)) < 0:
            raise InputError(f"{where}: the model's chat template rewrites turn {number + 1}. End the chat with it.")
        end = found + len(content)
        closing = (len(token) for token in tokenizer.get_added_vocab() if whole.startswith(token, end))
        spans.append((start, end + max(closing, default=0)))
    return whole, spans
