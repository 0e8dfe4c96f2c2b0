"""Models of transformers, from the Hugging Face Hub or a folder. Their own code is never run."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from frame_kernels.cli.checkpoints import State
from frame_kernels.cli.errors import LoadError, explained
from frame_kernels.cli.matching import class_count
from frame_kernels.cli.source import Arguments, Input, Source, spelled
from frame_kernels.core.validation import few

_LOCATION = ("revision", "subfolder")
_SAFELY = {"attn_implementation": "eager"}  # a config may name a kernel to fetch from the Hub
_TOKENS, _IMAGE_SIZE, _SAMPLES = 16, 224, 16000


class HubModel(Source):
    def __init__(self, name: str) -> None:
        self.name = name
        self.builder: Any = transformers.AutoModel  # until the config names a class
        if Path(name).is_dir() and not any(Path(name).glob("**/config.json")):
            raise LoadError(
                f"{name} is a folder with no config.json; name the model, and pass its weights "
                "as --checkpoint. Merge an adapter into its model first."
            )

    def __str__(self) -> str:
        return self.name

    def call(self, arguments: Arguments) -> str:
        function = f"transformers.{self.builder.__name__}.from_pretrained"
        return spelled(function, self.name, arguments=arguments)

    def build(self, arguments: Arguments) -> nn.Module:
        config = self._config(arguments)
        model: nn.Module = self.builder(config)
        return model

    def pretrained(self, arguments: Arguments) -> nn.Module:
        location = {key: arguments[key] for key in _LOCATION if key in arguments}
        model, random, _ = self._loaded(self.name, arguments, **location)
        if random:
            raise LoadError(
                f"{self} has no weights that fit {few(random, 3)}, which would be random; "
                "check its config.json and --args."
            )
        return model

    def converted(self, state: State, arguments: Arguments) -> nn.Module | None:
        model, random, unused = self._loaded(None, arguments, state_dict=state)
        return None if random or unused else model

    def usual_input(self, model: Any, arguments: Arguments) -> Input | None:
        inputs = dict(_inputs(model.config, inspect.signature(model.forward).parameters))
        if not inputs:
            return None
        keyword, *others = inputs
        zeros = {
            name: torch.zeros(*x.leading, *x.size, dtype=torch.long if x.tokens else model.dtype)
            for name, x in inputs.items()
            if name in others
        }
        return inputs[keyword]._replace(keyword=keyword, others=zeros)

    def guess(self, state: State, model: nn.Module) -> Arguments:
        classes = class_count(state, model)
        return {"num_labels": classes} if classes else {}

    def _loaded(
        self, name: str | None, arguments: Arguments, **options: Any
    ) -> tuple[nn.Module, list[str], list[str]]:
        """The model, its weights that were left random, and the tensors that were not used."""
        config = self._config(arguments)
        way_out = "Check the files and the connection."
        with explained(f"could not load the weights of {self}", way_out), _quietly():
            model, found = self.builder.from_pretrained(
                name,
                config=config,
                trust_remote_code=False,
                ignore_mismatched_sizes=True,  # so that they are listed
                output_loading_info=True,
                **_SAFELY,
                **options,
            )
        # wav2vec2 is published without a vector that only training uses.
        own = model.state_dict()
        random = [k for k in found["missing_keys"] if own[k].ndim > 1 or k.endswith(".weight")]
        random += [key for key, *_ in found["mismatched_keys"]]
        return model, sorted(random), sorted(found["unexpected_keys"])

    def _config(self, arguments: Arguments) -> Any:
        if "trust_remote_code" in arguments:
            raise LoadError(_own_code(self.name))
        way_out = "Check the name and the connection; a Hub model is named owner/model."
        with explained(f"could not read the config of {self}", way_out), _quietly():
            location = {key: arguments[key] for key in _LOCATION if key in arguments}
            saved, _ = transformers.PreTrainedConfig.get_config_dict(self.name, **location)
            if "auto_map" in saved and saved.get("model_type") not in transformers.CONFIG_MAPPING:
                raise LoadError(_own_code(self.name))
            config, unused = transformers.AutoConfig.from_pretrained(
                self.name,
                trust_remote_code=False,
                return_unused_kwargs=True,
                **_SAFELY,
                **arguments,
            )
        if unknown := [key for key in arguments if key in unused and key not in _LOCATION]:
            raise LoadError(f"the config of {self} has no {few(unknown, 3)}; check --args.")
        if getattr(config, "quantization_config", None):
            raise LoadError(f"{self} is quantized; name the model that it was made from.")
        self.builder = _model_class(config, self.name)
        return config


def _model_class(config: Any, name: str) -> Any:
    """The class that saved the weights, so that its head is read too."""
    if not config.architectures:
        return transformers.MODEL_MAPPING[type(config)]
    found = getattr(transformers, config.architectures[0], None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise LoadError(_own_code(name))
    return found


def _own_code(name: str) -> str:
    return (
        f"the command runs no code from a model's repository, and {name} would need that, or a "
        "newer transformers; if you trust it, load it in a module:function of your own."
    )


def _inputs(config: Any, taken: Any) -> Iterator[tuple[str, Input]]:
    """The arguments of the forward pass; the first is the one that --input-size changes."""
    if "pixel_values" in taken:
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        size = getattr(vision, "image_size", None) or _IMAGE_SIZE
        size = (size, size) if isinstance(size, int) else tuple(size)
        yield "pixel_values", Input((1, getattr(vision, "num_channels", 3)), size)
    if "input_values" in taken:
        yield "input_values", Input((1,), (_SAMPLES,))
    if "input_features" in taken and config.model_type == "whisper":
        frames = 2 * config.max_source_positions  # its encoder has stride 2
        yield "input_features", Input((1, config.num_mel_bins), (frames,))
    if "input_ids" in taken:
        length = min(_TOKENS, getattr(config, "max_position_embeddings", _TOKENS))
        yield "input_ids", Input((1,), (length if length > 0 else _TOKENS,), tokens=True)
    if "decoder_input_ids" in taken:
        yield "decoder_input_ids", Input((1,), (1,), tokens=True)


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers logs a table of the weights that did not fit; the command says that itself."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)
