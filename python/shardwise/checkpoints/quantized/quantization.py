"""Which modules a config quantises, and how."""

from collections.abc import Mapping, Sequence

from shardwise import _core, devices
from shardwise.checkpoints.quantized.patterns import Patterns
from shardwise.checkpoints.quantized.scheme import Scheme
from shardwise.checkpoints.views import parse_canonical
from shardwise.families.family import Family

_TABLES = ("tokens", "positions", "token_types", "layer_tokens", "ngram_table")


def format_key(canonical: str) -> str:
    """A matrix's place in `ModelSpec.formats`. All routed experts of a layer have one."""
    role, numbers, _ = parse_canonical(canonical)
    return f"layers.{numbers[0]}.{role}" if canonical.startswith("layers.") else role


def spellings(family: Family, canonical: str) -> list[str]:
    """The names that a config may have for the module."""
    role, numbers, _ = parse_canonical(canonical)
    bare = (module.name.format(*numbers) for module in family.alternatives(role))
    return [prefix + name for name in bare for prefix in (*family.prefixes, "")]


class Quantization:
    """`usual` is the scheme of every module that is no target, and a target's None leaves a module as it was.

    Lists of skipped modules are often incomplete, so they only serve estimates. In a load each module's tensors say
    whether it is quantised, and are then held to its scheme.
    """

    def __init__(
        self,
        usual: Scheme | None,
        targets: Mapping[str, Scheme | None] | None = None,
        skipped: Sequence[str] = (),
        *,
        takes_head: bool = False,
        only_experts: bool = False,
    ) -> None:
        self._usual, self._takes_head, self._only_experts = usual, takes_head, only_experts
        self._targets = Patterns(targets or {})
        self._skipped = Patterns(dict.fromkeys(skipped, True))
        self._schemes = {scheme for scheme in (usual, *(targets or {}).values()) if scheme}

    def scheme_of(self, family: Family, canonical: str) -> Scheme | None:
        """For a module whose tensors are quantised."""
        if len(self._schemes) == 1:
            return next(iter(self._schemes))
        return next(self._targets.find(spellings(family, canonical)), self._usual)

    def _expected(self, family: Family, canonical: str) -> Scheme | None:
        role, names = parse_canonical(canonical)[0], spellings(family, canonical)
        is_matrix = all(not (module.is_bare or module.is_depthwise) for module in family.alternatives(role))
        if not is_matrix or role in _TABLES or any(self._skipped.find(names)):
            return None
        is_left = not role.startswith("experts.") if self._only_experts else role == "head" and not self._takes_head
        return next(self._targets.find(names), None if is_left else self._usual)

    def estimate_formats(self, family: Family, spec: _core.ModelSpec, dtype: object) -> dict[str, _core.MatrixFormat]:
        """From the config alone. Scales are taken to have its `dtype`."""
        firsts: dict[str, tuple[str, int]] = {}
        for canonical, (_, inputs) in spec.required_tensors().items():
            if inputs > 1:
                firsts.setdefault(format_key(canonical), (canonical, inputs))
        return {
            key: scheme.matrix_format(inputs, has_bfloat16_scales=str(dtype).endswith("bfloat16"))
            for key, (canonical, inputs) in firsts.items()
            if (scheme := self._expected(family, canonical))
        }

    def refuse_other_width(self, wanted: _core.WeightFormat, checkpoint: object) -> None:
        devices.refuse_other_width((scheme.codes for scheme in self._schemes), wanted, checkpoint)
