"""Finds the canonical matrices among the tensors of a quantised checkpoint."""

import dataclasses
import re
from collections.abc import Mapping

from shardwise import _core
from shardwise.checkpoints.quantized.layouts import Parts, Place, find_codes
from shardwise.checkpoints.quantized.quantization import Quantization, format_key
from shardwise.checkpoints.tensors import StoredTensor, View
from shardwise.checkpoints.unused import may_be_unused
from shardwise.checkpoints.views import Lookup, Tensors, canonical_tensors, parse_canonical, unused_tensors
from shardwise.errors import CheckpointError
from shardwise.families.family import Family, Module

# The engine scales each token's activations as they come, and its KV cache takes no scales from files.
_NOT_OF_WEIGHTS = re.compile(
    r"[._]((input|output|activation)(_global)?_(scale|zero_point)|(q|k|v|kv|prob)_(scale|zero_point)|[kv]_bias)$"
)
_OF_WEIGHTS = re.compile(r"(scale|zero|g_idx|qweight|weight_|_blocks)[^.]*$")

_Formats = dict[str, _core.MatrixFormat | None]  # By canonical name. None is for an unquantised matrix.


class _Reader:
    def __init__(
        self, family: Family, spec: _core.ModelSpec, stored: Mapping[str, StoredTensor], quantization: Quantization
    ) -> None:
        self._family, self._stored, self._quantization = family, stored, quantization
        self._lookup = Lookup(family, spec, stored)
        self._opened: dict[Place, tuple[StoredTensor, _core.MatrixFormat]] = {}
        self.used: set[str] = set()

    def find(self, canonical: str) -> tuple[Module, str, StoredTensor] | None:
        """If the module is quantised: its entry in the family, its name in the files, and its codes."""
        role, numbers, _ = parse_canonical(canonical)
        for module in self._family.alternatives(role):
            for prefix in () if module.is_bare or module.is_depthwise else ("", *self._family.prefixes):
                name = prefix + module.name.format(*numbers)
                if codes := find_codes(name, self._stored, stacked=module.all_experts):
                    return module, name, codes
        return None

    def read(self, canonical: str, size: tuple[int, int]) -> tuple[View, _core.MatrixFormat] | None:
        if not (found := self.find(canonical)):
            return None
        module, name, codes = found
        if not (scheme := self._quantization.scheme_of(self._family, canonical)):
            raise CheckpointError(
                f"{codes} is quantised, and the config gives it no scheme; use the config that belongs to these weights"
            )
        upright = dataclasses.replace(module, transposed=False)
        *experts, outputs, inputs = self._lookup.stored_shape(canonical, size, upright)
        transposed = codes.shape[-2:-1] != (outputs,) if module.transposed is None else module.transposed
        place = Place(name, outputs, inputs, transposed)
        if experts:
            half = module.parts.index(canonical.split(".")[-2]) if module.parts else None
            expert = int(parse_canonical(canonical)[1][1])
            place = dataclasses.replace(place, experts=experts[0], expert=expert, half=half)
        if place not in self._opened:
            self._opened[place] = Parts(place, scheme, self._stored, self.used).open()
        tensor, held = self._opened[place]
        return self._lookup.own_part(canonical, module, tensor.matrix()), held


def _described(held: _core.MatrixFormat | None) -> str:
    if held is None:
        return "unquantised"
    groups = f" in groups of {held.group}" * (held.group > 0)
    return f"{held.codes.name}{groups}{' with fp8 activations' * held.fp8_inputs}"


def shared_formats(formats: _Formats) -> dict[str, _core.MatrixFormat]:
    """The engine stores a layer's experts as one matrix, and a gate with its up projection."""
    firsts: dict[str, tuple[str, str]] = {}
    for canonical, held in formats.items():
        key = re.sub(r"(\.|\.shared_)gate$", r"\1up", format_key(canonical))
        first, described = firsts.setdefault(key, (canonical, _described(held)))
        if described != _described(held):
            raise CheckpointError(
                f"{first} is {described} and {canonical} is {_described(held)}, and shardwise stores them as one "
                "matrix; use a checkpoint that quantises both alike"
            )
    return {format_key(canonical): held for canonical, held in formats.items() if held}


def _refuse_unapplied(
    unused: Mapping[str, StoredTensor], family: Family, spec: _core.ModelSpec, config: Mapping[str, object]
) -> None:
    """Running without a scale would be another model, as with AWQ's act.scales or ModelOpt's pre_quant_scale."""
    is_idle = may_be_unused(family, spec, config)
    for name, tensor in unused.items():
        if _OF_WEIGHTS.search(name) and not is_idle(name):
            raise CheckpointError(
                f"{tensor} is no part of the config's scheme, and shardwise would not apply it; "
                "use a checkpoint without it, or the config that belongs to these weights"
            )


def find_quantized(
    family: Family,
    spec: _core.ModelSpec,
    stored: Mapping[str, StoredTensor],
    quantization: Quantization,
    sizes: Mapping[str, tuple[int, int]],
) -> tuple[dict[str, View], _Formats, dict[str, StoredTensor]]:
    """The quantised ones among these canonical tensors, each matrix's format, and the tensors that are left."""
    reader = _Reader(family, spec, stored, quantization)
    views: dict[str, View] = {}
    formats: _Formats = {}
    for canonical, size in sizes.items():
        if size[1] > 1:
            formats[canonical] = None
            if found := reader.read(canonical, size):
                views[canonical], formats[canonical] = found
    rest = {name: t for name, t in stored.items() if name not in reader.used and not _NOT_OF_WEIGHTS.search(name)}
    return views, formats, rest


def read_quantized(
    family: Family,
    spec: _core.ModelSpec,
    stored: Mapping[str, StoredTensor],
    quantization: Quantization,
    config: Mapping[str, object],
) -> tuple[Tensors, dict[str, StoredTensor]]:
    """Sets the spec's formats to the files'. Also returns the tensors that have nothing to do with quantisation."""
    spec.quantization = _core.WeightFormat.dense
    if spec.causal and _Reader(family, spec, stored, quantization).find("head.weight"):
        spec.tied_head = False
    views, formats, rest = find_quantized(family, spec, stored, quantization, spec.required_tensors())
    tensors = canonical_tensors(family, spec, rest, views)
    _refuse_unapplied(unused_tensors(family, spec, rest), family, spec, config)
    spec.formats = shared_formats(formats)
    return tensors, rest
