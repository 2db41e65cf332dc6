"""Texts, each with its class; or prompts, each with its completion."""

from argparse import Namespace
from typing import Any

import polars as pl
import torch
from transformers import GenerationConfig

from sitefold.cli.predictions.rows import as_text, named_outputs, the_one_file, write_rows
from sitefold.data.base import Request
from sitefold.data.names import counted
from sitefold.data.text.documents import open_texts, read_prompts
from sitefold.data.text.samples import TextSamples
from sitefold.data.text.tokens import Tokenizer
from sitefold.engines.precision import autocasting
from sitefold.errors import InputError
from sitefold.launch.trained import TrainedModel


def predict(model: TrainedModel, arguments: Namespace) -> None:
    data = model.settings.data
    table = open_texts(the_one_file(model, arguments, "file of texts"), data)
    documents, tokenizer = read_prompts(table, data), Tokenizer(str(model.settings.model.hf), data.max_length)
    if data.target:
        encoded = tokenizer.encode(documents, False, table.where)
        texts = TextSamples.of(encoded, torch.zeros(len(table)), False, tokenizer.padding)
        batches = texts.batches(map(Request, torch.arange(len(texts)).split(model.batch_size)), model.device)
        outputs = torch.cat([model.outputs(batch.named_inputs) for batch in batches])
        cut = texts.count_cut()
        notes = [f"Cut to {tokenizer.max_length:,} tokens, as in training: {counted(cut, 'text')}."] * bool(cut)
        return write_rows(table, named_outputs(model, outputs.float().numpy()), notes, arguments.out)
    prompts = [tokenizer.opening(document, table.where(row)) for row, document in enumerate(documents)]
    for row, prompt in enumerate(prompts):
        if not 0 < len(prompt) < tokenizer.limit:
            raise InputError(
                f"{table.where(row)} has {len(prompt):,} tokens, and the model can go on from 1 to "
                f"{tokenizer.limit - 1:,}. Shorten it, or delete the row."
            )
    completions = [_complete(model, tokenizer, prompt, arguments.max_new_tokens) for prompt in prompts]
    return write_rows(table, {"prediction": as_text(pl.Series(completions))}, [], arguments.out)


@torch.no_grad()
def _complete(model: TrainedModel, tokenizer: Tokenizer, prompt: list[int], most: int) -> str:
    """The likeliest token each time. One prompt at a time, so that no other row changes the result."""
    module: Any = model.module
    ends = module.generation_config.eos_token_id
    ends = {tokenizer.inner.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
    module.generation_config = GenerationConfig(eos_token_id=sorted(ends) or None)  # without the model's own sampling
    ids = torch.tensor([prompt], device=model.device)
    written = autocasting(module.generate, model.precision, model.device)(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=min(most, tokenizer.limit - len(prompt)),
        pad_token_id=tokenizer.padding,
        do_sample=False,
        use_cache=True,
    )
    return tokenizer.inner.decode(written[0, len(prompt) :], skip_special_tokens=True)
