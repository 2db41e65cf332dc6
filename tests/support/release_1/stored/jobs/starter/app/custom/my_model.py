"""The model. Any torch.nn.Module will do, if it returns one score for each class."""

from torch import Tensor, nn


class Net(nn.Module):
    """Takes grey or colour images of any size."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.ReLU(),
            nn.AdaptiveMaxPool2d(4),
        )
        self.head = nn.Linear(32 * 4 * 4, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images.expand(-1, 3, -1, -1)).flatten(1))


def build(num_classes: int) -> nn.Module:
    return Net(num_classes)
