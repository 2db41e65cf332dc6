"""An awkward model, its data, and a plain PyTorch loop that shares no code with the engines."""

import torch
from torch import nn
from torch.nn import functional

SIZES = [9, 9, 9, 4, 1]  # of an epoch's batches: none divides by 2 ranks x 2 parts evenly, and the last starves a rank


class Awkward(nn.Module):
    """Odd sizes, a tied and a frozen layer, an integer input, a layer never used and one used only now and then."""

    def __init__(self, norm):
        super().__init__()
        self.convolution = nn.Conv2d(3, 5, 3, bias=not norm)
        self.norm = nn.BatchNorm2d(5) if norm else nn.Identity()
        self.embedding = nn.Embedding(3, 5)
        self.frozen = nn.Linear(5, 5).requires_grad_(False)
        self.head = nn.Linear(5, 3)
        self.head.weight = self.embedding.weight
        self.never = nn.Linear(1, 1)
        self.sometimes = nn.Linear(5, 5)
        self.register_buffer("mask", torch.tensor([True, True, False, True, True]))

    def forward(self, images, tokens, detour):
        features = self.norm(self.convolution(images)).tanh().mean((2, 3)) * self.mask + self.embedding(tokens)
        if detour:
            features = features + self.sometimes(features)
        return self.head(self.frozen(features))


def build(norm=False, seed=0):
    torch.manual_seed(seed)
    return Awkward(norm)


def batch(step):
    generator, size = torch.Generator().manual_seed(step), SIZES[step % len(SIZES)]
    images = torch.randn(size, 3, 6, 6, generator=generator).contiguous(memory_format=torch.channels_last)
    tokens, labels = torch.randint(3, (2, size), generator=generator)
    return images, tokens, labels


def lr_at(step, train):
    return train.get("lr", 0.01) * (1 - step / 40)


def takes_detour(step, rank, uneven):
    return (step + rank * uneven) % 3 != 1


def control_variates(model):
    generator = torch.Generator().manual_seed(7)
    return {
        key: 0.05 * torch.randn(parameter.shape, generator=generator)
        for key, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def plain_loop(train, steps, mu=0.0, control=False, uneven_ranks=1):
    """The weights after `steps`, each on the site's whole batch. A parameter that is not used has gradient 0."""
    model = build(seed=1)
    trainable = {key: parameter for key, parameter in model.named_parameters() if parameter.requires_grad}
    variates = control_variates(model)
    start = {key: parameter.detach().clone() for key, parameter in trainable.items()}
    decay = train.get("weight_decay", 0.0)
    if train.get("optimizer", "sgd") == "sgd":
        optimizer = torch.optim.SGD(trainable.values(), momentum=train.get("momentum", 0.9), weight_decay=decay)
    else:
        kind = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[train["optimizer"]]
        betas = tuple(train.get("betas", (0.9, 0.999)))
        optimizer = kind(trainable.values(), betas=betas, eps=train.get("eps", 1e-8), weight_decay=decay)
    for step in range(steps):
        images, tokens, labels = batch(step)
        for parameter in trainable.values():
            parameter.grad = torch.zeros_like(parameter)
        for rank in range(min(uneven_ranks, len(labels))):
            rows = slice(rank, None, uneven_ranks)
            outputs = model(images[rows], tokens[rows], takes_detour(step, rank, uneven=True))
            (functional.cross_entropy(outputs, labels[rows], reduction="sum") / len(labels)).backward()
        if "clip" in train:
            nn.utils.clip_grad_norm_(trainable.values(), train["clip"])
        for key, parameter in trainable.items():
            parameter.grad += mu * (parameter.detach() - start[key]) + (variates[key] if control else 0)
        optimizer.param_groups[0]["lr"] = lr_at(step, train)
        optimizer.step()
    return model.state_dict()
