"""Finds the canonical tensors in an update, and hands them to the engine."""

import contextlib
import difflib
import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardwise import _core
from shardwise.checkpoints.tensors import View, join_ranks
from shardwise.checkpoints.unused import may_be_unused
from shardwise.checkpoints.views import Lookup, Tensors, cut_tables, parse_canonical, whole_tensors
from shardwise.errors import CheckpointError, Error, InputError, UnsupportedError
from shardwise.families import ngrams
from shardwise.families.family import Family
from shardwise.training import values
from shardwise.training.sources import is_model, named_tensors

_HEADS = ("cls.", "lm_head.", "pooler.", "pre_classifier.", "vocab_")  # Those that a model which embeds does not run.


class Updater:
    """`config` has the fields of config.json, `devices` are this process's, and `task` is `Model`'s."""

    def __init__(
        self,
        family: Family,
        spec: _core.ModelSpec,
        config: Mapping[str, Any],
        devices: Sequence[str],
        task: str = "generate",
    ) -> None:
        self._family, self._spec, self._devices, self._task = family, spec, set(devices), task
        self._may_be_unused = may_be_unused(family, spec, config)
        self._lookup = Lookup(family, spec, {})

    def require_updatable(self) -> None:
        if self._spec.formats:
            raise UnsupportedError(
                "this checkpoint came quantised, and shardwise does not round new weights to its format; "
                "load the unquantised model, with quantize if you like"
            )
        if self._task == "rerank":
            raise UnsupportedError("the weights of a model that reranks cannot be updated; load the new model")

    def update(self, engine: _core.Engine, source: Any) -> None:
        try:
            self.require_updatable()
            tensors = self._read(source)
        except Error:
            with contextlib.suppress(Error):  # A process whose update is good then fails too, rather than wait.
                engine.exchange("refused update", b"")
            raise
        if tensors:
            engine.update_weights(tensors)

    @functools.cached_property
    def _parts(self) -> dict[str, list[str]]:
        """The canonical tensors in a tensor of each name."""
        parts = defaultdict(list)
        for canonical in self._lookup.sizes:
            is_tied = canonical == "tokens.weight" and self._spec.tied_head and self._task == "generate"
            for name in self._lookup.names(canonical) + (self._lookup.names("head.weight") if is_tied else []):
                for prefix in ("", *self._family.prefixes):
                    parts[prefix + name].append(canonical)
        return dict(parts)

    def _read(self, source: Any) -> Tensors:
        given = dict(named_tensors(source, self._family))
        parts = {name: given.pop(name) for name in list(given) if ngrams.TABLE_PART in name}
        found = {name: views for name, value in given.items() if (views := self._views(name, value))}
        if is_model(source):
            self._require_all({canonical for views in found.values() for canonical in views})
        used = [given[name] for name in found]
        values.finish_pending_work(used)  # Before the copies below, which wait only for the current stream.
        loans = values.Loans()
        lent = {
            name: loans.lend(name, given[name], from_gpu=self._reads_on_gpu(values.gpu_of(given[name]), views))
            for name, views in found.items()
        }
        values.finish_pending_work(used)

        chosen: dict[str, View] = {}
        for name, views in found.items():
            for canonical, view in views.items():
                first = chosen.setdefault(canonical, replace(view, tensor=lent[name])).tensor
                if not first.same_values(lent[name]):
                    raise InputError(
                        f"{first.name} and {name} are one weight in the loaded model, and differ in the update; "
                        "give only one, or load a checkpoint in which they differ"
                    )
        return whole_tensors(chosen) | self._joined_tables(parts, loans)

    def _joined_tables(self, parts: Mapping[str, Any], loans: values.Loans) -> Tensors:
        """Of n-grams, as their files cut them."""
        for name, value in parts.items():
            values.describe(name, value)
        values.finish_pending_work(list(parts.values()))
        lent = {name: loans.lend(name, value, from_gpu=False) for name, value in parts.items()}
        tables = {}
        for canonical, own in cut_tables(Lookup(self._family, self._spec, lent), self._spec).items():
            with contextlib.suppress(CheckpointError):
                tables[canonical] = join_ranks([part.matrix() for part in own], self._lookup.sizes[canonical])
                for part in own:
                    del lent[part.name]
        if lent:
            raise InputError(
                f"{min(lent)} and the parts beside it make no table of this model; give all of its parts in one call"
            )
        return tables

    def _views(self, name: str, value: Any) -> dict[str, View]:
        """There are none in a tensor that the engine is known not to need."""
        if name not in self._parts:
            self._require_unused(name)
            return {}
        modules = self._family.alternatives(parse_canonical(self._parts[name][0])[0])
        tensor, lookup = values.describe(name, value, holds_ids=modules[0].holds_ids), self._lookup
        for canonical in self._parts[name]:
            expected = lookup.stored_shape(canonical, self._lookup.sizes[canonical], lookup.module(canonical, tensor))
            if list(tensor.shape) != expected:
                raise InputError(
                    f"{name} has shape {list(tensor.shape)} where the model has {expected}; "
                    "give whole tensors, of a model with the same config"
                )
        return {canonical: lookup.view(canonical, tensor) for canonical in self._parts[name]}

    def _require_unused(self, name: str) -> None:
        if self._may_be_unused(name) or (self._task == "embed" and self._family.bare_name(name).startswith(_HEADS)):
            return
        if "lora_" in name or "base_layer" in name or name.startswith("base_model.model."):
            raise InputError(f"{name} belongs to a PEFT model; call merge_adapter(), and pass that model itself")
        close = difflib.get_close_matches(name, self._parts, n=1, cutoff=0.8)
        advice = f"did you mean {close[0]}?" if close else "use the names that the checkpoint or transformers has"
        raise InputError(f"the model has no tensor {name}; {advice}")

    def _require_all(self, found: set[str]) -> None:
        if lacking := next((canonical for canonical in self._lookup.sizes if canonical not in found), None):
            raise InputError(
                f"the source model has no {self._lookup.names(lacking)[0]}; "
                "pass a model with the same config, or its state_dict() to update only a part"
            )

    def _reads_on_gpu(self, gpu: str | None, views: Mapping[str, View]) -> bool:
        """Except within one card, each run of values takes a copy of its own, which is too slow for short runs."""
        if gpu is None or self._devices == {"cpu"} or any(view.size[1] == 1 for view in views.values()):
            return False
        is_direct = self._devices == {gpu} and self._spec.quantization == _core.WeightFormat.dense
        return is_direct or all(view.strides[2] == 1 for view in views.values())
