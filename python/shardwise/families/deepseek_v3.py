"""DeepSeek-V3 and Kimi K2: latent attention, and after some dense layers experts beside a shared one."""

from shardwise._core import LatentAttentionSpec, ModelSpec, RotaryLayout, RotarySpec
from shardwise.families import experts, llama
from shardwise.families.blocks import Block, changed
from shardwise.families.config import ConfigReader
from shardwise.families.family import WRAPPER_PREFIXES, Family, Fusion, Modules, bare, fused
from shardwise.families.positions import rope_parameters, whole_rotary, yarn_score_gain


def latent_attention(config: ConfigReader, rotary: RotarySpec, score_gain: float = 1) -> LatentAttentionSpec:
    heads, key_dim = map(config.size, ("num_attention_heads", "qk_nope_head_dim"))
    config.require("num_key_value_heads", heads)
    return changed(
        LatentAttentionSpec(),
        heads=heads,
        query_rank=config.count("q_lora_rank"),
        latent=config.size("kv_lora_rank"),
        key_dim=key_dim,
        value_dim=config.size("v_head_dim"),
        scale=(key_dim + config.size("qk_rope_head_dim")) ** -0.5 * score_gain,
        rotary=rotary,
        bias=config.attention_bias,
    )


def rotating_attention(config: ConfigReader) -> tuple[LatentAttentionSpec, int]:
    """Also returns the context."""
    parameters = rope_parameters(config)
    rotary, context = whole_rotary(config.size("qk_rope_head_dim"), parameters)
    layout = RotaryLayout.INTERLEAVED if getattr(config, "rope_interleave", True) else RotaryLayout.HALVES
    return latent_attention(config, changed(rotary, layout=layout), yarn_score_gain(parameters)), context


def feeds(config: ConfigReader, are_sparse: list[bool], count: str = "n_routed_experts") -> list[Block]:
    config.require("moe_layer_freq", 1)
    dense, shared = llama.gated_mlp(config), config.count("n_shared_experts") * config.size("moe_intermediate_size")
    sparse = experts.in_groups(config, dense, count, shared_width=shared)
    return [sparse if is_sparse else dense for is_sparse in are_sparse]


def listed_sparse_layers(config: ConfigReader) -> list[bool]:
    return [kind == "sparse" for kind in config.of_each_layer("mlp_layer_types", ("dense", "sparse"))]


def sparse_layers(config: ConfigReader) -> list[bool]:
    return [index >= config.count("first_k_dense_replace") for index in range(config.size("num_hidden_layers"))]


def spec_with(config: ConfigReader, are_sparse: list[bool]) -> ModelSpec:
    attend, context = rotating_attention(config)
    return llama.rms_model(config, context=context, layers=[[attend, feed] for feed in feeds(config, are_sparse)])


def _spec(config: ConfigReader) -> ModelSpec:
    return spec_with(config, sparse_layers(config))


EXPERTS: Modules = {
    **experts.modules(),
    **experts.shared_modules("mlp.shared_experts"),
    "choice_bias": bare("layers.{}.mlp.gate.e_score_correction_bias"),
}

MODULES: Modules = {
    **llama.MODULES,
    **EXPERTS,
    **fused("layers.{}.self_attn.kv_b_proj", ("key_up", "value_up"), Fusion.BY_HEAD, flipped=("key_up",)),
    "query_down": "layers.{}.self_attn.q_a_proj",
    "query_down_norm": "layers.{}.self_attn.q_a_layernorm",
    "latent_query": ("layers.{}.self_attn.q_b_proj", "layers.{}.self_attn.q_proj"),
    "latent_down": "layers.{}.self_attn.kv_a_proj_with_mqa",
    "latent_norm": "layers.{}.self_attn.kv_a_layernorm",
}

FAMILY = Family(
    model_type="deepseek_v3",
    spec=_spec,
    prefix="model.",
    modules=MODULES,
    # The two sizes of heads follow from the others, and the layers that predict further tokens are not run.
    irrelevant=experts.IRRELEVANT
    | {"head_dim", "qk_head_dim", "num_mtp_layers", "num_nextn_predict_layers", "pretraining_tp"},
    other_prefixes=WRAPPER_PREFIXES,
    other_layer_list="blocks",  # As transformers saves Kimi K2.5.
    towers=("vision_tower", "mm_projector"),
)
