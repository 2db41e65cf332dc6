"""How uint8 pictures become a model's input, a batch at a time on any device."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sitefold.config.declarations import kind_of
from sitefold.config.schema import Data
from sitefold.data import preprocessing_of, rules_of
from sitefold.data.images.decoding import Decoding
from sitefold.data.kinds import PublicImages
from sitefold.data.loading import put, send, take
from sitefold.data.splits import Indices, sample_bits

LARGEST_SMALL_SIZE = 64
Statistics = tuple[tuple[float, ...], tuple[float, ...]]  # the mean and the deviation: of each colour, or of all
_MEAN_AND_DEVIATION: dict[str, Statistics] = {
    "unit": ((0.0,), (1.0,)),
    "symmetric": ((0.5,), (0.5,)),
    "mnist": ((0.1307,), (0.3081,)),
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}


@dataclass(frozen=True)
class ImagePreprocessing:
    """Preprocessing and augmentation, from the settings and the run's record: alike at all sites and in `predict`."""

    size: int  # of the uint8 pictures
    channels: int
    shift: int  # the padding of the random crop of small pictures
    flip: bool  # mirror at random in training
    crop: bool  # a file gives its centre or a random part, not its whole picture
    shrinks: bool  # augmentation keeps the whole picture in view
    normalize: Statistics
    input_size: int
    augment: bool
    reflect: bool
    bgr: bool
    decoding: Decoding

    @classmethod
    def of(cls, data: Data) -> "ImagePreprocessing":
        stored, whole = preprocessing_of(data), rules_of(data).whole_inputs
        asked = data.image_size or stored.size
        side = asked or 224
        size, channels, shift, usual, flips = side, 3, side // 8, "imagenet", not whole
        if isinstance(kind := kind_of(data.name), PublicImages):
            size, channels, shift, usual, flips = kind.side, kind.channels, kind.shift, kind.normalize, kind.flips
        is_own, crop = not isinstance(kind, PublicImages), data.crop or not whole
        usual_flip = data.augment and flips
        normalize = _MEAN_AND_DEVIATION[data.normalize or usual]
        if stored.mean and stored.deviation and not data.normalize:
            normalize = tuple(stored.mean), tuple(stored.deviation)
            channels = len(stored.mean) if is_own and whole else channels  # some models take grey
        flip, shrinks = usual_flip if data.flip is None else data.flip, data.augment and is_own and not crop
        rest = data.augment, data.padding == "reflect", stored.bgr, Decoding.of(data)
        return cls(size, channels, shift, flip, crop, shrinks, normalize, asked or size, *rest)

    @property
    def small(self) -> bool:
        """Small pictures are decoded once, and kept."""
        return self.size <= LARGEST_SMALL_SIZE

    @property
    def crops_as_it_decodes(self) -> bool:
        return self.augment and self.crop and not self.small

    def inputs(self, pixels: Tensor, rows: Indices, seed: int | None) -> Tensor:
        """fp32 NCHW in channels_last, from uint8 NHWC, which it may change. Only training gives a seed."""
        if seed is not None and not self.crops_as_it_decodes:
            pixels = self._augmented(pixels, (sample_bits(seed, rows) >> 1).astype(np.int64))
        if len(self.normalize[0]) == 3:
            pixels = pixels.expand(-1, -1, -1, 3)
        scale, offset = _line_factors(self.normalize, self.size, pixels.shape[3], pixels.device)
        floats = pixels.to(torch.float32, memory_format=torch.contiguous_format).mul_(scale).add_(offset)
        inputs = (floats.flip(3) if self.bgr else floats).permute(0, 3, 1, 2)
        if self.input_size != self.size:
            inputs = functional.interpolate(inputs, self.input_size, mode="bilinear", antialias=True)
        return inputs.contiguous(memory_format=torch.channels_last)

    def _augmented(self, pixels: Tensor, bits: Indices) -> Tensor:
        if self.augment:
            pixels = self._shrunk(pixels, bits) if self.shrinks else self._shifted(pixels, bits)
        if self.flip and len(flipped := np.flatnonzero(bits & 1)):
            mirrored = take(pixels, flipped).permute(0, 3, 1, 2).flip(3).permute(0, 2, 3, 1)  # torch vectorises this
            put(pixels, flipped, mirrored)
        return pixels

    def _shrunk(self, pixels: Tensor, bits: Indices) -> Tensor:
        """Each picture whole, in a random margin of up to an eighth of its side."""
        margin, *places = ((bits[:, None] >> at & 0xFFFF) / 0xFFFF for at in (1, 17, 33))
        centres = (2 * np.arange(self.size) + 1) / self.size - 1  # of the pixels, where the picture spans -1 to 1
        lines = np.stack([centres + margin / 8 * (centres + 2 * place - 1) for place in places], dtype=np.float32)
        across, down = send(torch.from_numpy(lines), pixels.device)
        grid = torch.stack(torch.broadcast_tensors(across[:, None], down[:, :, None]), 3)
        planes, padding = pixels.permute(0, 3, 1, 2).float(), "reflection" if self.reflect else "zeros"
        return functional.grid_sample(planes, grid, padding_mode=padding, align_corners=False).permute(0, 2, 3, 1)

    def _shifted(self, pixels: Tensor, bits: Indices) -> Tensor:
        """Not torchvision's crop and flip: for 128 CIFAR-10 images they take 7 ms of CPU time, and this 0.24 ms."""
        count, size, _, channels = pixels.shape
        padded = self._pad(pixels)
        picture_step, line_step, pixel_step, _ = padded.stride()
        places = 2 * self.shift + 1
        starts = np.arange(count) * picture_step + (bits >> 1) % places * line_step + (bits >> 32) % places * pixel_step
        # Every possible crop is a window on the flat buffer, so one indexing call copies whole lines for the batch.
        reach = (size - 1) * line_step + size * pixel_step
        windows = padded.as_strided((padded.numel() - reach + 1, size, size * channels), (1, line_step, 1))
        return take(windows, starts).view_as(pixels)

    def _pad(self, pixels: Tensor) -> Tensor:
        """Not `functional.pad`: to reflect 128 CIFAR-10 images it takes 1.4 ms of CPU time, and this 0.3 ms."""
        count, size, _, channels = pixels.shape
        pad, end = self.shift, self.shift + size
        padded = pixels.new_zeros(count, end + pad, end + pad, channels)
        padded[:, pad:end, pad:end] = pixels
        if self.reflect:
            mirrored = pixels.permute(0, 3, 1, 2).flip(3).permute(0, 2, 3, 1)
            padded[:, pad:end, :pad] = mirrored[:, :, size - pad - 1 : size - 1]
            padded[:, pad:end, end:] = mirrored[:, :, 1 : pad + 1]
            padded[:, :pad] = padded[:, pad + 1 : 2 * pad + 1].flip(1)
            padded[:, end:] = padded[:, size - 1 : end - 1].flip(1)
        return padded


@lru_cache
def _line_factors(normalize: Statistics, size: int, channels: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Scale and offset, repeated along a line: broadcasting over three channels alone would not vectorise."""
    mean, deviation = (torch.tensor(values, dtype=torch.float64) for values in normalize)
    scale, offset = (
        factor.float().expand(size, channels).contiguous().to(device)
        for factor in (1 / (255 * deviation), -mean / deviation)
    )
    return scale, offset
