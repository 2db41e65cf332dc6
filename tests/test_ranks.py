"""Ranks wait for each other on the host, so that a waiting one keeps no GPU busy."""

from commands import Command
from test_local import TORCHRUN

# The default group takes CUDA tensors alone, as NCCL does. So none of this can go through it.
PROGRAM = """
import torch
from sitefold.ranks import Ranks

torch.distributed.init_process_group("cuda:gloo")
ranks = Ranks.current(torch.device("cpu"))
assert ranks.broadcast(ranks.rank + 7) == 7
assert ranks.gather(ranks.rank) == [0, 1]
tensors = {"none": torch.from_numpy(torch.empty(0).numpy().copy()), "w": torch.ones(2)}
assert ranks.share(tensors if ranks.first else {})["w"].tolist() == [1, 1]
try:
    ranks.sum(1)
except RuntimeError:
    print("only the sum needs the device")
torch.distributed.destroy_process_group()
"""


def test_all_but_the_sum_goes_over_a_gloo_group_of_its_own(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    assert Command(*TORCHRUN, "program.py", cwd=tmp_path).finish().count("only the sum needs the device") == 2
