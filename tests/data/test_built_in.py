import gzip
import hashlib
import http.server
import io
import pickle
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from data_support import read, whole, write_images
from sitefold.config.schema import Data
from sitefold.data import agreement, built_in
from sitefold.data.kinds import Cifar10, Mnist
from sitefold.data.source import prepare_files
from sitefold.errors import InputError


def test_digits_have_a_fixed_test_part_whatever_the_seed():
    first, second = whole(Data(name="digits"), seed=0), whole(Data(name="digits"), seed=1)
    assert (len(first.train), len(first.test)) == (1442, 355)
    assert torch.equal(read(first.test).inputs[0], read(second.test).inputs[0])
    zero = read(first.train, [0])
    assert zero.labels.tolist() == [0]
    assert ((zero.inputs[0][0, 0, 0] + 1) * 8).round().tolist() == [0, 0, 5, 13, 9, 1, 0, 0]


def test_a_built_in_set_can_be_resized_and_coloured_for_an_imagenet_model():
    batch = read(whole(Data(name="digits", image_size=20, normalize="imagenet")).train, [0, 1])
    assert batch.inputs[0].shape == (2, 3, 20, 20)
    assert batch.inputs[0][0, :, 0, 0].tolist() == pytest.approx([-0.485 / 0.229, -0.456 / 0.224, -0.406 / 0.225])


def test_boolops_is_scored_on_exactly_the_truth_table():
    batch = read(whole(Data(name="boolops")).test)
    assert batch.inputs[0].tolist() == [0] * 4 + [1] * 4 + [2] * 4
    assert batch.inputs[1].tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]] * 3
    assert batch.labels.tolist() == [0, 0, 0, 1, 0, 1, 1, 1, 0, 1, 1, 0]
    with pytest.raises(InputError, match="script of your own"):
        prepare_files(Data(name="boolops"), [])


@pytest.mark.parametrize("name", ["cifar10", "mnist"])
def test_an_absent_set_names_the_cures_when_offline(tmp_path, monkeypatch, name):
    monkeypatch.setenv("SITEFOLD_DATA", str(tmp_path))
    with pytest.raises(InputError, match=r"SITEFOLD_DATA.*unset SITEFOLD_OFFLINE.*jobs/digits_ddp"):
        agreement.preflight(Data(name=name))


def test_cifar_folders_keep_the_usual_labels_and_other_data_is_refused(tmp_path):
    write_images(tmp_path, ["train/Truck/1.png", "train/bird/1.png", "test/cat/1.png"])
    assert whole(Data(path=str(tmp_path))).train.class_labels().tolist() == [2, 9]
    write_images(tmp_path, ["train/zebra/1.png"])
    with pytest.raises(InputError, match=r"not CIFAR-10.*zebra"):
        whole(Data(path=str(tmp_path)))


def cifar_archive(planes):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for label, name in enumerate(Cifar10.files):
            content = pickle.dumps({"data": planes.reshape(1, -1), "labels": [label]}, protocol=3)
            member = tarfile.TarInfo(f"{Cifar10.folder}/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return archive.getvalue()


def idx(array):
    return gzip.compress(bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes())


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Puts these files on a loopback server, in place of the real addresses."""
    served = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(served[self.path[1:]])

        def log_message(self, *arguments):
            pass

    def offer(files):
        served.update(files)
        sources = [
            (f"http://127.0.0.1:{server.server_port}/{name}", hashlib.md5(files[name]).hexdigest()) for name in files
        ]
        monkeypatch.setattr(built_in, "_sources", lambda name: sources)
        return served

    monkeypatch.setenv("SITEFOLD_DATA", str(tmp_path))
    monkeypatch.setenv("SITEFOLD_OFFLINE", "0")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield offer
        server.shutdown()


def test_cifar_is_downloaded_once_for_all_who_ask_together(serve, caplog):
    planes = np.random.default_rng(0).integers(0, 256, (3, 32, 32), np.uint8)
    serve({"cifar-10-python.tar.gz": cifar_archive(planes)})
    with caplog.at_level("INFO", built_in.log.name), ThreadPoolExecutor(4) as pool:
        sites = list(pool.map(whole, [Data()] * 4))
    assert caplog.text.count("Downloading") == 1
    for site in sites:
        assert (read(site.train).labels.tolist(), read(site.test).labels.tolist()) == ([0, 1, 2, 3, 4], [5])
        torch.testing.assert_close(read(site.test).inputs[0][0], torch.from_numpy(planes) / 127.5 - 1)


def test_a_bad_download_leaves_nothing_and_the_next_one_works(serve, tmp_path):
    images, labels = idx(np.full((2, 28, 28), 255, np.uint8)), idx(np.array([7, 3], np.uint8))
    files = {f"{name}.gz": images if "images" in name else labels for name in Mnist.files}
    serve(files)["t10k-labels-idx1-ubyte.gz"] = labels[:-3]
    with pytest.raises(InputError, match=r"does not match the known hash.*jobs/digits_ddp"):
        whole(Data(name="mnist"))
    assert Mnist().find(Data(name="mnist")) is None
    serve(files)
    batch = read(whole(Data(name="mnist")).test)
    assert batch.labels.tolist() == [7, 3]
    assert batch.inputs[0].unique().tolist() == pytest.approx([(1 - 0.1307) / 0.3081])
    (file := tmp_path / "MNIST/raw/train-images-idx3-ubyte").write_bytes(file.read_bytes()[:-1])
    with pytest.raises(InputError, match="raw: a file is cut short"):
        whole(Data(name="mnist"))


def test_a_server_that_never_answers_fails_by_the_timeout(tmp_path, monkeypatch):
    monkeypatch.setenv("SITEFOLD_OFFLINE", "0")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(built_in, "TIMEOUT_SECONDS", 0.1)
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as silent:
        monkeypatch.setattr(
            built_in, "_sources", lambda name: [(f"http://127.0.0.1:{silent.server_port}/a.tar.gz", "")]
        )
        with pytest.raises(InputError, match=r"timed out.*jobs/digits_ddp"):
            whole(Data(path=str(tmp_path)))


def test_real_mnist(real_data):
    real_data("MNIST")
    site = whole(Data(name="mnist"))
    assert (len(site.train), len(site.test)) == (60_000, 10_000)
    assert site.train.class_labels()[:5].tolist() == [5, 0, 4, 1, 9]
    inputs = read(site.test).inputs[0]
    assert (inputs.mean().item(), inputs.std().item()) == pytest.approx((0, 1), abs=0.02)


def test_real_cifar_pixels_and_labels_are_those_of_the_files(real_data):
    root = real_data("cifar10")
    batch = read(whole(Data(limit=100)).test)
    pixels = ((batch.inputs[0] + 1) * 127.5).round().byte().permute(0, 2, 3, 1).numpy()
    ships = {np.asarray(Image.open(file)).tobytes() for file in root.glob("test/ship/*")}
    assert [picture.tobytes() in ships for picture in pixels] == (batch.labels == 8).tolist()
    assert (batch.labels == 8).any()
