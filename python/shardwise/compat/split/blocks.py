"""Cuts an attention or an MLP so that it needs one sum over the ranks, at its end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardwise.compat.equivalence.structure import own_hooks
from shardwise.compat.split.layout import (
    Cut,
    Layout,
    Side,
    even_spans,
    is_inside,
    is_plain_linear,
    last_name,
    parent_of,
    scaled,
)
from shardwise.errors import ConfigError

_ROLES = {
    spelling.format(name): role
    for role in ("query", "key", "value")
    for name in (role, role[0])
    for spelling in ("{}", "{}_proj", "{}_lin", "w{}", "w_{}", "to_{}", "linear_{}")
}
# What attention modules call their sizes.
_HEAD_SIZE = ("head_dim", "attention_head_size", "key_value_proj_dim", "head_size", "dim_per_head", "d_head")
_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads")
_WIDTH = ("all_head_size", "inner_dim", "embed_dim", "hidden_size", "dim")


class BlockError(ConfigError):
    """A block's activations cannot stay divided among the ranks."""


@dataclass(frozen=True)
class Block:
    output: str  # The linear layer that ends it.
    inputs: list[str]  # Those whose results reach that one.


def find_blocks(outputs: Sequence[str], matrices: Sequence[str]) -> Iterator[Block]:
    """Gives each output the nearest of the other `matrices`, which are in the model's order."""
    free = [path for path in matrices if path not in outputs]
    for output in sorted(outputs, key=lambda path: -path.count(".")):
        scope = parent_of(output)
        inputs = [path for path in free if parent_of(path) == scope]
        if any(parent_of(later) == scope for later in outputs[outputs.index(output) + 1 :]):
            inputs = [path for path in inputs if matrices.index(path) < matrices.index(output)]
        while not inputs and scope:
            scope = parent_of(scope)
            inputs = [path for path in free if is_inside(path, scope)]
        free = [path for path in free if path not in inputs]
        yield Block(output, inputs)


def cut_block(model: torch.nn.Module, block: Block, ranks: int) -> Layout:
    for path in (*block.inputs, block.output):
        if not is_plain_linear(module := model.get_submodule(path)):
            raise BlockError(f"{path} is a {type(module).__name__}, and only a plain torch.nn.Linear can be cut")
        if own_hooks(module):
            raise BlockError(f"{path} has a forward hook, which would see only one rank's columns")
    roles = {_ROLES.get(last_name(path)): path for path in block.inputs}
    if len(block.inputs) == 3 and roles.keys() == {"query", "key", "value"}:
        return _cut_attention(model, roles["query"], roles["key"], roles["value"], block.output, ranks)
    if roles.keys() != {None} or len(block.inputs) > 2:
        raise BlockError(
            f"the linear layers beside {block.output} ({', '.join(map(last_name, block.inputs)) or 'none'}) are "
            "neither an attention's query, key and value nor an MLP's one or two inputs"
        )
    return _cut_mlp(model, block, ranks)


def _cut_mlp(model: torch.nn.Module, block: Block, ranks: int) -> Layout:
    width = model.get_submodule(block.output).in_features
    for path in block.inputs:
        if (given := model.get_submodule(path).out_features) != width:
            raise BlockError(
                f"{path} has {given} outputs where {block.output} takes {width}, so it seems to be several "
                "projections fused, in an order that is not known"
            )
    spans = even_spans(width, ranks, f"inputs of {block.output}")
    return Layout({block.output: Cut(Side.INPUTS, spans)} | dict.fromkeys(block.inputs, Cut(Side.OUTPUTS, spans)))


def _number(holder: Any, names: Sequence[str]) -> int:
    return next((value for name in names if type(value := getattr(holder, name, None)) is int), 0)


def _share_heads(heads: int, key_heads: int, ranks: int, attention: str) -> tuple[list[slice], list[slice]]:
    """Each rank's query heads and key heads. If the key heads are too few, several ranks hold the same one."""
    what, group = f"attention heads of {attention or 'the model'}", heads // key_heads
    if ranks <= key_heads:
        keys = even_spans(key_heads, ranks, what)
        return scaled(keys, group), keys
    even_spans(heads, ranks, what)
    queries, keys = [], []
    for key, holders in enumerate(even_spans(ranks, key_heads, what)):
        for span in even_spans(group, holders.stop - holders.start, what):
            queries.append(slice(key * group + span.start, key * group + span.stop))
            keys.append(slice(key, key + 1))
    return queries, keys


def _cut_attention(model: torch.nn.Module, query: str, key: str, value: str, output: str, ranks: int) -> Layout:
    path = parent_of(query)
    attention, prefix = model.get_submodule(path), f"{path}." if path else ""
    query_width, key_width, value_width = (model.get_submodule(name).out_features for name in (query, key, value))
    head_size = _number(attention, _HEAD_SIZE) or query_width // (_number(attention, _HEADS) or query_width + 1)
    if not head_size:
        raise BlockError(f"{path} has neither head_dim nor num_heads to tell where its heads end")
    heads, key_heads = query_width // head_size, key_width // head_size
    if (
        query_width % head_size
        or key_width % head_size
        or heads % key_heads
        or value_width % key_heads
        or value_width // key_heads * heads != model.get_submodule(output).in_features
    ):
        raise BlockError(f"the projections of {path} do not divide into heads of size {head_size}")

    queries, keys = _share_heads(heads, key_heads, ranks, path)
    value_size = value_width // key_heads
    layout = Layout()
    layout.cuts = {
        query: Cut(Side.OUTPUTS, scaled(queries, head_size)),
        key: Cut(Side.OUTPUTS, scaled(keys, head_size)),
        value: Cut(Side.OUTPUTS, scaled(keys, value_size)),
        output: Cut(Side.INPUTS, scaled(queries, value_size)),
    }
    counts, key_counts = ([span.stop - span.start for span in spans] for spans in (queries, keys))
    for names, whole, parts in [
        (_HEADS, heads, counts),
        (_KEY_HEADS, key_heads, key_counts),
        (_WIDTH, query_width, [count * head_size for count in counts]),
        (["num_key_value_groups"], heads // key_heads, [q // k for q, k in zip(counts, key_counts, strict=True)]),
    ]:
        layout.sizes |= {prefix + name: parts for name in names if _number(attention, [name]) == whole}
    for name, parameter in attention.named_parameters():
        if name in ("relative_attention_bias.weight", "sinks") and parameter.shape[-1] == heads:
            layout.head_tables[prefix + name] = queries
    return layout
