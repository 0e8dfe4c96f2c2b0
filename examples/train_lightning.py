"""The frame regularizer as a Lightning callback, on random data."""

import lightning
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import frame_kernels as fk
from frame_kernels.integrations.lightning import RegularizerCallback


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(
            nn.Conv2d(3, 16, 3, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 3 * 3, 10)
        )

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        return F.cross_entropy(self.network(images), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3, weight_decay=0.05)


if __name__ == "__main__":
    model = Classifier()
    regularizer = fk.FrameRegularizer(model)
    trainer = lightning.Trainer(
        callbacks=[RegularizerCallback(regularizer)],
        accumulate_grad_batches=2,
        devices=1,
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
    )
    data = TensorDataset(torch.randn(256, 3, 8, 8), torch.randint(10, (256,)))
    trainer.fit(model, DataLoader(data, batch_size=32))
    print(regularizer)
