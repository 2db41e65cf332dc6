"""A pretrained model's configuration and tokenizer, from its folder. No code of that folder's is run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers

from sitefold.errors import InputError

os.environ.setdefault("USE_HUB_KERNELS", "0")  # else some architectures download code, and run it
transformers.logging.disable_progress_bar()

# What a config.json may say that would load other files than the pinned ones, or code from the hub.
_DROPPED = ("auto_map", "transformers_weights")


@contextmanager
def explaining(folder: str, what: str) -> Iterator[None]:
    """Also keeps back transformers' reports on what it loaded, which the callers judge themselves."""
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
        raise InputError(
            f"Cannot load {what} from {folder}: {cause}. Take a model that transformers {transformers.__version__} "
            "has built in, with all its files."
        ) from None
    finally:
        transformers.logging.set_verbosity(verbosity)


def load_config(folder: str) -> Any:
    with explaining(folder, "the configuration"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    if getattr(config, "quantization_config", None):
        raise InputError(f"{folder} is quantised, which Sitefold cannot train. Take the model that it was made from.")
    for name in _DROPPED:
        vars(config).pop(name, None)
    config._attn_implementation = config._experts_implementation = None  # either may name a kernel on the hub
    return config


def has_tokenizer(folder: str) -> bool:
    return any(
        Path(folder, name).exists() for name in ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json")
    )


def load_tokenizer(folder: str) -> Any:
    """One with no padding token pads with its end token."""
    with explaining(folder, "the tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder without its files
        raise InputError(f"{folder} has no tokenizer. Write it there with the tokenizer's save_pretrained.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    return tokenizer
