from torch import nn


def build(num_classes):
    layers = nn.Flatten(), nn.Linear(64, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, num_classes)
    return nn.Sequential(*layers)


def for_colours(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, num_classes))
