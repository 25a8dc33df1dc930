"""The shapes of well-known models, as transformers configs."""

from typing import Any


def _gpt_neo(layers: int, hidden: int, heads: int) -> dict[str, Any]:
    kinds = [[["global", "local"], layers // 2]]
    return {"num_layers": layers, "hidden_size": hidden, "num_heads": heads, "attention_types": kinds}


def _sizes(layers: int, hidden: int, mlp: int, heads: int = 32, kv_heads: int = 8) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


def _llama_3(layers: int, hidden: int, mlp: int, *, tied: bool) -> dict[str, Any]:
    return _sizes(layers, hidden, mlp) | {
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "rope_theta": 500000.0,
        "tie_word_embeddings": tied,
    }


_QWEN_3_MOE = {"head_dim": 128, "norm_topk_prob": True}
_QWEN_3_5 = {"max_position_embeddings": 262144, "rope_theta": 1e7}
_GEMMA_4_31B = _sizes(60, 5376, 21504, kv_heads=16) | {
    "attention_k_eq_v": True,
    "final_logit_softcapping": 30.0,
    "hidden_size_per_layer_input": 0,
    "max_position_embeddings": 262144,
    "num_global_key_value_heads": 4,
    "sliding_window": 1024,
}
_NEMOTRON_3_NANO_HALF = {
    "hidden_size": 2688,
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM",
    "mamba_num_heads": 64,
    "max_position_embeddings": 262144,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "num_key_value_heads": 2,
    "routed_scaling_factor": 2.5,
}
_QWEN_3_5_TINY = _sizes(24, 1024, 3584, heads=8, kv_heads=2) | {
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
_LFM_2 = _sizes(16, 2048, 12288) | {"full_attn_idxs": [2, 5, 8, 10, 12, 14]}
_GEMMA_4_SMALL = _sizes(12, 1536, 6144, heads=8, kv_heads=1) | {
    "num_kv_shared_layers": 6,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": 32768,
}
_QWEN_4_HALF = _QWEN_3_5 | {
    "eos_token_id": 248044,
    "ngram_vocab_size_base": 10_000_000,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 20,
    "partial_rotary_factor": 0.25,
    "ple_embed_dim": 1024,
    "ple_layer_ids": [2],
}
_KIMI_LINEAR_HALF = {
    "num_hidden_layers": 14,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 3 + ["linear_attention"] * 2,
}
_DEEPSEEK_V4_TENTH = {"num_hidden_layers": 4, "compress_ratios": [4, 128, 4, 128], "num_hash_layers": 1}
_SMALL = {"vocab_size": 32768}  # Or the head would outweigh a few layers.

# An empty config means that the shape is transformers' default for the family.
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt-2": ("gpt2", {}),
    "opt-125m": ("opt", {}),
    "gpt-neo-1.3b": ("gpt_neo", _gpt_neo(24, 2048, 16)),
    "gpt-neo-2.7b": ("gpt_neo", _gpt_neo(32, 2560, 20)),
    "gpt-j-6b": ("gptj", {}),
    "llama-3-8b": ("llama", _llama_3(32, 4096, 14336, tied=False)),
    "llama-3.2-1b": ("llama", _llama_3(16, 2048, 8192, tied=True)),
    "qwen3-8b": ("qwen3", _sizes(36, 4096, 12288)),
    "gemma-2-9b": ("gemma2", _sizes(42, 3584, 14336, heads=16)),
    "falcon-7b": ("falcon", {}),
    "mixtral-8x7b-half": ("mixtral", {"num_hidden_layers": 16}),
    "qwen3-30b-a3b-half": ("qwen3_moe", _QWEN_3_MOE | {"num_hidden_layers": 24}),
    "qwen3.5-9b": ("qwen3_5_text", _QWEN_3_5),
    "gemma-4-31b": ("gemma4_text", _GEMMA_4_31B),
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
    "qwen3.5-35b-a3b-half": ("qwen3_5_moe_text", _QWEN_3_5 | {"num_hidden_layers": 20}),
    "glm-4.7-flash-half": ("glm4_moe_lite", {"num_hidden_layers": 24, "rope_theta": 1e6}),
    "nemotron-3-nano-half": ("nemotron_h", _NEMOTRON_3_NANO_HALF),
    "qwen4-35b-a3b-half": ("qwen4_moe_text", _QWEN_4_HALF),
    "kimi-linear-half": ("kimi_linear", _KIMI_LINEAR_HALF),
    "glm-5-four-layers": ("glm_moe_dsa", {"num_hidden_layers": 4, "first_k_dense_replace": 1, "rope_theta": 1e6}),
    "deepseek-v4-flash-tenth": ("deepseek_v4", _DEEPSEEK_V4_TENTH),
    "qwen3.5-0.8b": ("qwen3_5_text", _QWEN_3_5 | _QWEN_3_5_TINY),
    "lfm2-1.2b": ("lfm2", _LFM_2),
    "gemma-4-small": ("gemma4_text", _GEMMA_4_SMALL | _SMALL),
    "qwen3-30b-a3b-small": ("qwen3_moe", _QWEN_3_MOE | {"num_hidden_layers": 8} | _SMALL),
    "qwen3-dense-small": ("qwen3", _sizes(8, 2048, 6144, kv_heads=4) | _SMALL),  # The same weights for each token.
    "gpt-oss-small": ("gpt_oss", {"num_hidden_layers": 4, "num_local_experts": 16} | _SMALL),
    "glm-4.7-flash-small": ("glm4_moe_lite", {"num_hidden_layers": 6, "n_routed_experts": 32} | _SMALL),
    "nemotron-3-nano-small": (
        "nemotron_h",
        _NEMOTRON_3_NANO_HALF | {"hybrid_override_pattern": "MEMEM*EME", "n_routed_experts": 32} | _SMALL,
    ),
}
