"""The tasks by name, in the order of the table."""

from functools import partial

from bench.defaults.images import Denoiser, PlainClassifier, PretrainedResNet, SmallResNet
from bench.defaults.task import Task
from bench.defaults.text import LanguageModel

_pretrained = partial(PretrainedResNet, steps=256, batch=64, scored=4000)
_language = partial(LanguageModel, recipe="adamw", decay=0.01, steps=48, batch=4)
_denoiser = partial(Denoiser, steps=1000, batch=16, scored=1000)
_plain = partial(PlainClassifier, steps=1536, batch=64)
_small = partial(SmallResNet, steps=2304, batch=64)

TASKS: dict[str, Task] = {
    "resnet18-adamw": _pretrained(recipe="adamw", rate=3e-3, decay=0.05),
    "resnet18-sgd": _pretrained(recipe="sgd", rate=0.03, decay=1e-4),
    "resnet18-frozen-norms": _pretrained(recipe="sgd", rate=0.01, decay=1e-4, frozen_norms=True),
    "distilgpt2-full": _language(rate=1e-4),
    "distilgpt2-lora": _language(rate=1e-3, rank=8),
    "denoiser-adam": _denoiser(recipe="adam", rate=1e-3, normalised=False),
    "denoiser-sgd": _denoiser(recipe="sgd", rate=1.0, normalised=False),
    "denoiser-batchnorm-adam": _denoiser(recipe="adam", rate=1e-3, normalised=True),
    "denoiser-batchnorm-sgd": _denoiser(recipe="sgd", rate=0.1, normalised=True),
    "plain-adamw": _plain(recipe="adamw", rate=3e-3, decay=0.05),
    "plain-sgd": _plain(recipe="sgd", rate=0.03, decay=5e-4),
    "small-adamw": _small(recipe="adamw", rate=3e-3, decay=0.05),
    "small-sgd": _small(recipe="sgd", rate=0.1, decay=5e-4),
    "small-sgd-tuned": _small(recipe="sgd", rate=0.1, decay=2e-3),
}
