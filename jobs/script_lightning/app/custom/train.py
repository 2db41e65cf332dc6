"""Lightning's Trainer, federated by the lines marked `# +`. It still runs alone: python train.py"""

import os

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sitefold  # +


def rings(count: int, seed: int) -> TensorDataset:
    points = torch.randn(count, 2, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(points, (points.norm(dim=1) > 1.2).long())


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2))

    def training_step(self, batch, index):
        loss = nn.functional.cross_entropy(self.network(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, index):
        scores, labels = self.network(batch[0]), batch[1]
        self.log("val_loss", nn.functional.cross_entropy(scores, labels), sync_dist=True)
        self.log("val_accuracy", (scores.argmax(1) == labels).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.03)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


def main() -> None:
    lightning.seed_everything(0)
    ranks, site = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), sitefold.site_name() or "alone"
    trainer = lightning.Trainer(
        accelerator="gpu" if torch.cuda.device_count() >= ranks else "cpu",
        devices=ranks,
        max_epochs=8,
        logger=CSVLogger("lightning_logs", name=site),
        log_every_n_steps=4,
        enable_checkpointing=False,
    )
    own = sum(site.encode())  # stands for each site's own data
    sitefold.federate(trainer)  # +
    trainer.fit(Classifier(), DataLoader(rings(512, own), 32, shuffle=True), DataLoader(rings(128, own + 1000), 32))


if __name__ == "__main__":
    main()
