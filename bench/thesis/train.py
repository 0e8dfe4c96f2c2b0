"""Trains one run, alone or under torchrun, from its last finished epoch."""

import math
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from filelock import FileLock
from torch import nn
from tqdm import tqdm

from bench.thesis import store
from bench.thesis.batches import batches
from bench.thesis.data import Data, Images, split
from bench.thesis.methods import initialise, optimizer_of, regularizer_of
from bench.thesis.network import Classifier, accuracy
from bench.thesis.settings import Settings


class Trainer:
    """The state that passes from one epoch to the next."""

    def __init__(self, settings: Settings, classes: int, device: torch.device) -> None:
        self.settings = settings
        self.rank, self.world = processes()
        torch.manual_seed(settings.seed)
        self.model = Classifier(settings, classes).to(device)
        initialise(self.model, settings)
        self.forward: nn.Module = self.model
        if self.world > 1:
            self.forward = nn.parallel.DistributedDataParallel(self.model)
        self.optimizer = optimizer_of(self.model, settings.recipe, settings.rate, settings.decay)
        self.scaler = torch.GradScaler(device.type, enabled=settings.precision == "float16")
        self.losses: list[float] = []

    def state_dict(self) -> store.Record:
        parts = {name: getattr(self, name).state_dict() for name in _STATEFUL}
        return parts | {"losses": self.losses}

    def load_state_dict(self, state: store.Record) -> None:
        for name in _STATEFUL:
            getattr(self, name).load_state_dict(state[name])
        self.losses = state["losses"]

    @property
    def diverged(self) -> bool:
        return not all(map(math.isfinite, self.losses))

    def run_epoch(self, images: Images) -> None:
        settings, epoch = self.settings, len(self.losses)
        # The generators and the regularizer start afresh, so a checkpoint needs neither.
        torch.manual_seed(int(np.random.SeedSequence([settings.seed, epoch]).generate_state(1)[0]))
        regularizer = regularizer_of(self.model, settings, settings.strength_at(epoch))
        for group in self.optimizer.param_groups:
            group["lr"] = settings.rate_at(epoch)
        self.forward.train()
        losses = []
        flips = settings.dataset != "svhn"  # a mirrored digit is no digit
        for pixels, labels in batches(images, settings.batch, flips, self.rank, self.world):
            loss = F.cross_entropy(self.forward(pixels), labels)
            losses.append(loss.detach())
            self.optimizer.zero_grad()
            self.scaler.scale(loss + regularizer() if regularizer else loss).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        mean = torch.stack(losses).mean() / self.world
        if self.world > 1:
            dist.all_reduce(mean)
        self.losses.append(mean.item())


_STATEFUL = ("model", "optimizer", "scaler")


def processes() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def train(settings: Settings, data: Data, runs: Path, device: torch.device, keep: int) -> Path:
    """Returns the finished run's folder, which holds the weights of every `keep`-th epoch."""
    rank, world = processes()
    if settings.batch % world:
        raise ValueError(f"a batch of {settings.batch} cannot be shared by {world} processes.")
    data = split(data, settings)
    run = runs / settings.name
    run.mkdir(parents=True, exist_ok=True)
    identity = asdict(settings) | {
        "fingerprint": data.fingerprint,
        "classes": data.classes,
        "device": device.type,
        "processes": world,
    }
    with FileLock(run / f"rank{rank}.lock", blocking=False):
        if (run / "settings.json").exists():
            store.require_same(run / "settings.json", identity)
        elif rank == 0:
            store.write_json(run / "settings.json", identity)
        if not (run / "train.json").exists():
            _finish(Trainer(settings, len(data.classes), device), data, run, device, keep)
        if world > 1:
            dist.barrier()
    return run


def _finish(trainer: Trainer, data: Data, run: Path, device: torch.device, keep: int) -> None:
    epochs, checkpoint = trainer.settings.epochs, run / "checkpoint.pt"
    if checkpoint.exists():
        trainer.load_state_dict(store.load(checkpoint, "delete it to train from the start"))
    images, done = data.train.to(device), len(trainer.losses)
    with tqdm(desc=run.name, total=epochs, initial=done, disable=trainer.rank > 0) as progress:
        while done < epochs and not trainer.diverged:
            trainer.run_epoch(images)
            done += 1
            if trainer.rank == 0:
                if done % keep == 0 or done == epochs or trainer.diverged:
                    store.save(store.weights_path(run, done), trainer.model.state_dict())
                store.save(checkpoint, trainer.state_dict())
            progress.set_postfix(loss=trainer.losses[-1], refresh=False)
            progress.update()
    if trainer.rank == 0:
        held_out = data.validation
        result = {
            "epoch": done,
            "diverged": trainer.diverged,
            "validation": accuracy(trainer.model, held_out) if held_out.size else None,
            "test": accuracy(trainer.model, data.test),
            "losses": [round(loss, 4) for loss in trainer.losses if math.isfinite(loss)],
        }
        store.write_json(run / "train.json", result)
        checkpoint.unlink()
