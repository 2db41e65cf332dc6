"""The accuracy figures of the docs: each is one run of the real product. Name the ones to run, or none for all."""

import argparse
from pathlib import Path
from typing import Any

import sitefold
from sitefold.config.schema import FederationSettings

ALL_DDP = {f"sites.site-{number}.train.engine": "ddp" for number in (2, 3)}
RESNET18 = {
    "model.name": "timm:resnet18.a1_in1k",
    "data.limit": 1000,
    "data.image_size": 64,
    "data.normalize": "imagenet",
    "train.ranks": 1,
    "train.epochs": 1,
    "train.batch_size": 32,
    "train.optimizer": "adam",
    "train.lr": 0.001,
    "federation.rounds": 4,
}
LEVELLED_OFF = {"train.ranks": 1, "train.epochs": 1, "federation.rounds": 30}
OFTEN = {"train.ranks": 1, "train.steps": 39, "federation.rounds": 300, "federation.score_every": 100}  # as many steps
PUBLISHED = ("fedavg", "fedprox", "scaffold")
TUNED = {"train.lr": 0.025, "train.weight_decay": 1e-3, "train.schedule": "cosine", "data.normalize": "symmetric"}
NESTEROV = {"federation.strategy": "fedopt", "federation.server_optimizer": "nesterov"}
RECIPE = TUNED | NESTEROV | {"train.epochs": 2, "federation.rounds": 75}
VALIDATED = {"data.validation": 0.1}
SHORT_ROUNDS = TUNED | VALIDATED | {"train.epochs": 1}


def sparse(times: float) -> dict[str, Any]:
    """The settings that spend this many times the default's bits, both ways."""
    keys, defaults = ("sparse_bits", "sparse_broadcast_bits"), FederationSettings()
    return {"federation.compression": "sparse"} | {f"federation.{key}": times * getattr(defaults, key) for key in keys}


RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    **{job: (job, {}) for job in ("cifar10_ddp", "cifar10_deepspeed", "cifar10_mixed", "mnist_ddp", "boolops_zero1")},
    "cifar10_mixed-all-ddp": ("cifar10_mixed", ALL_DDP),
    "resnet18-pretrained": ("cifar10_ddp", RESNET18 | {"model.pretrained": True}),
    "resnet18-scratch": ("cifar10_ddp", RESNET18),
    **{
        f"compression-{kind}": ("cifar10_ddp", LEVELLED_OFF | {"federation.compression": kind})
        for kind in ("none", "int8", "topk", "sparse")
    },
    "compression-both": (
        "cifar10_ddp",
        LEVELLED_OFF | {"federation.compression": "topk", "federation.broadcast_compression": "topk"},
    ),
    "compression-bf16": ("cifar10_ddp", LEVELLED_OFF | {"federation.transfer": "bf16"}),
    "often-none": ("cifar10_ddp", OFTEN),
    **{f"often-sparse-{times}": ("cifar10_ddp", OFTEN | sparse(times)) for times in (0.7, 1, 2)},
    **{f"skewed-{name}": ("cifar10_skewed", {"federation.strategy": name}) for name in PUBLISHED},
    "skewed-recipe": ("cifar10_skewed", RECIPE),
    **{f"trial-{name}": ("cifar10_skewed", SHORT_ROUNDS | {"federation.strategy": name}) for name in PUBLISHED},
    "trial-fedopt": ("cifar10_skewed", SHORT_ROUNDS | NESTEROV),
    "trial-recipe": ("cifar10_skewed", RECIPE | VALIDATED),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(RUNS))
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"), help="runs found here are resumed")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - RUNS.keys():
        parser.error(f"no such run: {', '.join(unknown)}")
    for name in arguments.names or RUNS:
        (job, settings), out = RUNS[name], arguments.out / f"{name}-{arguments.seed}"
        result = sitefold.Result.load(out) if out.exists() else None
        if not result or result.status != "completed":
            result = sitefold.run(
                job, out=out, settings=settings | {"seed": arguments.seed}, resume=result is not None, quiet=True
            )
        assert result.final
        sent = sum(site.bytes_sent for site in result.sites.values())
        received = sum(site.bytes_received for site in result.sites.values())
        print(
            f"{name}: {result.final.accuracy:.2%} and a loss of {result.final.loss:.4f} "
            f"on {result.final.samples:,} samples; "
            f"sites sent {sent:,} bytes and received {received:,}",
            flush=True,
        )


if __name__ == "__main__":
    main()
