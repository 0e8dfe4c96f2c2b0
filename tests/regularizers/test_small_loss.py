"""The recipe for a loss that is far smaller than the penalty."""

import torch
from torch import nn

import frame_kernels as fk


def final_loss(penalty):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1)
    )
    for parameter in model[-1].parameters():
        nn.init.zeros_(parameter)
    regularizer, optimizer = fk.FrameRegularizer(model), torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 800)

    def task(samples):
        x = torch.randn(samples, 8)
        return (model(x)[:, 0] - 1e-3 * (x[:, 0].sin() + 0.5 * x[:, 1] * x[:, 2])).square().mean()

    for _ in range(800):
        optimizer.zero_grad()
        loss = task(128)
        (loss + penalty(loss, regularizer)).backward()
        optimizer.step()
        schedule.step()
    return task(8192).item()


def test_a_penalty_in_proportion_to_a_very_small_loss_does_no_harm():
    without = final_loss(lambda loss, regularizer: 0)
    assert final_loss(lambda loss, regularizer: loss.detach() * regularizer()) < 1.1 * without
    assert final_loss(lambda loss, regularizer: regularizer()) > 2 * without  # why it is needed
