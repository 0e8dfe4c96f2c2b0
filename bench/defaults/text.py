"""Fine-tunes a language model on the reference manual that comes with Python."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.defaults.task import Setup, Split, Task

_LENGTH = 128  # tokens in a passage


def _manual() -> str:
    """Topics repeat each other, so each paragraph is kept once."""
    paragraphs = [part for name in sorted(topics) for part in topics[name].split("\n\n")]
    return "\n".join(dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs))


@cache
def _passages(checkpoint: str) -> dict[str, Tensor]:
    from transformers import AutoTokenizer  # slow to import

    tokens = AutoTokenizer.from_pretrained(checkpoint)(_manual(), verbose=False)["input_ids"]
    passages = torch.tensor(tokens).unfold(0, _LENGTH, _LENGTH)
    order = torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))
    tenth = len(passages) // 10
    parts = passages[order].tensor_split([tenth, 2 * tenth])
    return dict(zip(["validation", "test", "train"], parts, strict=True))


@dataclass(frozen=True, kw_only=True)
class LanguageModel(Task):
    measure = "loss (lower is better)"
    digits = 3

    checkpoint: str = "distilbert/distilgpt2"
    rank: int | None = None  # of the LoRA adapters; None trains every weight
    scored: int = 48  # passages

    def model(self) -> nn.Module:
        from transformers import AutoModelForCausalLM

        model: nn.Module = AutoModelForCausalLM.from_pretrained(self.checkpoint)
        if self.rank is None:
            return model
        import peft

        adapters = peft.LoraConfig(
            r=self.rank, lora_alpha=2 * self.rank, target_modules="all-linear", fan_in_fan_out=True
        )
        adapted: nn.Module = peft.get_peft_model(model, adapters)
        return adapted

    def losses(self, model: nn.Module, setup: Setup) -> Iterator[Tensor]:
        passages = _passages(self.checkpoint)["train"]
        while True:
            for batch in passages[torch.randperm(len(passages))].split(self.batch):
                yield _losses(model, batch, setup).mean()

    def score(self, model: nn.Module, setup: Setup, split: Split) -> float:
        batches = _passages(self.checkpoint)[split][: self.scored].split(self.batch)
        return torch.cat([_losses(model, batch, setup) for batch in batches]).mean().item()

    def fingerprint(self, setup: Setup) -> str:
        return hashlib.sha256(_manual().encode()).hexdigest()[:16]


def _losses(model: nn.Module, passages: Tensor, setup: Setup) -> Tensor:
    """Of each token but a passage's first."""
    passages = passages.to(setup.device)
    with setup.autocast():
        logits = model(passages[:, :-1], use_cache=False).logits
    return F.cross_entropy(
        logits.flatten(0, 1).float(), passages[:, 1:].flatten(), reduction="none"
    )
