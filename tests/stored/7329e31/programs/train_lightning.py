"""The frame regularizer in a LightningModule, on random data."""

import lightning
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import frame_kernels as fk


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(
            nn.Conv2d(3, 16, 3, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 3 * 3, 10)
        )
        self.regularizer = fk.FrameRegularizer(self.network)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        penalty = self.regularizer()
        self.log("penalty", penalty)
        return F.cross_entropy(self.network(images), labels) + penalty

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups = self.regularizer.parameter_groups(self.parameters())
        return torch.optim.AdamW(groups, lr=1e-3, weight_decay=0.05)


def train(model: Classifier, accelerator: str = "auto") -> None:
    data = TensorDataset(torch.randn(256, 3, 8, 8), torch.randint(10, (256,)))
    trainer = lightning.Trainer(
        accelerator=accelerator, devices=1, max_epochs=2, logger=False, enable_checkpointing=False
    )
    trainer.fit(model, DataLoader(data, batch_size=32))


if __name__ == "__main__":
    classifier = Classifier()
    train(classifier)
    print(classifier.regularizer)
