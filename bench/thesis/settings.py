"""Everything that decides the outcome of one training run."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args, get_origin, get_type_hints

from frame_kernels.core.validation import checked_bounds

Dataset = Literal["cifar10", "cifar100", "svhn", "folder"]
Method = Literal["decay", "energy", "orthogonal", "srip", "orthoconv", "frame"]
Recipe = Literal["adam", "sgd", "adamw"]

METHODS: tuple[Method, ...] = get_args(Method)
RATES: dict[Recipe, float] = {"adam": 0.01, "sgd": 0.1, "adamw": 0.003}
DECAYS: dict[Recipe, float] = {"adam": 1e-4, "sgd": 5e-4, "adamw": 0.05}
STRENGTHS: dict[Method, float] = {
    "decay": 0.0,
    "energy": 1.0,
    "orthogonal": 0.01,
    "srip": 0.01,
    "orthoconv": 0.01,
    "frame": 0.01,
}


def digest(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:10]


def stepped(done: int, length: int) -> float:
    """The thesis's falls of the rate, at epochs 100, 150 and 180 of 200, at any length."""
    return 0.1 ** sum(100 * done >= at * length for at in (50, 75, 90))


@dataclass(frozen=True, kw_only=True)
class Settings:
    dataset: Dataset = "cifar10"
    train_size: int | None = None  # None: every image that is not held out
    validation_size: int = 5000
    model: Literal["resnet34", "resnet50", "small"] = "resnet34"
    width: int = 16  # of the small net's stem
    init: Literal["default", "tight"] = "default"
    recipe: Recipe = "adam"
    rate: float
    decay: float
    epochs: int = 200
    batch: int = 128  # over all processes
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    method: Method = "decay"
    strength: float
    final_strength: float | None = None  # reached geometrically by the last epoch
    bounds: tuple[float, float] = (0.25, 0.5)
    weighting: Literal["scaled", "sum"] = "scaled"
    classifier: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        for name, allowed in CHOICES.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, not {getattr(self, name)!r}.")
        for name in ("train_size", "width", "rate", "epochs", "batch", "final_strength"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive and finite, not {value}.")
        for name in ("validation_size", "decay", "strength", "seed"):
            if not 0 <= (value := getattr(self, name)) < math.inf:
                raise ValueError(f"{name} must be finite and not negative, not {value}.")
        checked_bounds(self.bounds)
        if self.method == "decay" and self.strength:
            raise ValueError("method 'decay' has no strength; set its decay instead.")
        if self.method != "frame" and self.weighting != "scaled":
            raise ValueError(f"weighting is for method 'frame', not {self.method!r}.")
        if self.final_strength and not self.strength:
            raise ValueError("final_strength needs a positive strength to start from.")

    @classmethod
    def of(cls, **given: Any) -> "Settings":
        """Fills in the recipe's usual rate and decay, and the method's usual strength."""
        recipe, method = given.get("recipe", cls.recipe), given.get("method", cls.method)
        thesis_frame = (recipe, method) == ("adam", "frame")  # the thesis trains it with no decay
        usual: dict[str, Any] = {
            "rate": RATES[recipe],
            "decay": 0.0 if thesis_frame else DECAYS[recipe],
            "strength": STRENGTHS[method],
        }
        given["bounds"] = tuple(given.get("bounds", cls.bounds))  # JSON and argparse give a list
        return cls(**usual | given)

    @property
    def name(self) -> str:
        """The run's folder: other settings give another one."""
        return f"{self.model}-{self.recipe}-{self.method}-seed{self.seed}-{digest(asdict(self))}"

    def rate_at(self, epoch: int) -> float:
        return self.rate * stepped(epoch, self.epochs)

    def strength_at(self, epoch: int) -> float:
        if self.final_strength is None:
            return self.strength
        progress = epoch / max(self.epochs - 1, 1)
        return self.strength * math.pow(self.final_strength / self.strength, progress)


CHOICES: dict[str, tuple[str, ...]] = {
    name: get_args(hint)
    for name, hint in get_type_hints(Settings).items()
    if get_origin(hint) is Literal
}
