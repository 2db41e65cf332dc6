"""A loss that needs the site's whole batch at once, such as Cox's, when ranks or accumulation cut the batch.

Every rank takes the loss on all the scores of a rehearsal, and its gradient by each score. A part then only has to
carry its own scores' gradient back through the model.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from sitefold.engines.base import Forward
from sitefold.ranks import Ranks
from sitefold.tasks.base import Task, WeightedSum, required_tensor
from sitefold.tensors import Batch

Measure = Callable[[Forward], WeightedSum]


def scores_of(task: Task, forward: Forward, batch: Batch) -> Tensor:
    return required_tensor(task.call(forward, batch.arguments))


def share_coupled_loss(
    task: Task, parts: list[tuple[Batch, bool]], rehearsed: list[Tensor], ranks: Ranks
) -> tuple[list[Measure], Tensor]:
    """Each part's measure, and the whole loss's weight. A part that does not count is a filler."""
    sizes = [len(part) * counts for part, counts in parts]
    own = [
        (scores[:size].cpu(), part.labels[:size].cpu())
        for scores, (part, _), size in zip(rehearsed, parts, sizes, strict=True)
    ]
    everyone = [pair for pairs in ranks.gather(own) for pair in pairs]
    scores, labels = (torch.cat(side).to(ranks.device) for side in zip(*everyone, strict=True))
    whole = task.loss_of(scores.requires_grad_(), labels)
    (gradient,) = torch.autograd.grad(whole.sum, scores)
    gradients = gradient.split([len(piece) for piece, _ in everyone])[ranks.rank * len(parts) :]
    weight = torch.as_tensor(whole.weight, device=ranks.device)

    def measure(index: int, forward: Forward) -> WeightedSum:
        carried = (scores_of(task, forward, parts[index][0])[: sizes[index]] * gradients[index]).sum()
        reports = ranks.first and index == 0  # one part stands for the whole in the logs
        return WeightedSum(carried - carried.detach() + whole.sum.detach() * reports, weight * reports)

    return [partial(measure, index) for index in range(len(parts))], weight
