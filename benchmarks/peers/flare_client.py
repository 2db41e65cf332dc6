"""Stock NVFlare's trainer: a Client API script with DDP, under torchrun."""

import os
import sys

import nvflare.client as flare
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from peers import notes, training
from peers.plan import Plan


def from_first_rank(value: int | None) -> int | None:
    box = [value]
    distributed.broadcast_object_list(box)
    return box[0]


def main(plan: Plan) -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    gpus = torch.cuda.device_count() if plan.train["device"] == "cuda" else 0
    torch.set_num_threads(plan.threads)
    distributed.init_process_group("cpu:gloo,cuda:nccl" if gpus >= ranks else "gloo")
    flare.init(rank=str(rank))
    site = from_first_rank(int(flare.get_site_name().removeprefix("site-")) - 1 if rank == 0 else None)
    assert site is not None
    model, device = training.new_model(plan), training.CPU
    if gpus:
        device = torch.device("cuda", (site * ranks + rank) % gpus)
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
        model.to(device, memory_format=torch.channels_last)
    loader = training.open_loader(plan, site, rank, ranks, device)
    ddp = DistributedDataParallel(model)
    optimizer = training.new_optimizer(plan, model)

    while True:
        # Only the first rank is sent the model, and only it learns that the job has ended.
        received = flare.receive() if rank == 0 and flare.is_running() else None
        number = from_first_rank(None if received is None else received.current_round + 1)
        if number is None:
            break
        if received is not None:
            model.load_state_dict(received.params)
        for tensor in model.state_dict().values():
            distributed.broadcast(tensor, 0)
        counts = training.score(plan, model, loader)
        distributed.all_reduce(counts)
        if not plan.train["keep_optimizer"]:
            optimizer.state.clear()
        training.train_round(plan, number, ddp, optimizer, loader)
        if rank == 0:
            right, samples = counts.tolist()
            weights = {key: tensor.cpu().contiguous() for key, tensor in model.state_dict().items()}
            notes.note_score(plan, number - 1, [right, samples])
            notes.note_training(plan, number)
            meta = {"NUM_STEPS_CURRENT_ROUND": loader.samples}  # FedAvg's weight
            flare.send(flare.FLModel(params=weights, metrics={"accuracy": right / samples}, meta=meta))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Plan.read(sys.argv[1]))
