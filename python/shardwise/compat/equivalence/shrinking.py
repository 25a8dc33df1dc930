"""A config with a model's settings and a layer of each of its kinds, at sizes that cost next to nothing."""

import copy
from typing import Any

from shardwise import _core
from shardwise.compat.anatomy import Anatomy
from shardwise.families.layers import keep_layers

_VOCABULARY, _MLP, _HEADS, _HEAD_SIZE, _LAYERS, _RANK = 64, 48, 4, 32, 2, 24
_MLP_FIELDS = """
    ffn_dim ffn_hidden_size hidden_dim intermediate_size intermediate_size_mlp moe_intermediate_size
    moe_shared_expert_intermediate_size n_inner shared_expert_intermediate_size
"""
_FIXED_SIZES = {
    **dict.fromkeys(_MLP_FIELDS.split(), _MLP),
    **dict.fromkeys(("hidden_size_per_layer_input", "kv_lora_rank", "moe_latent_size", "q_lora_rank"), _RANK),
    **dict.fromkeys(("hc_lowrank", "o_lora_rank"), _RANK),
    **dict.fromkeys(("linear_num_heads", "linear_num_value_heads", "mamba_num_heads"), _HEADS),
    **dict.fromkeys(("linear_num_key_heads", "n_groups", "o_groups"), _HEADS // 2),
    "ngram_vocab_size_base": _VOCABULARY,
    "vocab_size_per_layer_input": _VOCABULARY,
    "pad_token_id": 1,
}


def _kind(block: Any) -> object:
    if isinstance(block, _core.LatentAttentionSpec):
        return type(block), block.indexer.reuses_choice
    if isinstance(block, _core.CompressedAttentionSpec):
        return type(block), block.ratio
    if not isinstance(block, _core.AttentionSpec):
        return type(block)
    return block.window, bool(block.rotary.frequencies), bool(block.kv_distance)


def _typical_layers(spec: _core.ModelSpec) -> list[int]:
    firsts: dict[object, int] = {}
    for index, layer in enumerate(spec.layers):
        firsts.setdefault(tuple(map(_kind, layer)), index)
    return sorted([*dict.fromkeys([*firsts.values(), *range(len(spec.layers))])][: max(len(firsts), _LAYERS)])


def _head_divisor(block: _core.AttentionSpec) -> int:
    """By which heads can shrink with a whole number of rotary pairs left. LongRoPE lists a factor for each pair."""
    divisor, pairs = 1, len(block.rotary.frequencies)
    while block.head_dim > _HEAD_SIZE * divisor and block.head_dim % (4 * divisor) == pairs % (2 * divisor) == 0:
        divisor *= 2
    return 1 if block.rotary.long_frequencies else divisor


def _few_experts(block: _core.MoeSpec) -> int:
    """Some are always left unchosen, and a group needs two."""
    groups = block.router.groups
    return min(block.experts, groups * (block.top_k // block.router.top_groups + 2))


def _shrink_attention(config: Any, anatomy: Anatomy) -> dict[str, int]:
    """Returns the other sizes that follow from those of the heads."""
    if not anatomy.spec.attentions:
        config.hidden_size, config.num_attention_heads = _HEADS * _HEAD_SIZE, _HEADS
        return {"num_key_value_heads": 1 if anatomy.spec.compressed_attentions else _HEADS}
    block = anatomy.spec.attentions[0]
    divisor = 1 if anatomy.family.has_position_axes else _head_divisor(block)  # The config shares the pairs among axes.
    heads = min(block.heads, _HEADS)
    kv_heads = heads if block.kv_heads == block.heads else min(block.kv_heads, 2 - heads % 2)
    config.hidden_size, config.num_attention_heads = heads * block.head_dim // divisor, heads
    for fields in (overrides := config.to_dict().get("per_layer_config") or {}).values():
        fields.update({name: 1 if name == "num_key_value_heads" else size // divisor for name, size in fields.items()})
    if overrides:
        config.per_layer_config = overrides
    return {
        "head_dim": block.head_dim // divisor,
        "rotary_dim": 2 * len(block.rotary.frequencies) // divisor,
        **dict.fromkeys(("num_key_value_heads", "num_kv_heads"), kv_heads),
    }


def small_config(anatomy: Anatomy) -> Any:
    """A vision tower keeps its sizes, since it is never given values."""
    whole, spec = copy.deepcopy(anatomy.model.config), anatomy.spec
    config = whole.get_text_config()
    keep_layers(config, _typical_layers(spec))
    sizes = _FIXED_SIZES | _shrink_attention(config, anatomy)
    sizes["word_embed_proj_dim"] = config.hidden_size // (1 if spec.embedding == spec.hidden else 2)
    experts = max(map(_few_experts, spec.moes), default=0)
    sizes |= dict.fromkeys(("n_routed_experts", "num_experts", "num_local_experts"), experts)
    for name, value in list(vars(config).items()):
        if sizes.get(name) and value and isinstance(value, int):
            setattr(config, name, sizes[name])
    config.vocab_size = _VOCABULARY
    if spec.ngrams:
        config.eos_token_id = 1
    whole.output_attentions = config.output_attentions = config.use_cache = False
    # Other kernels need a GPU or fewer bits, and sdpa leaves out the cap on scores that the model was trained with.
    if config._attn_implementation != "sdpa" or any(block.score_cap for block in spec.attentions):
        whole._attn_implementation = "eager"
    whole._experts_implementation = config._experts_implementation = "eager"
    return whole
