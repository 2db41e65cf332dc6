"""The engines on real ranks, against a plain PyTorch loop. The checks are in tests/support/engine_*.py."""

import shutil
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from engine_cases import (
    COMPILED,
    ENGINES,
    FP16,
    FSDP,
    LIBRARY_MODELS,
    MORE_FSDP,
    OFFLOADED,
    RECIPES,
    STAGES,
    case,
    cases,
    checkpointing,
    exactness,
    parity,
    resuming,
    values,
)
from engine_ranks import launch
from sitefold.config.schema import Settings
from sitefold.engines import attach, create_engine
from sitefold.engines.precision import autocasting, cpu_has_bf16, runnable_precision, with_16_bit_weights
from sitefold.errors import InputError
from sitefold.runtime.ranks import Ranks

ONE_RANK = cases(
    [case("counts_elements", engine="ddp"), case("imported", names=["deepspeed", "torch._dynamo"])],
    exactness(["ddp", "zero1", "zero3"], ["bf16"]),
    parity(["ddp"], ["plain sgd", "adam"]),
    parity(["ddp", "zero1", "zero3"], ["sgd"], mu=0.5, control=True),
    resuming(["ddp"], ["sgd", "adam"]),
    [case("trains_complex", "adamw")],
    [case("counts_elements", engine="zero1"), case("refuses_complex"), case("counts_fused_adams_steps")],
    [case("reports_precision", engine=engine) for engine in ("ddp", "zero1")],
    [case("reports_precision", engine=engine, precision="tf32") for engine in ("ddp", "zero1")],
    [case("refuses", engine="zero1", train={}, words="max_norm", max_norm=1.0)],
    [case("refuses", engine="zero1", train={"compile": True}, words="train.compile")],
    [case("refuses", engine="zero0+offload", train={}, words="zero_stage")],
    [case("refuses_placeholders", penalty=penalty) for penalty in ("data", "foreach", "keyword", "size")],
    [case("refuses_placeholders", penalty="data", since=7), case("refuses_placeholders_in_a_score")],
    [case("trains_derived_weights", engine="zero3")],
    [case("trains_library_model", name=name) for name in LIBRARY_MODELS],
    [case("never_waits_for_a_timer"), case("refuses", engine="fsdp", train={"precision": "fp16"}, words="bf16")],
    parity(["fsdp+layers"], ["adamw"], mu=0.5, control=True),
    exactness(["fsdp"], ["bf16"]),
    [case("memory_is_flat", engine="zero3")],
)
TWO_RANKS = cases(
    [case("attaches", wrapper="ddp"), case("imported", names=["deepspeed"])],
    exactness(["ddp", "zero1", "zero3"], ["fp32"]),  # stage 2 keeps its weights as stage 1 does
    exactness(["ddp", "zero0", "zero2", "zero1+offload", "zero3+offload"], ["bf16"]),
    parity(["zero1"], ["sgd"]),
    parity(["zero2"], ["adam"]),
    parity(["ddp", "zero0", "zero3", "zero2+offload"], ["adamw"], mu=0.5, control=True),
    parity(["ddp", "zero0", "zero1"], ["plain sgd"], uneven=True),
    parity(["ddp", "zero0", "zero2"], ["sgd"], train={"precision": "bf16"}, mu=0.5, control=True, tolerance=0.02),
    resuming(["ddp", "zero1+offload"], ["adamw"]),
    resuming(["zero0", "zero3"], ["sgd"], train={"precision": "bf16"}),
    [case("memory_is_flat", engine=engine) for engine in ("ddp", "zero2")],
    [case("attaches", wrapper=stage, precision="bf16") for stage in STAGES],
    [case("attaches", wrapper="zero0"), case("attaches", wrapper="zero1", precision="bf16+fp32 gradients")],
    [case("trains_stock_layers", engine=engine, precision="bf16") for engine in ("ddp", "zero3")],
    [case("counts_elements", engine=engine) for engine in ENGINES],
    [case("refuses_uneven_paths", engine=engine) for engine in ("zero2", "zero3")],
    [case("refuses_uneven_paths", engine="zero2", since=6)],
    checkpointing(["ddp"], ["reentrant", "own"], ["last", "also outside", "late", "one rank"]),
    checkpointing(["ddp"], ["not reentrant"], ["also outside"]),
    checkpointing(["zero0", "zero1"], ["reentrant"], ["twice"]),
    checkpointing(["zero2", "zero3"], ["reentrant"], ["last"]),
    checkpointing(["zero2", "zero3"], ["not reentrant"], ["twice"]),
    [case("refuses_two_gradients", engine="zero2", use="late"), case("overlaps")],
    [case("refuses_two_gradients", engine=engine, use="also outside", overlap=True) for engine in ("zero1", "zero3")],
    [
        case("refuses_placeholders", penalty="parameters"),
        case("trains_with_penalty", engine="zero2", penalty="parameters"),
    ],
    [case("trains_with_penalty", engine="zero3", penalty=penalty) for penalty in ("attribute", "facts")],
    [case("trains_complex", recipe) for recipe in RECIPES],
    [case("keeps_edits_in_forward", engine=engine) for engine in ("zero1+offload", "zero2", "zero3")],
    [case("keeps_edits_in_forward", engine=engine, precision="bf16") for engine in ("zero0", "zero3")],
    [case("keeps_a_scripts_edits", stage=stage, precision=bits) for stage in STAGES for bits in ("fp32", "bf16")],
    [case("keeps_a_scripts_edits", stage="zero3", emptied=True, **how) for how in ({}, {"gathers": True})],
    [case("refuses_edits_that_would_be_lost", **how) for how in ({}, {"gathers": True})],
    [case("averages_through_the_host", engine="zero3")],
    [case("runs_a_file"), case("refuses", engine="ddp", train={}, words="max_norm", max_norm=1.0)],
    [FSDP, case("names_other_sharding"), case("refuses_uneven_paths", engine="fsdp+layers")],
    [case("counts_elements", engine="fsdp")],
    [case("gathers_a_layer_at_a_time", precision=precision) for precision in ("fp32", "bf16")],
)
MORE_TWO_RANKS = cases(
    exactness(["zero0"], ["fp32"]),
    exactness(["zero1", "zero3"], ["bf16"]),
    parity(["ddp"], ["sgd", "adam"]),
    parity(["zero1", "zero2", "zero1+offload"], ["adamw"], mu=0.5, control=True),
    resuming(["zero0"], ["adamw"]),
    resuming(["zero2"], ["sgd"], train={"precision": "bf16"}),
    [case("memory_is_flat", engine="zero3")],
)
THREE_RANKS = cases(
    [FSDP, MORE_FSDP],
    parity(["zero0", "zero3"], ["adam"]),
    exactness(ENGINES + OFFLOADED, ["fp32", "bf16"]),
    parity(ENGINES + OFFLOADED, ["sgd", "adamw"], mu=0.5, control=True),
    # With the recipe's eps, rounding alone takes the plain loop 1.3e-5 from itself in fp64.
    parity(["ddp", "zero1", "zero1+offload"], ["adam"], uneven=True, train={"eps": 1e-4}),
    resuming(ENGINES + OFFLOADED, ["adam"]),
    resuming(["ddp", "zero1"], ["sgd"]),
)
with_ranks = pytest.mark.xdist_group("engines")  # or each worker would launch them


def assert_all_pass(outcomes):
    assert all(values(outcomes, name) for name in outcomes)


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("one"), 1, ONE_RANK)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("two"), 2, TWO_RANKS)


@pytest.mark.parametrize("name", ONE_RANK)
@with_ranks
def test_one_rank(one_rank, name):
    assert len(values(one_rank, name)) == 1


@pytest.mark.parametrize("name", TWO_RANKS)
@with_ranks
def test_two_ranks(two_ranks, name):
    assert len(values(two_ranks, name)) == 2


@with_ranks
def test_slow_imports_wait_until_they_are_needed(one_rank, two_ranks):
    assert values(one_rank, "imported-names") == [[]]
    assert values(two_ranks, "imported-names") == [[], []]


@with_ranks
def test_ddp_sends_gradients_while_the_backward_pass_goes_on(two_ranks):
    assert values(two_ranks, "overlaps") == [["sent", "backward", "sent"]] * 2


@with_ranks
def test_sharding_halves_the_optimizer_on_two_ranks(one_rank, two_ranks):
    whole = dict.fromkeys(["master", "momentum", "variance"], 32 * 33)
    half = dict.fromkeys(whole, 16 * 33)
    assert values(one_rank, "counts_elements-zero1") == values(one_rank, "counts_elements-ddp") == [whole]
    for engine in (*ENGINES, "fsdp"):
        assert values(two_ranks, f"counts_elements-{engine}") == [whole if engine in ("ddp", "zero0") else half] * 2


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@with_ranks
def test_fsdp_holds_only_a_layer_and_its_gradient_whole(two_ranks, precision):
    assert max(values(two_ranks, f"gathers_a_layer_at_a_time-{precision}")) <= 2 / 12


@pytest.mark.parametrize("engine", ["ddp", "zero1"])
@with_ranks
def test_a_cpu_runs_fp16_and_tf32_as_another_precision(one_rank, engine):
    assert values(one_rank, f"reports_precision-{engine}") == ["bf16" if cpu_has_bf16() else "fp32"]
    assert values(one_rank, f"reports_precision-{engine}-tf32") == ["fp32"]


@pytest.mark.parametrize("prepare", [autocasting, with_16_bit_weights])
def test_only_tf32_lets_a_gpu_round_to_tf32(request, prepare):
    backends = (torch.backends.cuda.matmul, torch.backends.cudnn)
    for backend in backends:
        request.addfinalizer(partial(setattr, backend, "allow_tf32", backend.allow_tf32))
    for precision in ("tf32", "fp32"):
        prepare(nn.Identity(), precision, torch.device("cuda"))
        assert [backend.allow_tf32 for backend in backends] == [precision == "tf32"] * 2
        kernels = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn)
        assert [kernel.fp32_precision == "tf32" for kernel in kernels] == [precision == "tf32"] * 3


@pytest.mark.parametrize(("capability", "runs"), [((7, 5), "fp32"), ((8, 0), "tf32"), ((10, 0), "tf32")])
def test_tf32_needs_ampere(monkeypatch, capability, runs):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert runnable_precision("tf32", torch.device("cuda")) == runs


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        ({"bias": torch.zeros(1)}, r"bias the shape \[1\], and the model has \[3\]"),
        ({"x": torch.zeros(1)}, "no tensor 'x'"),
    ],
)
def test_weights_of_another_model_are_refused(weights, words):
    with pytest.raises(InputError, match=words):
        create_engine(lambda: nn.Linear(2, 3), Settings(), Ranks()).load(weights)


@pytest.mark.parametrize(
    ("model", "words"),
    [(nn.Linear(2, 3).requires_grad_(False), "no parameter"), (nn.Embedding(2, 3, sparse=True), "sparse")],
)
def test_a_model_that_cannot_train_is_refused(model, words):
    with pytest.raises(InputError, match=words):
        create_engine(lambda: model, Settings(), Ranks())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
        ("Adagrad", {"initial_accumulator_value": 1.0}),
        ("NAdam", {}),
        ("RMSprop", {}),
    ],
)
def test_a_users_optimizer_starts_afresh(kind, options):
    model = nn.Linear(2, 3)
    optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.1, **options)
    access = attach(model, optimizer, Ranks())
    start = access.read(["weight", "bias"])

    def train():
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(2)).square().sum().backward()
            optimizer.step()
        return access.read(list(start))

    first = train()
    access.load(start)
    access.reset_optimizer()
    torch.testing.assert_close(train(), first, rtol=0, atol=0)


@pytest.mark.lengthy
def test_further_combinations_on_two_ranks(tmp_path):
    assert_all_pass(launch(tmp_path, 2, MORE_TWO_RANKS))


@pytest.mark.lengthy
def test_three_ranks(tmp_path):
    assert_all_pass(launch(tmp_path, 3, THREE_RANKS))


@pytest.mark.lengthy
def test_fp16_loss_scaling_forced_onto_a_cpu(tmp_path):
    assert_all_pass(launch(tmp_path, 2, FP16, force_fp16=True))


@pytest.mark.lengthy
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_compiled_on_a_cpu(tmp_path):
    assert_all_pass(launch(tmp_path, 2, COMPILED, compiler=True))


def test_bf16_convolutions_give_torchs_own_values_on_any_cpu():
    torch.manual_seed(0)
    convolution, images = torch.nn.Conv2d(3, 4, 3), torch.randn(2, 3, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        expected = convolution(images).float()
    found = autocasting(convolution, "bf16", torch.device("cpu"))(images)
    assert torch.equal(found, found.bfloat16().float())
    torch.testing.assert_close(found, expected, rtol=2**-7, atol=2**-9)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_convolutions_train_on_a_cpu_without_bf16(monkeypatch, reentrant):
    monkeypatch.setattr("sitefold.engines.precision.cpu_has_bf16", lambda: False)
    convolution, images = nn.Conv2d(3, 4, 3), torch.randn(2, 3, 8, 8, requires_grad=True)
    forward = autocasting(lambda x: checkpoint(convolution, x, use_reentrant=reentrant), "bf16", torch.device("cpu"))
    forward(images).mean().backward()
    torch.testing.assert_close(convolution.bias.grad, torch.full((4,), 0.25), rtol=0, atol=0.01)
