"""Runs many checks in one launch of real ranks, since starting a rank takes longer than any check."""

import gc
import json
import os
import subprocess
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

# DeepSpeed builds FusedAdam with ninja, which lies beside Python in an environment that may not be activated.
PATH_WITH_NINJA = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def launch(folder, count, cases, device="cpu", backend="gloo", force_fp16=False, compiler=False):
    """Each case's outcome on each rank. A case is (the name of a check, its arguments).

    On "cuda", each rank has a GPU of its own over NCCL, and all share the first over gloo.
    """
    plan = {"cases": cases, "device": device, "backend": backend, "force_fp16": force_fp16}
    (folder / "plan.json").write_text(json.dumps(plan))
    environment = os.environ | {"WORLD_SIZE": str(count), "OMP_NUM_THREADS": "1", "PATH": PATH_WITH_NINJA}
    if device == "cpu" and not compiler:  # any attempt to compile would fail, or leave files here
        environment |= {"CC": "/bin/false", "CXX": "/bin/false", "TORCH_EXTENSIONS_DIR": str(folder / "extensions")}
    with (folder / "log").open("w") as log:
        processes = [
            subprocess.Popen(
                [sys.executable, __file__, str(folder)],
                env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdout=log,
                stderr=log,
            )
            for rank in range(count)
        ]
    try:
        statuses = [process.wait(timeout=550) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert statuses == [0] * count, (folder / "log").read_text()[-5000:]
    assert not (folder / "extensions").exists()
    outcomes = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(count)]
    return {name: [outcome[name] for outcome in outcomes] for name in cases}


def allow_fp16_on_cpu():
    """Slow, but the loss scaling is the same code that a GPU runs."""
    from deepspeed.accelerator import get_accelerator

    from sitefold.engines import ddp, deepspeed_engine

    ddp.runnable_precision = deepspeed_engine.runnable_precision = lambda wanted, device: wanted
    get_accelerator().is_fp16_supported = lambda: True


def main(folder):
    gc.set_threshold(50_000)  # as in conftest.py
    import torch
    import torch.distributed as dist

    import engine_checks
    import engine_devices
    import engine_fsdp
    import engine_oddities
    import engine_pretrained
    import engine_private
    from sitefold.runtime.ranks import Ranks

    plan = json.loads((folder / "plan.json").read_text())
    rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cpu")
    if plan["device"] == "cuda":
        device = torch.device("cuda", rank if plan["backend"] == "nccl" else 0)
        torch.cuda.set_device(device)
        torch.backends.cudnn.deterministic = True
    dist.distributed_c10d._tensor_to_object = None  # no engine may unpickle what another rank sends
    store = (folder / "store").as_uri()
    dist.init_process_group(plan["backend"], store, timedelta(seconds=120), count, rank)
    if plan["force_fp16"]:
        allow_fp16_on_cpu()
    checks, outcomes = (
        vars(engine_pretrained)
        | vars(engine_private)
        | vars(engine_oddities)
        | vars(engine_devices)
        | vars(engine_fsdp)
        | vars(engine_checks),
        {},
    )
    for name, (check, arguments) in plan["cases"].items():
        gc.freeze()  # stage 3 collects garbage as it starts, which is slow with all of torch to look through
        started = time.monotonic()
        try:
            outcomes[name] = {"value": checks[check](Ranks(rank, count, device), **arguments)}
        except BaseException:  # pytest's own failures are not Exceptions
            outcomes[name] = {"error": traceback.format_exc()}
        print(f"rank {rank}, {name}, {time.monotonic() - started:.1f} s: {outcomes[name]}", flush=True)
    (folder / f"rank-{rank}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
