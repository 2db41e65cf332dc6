"""Hugging Face's Trainer, federated by the lines marked `# +`. It still runs alone: python train.py"""

import argparse
import os

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

import sitefold  # +


def sentences(count: int, seed: int) -> list[dict]:
    """Made-up tokens, of which the third tells the class."""
    tokens = torch.randint(1, 20, (count, 8), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "label": int(row[2] % 2)} for row in tokens]


def accuracy(found) -> dict:
    return {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--zero", type=int, help="use DeepSpeed, at this stage")
    stage = parser.parse_args().zero
    on_cpu = torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    arguments = TrainingArguments(
        num_train_epochs=2,
        per_device_train_batch_size=16,
        learning_rate=5e-3,
        warmup_steps=2,
        logging_steps=5,
        eval_strategy="epoch",
        save_strategy="no",
        average_tokens_across_devices=False,  # else transformers multiplies a classifier's loss by the ranks
        use_cpu=on_cpu,
        ddp_backend="gloo" if on_cpu and "RANK" in os.environ else None,
        deepspeed=stage and {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": stage}},
    )
    set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = BertForSequenceClassification(BertConfig(vocab_size=20, max_position_embeddings=8, **sizes))
    own = sum((sitefold.site_name() or "").encode())  # stands for each site's own data
    trainer = Trainer(model, arguments, None, sentences(800, own), sentences(128, own + 1000), compute_metrics=accuracy)
    sitefold.federate(trainer)  # +
    trainer.train()


if __name__ == "__main__":
    main()
