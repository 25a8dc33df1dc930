"""PEFT's adapter_config.json. Every field is honoured, known to be irrelevant, or refused by name."""

import math
import re
from pathlib import Path
from typing import Any

from shardwise.checkpoints.files import read_json
from shardwise.errors import ConfigError

_READ = frozenset(
    """
    alpha_pattern base_model_name_or_path ensure_weight_tying init_lora_weights lora_alpha modules_to_save peft_type r
    rank_pattern revision use_rslora
    """.split()  # noqa: SIM905
)
# These matter only to training, or say which tensors the file holds. PEFT takes fan_in_fan_out from each module.
_IRRELEVANT = frozenset(
    """
    astra_config auto_mapping bias corda_config eva_config exclude_modules fan_in_fan_out inference_mode layers_pattern
    layers_to_transform loftq_config lora_bias lora_dropout lora_ga_config megatron_core merge_weights peft_version
    qalora_group_size runtime_config target_modules task_type unsloth_fixed
    """.split()  # noqa: SIM905
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # Others, such as PiSSA, change the base weights too.
_MERGE_FIRST = "merge it with PEFT's merge_and_unload, and save the model"


class AdapterConfig:
    def __init__(self, path: Path) -> None:
        self._path, self._fields = path, read_json(path)
        if self._fields.get("peft_type") != "LORA":
            raise self._refusal("peft_type", f"shardwise runs only LORA adapters, so {_MERGE_FIRST}")
        if self._fields.get("init_lora_weights", True) not in _PLAIN_STARTS:
            raise self._refusal("init_lora_weights", f"that may change the base weights too, so {_MERGE_FIRST}")
        for name, value in self._fields.items():
            if value and name not in _READ | _IRRELEVANT:
                raise self._refusal(name, f"shardwise does not implement that, so {_MERGE_FIRST}")
        self.base: str = self._typed("base_model_name_or_path", str, "")
        self.base_revision: str | None = self._typed("revision", str, None)
        self.keeps_tie: bool = self._typed("ensure_weight_tying", bool, False)

    def _refusal(self, name: str, advice: str) -> ConfigError:
        return ConfigError(f"{self._path} has {name}={self._fields.get(name)!r:.200}; {advice}")

    def _typed(self, name: str, kind: type, default: Any) -> Any:
        value = self._fields.get(name)
        if value is not None and not isinstance(value, kind):
            raise self._refusal(name, f"give a {kind.__name__}")
        return default if value is None else value

    def _number(self, module: str, name: str, patterns: str) -> float:
        """The value of the first pattern that matches the end of the module's name, or else the general one."""
        value, source = self._fields.get(name, 8), name
        try:
            for pattern, own in self._typed(patterns, dict, {}).items():
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    value, source = own, patterns
                    break
        except re.error as error:
            raise self._refusal(patterns, f"give regular expressions ({error})") from None
        if not isinstance(value, int | float) or not abs(value) < 2**60:
            raise self._refusal(source, "give a finite number")
        return value

    def scale(self, module: str, rank: int) -> float:
        """What multiplies the product of this module's factors, which have the given rank."""
        if (stated := self._number(module, "r", "rank_pattern")) != rank or rank < 1:
            raise ConfigError(
                f"{self._path} gives {module} a rank of {stated}, and its tensors have {rank}; "
                "use the adapter_config.json that was saved with them"
            )
        alpha = self._number(module, "lora_alpha", "alpha_pattern")
        return alpha / (math.sqrt(rank) if self._typed("use_rslora", bool, False) else rank)

    def has_own_copy(self, module: str) -> bool:
        """Whether PEFT trained a copy of the module, which is then tied to no other."""
        return any(module.endswith(str(name)) for name in self._typed("modules_to_save", list, []))
