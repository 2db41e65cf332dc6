"""Tiny random Hugging Face models, texts for them, and a plain loop that knows nothing of Sitefold."""

import json
import random
import string

import peft
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from job_folders import write_job

transformers.logging.disable_progress_bar()

SPECIAL = ["<unk>", "<s>", "</s>", "<pad>"]
TEMPLATE = (
    "{% for turn in messages %}<s>{{ turn.role }}:{{ turn.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
VOCABULARY = {token: number for number, token in enumerate([*SPECIAL, *string.printable])}
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = {"vocab_size": len(VOCABULARY), "max_position_embeddings": 96, "bos_token_id": 1, "eos_token_id": 2, **_SIZES}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
KINDS = {
    "gpt2": ("GPT2LMHeadModel", _TEXT | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
    "llama": ("LlamaForCausalLM", _TEXT | {"intermediate_size": 24, "num_key_value_heads": 1}),
    "bert": ("BertForMaskedLM", _TEXT | _NO_DROPOUT | {"intermediate_size": 24, "pad_token_id": 3}),  # with no pooler
    "vit": (
        "ViTForImageClassification",
        _SIZES | _NO_DROPOUT | {"intermediate_size": 24, "image_size": 12, "patch_size": 4},
    ),
}
WORDS = {"red": ["ruby", "rose", "rust"], "green": ["lime", "moss", "jade"], "blue": ["navy", "sky", "ink"]}
QUICK = {"train.ranks": 1, "train.steps": 2, "train.batch_size": 4, "train.lr": 0.2, "federation.rounds": 2}


def tiny_model(folder, kind, dtype=torch.float32, seed=0, **changes):
    name, sizes = KINDS[kind]
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        config = transformers.AutoConfig.for_model(kind, **sizes | {"initializer_range": 0.2} | changes)
        getattr(transformers, name)(config).to(dtype).save_pretrained(folder)
    if kind == "vit":
        told = {"size": {"height": 12, "width": 12}, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
        (folder / "preprocessor_config.json").write_text(json.dumps(told))
        return folder
    inner = Tokenizer(models.BPE(VOCABULARY, [], unk_token="<unk>"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Split("\n", "isolated"), decoders.Fuse()
    if single := {"llama": "<s> $A", "bert": "<s> $A </s>"}.get(kind):
        inner.post_processor = processors.TemplateProcessing(single, special_tokens=[("<s>", 1), ("</s>", 2)])
    tokens = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"} | {
        "pad_token": "<pad>" if kind == "bert" else None
    }
    template = TEMPLATE if kind == "llama" else None
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **tokens).save_pretrained(
        folder
    )
    return folder


def records(count, seed):
    """Of very unequal length, so that a loss weighted by texts and not by tokens would show."""
    rng = random.Random(seed)
    for number in range(count):
        colour = list(WORDS)[number % 3]
        yield {
            "q": f"name {number} {colour}?",
            "a": " ".join(rng.choices(WORDS[colour], k=rng.randint(1, 9))),
            "colour": colour,
        }


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


PAIRS = {"data.prompt": "q", "data.completion": "a"}
CLASSES = {"data.text": "a", "data.target": "colour"}
LORA = {"lora.rank": 2}


def text_job(folder, kind, settings, train=11, dtype=torch.float32):
    write_lines(folder / "texts/train.jsonl", records(train, 0))
    write_lines(folder / "texts/test.jsonl", records(7, 1))
    model = tiny_model(folder / "base", kind, dtype)
    named = {"model.name": f"hf:{model}", "data.name": "text", "data.path": str(folder / "texts")}
    return write_job(folder / "job", QUICK | named | {"train.momentum": 0.0} | settings)


def plain_batch(tokenizer, rows, classes=None):
    if classes:
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        batch = tokenizer([row["a"] for row in rows], padding=True, return_tensors="pt", return_token_type_ids=False)
        return {**batch, "labels": torch.tensor([classes.index(row["colour"]) for row in rows])}
    prompts = [tokenizer(row["q"]).input_ids for row in rows]
    answers = [[*tokenizer(row["a"], add_special_tokens=False).input_ids, 2] for row in rows]

    def padded(make, padding):
        rows = [torch.tensor(make(*pair)) for pair in zip(prompts, answers, strict=True)]
        return torch.nn.utils.rnn.pad_sequence(rows, True, padding)

    return {
        "input_ids": padded(lambda prompt, answer: prompt + answer, 0),
        "attention_mask": padded(lambda prompt, answer: [1] * len(prompt + answer), 0),
        "labels": padded(lambda prompt, answer: [-100] * len(prompt) + answer, -100),
    }


def plain_loop(folder, run, steps, lr, classifies, lora):
    """Whole batches, with transformers' own loss, from the run's first weights. The weights, and the test loss."""
    classes, tokenizer = (
        sorted(WORDS) if classifies else None,
        transformers.AutoTokenizer.from_pretrained(folder / "base"),
    )
    train, test = (plain_batch(tokenizer, list(records(*which)), classes) for which in ((11, 0), (7, 1)))
    auto = transformers.AutoModelForSequenceClassification if classifies else transformers.AutoModelForCausalLM
    head = {"num_labels": 3, "pad_token_id": tokenizer.pad_token_id} if classifies else {}
    model = auto.from_pretrained(folder / "base", dtype=torch.float32, **head)
    if lora:
        whole = ["pooler.dense"] if hasattr(model, "bert") else None
        task = "SEQ_CLS" if classifies else "CAUSAL_LM"
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=16, task_type=task, modules_to_save=whole))
    start = load_file(run / "checkpoints/start.safetensors")
    trained = {key: parameter for key, parameter in model.named_parameters() if parameter.requires_grad}
    assert trained.keys() == start.keys()
    model.load_state_dict(start, strict=False)
    optimizer = torch.optim.SGD(trained.values(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        model(**train).loss.backward()
        optimizer.step()
    return {key: parameter.detach() for key, parameter in trained.items()}, model(**test).loss.item()
