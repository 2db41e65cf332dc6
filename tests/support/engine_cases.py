"""Naming the checks that engine_ranks.py runs, and reading their outcomes."""

STAGES = ["zero0", "zero1", "zero2", "zero3"]
OFFLOADED = ["zero1+offload", "zero2+offload", "zero3+offload"]
ENGINES = ["ddp", *STAGES]
RECIPES = {
    "sgd": {"lr": 0.05, "weight_decay": 0.01},
    "plain sgd": {"lr": 0.1, "momentum": 0.0, "clip": 0.3},
    "adam": {"optimizer": "adam", "betas": [0.8, 0.99], "eps": 1e-6, "weight_decay": 0.1, "accumulation": 3},
    "adamw": {"optimizer": "adamw", "weight_decay": 0.1, "clip": 0.3, "accumulation": 2},
}


def case(check, recipe=None, **arguments):
    words = [value if isinstance(value, str) else key for key, value in arguments.items() if key != "train"]
    name = "-".join([check, *words, *([recipe] if recipe else [])])
    if recipe:
        arguments["train"] = RECIPES[recipe] | arguments.get("train", {})
    if "precision" in arguments.get("train", {}):
        name += f"-{arguments['train']['precision']}"
    return {name: (check, arguments)}


def cases(*groups):
    return {name: value for group in groups for one in group for name, value in one.items()}


def exactness(engines, precisions):
    return [case("loads_exactly", engine=engine, precision=precision) for engine in engines for precision in precisions]


def parity(engines, recipes, **arguments):
    return [case("matches_plain_loop", recipe, engine=engine, **arguments) for engine in engines for recipe in recipes]


def resuming(engines, recipes, **arguments):
    return [case("resumes_and_resets", recipe, engine=engine, **arguments) for engine in engines for recipe in recipes]


def checkpointing(engines, kinds, uses, **arguments):
    return [
        case("checkpoints", engine=engine, kind=kind, use=use, **arguments)
        for engine in engines
        for kind in kinds
        for use in uses
    ]


FP16 = cases(
    [case("trains_complex", "plain sgd", train={"precision": "fp16"}, tolerance=0.05)],
    checkpointing(["ddp"], ["reentrant"], ["twice"], train={"precision": "fp16"}, tolerance=0.2),
    exactness(ENGINES, ["fp16"]),
    [case("survives_overflow", engine=engine) for engine in ENGINES],
    resuming(ENGINES, ["adamw"], train={"precision": "fp16"}),
)
COMPILED = cases(
    parity(["ddp"], ["sgd"], train={"compile": True}, tolerance=1e-4), [case("attaches", wrapper="compiled")]
)


def values(outcomes, name):
    for rank, outcome in enumerate(outcomes[name]):
        assert "error" not in outcome, f"{name}, rank {rank}: {outcome['error']}"
    return [outcome["value"] for outcome in outcomes[name]]
