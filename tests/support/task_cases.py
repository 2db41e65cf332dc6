"""A job's own code and settings for each task, with the loss that plain PyTorch gives."""

WHOLE_BATCH = {"federation.sites": 1, "federation.rounds": 1, "train.steps": 5, "train.batch_size": 24}
WHOLE_BATCH |= {"train.lr": 0.3, "train.momentum": 0.0}
SURVIVAL = """
def load(path, train):
    x = noise(train, {rows}, 8)
    time = (noise(2, {rows}) - x[:, 0]).exp().mul(2).round()  # with ties
    return TensorDataset(x, torch.stack([time, (noise(3, {rows}) < 0.7).float()], 1))

def cox(risks, y):
    terms = [risks[y[:, 0] >= time].logsumexp(0) - risk for risk, (time, event) in zip(risks, y) if event]
    return torch.stack(terms).mean()

def plain(model, x, y):
    return cox(model(x), y)
"""
FLAGS = """
def load(path, train):
    x = noise(train, 24, 8)
    unknown = noise(2, 24, 3) > torch.linspace(-1, 2, 24)[:, None]
    return TensorDataset(x, (x[:, :3] > 0.5).long().masked_fill(unknown, -1))

def plain(model, x, y):
    positive = (y == 0).sum(0) / (y == 1).sum(0) if {balanced} else None
    return F.binary_cross_entropy_with_logits(model(x), y.float(), pos_weight=positive, reduction="none")[y >= 0].mean()
"""
CLASSES = """
def plain(model, x, y):
    return F.cross_entropy(model(x), y, weight={weights})
"""
CASES = {
    "survival": (SURVIVAL.format(rows=24), {"model.task": "survival"}),
    "survival, fewer rows than parts": (SURVIVAL.format(rows=3), {"model.task": "survival"}),
    "survival, own loss": (SURVIVAL.format(rows=24), {"model.task": "survival", "model.loss": "MINE:cox"}),
    "multilabel": (FLAGS.format(balanced=False), {"model.task": "multilabel"}),
    "multilabel, balanced": (
        FLAGS.format(balanced=True),
        {"model.task": "multilabel", "model.class_weights": "balanced"},
    ),
    "balanced": (CLASSES.format(weights="1 / y.bincount()"), {"model.class_weights": "balanced"}),
    "weights by name": (
        CLASSES.format(weights="torch.tensor([1, 0.5, 9])"),
        {"model.class_weights": {"2": 9, "1": 0.5}},
    ),
}
