"""The engines on real ranks on GPUs, against a plain PyTorch loop on the CPU."""

import pytest
import torch

from engine_cases import (
    COMPILED,
    ENGINES,
    FP16,
    FSDP,
    MORE_FSDP,
    OFFLOADED,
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

pytestmark = pytest.mark.gpu

SHARDED = cases(
    [FSDP, MORE_FSDP],
    exactness(ENGINES + OFFLOADED, ["fp32", "bf16"]),
    parity(ENGINES + OFFLOADED, ["sgd", "adamw"], mu=0.5, control=True),
    resuming(ENGINES + OFFLOADED, ["adam"]),
    [case("keeps_adams_state", "adamw", engine=engine) for engine in STAGES],
)
ONE_RANK = (SHARDED | FP16) | cases(
    parity(ENGINES, ["sgd"], train={"precision": "bf16"}, tolerance=0.02),
    parity(["ddp", "zero1"], ["sgd"], train={"precision": "tf32"}, tolerance=0.02),
    # tf32 comes first, so that fp32 has to turn it off.
    [case("measures_rounding", engine=e, precision=p) for e in ("ddp", "zero1") for p in ("tf32", "fp32")],
    [case("trains_stock_layers", engine=engine, precision="bf16") for engine in ENGINES],
    resuming(["zero0", "zero3"], ["adamw"], train={"precision": "bf16"}),
    [case("places_tensors", engine=engine) for engine in STAGES + OFFLOADED],
    checkpointing(["ddp", "zero1"], ["reentrant"], ["twice"]),
    [case("trains_complex", "adamw", tolerance=1e-4)],
    [case("attaches", wrapper="ddp"), case("attaches", wrapper="zero2", precision="bf16")],
)
SHARED_GPU = cases(
    [FSDP],
    parity([*ENGINES, "zero2+offload"], ["sgd"]),
    exactness(ENGINES, ["bf16"]),
    resuming(["ddp", "zero2"], ["sgd"]),
)
SEVERAL_GPUS = SHARDED | FP16 | COMPILED

# A fixture's ranks start once, so its tests go to one worker.
on_one_rank = pytest.mark.xdist_group("gpu-one-rank")


def launch_on(device, folder, count, cases, backend, compiler=False):
    if device == "cpu":
        return launch(folder, count, cases, force_fp16=True, compiler=compiler)
    return launch(folder, count, cases, device, backend)


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory, device):
    return launch_on(device, tmp_path_factory.mktemp("one"), 1, ONE_RANK, "nccl")


@pytest.fixture(scope="module")
def shared_gpu(tmp_path_factory, device):
    return launch_on(device, tmp_path_factory.mktemp("shared"), 2, SHARED_GPU, "gloo")


@pytest.fixture(scope="module")
def compiled(tmp_path_factory, device):
    return launch_on(device, tmp_path_factory.mktemp("compiled"), 1, COMPILED, "nccl", compiler=True)


@pytest.fixture(scope="module")
def several_gpus(tmp_path_factory, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL between ranks needs two GPUs")
    return launch_on(device, tmp_path_factory.mktemp("several"), 2, SEVERAL_GPUS, "nccl", compiler=True)


@on_one_rank
@pytest.mark.parametrize("name", ONE_RANK)
def test_one_rank(one_rank, name):
    assert len(values(one_rank, name)) == 1


@on_one_rank
@pytest.mark.parametrize("engine", ["ddp", "zero1"])
def test_only_tf32_rounds_to_tf32(one_rank, device, engine):
    (fp32,), (tf32,) = (values(one_rank, f"measures_rounding-{engine}-{precision}") for precision in ("fp32", "tf32"))
    assert max(fp32.values()) < 1e-5
    assert max(tf32.values()) < 2e-3
    has_tf32 = device == "cuda" and torch.cuda.get_device_capability() >= (8, 0)
    assert (tf32["product"] > 1e-5) == has_tf32  # cuDNN is free to choose an fp32 kernel


@on_one_rank
@pytest.mark.parametrize("engine", STAGES + OFFLOADED)
def test_only_offload_keeps_the_optimizer_in_host_memory(one_rank, device, engine):
    optimizer = "cpu" if engine in OFFLOADED else device
    assert values(one_rank, f"places_tensors-{engine}") == [{"model": [device], "optimizer": [optimizer]}]


@on_one_rank
def test_the_kept_state_is_fused_adams(one_rank, device):
    from torch.utils.cpp_extension import CUDA_HOME

    if device == "cuda" and not CUDA_HOME:
        pytest.skip("FusedAdam needs the CUDA toolkit, so PyTorch's Adam was tested in its place")
    for engine in STAGES:
        assert values(one_rank, f"keeps_adams_state-{engine}-adamw") == ["FusedAdam" if device == "cuda" else "AdamW"]


@pytest.mark.xdist_group("gpu-shared")
@pytest.mark.parametrize("name", SHARED_GPU)
def test_two_ranks_share_a_gpu_over_gloo(shared_gpu, name):
    assert len(values(shared_gpu, name)) == 2


@pytest.mark.xdist_group("gpu-compiled")
@pytest.mark.parametrize("name", COMPILED)
def test_compiled_with_cuda_graphs(compiled, name):
    assert len(values(compiled, name)) == 1


@pytest.mark.xdist_group("gpu-several")
@pytest.mark.parametrize("name", SEVERAL_GPUS)
def test_two_gpus_over_nccl(several_gpus, name):
    assert len(values(several_gpus, name)) == 2
