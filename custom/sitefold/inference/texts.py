"""Texts, each with its class; or prompts, each with its completion."""

from argparse import Namespace
from functools import partial
from typing import Any

import polars as pl
import torch
from transformers import GenerationConfig

from sitefold.data.base import Request
from sitefold.data.text.documents import Document, open_texts, read_prompts
from sitefold.data.text.loading import TextSamples
from sitefold.data.text.tokens import Tokenizer, tokenizer_of_run
from sitefold.engines.precision import autocasting
from sitefold.errors import InputError
from sitefold.inference.rows import as_text, named_outputs, the_one_file, write_rows
from sitefold.inference.saved_model import TrainedModel


def predict(model: TrainedModel, arguments: Namespace) -> None:
    """A row with no text gets empty results."""
    data = model.settings.data
    table = open_texts(the_one_file(model, arguments, "file of texts"), data, to_learn=False)
    documents, tokenizer = read_prompts(table, data), tokenizer_of_run(str(model.settings.model.hf), data)
    if not documents:
        raise InputError(f"No row of {table.path} has a text. Fill them in.")
    if data.target:
        encoded = tokenizer.encode(list(documents.values()), False, table.take(list(documents)).where)
        texts = TextSamples.of(encoded, torch.zeros(len(documents)), False, tokenizer.padding)
        batches = texts.batches(map(Request, torch.arange(len(texts)).split(model.batch_size)), model.device)
        outputs = torch.cat([model.outputs(batch.named_inputs) for batch in batches])
        results = named_outputs(model, outputs.float().numpy())
    else:
        prompts = [(document, _prompt(tokenizer, document, table.where(row))) for row, document in documents.items()]
        module: Any = model.module
        ends = tokenizer.end_tokens(module.generation_config.eos_token_id)
        module.generation_config = GenerationConfig(eos_token_id=ends or None)  # without the model's own sampling
        answers = [_answer(model, tokenizer, *prompt, arguments.max_new_tokens) for prompt in prompts]
        results = {"prediction": as_text(pl.Series(answers))}
    places = pl.repeat(None, len(table), dtype=pl.Int64, eager=True).scatter(list(documents), range(len(documents)))
    write_rows(table, {name: column.gather(places) for name, column in results.items()}, [], arguments.out)


def _prompt(tokenizer: Tokenizer, document: Document, where: str) -> list[int]:
    ids = tokenizer.opening(document, where)
    if not ids or (len(ids) >= tokenizer.limit and not tokenizer.max_length):
        raise InputError(
            f"{where} has {len(ids):,} tokens, and the model can go on from 1 to {tokenizer.limit - 1:,}. Shorten it, "
            f"or give --set data.max_length={tokenizer.limit} to show the model only the end of each long prompt."
        )
    return ids


@torch.no_grad()
def _answer(model: TrainedModel, tokenizer: Tokenizer, document: Document, prompt: list[int], most: int) -> str:
    """The likeliest token each time. One prompt at a time, so that no other row changes the result."""
    module: Any = model.module
    ends, limit, new = module.generation_config.eos_token_id or [], tokenizer.limit, list[int]()
    while len(new) < most and not (new and new[-1] in ends):  # past the model's limit, in another window
        shown = tokenizer.window(prompt + new, end := len(prompt + new), end if end < limit else limit * 3 // 4)
        ids = torch.tensor([shown], device=model.device)
        new += autocasting(module.generate, model.precision, model.device)(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(most - len(new), limit - len(shown)),
            pad_token_id=tokenizer.padding,
            do_sample=False,
            use_cache=True,
        )[0, len(shown) :].tolist()
    # It is decoded after the prompt, or SentencePiece would lose its first space. The prompt's own is not repeated.
    silent, decode = (
        {*ends, *tokenizer.inner.all_special_ids},
        partial(tokenizer.inner.decode, clean_up_tokenization_spaces=False),
    )
    answer = decode(prompt + [token for token in new if token not in silent]).removeprefix(decode(prompt).rstrip())
    return answer.strip() if document.chat else answer.removeprefix(document.text[len(document.text.rstrip()) :])
