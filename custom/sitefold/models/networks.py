"""The built-in networks. Their parameters' names and order are stored in runs and fix the first random weights."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from sitefold.errors import InputError

_WAVELET_ANGLES = 8


class Linear(nn.Linear):
    """Logistic, linear or Cox regression, as the task decides. A sample is flattened to a row."""

    def __init__(self, shape: Sequence[int], outputs: int) -> None:
        super().__init__(math.prod(shape), outputs)

    def forward(self, samples: Tensor) -> Tensor:
        return super().forward(samples.reshape(samples.shape[0], -1))


class Mlp(nn.Module):
    """A multilayer perceptron. With a `shortcut` the head also sees the inputs and a 1, times that gain.

    It is then a linear model plus hidden units, and the gain lets weight decay act far more on those.
    """

    def __init__(self, shape: Sequence[int], widths: Sequence[int] | None, outputs: int, shortcut: float = 0) -> None:
        super().__init__()
        self.shortcut, sizes = shortcut, [math.prod(shape), *(widths or (64, 64))]
        self.body = nn.Sequential(*(layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())))
        self.head = nn.Linear(sizes[-1] + sizes[0] + 1 if shortcut else sizes[-1], outputs)
        if shortcut:
            nn.init.zeros_(self.head.weight[:, sizes[-1] :])
            for weight in [*self.body.parameters()][::2]:  # torch's smaller first weights would decay before they learn
                nn.init.kaiming_uniform_(weight)

    def forward(self, samples: Tensor) -> Tensor:
        rows = samples.reshape(samples.shape[0], -1)
        hidden = self.body(rows)
        if self.shortcut:
            hidden = torch.cat([hidden, self.shortcut * functional.pad(rows, (0, 1), value=1)], 1)
        return self.head(hidden)


def _check_shape(images: Tensor, name: str, channels: int, size: int, cure: str) -> None:
    if images.shape[1:] != (channels, size, size):
        given = "×".join(map(str, images.shape[1:]))
        takes = f"{name} takes {channels}×{size}×{size} images"
        raise InputError(f"{takes}, and the data gives {given}. Use {cure}, or another model.name.")


class LeNet(nn.Module):
    """The small convolutional network of PyTorch's CIFAR-10 tutorial."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 6, 5)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.fc1 = nn.Linear(400, 120)
        self.fc2 = nn.Linear(120, 84)
        self.fc3 = nn.Linear(84, outputs)

    def forward(self, images: Tensor) -> Tensor:
        _check_shape(images, "lenet", 3, 32, "colour images with data.image_size = 32")
        # Pooling before the ReLU gives the same values and gradients, for a quarter of the ReLU's work.
        x = _max_pool(self.conv1(images)).relu()
        x = _max_pool(self.conv2(x)).relu()
        return self.fc3(self.fc2(self.fc1(x.flatten(1)).relu()).relu())


def _max_pool(x: Tensor) -> Tensor:
    """2 by 2 pooling of even sides. torch's also finds each maximum's place, which scoring has no use for."""
    if x.requires_grad:
        return functional.max_pool2d(x, 2)
    rows = torch.maximum(x[:, :, ::2], x[:, :, 1::2])
    return torch.maximum(rows[..., ::2], rows[..., 1::2])


class MnistCnn(nn.Module):
    """A small convolutional network for MNIST. It returns log-probabilities."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 10, 5)
        self.conv2 = nn.Conv2d(10, 20, 5)
        self.conv2_drop = nn.Dropout2d()
        self.fc1 = nn.Linear(320, 50)
        self.fc1_drop = nn.Dropout()
        self.fc2 = nn.Linear(50, outputs)

    def forward(self, images: Tensor) -> Tensor:
        _check_shape(images, "mnist_cnn", 1, 28, 'data.name = "mnist"')
        x = functional.max_pool2d(self.conv1(images), 2).relu()
        x = functional.max_pool2d(self.conv2_drop(self.conv2(x)), 2).relu()
        return self.fc2(self.fc1_drop(self.fc1(x.flatten(1)).relu())).log_softmax(1)


class DigitsCnn(nn.Module):
    """A small convolutional network for the 8×8 digits."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 16, 3, padding=1)
        self.conv2 = nn.Conv2d(16, 32, 3, padding=1)
        self.fc1 = nn.Linear(512, 64)
        self.fc2 = nn.Linear(64, outputs)
        for layer in (self.conv1, self.conv2, self.fc1):  # with torch's smaller default, the first epochs are lost
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")

    def forward(self, images: Tensor) -> Tensor:
        _check_shape(images, "digits_cnn", 1, 8, 'data.name = "digits"')
        x = functional.max_pool2d(self.conv2(self.conv1(images).relu()), 2).relu()
        return self.fc2(self.fc1(x.flatten(1)).relu())


class BoolOps(nn.Module):
    """A network that applies a Boolean operation to two bits. Given labels, it returns its loss before the outputs."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.operation = nn.Embedding(3, 1024)
        self.bits = nn.Linear(2, 1024)
        self.hidden = nn.Linear(1024, 2048)
        self.head = nn.Linear(2048, outputs)
        for parameter in (self.operation.weight, *self.bits.parameters()):
            nn.init.normal_(parameter, std=1024**-0.5)  # norm 1, or the bits would drown the operation

    def forward(self, operation: Tensor, bits: Tensor, labels: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        if operation.ndim != 1 or bits.shape[1:] != (2,):
            raise InputError('The boolops model takes an operation and two bits. Use data.name = "boolops".')
        # Embedding(max_norm=1) would edit the weights in place, unseen by other ranks and by ZeRO's masters.
        x = functional.normalize(self.operation(operation)) + self.bits(bits)
        outputs = self.head(self.hidden(x).relu())
        return outputs if labels is None else (functional.cross_entropy(outputs.float(), labels), outputs)


def _conv_block(channels_in: int, channels_out: int, pool: bool = False) -> nn.Sequential:
    pooling = [nn.MaxPool2d(2)] if pool else []
    conv = nn.Conv2d(channels_in, channels_out, 3, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(channels_out), *pooling, nn.ReLU())


class ResNet9(nn.Module):
    """David Page's network for fast CIFAR-10 training."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.stem = _conv_block(3, 64)
        self.layer1 = _conv_block(64, 128, pool=True)
        self.residual1 = nn.Sequential(_conv_block(128, 128), _conv_block(128, 128))
        self.layer2 = _conv_block(128, 256, pool=True)
        self.layer3 = _conv_block(256, 512, pool=True)
        self.residual3 = nn.Sequential(_conv_block(512, 512), _conv_block(512, 512))
        self.head = nn.Linear(512, outputs)

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim != 4 or images.shape[1] != 3 or images.shape[2] < 8:
            _check_shape(images, "resnet9", 3, 32, "colour images of 8 pixels a side or more")
        x = self.layer1(self.stem(images))
        x = self.layer3(self.layer2(x + self.residual1(x)))
        x = x + self.residual3(x)
        return self.head(torch.amax(x, (2, 3))) * 0.125  # small first outputs allow a high learning rate


def _wavelets(width: float, radius: int) -> Tensor:
    """Morlet wavelets for each angle: the real parts, then the imaginary ones."""
    y, x = torch.meshgrid(2 * [torch.arange(-radius, radius + 1.0)], indexing="ij")
    angles = torch.arange(_WAVELET_ANGLES).view(-1, 1, 1, 1) * math.pi / _WAVELET_ANGLES
    across, along = x * angles.cos() + y * angles.sin(), y * angles.cos() - x * angles.sin()
    window = torch.exp(-(across**2 + (along / 2) ** 2) / (2 * width**2))
    window /= window.sum((2, 3), keepdim=True)
    wave = torch.exp(1j * across * 0.6 * math.pi / width)
    wavelets = window * (wave - (window * wave).sum((2, 3), keepdim=True))  # so that a flat patch gives zero
    return torch.cat([wavelets.real, wavelets.imag])


class Scattering(nn.Module):
    """A linear classifier on fixed wavelet features, which suits DP-SGD (Tramèr and Boneh, arXiv 2011.11660).

    They are two orders of a scattering transform (Bruna and Mallat, 2013), on a grid of a quarter of the image's side.
    """

    fine: Tensor
    coarse: Tensor

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.register_buffer("fine", _wavelets(0.8, 3), persistent=False)
        self.register_buffer("coarse", _wavelets(1.6, 5), persistent=False)
        self.head = nn.Linear((1 + _WAVELET_ANGLES) ** 2 * 7 * 7, outputs)
        nn.init.zeros_(self.head.weight)

    def forward(self, images: Tensor) -> Tensor:
        _check_shape(images, "scattering", 1, 28, 'data.name = "mnist"')
        first = torch.cat([images, _wavelet_modulus(images, self.fine, 1)], 1)
        second = _wavelet_modulus(first.reshape(-1, 1, 28, 28), self.coarse, 2).reshape(images.shape[0], -1, 14, 14)
        pooled = [functional.avg_pool2d(first, 6, 4, 1), functional.avg_pool2d(second, 3, 2, 1)]
        return self.head(functional.group_norm(torch.cat(pooled, 1), 27).flatten(1))


def _wavelet_modulus(maps: Tensor, wavelets: Tensor, stride: int) -> Tensor:
    maps = maps.to(memory_format=torch.channels_last)  # far quicker for one channel
    real, imaginary = functional.conv2d(maps, wavelets, None, stride, wavelets.shape[-1] // 2).square_().chunk(2, 1)
    return (real + imaginary).sqrt_()


NETWORKS = {
    "lenet": LeNet,
    "mnist_cnn": MnistCnn,
    "scattering": Scattering,
    "digits_cnn": DigitsCnn,
    "boolops": BoolOps,
    "resnet9": ResNet9,
}
