"""Reads a transformers config, and keeps track of which fields were read."""

import math
from collections.abc import Collection
from typing import Any

from shardwise._core import Activation
from shardwise._util.extras import from_transformers
from shardwise.errors import ConfigError

_MAX_SHOWN = 120  # Characters of a refused value. A quantization_config can have 50,000.

_ACTIVATIONS = {
    "gelu": Activation.GELU,
    "gelu_accurate": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_new": Activation.GELU_TANH,
    "gelu_python": Activation.GELU,
    "gelu_python_tanh": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "linear": Activation.NONE,
    "quick_gelu": Activation.QUICK_GELU,
    "relu": Activation.RELU,
    "relu2": Activation.RELU_SQUARED,
    "silu": Activation.SILU,
    "swish": Activation.SILU,
}

# Fields that many families define, and that matter only to training, to other heads or to generation.
IRRELEVANT_EVERYWHERE = frozenset(
    [
        "attention_dropout",
        "attn_pdrop",
        "bos_token_id",
        "classifier_dropout",
        "embd_pdrop",
        "eos_token_id",
        "hidden_dropout",
        "initializer_range",
        "is_decoder",
        "pad_token_id",
        "resid_pdrop",
        "use_cache",
    ]
)

_MAX_SIZE = 2**24


class ConfigReader:
    """Fields are read as attributes, or through the methods that check them."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._read: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        self._read.add(name)
        return getattr(self._config, name)

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        value = getattr(self._config, name, None)
        return default if value is None else value

    def size(self, name: str, default: int | None = None) -> int:
        value = self.get(name, default)
        if not isinstance(value, int) or not 1 <= value <= _MAX_SIZE:
            raise ConfigError(f"the model's config has {name}={value!r}; it must be between 1 and {_MAX_SIZE}")
        return value

    def count(self, name: str) -> int:
        """A size that may be 0, or missing."""
        return self.size(name) if self.get(name) else 0

    def of_each_layer(self, name: str, choices: Collection[Any]) -> list[Any]:
        values, count = self.get(name, []), self.size("num_hidden_layers")
        if not isinstance(values, list | tuple) or len(values) < count or any(each not in choices for each in values):
            raise self.refusal(name, values, f"give one of {', '.join(map(str, choices))} for each of {count} layers")
        return list(values[:count])

    def number(self, name: str, default: float = 0) -> float:
        value = self.get(name, default)
        if not (isinstance(value, int | float) and math.isfinite(value)):
            raise ConfigError(f"the model's config has {name}={value!r}; it must be a finite number")
        return float(value)

    def positive(self, name: str, default: float = 0) -> float:
        """`default` stands for None."""
        value = self.get(name)
        if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
            raise ConfigError(f"the model's config has {name}={value!r}; it must be a positive number")
        return float(default if value is None else value)

    def activation(self, name: str) -> Activation:
        value = self.get(name)
        if value not in _ACTIVATIONS:
            raise self.refusal(name, value, f"the activations are {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[value]

    def refuse_if_set(self, name: str, advice: str) -> None:
        if self.get(name):
            raise self.refusal(name, self.get(name), advice)

    def require(self, name: str, value: object) -> None:
        """For a field that transformers accepts and ignores, so that it would run another model than was trained."""
        if self.get(name, value) != value:
            raise self.refusal(name, self.get(name), f"only {value!r} works")

    @staticmethod
    def refusal(name: str, value: object, advice: str) -> ConfigError:
        shown = f"{value!r:.{_MAX_SHOWN}}" + "..." * (len(repr(value)) > _MAX_SHOWN)
        return ConfigError(f"the model's config has {name}={shown}, which shardwise does not implement; {advice}")

    def refuse_general_extensions(self, varying: frozenset[str] = frozenset()) -> None:
        """Refuses what transformers lets any config switch on. The fields in `varying` may differ between layers."""
        self.refuse_if_set("pruned_heads", "use the unpruned model")
        self.refuse_if_set("add_cross_attention", "it has no cross-attention")
        if self.get("is_causal", True) is False:
            raise self.refusal("is_causal", False, "it runs causal models")
        overrides = self._config.to_dict().get("per_layer_config") or {}
        if any(fields.keys() - varying for fields in overrides.values()):
            raise self.refusal("per_layer_config", overrides, "use a model whose layers are alike")

    def unread(self, irrelevant: frozenset[str]) -> dict[str, Any]:
        """Fields that transformers defines for this family and that we have not classified, with their defaults."""
        known = (
            self._read | irrelevant | IRRELEVANT_EVERYWHERE | from_transformers("PretrainedConfig")().to_dict().keys()
        )
        return {name: value for name, value in type(self._config)().to_dict().items() if name not in known}

    def refuse_unread(self, irrelevant: frozenset[str]) -> None:
        """A newer transformers may know a field that we do not. Its default keeps the old arithmetic."""
        for name, default in self.unread(irrelevant).items():
            if getattr(self._config, name, default) != default:
                raise self.refusal(name, getattr(self._config, name), "update shardwise")
