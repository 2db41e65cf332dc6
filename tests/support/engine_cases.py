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
LIBRARY_MODELS = ("torchvision:squeezenet1_1", "timm:test_vit")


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
FSDP = cases(
    exactness(["fsdp+layers"], ["bf16"]),
    parity(["fsdp+layers"], ["adamw"], mu=0.5, control=True),
    parity(["fsdp"], ["plain sgd"], uneven=True),
    resuming(["fsdp"], ["adam"], train={"precision": "bf16", "accumulation": 1}),
    [case("keeps_edits_in_forward", engine="fsdp+layers"), case("trains_uneven_layers")],
    [case("spares_personal_parameters"), case("refuses_what_fsdp_cannot_train")],
    [case("refuses_a_missed_gradient", use=use) for use in ("twice", "also outside")],
    [case("refuses_a_scripts_missed_gradient")],
    [case("attaches_to_fsdp", layout="plain")],
)
MORE_FSDP = cases(
    exactness(["fsdp+layers"], ["fp32"]),
    parity(["fsdp+layers"], ["sgd", "adam"]),
    parity(["fsdp"], ["sgd"], train={"precision": "bf16"}, mu=0.5, control=True, tolerance=0.02),
    resuming(["fsdp+layers"], ["sgd", "adamw"]),
    checkpointing(["fsdp+layers"], ["reentrant", "own"], ["last"]),
    checkpointing(["fsdp+layers"], ["not reentrant"], ["last", "twice", "also outside"]),
    checkpointing(["fsdp"], ["reentrant"], ["twice", "one rank"]),
    [case("keeps_edits_in_forward", engine="fsdp+layers", precision="bf16")],
    [case("trains_stock_layers", engine="fsdp+layers", precision="bf16")],
    [case("trains_derived_weights", engine="fsdp+layers"), case("memory_is_flat", engine="fsdp")],
    [case("attaches_to_fsdp", layout=layout) for layout in ("hybrid", "offloaded")],
    [case("trains_library_model", name=name, engine="fsdp+layers") for name in LIBRARY_MODELS],
)
COMPILED = cases(
    parity(["ddp"], ["sgd"], train={"compile": True}, tolerance=1e-4), [case("attaches", wrapper="compiled")]
)


def values(outcomes, name):
    for rank, outcome in enumerate(outcomes[name]):
        assert "error" not in outcome, f"{name}, rank {rank}: {outcome['error']}"
    return [outcome["value"] for outcome in outcomes[name]]
