"""What passes between ranks: on the host, so that a waiting one keeps no GPU busy, and never as a pickle."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import sitefold as package
from commands import TORCHRUN, Command
from job_folders import write_job
from sitefold.data.splits import SplitRecord
from sitefold.metrics.score import Evaluation, Score
from sitefold.runtime.ranks import from_bytes, to_bytes, unpacked
from sitefold.runtime.spec import SiteSpec

# The default group takes CUDA tensors alone, as NCCL does. So none of this can go through it.
PROGRAM = """
import torch
from sitefold.runtime.ranks import Ranks

torch.distributed.distributed_c10d._tensor_to_object = None  # where every collective on objects unpickles
torch.distributed.init_process_group("cuda:gloo")
ranks = Ranks.current(torch.device("cpu"))
assert ranks.broadcast(ranks.rank + 7) == 7
assert ranks.broadcast('x' * 99 * ranks.first) == 'x' * 99
assert ranks.gather("x" * 99 * ranks.rank) == ["", "x" * 99]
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


def sent(value):
    return from_bytes(to_bytes(value), torch.device("cpu"))


def test_values_arrive_with_their_types_and_bits():
    spec = SiteSpec(role="local", site="a", table={"train": {"lr": 0.1 + 0.2}}, app=Path("/app"), folder=Path())
    plain = [None, True, 2**256, -0.0, 5e-324, float("inf"), "\udcff\xe9", b"\0\xff", {"a"}, Counter({(1, 2): 3})]
    values = [*plain, spec, Evaluation(Score(samples=2, sums={"loss": float("nan")}), [(0, 1, 2)])]
    assert repr(sent(values)) == repr(values)
    tensors = [torch.rand(3, 2).T, torch.rand(2).bfloat16(), torch.empty(0, 4), torch.tensor(True)]
    torch.testing.assert_close(sent(tensors), tensors, rtol=0, atol=0)
    record = sent(SplitRecord("run", np.array([-(2**63), 2**63 - 1])))
    assert (record.trained.tolist(), record.held_out.dtype) == ([-(2**63), 2**63 - 1], np.int64)


@pytest.mark.parametrize(
    "named", [("argparse", "Namespace"), ("sitefold.runtime.ranks", "load"), ("sitefold.runtime.spec", "BaseModel")]
)
def test_only_sitefolds_own_records_are_filled_in(named):
    with pytest.raises(TypeError):
        unpacked(["record", [*named, ["dict", []]]], {}, torch.device("cpu"))


def test_the_source_calls_nothing_that_unpickles():
    unpickling = re.compile(
        r"(gather|broadcast|scatter|send|recv)_object|(import|from) \w*(pickle|dill|shelve|marshal|joblib)\b"
        r"|allow_pickle|torch\.load\((?!.*weights_only=True)"
        r"|multiprocessing\.(connection|managers)|distributed\.(elastic|rpc|run)"
    )
    root = Path(package.__file__).parent
    found = {file.relative_to(root).as_posix() for file in root.rglob("*.py") if unpickling.search(file.read_text())}
    assert found == {"data/built_in.py"}  # CIFAR-10's own files, of which it builds only the arrays


LISTENERS = """
import psutil, torch

def build(n):
    sockets = [one.laddr.ip for one in psutil.Process().net_connections() if one.status == "LISTEN"]
    print(f"rank {torch.distributed.get_rank()} listens on {sorted(set(sockets))}", flush=True)
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, n))
"""


@pytest.mark.slow
def test_a_site_of_one_node_listens_on_loopback_only(tmp_path, forks):
    settings = {"model.name": "listeners:build", "train.ranks": 2, "train.steps": 2, "federation.rounds": 1}
    write_job(tmp_path / "job", settings | {"train.device": "cpu"}, code={"listeners.py": LISTENERS})
    forks.sitefold("train", "job", "--out", "run", cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": "no-such-interface"})
    seen = re.findall(r"rank (\d) listens on (\[.*?])", (tmp_path / "run/sites/local/site.log").read_text())
    assert set(seen) == {("0", "['127.0.0.1']"), ("1", "['127.0.0.1']")}
