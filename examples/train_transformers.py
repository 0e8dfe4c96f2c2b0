"""The frame regularizer in the Hugging Face Trainer: a small GPT-2 on random tokens."""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

import frame_kernels as fk
from frame_kernels.integrations.transformers import RegularizedTrainer

if __name__ == "__main__":
    model = GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=32))
    regularizer = fk.FrameRegularizer(model, exclude="lm_head")  # it is tied to the embedding
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 8))]
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder, max_steps=8, gradient_accumulation_steps=2, save_strategy="no", report_to="none"
        )
        RegularizedTrainer(model, settings, train_dataset=data, regularizer=regularizer).train()
    print(regularizer)
