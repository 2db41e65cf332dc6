import sys
import types

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

from data_support import CPU, read, whole
from sitefold.config.schema import Data, Model
from sitefold.data.base import Request
from sitefold.errors import InputError
from sitefold.models.building import build_model
from sitefold.tasks.objective import choose_objective, objective_for, score_batch
from sitefold.tasks.trial import examine
from sitefold.tensors import Batch


def build(name="lenet", outputs=10, seed=0, initial=True, **settings):
    return build_model(Model(name=name, **settings), outputs, seed, initial)


def figures(forward, batch, **settings):
    with torch.no_grad():
        task = choose_objective(Model(**settings), batch.labels)
        examine(task, forward, batch, None)
        return score_batch(task, forward, batch).as_score(len(batch)).figures()


def same_weights(first, second):
    return {key: torch.equal(tensor, second.state_dict()[key]) for key, tensor in first.state_dict().items()}


@pytest.fixture
def theirs(monkeypatch):
    """The module that "theirs:NAME" finds."""
    monkeypatch.setitem(sys.modules, "theirs", module := types.SimpleNamespace())
    return module


def test_a_model_depends_on_its_seed_alone():
    state = torch.get_rng_state()
    assert all(same_weights(build(), build()).values())
    assert not any(same_weights(build(), build(seed=1)).values())
    assert torch.equal(torch.get_rng_state(), state)


def test_lenet_is_the_tutorials_network():
    model, images = build(), torch.randn(4, 3, 32, 32)
    relu, pool = nn.ReLU(), nn.MaxPool2d(2)
    plain = nn.Sequential(
        model.conv1, relu, pool, model.conv2, relu, pool, nn.Flatten(), model.fc1, relu, model.fc2, relu, model.fc3
    )
    assert sum(parameter.numel() for parameter in model.parameters()) == 62_006
    assert torch.equal(model(images), plain(images))
    with torch.no_grad():
        assert torch.equal(model(images), plain(images))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("mnist_cnn", (1, 28, 28)),
        ("scattering", (1, 28, 28)),
        ("resnet9", (3, 32, 32)),
        ("torchvision:squeezenet1_1", (3, 32, 32)),
        ("timm:test_resnet", (3, 32, 32)),
    ],
)
def test_every_kind_of_model_gets_a_head_of_the_right_size(name, shape):
    batch = Batch.of((torch.randn(2, *shape).contiguous(memory_format=torch.channels_last),), torch.tensor([0, 6]))
    model, task = build(name, outputs=7).eval(), choose_objective(Model(name=name), batch.labels)
    outputs = task.call(model, batch.inputs)
    assert outputs.shape == (2, 7)
    torch.testing.assert_close(task.run(model, batch)[0].sum, functional.cross_entropy(outputs, batch.labels) * 2)


@pytest.mark.parametrize(
    ("name", "data", "optimizer", "epochs", "least"),
    [
        ("digits_cnn", "digits", lambda weights: torch.optim.SGD(weights, 0.02, 0.9), 6, 0.9),
        ("boolops", "boolops", lambda weights: torch.optim.Adam(weights, 1e-3, fused=True), 2, 1.0),
    ],
)
def test_the_small_models_learn(name, data, optimizer, epochs, least):
    site = whole(Data(name=data))
    task = objective_for(Model(name=name), site.train)
    model = build(name, outputs=10 if data == "digits" else 2)
    optimizer, rng = optimizer(model.parameters()), torch.Generator().manual_seed(0)
    requests = (
        Request(rows, epoch)
        for epoch in range(epochs)
        for rows in torch.randperm(len(site.train), generator=rng).split(32)
    )
    for batch in site.train.batches(requests, CPU):
        optimizer.zero_grad()
        (task.run(model, batch)[0].sum / len(batch)).backward()
        optimizer.step()
    trained = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    assert figures(model, read(site.test), name=name)["accuracy"] >= least
    torch.testing.assert_close(model.state_dict(), trained, rtol=0, atol=0)


def test_data_of_the_wrong_shape_is_explained():
    with pytest.raises(InputError, match="lenet takes 3×32×32 images, and the data gives 1×8×8"):
        build()(torch.zeros(2, 1, 8, 8))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "torchvision:resnet5O"}, "Did you mean 'resnet50'"),
        ({"name": "timm:resnet18x"}, "Did you mean 'resnet18"),
        ({"name": "timm:resnet18.a1_in1"}, "Did you mean 'resnet18.a1_in1k'"),
        ({"name": "torchvision:squeezenet1_1", "pretrained": True}, "SITEFOLD_OFFLINE forbids"),
        ({"name": "timm:test_resnet", "pretrained": True}, "SITEFOLD_OFFLINE forbids"),
        ({"freeze": ["conv_1"]}, "Did you mean 'conv1'"),
        ({"freeze": ["*"]}, "nothing left to train"),
        ({"checkpoint": "/no/such.pt"}, "there is no file"),
    ],
)
def test_bad_model_settings_name_the_cure(settings, message, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match=message):
        build(**settings)


def test_freezing_by_module_pattern_and_parameter():
    model = build(freeze=["conv*", "fc1", "fc2.bias"])
    assert [key for key, weight in model.named_parameters() if weight.requires_grad] == [
        "fc2.weight",
        "fc3.weight",
        "fc3.bias",
    ]


def test_a_checkpoint_loads_once_and_a_head_of_another_size_is_replaced(tmp_path, caplog):
    trained, path = build(seed=5), str(tmp_path / "lenet.safetensors")
    save_file(trained.state_dict(), path)
    assert all(same_weights(build(checkpoint=path), trained).values())
    assert not any(same_weights(build(checkpoint=path, initial=False), trained).values())
    with caplog.at_level("INFO", "sitefold.models"):
        smaller = build(outputs=3, checkpoint=path)
    assert [key for key, same in same_weights(smaller, trained).items() if not same] == ["fc3.weight", "fc3.bias"]
    assert "head of 10 outputs" in caplog.text


def test_a_training_scripts_checkpoint_loads_and_misfits_do_not(tmp_path):
    trained, path = build(seed=5), str(tmp_path / "last.pt")
    torch.save({"epoch": 3, "state_dict": nn.ModuleDict({"module": trained}).state_dict()}, path)
    assert all(same_weights(build(checkpoint=path), trained).values())
    for content, message in [
        (trained.state_dict() | {"fc2.bias": torch.zeros(5)}, r"fc2\.bias is \[5\], not \[84\]"),
        (build("digits_cnn").state_dict(), r"it lacks fc3\.weight"),
        (trained, "holds more than tensors"),
    ]:
        torch.save(content, path)
        with pytest.raises(InputError, match=message):
            build(checkpoint=path)


def test_pretrained_torchvision_weights_come_from_its_cache_when_offline(tmp_path, monkeypatch):
    from torchvision.models import SqueezeNet1_1_Weights, squeezenet1_1

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (folder := tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(
        (published := squeezenet1_1()).state_dict(), folder / SqueezeNet1_1_Weights.DEFAULT.url.rpartition("/")[2]
    )
    same = same_weights(build("torchvision:squeezenet1_1", pretrained=True), published)
    assert [key for key in same if not same[key]] == ["classifier.1.weight", "classifier.1.bias"]


def test_a_users_model_may_flatten_with_view(theirs):
    theirs.build = lambda outputs: nn.Linear(12, outputs, dtype=torch.float64)
    model, images = build("theirs:build", outputs=3), torch.randn(5, 3, 2, 2)
    inputs = (images.contiguous(memory_format=torch.channels_last),)
    outputs = choose_objective(Model(name="theirs:build"), images).call(lambda x: model(x.view(5, 12)), inputs)
    assert torch.equal(outputs, model(images.flatten(1)))


def test_score_sums_over_samples_in_one_call():
    calls, scores = [], torch.tensor([[2.0, 0], [0, 1], [3, 0]], dtype=torch.bfloat16)
    batch = Batch.of((scores,), torch.tensor([0, 0, 0]))
    found = figures(lambda x: calls.append(x) or x, batch)
    assert len(calls) == 3  # the trial makes two
    loss = (0.126928 + 1.313262 + 0.048587) / 3
    assert found == pytest.approx({"accuracy": 2 / 3, "specificity": 2 / 3, "loss": loss, "samples": 3})


@pytest.mark.parametrize("label_shape", [(3,), (3, 1)])
@pytest.mark.parametrize("output_shape", [(3,), (3, 1)])
@pytest.mark.parametrize(("loss", "expected"), [(None, 5), ("l1", 3), ("theirs:mean", 5), ("theirs:each", 5)])
def test_regression_never_broadcasts(theirs, label_shape, output_shape, loss, expected):
    theirs.each = lambda outputs, labels: (outputs - labels) ** 2
    theirs.mean = lambda outputs, labels: theirs.each(outputs, labels).mean()
    theirs.metrics = lambda outputs, labels: {"mae": (outputs - labels).abs(), "top": 2.0}
    batch = Batch.of((torch.tensor([1.0, 2, 3]).view(output_shape),), torch.tensor([1.0, 3, 5]).view(label_shape))
    found = figures(nn.Identity(), batch, loss=loss, metrics="theirs:metrics")
    built_in = {"rmse": (5 / 3) ** 0.5, "r2": 1 - 5 / 8}
    assert found == pytest.approx({"loss": expected / 3, "mae": 1, "top": 2, "samples": 3} | built_in)


def test_a_models_own_loss_with_or_without_outputs():
    batch, expected = Batch.of((torch.eye(2),), torch.tensor([0, 0])), {"loss": 1.5, "samples": 2}
    assert figures(lambda x, y: torch.tensor(1.5), batch, loss="own") == expected
    with_outputs = figures(lambda x, y: (torch.tensor(1.5), x), batch, loss="own", returns="logits")
    assert with_outputs == expected | {"accuracy": 0.5, "specificity": 0.5}


def test_a_loss_that_does_not_fit_is_explained(theirs):
    batch = Batch.of((torch.zeros(4, 3),), torch.arange(4.0))
    with pytest.raises(InputError, match=r"outputs of shape \[4, 3\].*labels of shape \[4\]"):
        figures(nn.Identity(), batch)
    theirs.loss = lambda outputs, labels: outputs.sum(0)
    with pytest.raises(InputError, match=r"shape \[3\] for 4 samples"):
        figures(nn.Identity(), batch, loss="theirs:loss", returns="logits")


def test_a_users_model_gets_its_widths_if_it_takes_them(monkeypatch):
    module = types.SimpleNamespace(wide=lambda outputs, widths: nn.Linear(*widths), plain=nn.LayerNorm)
    monkeypatch.setitem(sys.modules, "sized", module)
    assert build_model(Model(name="sized:wide", widths=[3, 5]), 2, 0, True).weight.shape == (5, 3)
    with pytest.raises(InputError, match="has no argument `widths`"):
        build_model(Model(name="sized:plain", widths=[3]), 2, 0, True)
