"""The frame regularizer in the Hugging Face Trainer: a small GPT-2 on random tokens."""

import tempfile
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import frame_kernels as fk


class FrameTrainer(Trainer):
    """Adds `regularizer()` once to each optimizer step, and spares its weights from decay."""

    def __init__(self, *, regularizer: fk.FrameRegularizer, **options: Any) -> None:
        super().__init__(**options)
        self.regularizer = regularizer

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        if model.training:
            # The Trainer averages over accumulated batches only if the loss has not done so.
            averaged = self.model_accepts_loss_kwargs and num_items_in_batch is not None
            summed = averaged or self.compute_loss_func is not None
            batches = self.current_gradient_accumulation_steps if summed else 1
            loss = loss + self.regularizer() / batches
        return (loss, outputs) if return_outputs else loss

    def get_decay_parameter_names(self, model: Any) -> list[str]:
        groups = self.regularizer.parameter_groups(model.named_parameters())
        spared = {
            name for group in groups if "weight_decay" in group for name, _ in group["params"]
        }
        return [name for name in super().get_decay_parameter_names(model) if name not in spared]


def small_gpt2() -> Any:
    return GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=32, n_positions=8))


def train(model: Any, regularizer: fk.FrameRegularizer, **arguments: Any) -> None:
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 8))]
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(folder, save_strategy="no", report_to="none", **arguments)
        FrameTrainer(
            model=model, args=settings, train_dataset=data, regularizer=regularizer
        ).train()


if __name__ == "__main__":
    gpt2 = small_gpt2()
    frame = fk.FrameRegularizer(gpt2, exclude="lm_head")  # the head is tied to the embedding
    train(gpt2, frame, max_steps=8, gradient_accumulation_steps=2, weight_decay=0.05)
    print(frame)
