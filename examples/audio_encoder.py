"""A learned filter bank that stays a tight frame, so that its own transpose decodes it.

It is trained inside a denoiser, on synthetic tones: ``python examples/audio_encoder.py``.
"""

import argparse
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import frame_kernels as fk

SAMPLES = 8192  # a multiple of the stride, so that every sample meets all of its windows


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Conv1d(1, 256, 512, stride=128, padding=384, bias=False)
        self.mask = nn.Sequential(
            nn.Conv1d(256, 128, 3, padding=1), nn.ReLU(), nn.Conv1d(128, 256, 1), nn.Sigmoid()
        )

    def decode(self, coefficients: Tensor) -> Tensor:
        return F.conv_transpose1d(coefficients, self.encoder.weight, stride=128, padding=384)

    def forward(self, noisy: Tensor) -> Tensor:
        coefficients = self.encoder(noisy)
        return self.decode(coefficients * self.mask(coefficients.abs().log1p()))


def tones(count: int) -> tuple[Tensor, Tensor]:
    """Clean and noisy ``[count, 1, SAMPLES]``: notes of six harmonics at 16 kHz, in white noise."""
    time = torch.arange(SAMPLES) / 16_000
    harmonics = torch.arange(1, 7)[:, None]
    pitches = 110 * 8 ** torch.rand(count, 1, 1)
    angles = 2 * math.pi * (pitches * harmonics * time + torch.rand(count, 6, 1))
    clean = (angles.sin() * torch.rand(count, 6, 1) / harmonics).sum(1, keepdim=True)
    return clean, clean + 0.3 * torch.randn_like(clean)


def decibels(signal: Tensor, estimate: Tensor) -> float:
    return 20 * math.log10(signal.norm() / (estimate - signal).norm())


def train(steps: int, seed: int = 0) -> dict[str, float]:
    torch.manual_seed(seed)
    model = Denoiser()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    fk.FrameConstraint(model, (1, 1), optimizer=optimizer, layers="encoder")  # hold
    for _ in range(steps):
        clean, noisy = tones(8)
        loss = F.mse_loss(model(noisy), clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()

    fk.project_(model, (1, 1), layers="encoder", tolerance=0.004)  # prove
    lower, upper = fk.certified_bounds(model.encoder, SAMPLES)
    clean, noisy = tones(64)
    with torch.no_grad():
        return {
            "B / A, proved": upper / lower,
            "the transpose reconstructs, dB": decibels(noisy, model.decode(model.encoder(noisy))),
            "noisy, dB": decibels(clean, noisy),
            "denoised, dB": decibels(clean, model(noisy)),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6000)
    for name, value in train(parser.parse_args().steps).items():
        print(f"{name}: {value:.4g}")
