"""A small GPT that predicts a text's next byte, and a loader that cuts a book into windows for it."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import sitefold

CONTEXT = 64  # bytes in a window
HEADS = 4


def load(path: Path, train: bool) -> TensorDataset:
    """A file's windows. Each is its own labels, which the task `generate` shifts by one."""
    text = bytearray((path / ("train.txt" if train else "test.txt")).read_bytes())
    windows = torch.frombuffer(text, dtype=torch.uint8).unfold(0, CONTEXT, CONTEXT).long()
    return TensorDataset(windows, windows)


class Block(nn.Module):
    """Causal self-attention, then a perceptron, each added to its input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_heads = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.from_heads = nn.Linear(width, width, bias=False)
        wider, narrower = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        self.perceptron = nn.Sequential(nn.LayerNorm(width), wider, nn.GELU(), narrower)

    def forward(self, states: Tensor, bias: Tensor) -> Tensor:
        queries, keys, values = self.to_heads(states).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(queries, keys, values, bias)
        states = states + self.from_heads(attended.transpose(1, 2).flatten(2))
        return states + self.perceptron(states)


class GPT(nn.Module):
    """Scores each next byte by the embedding that reads it."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256, bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=width**-0.5)

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.embedding(tokens)
        bias = distance_bias(tokens.shape[1], tokens.device).to(states.dtype)
        for block in self.blocks:
            states = block(states, bias)
        return self.head(self.norm(states))


def distance_bias(length: int, device: torch.device) -> Tensor:
    """ALiBi (Press et al., arXiv 2108.12409): each head attends less to bytes further back, and none to later ones."""
    places, slopes = torch.arange(length, device=device), 2 / 3 ** torch.arange(HEADS, device=device)
    back = places[:, None] - places
    return (-slopes.view(1, HEADS, 1, 1) * back).masked_fill(back < 0, -torch.inf)


def build(outputs: int, widths: Sequence[int]) -> nn.Module:
    """A block for each of `model.widths`. A language model has no use for `outputs`."""
    if len(set(widths)) > 1 or widths[0] % HEADS:
        raise sitefold.InputError(f"Give each block the same width in model.widths, and a multiple of {HEADS}.")
    return GPT(widths[0], len(widths))
