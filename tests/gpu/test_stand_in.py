"""The stand-in GPU raises, and counts a wait, where CUDA would."""

import pytest
import torch
from torch import nn

from stand_in_gpu import CUDA, StandInGpu


def test_results_views_and_gradients_stay_on_the_device(stand_in):
    model, seen = nn.Sequential(nn.Linear(3, 2), nn.LayerNorm(2)).to("cuda"), []
    host = torch.ones(4, 3)
    outputs = model(host.cuda())
    outputs.register_hook(lambda gradient: seen.append(gradient.device))
    outputs[1:, 0].sum().backward()
    made = [outputs.T, model[0].weight.grad, torch.zeros(2, device=CUDA), outputs.new_ones(1), host.to(outputs)]
    assert {(one.device, one.is_cuda, one.is_cpu) for one in made} == {(CUDA, True, False)}
    assert seen == [CUDA]
    assert all(one.is_cpu for one in (host, outputs.cpu(), torch.zeros_like(outputs, device="cpu")))


class ForgetsTheDevice(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: gradient * torch.ones(3))


REFUSED = {
    "sum": (lambda x: x + torch.ones(3), "same device"),
    "joined": (lambda x: torch.cat([torch.ones(3), x]), "same device"),
    "layer": (lambda x: nn.Linear(3, 1)(x), "same device"),
    "into a number": (lambda x: torch.zeros(()).add_(x.sum()), "same device"),
    "index": (lambda x: torch.ones(3)[x.long()], "same device"),
    "backward": (lambda x: ForgetsTheDevice.apply(x.requires_grad_()).sum().backward(), "same device"),
    "numpy": (lambda x: x.numpy(), "to numpy"),
    "pinned": (lambda x: x.pin_memory(), "cannot pin"),
    "expanded": (lambda x: torch.ones(1).expand(3).pin_memory(), "more than one element"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_raises(stand_in, name):
    act, message = REFUSED[name]
    with pytest.raises((RuntimeError, TypeError), match=message):
        act(torch.ones(3, device="cuda"))


WAITS = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "to the host": lambda x: x.cpu(),
    "into the host": lambda x: torch.empty(3).copy_(x),
    "from the host": lambda x: torch.as_tensor(2, device=x.device),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "rows from the host": lambda x: x[torch.tensor([0, 2])],
    "synchronize": lambda x: torch.cuda.synchronize(),
}


@pytest.mark.parametrize("name", WAITS)
def test_it_counts_a_wait(stand_in, name):
    WAITS[name](torch.ones(3, device="cuda"))
    (wait,) = stand_in.waits
    assert __file__ in wait


def test_it_counts_no_wait_for_queued_work(stand_in):
    x = torch.ones(3).pin_memory().to("cuda", non_blocking=True)
    x[x > 1] = 0
    (x.where(x > 0, 2) * torch.tensor(2.0))[x.long()].to("cpu", non_blocking=True)
    assert torch.ones(3).sum().item() == 3
    assert stand_in.waits == []


def test_it_counts_the_bytes_of_live_tensors(stand_in):
    x = torch.ones(10, device="cuda")
    (x[:5] + 1).cpu()
    assert (stand_in.held, stand_in.peak) == (40, 60)


def test_it_leaves_torch_as_it_was():
    before = torch.cuda.is_available, torch.autocast.__init__
    with StandInGpu():
        x = torch.ones(1, device="cuda")
    assert x.is_cpu
    assert (torch.cuda.is_available, torch.autocast.__init__) == before
