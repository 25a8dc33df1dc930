"""The models that tests are run on, as (model type, config fields)."""

_GPT2 = {"n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 256}
_USUAL = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "max_position_embeddings": 256}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}

FAMILIES = {
    "gpt2": ("gpt2", _GPT2),
    "gpt_neo": (
        "gpt_neo",
        {
            "hidden_size": 32,
            "num_heads": 4,
            "num_layers": 2,
            "max_position_embeddings": 256,
            "attention_types": [[["global", "local"], 1]],
            "window_size": 4,
        },
    ),
    "gptj": ("gptj", {**_GPT2, "rotary_dim": 4}),
    "opt": ("opt", {**_USUAL, "ffn_dim": 128}),
    "bloom": ("bloom", {"hidden_size": 32, "n_head": 4, "n_layer": 2}),
    "gpt_neox": ("gpt_neox", {**_USUAL, "intermediate_size": 128, "rotary_pct": 0.5}),
    "llama": ("llama", {**_USUAL, "intermediate_size": 88, "num_key_value_heads": 2}),
}

# Settings that change the arithmetic but no tensor's shape. Leaving one out must move the logits.
SETTINGS = {
    "gpt2-unscaled": ("gpt2", {"scale_attn_weights": False}),
    "gpt2-scaled_by_depth": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt2-epsilon": ("gpt2", {"layer_norm_epsilon": 0.1}),
    "gpt2-relu2": ("gpt2", {"activation_function": "relu2"}),
    "gpt2-quick_gelu": ("gpt2", {"activation_function": "quick_gelu"}),
    "gpt2-linear": ("gpt2", {"activation_function": "linear"}),
    "gpt_neo-window": ("gpt_neo", {"window_size": 67}),
    "gpt_neo-local_first": ("gpt_neo", {"attention_types": [[["local"], 1], [["global"], 1]]}),
    "gptj-whole_rotary": ("gptj", {"rotary_dim": 8}),
    "opt-silu": ("opt", {"activation_function": "silu"}),
    "bloom-residual_after_norm": ("bloom", {"apply_residual_connection_post_layernorm": True}),
    "gpt_neox-sequential": ("gpt_neox", {"use_parallel_residual": False}),
    "gpt_neox-whole_rotary": ("gpt_neox", {"rotary_pct": 1.0}),
    "gpt_neox-base": ("gpt_neox", {"rotary_emb_base": 50}),
    "gpt_neox-linear_rope": ("gpt_neox", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "llama-base": ("llama", {"rope_theta": 1e6}),
    "llama-linear_rope": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "llama-llama3_rope": ("llama", {"rope_scaling": _LLAMA3_ROPE}),
    "llama-epsilon": ("llama", {"rms_norm_eps": 0.1}),
    "llama-gelu": ("llama", {"hidden_act": "gelu"}),
}

# Other tensors, and sizes that divide nothing.
SHAPES = {
    "gpt2-5_heads": ("gpt2", {"n_embd": 40, "n_head": 5, "n_inner": 50}),
    "gpt2-untied": ("gpt2", {"tie_word_embeddings": False, "reorder_and_upcast_attn": True}),
    "gpt2-narrower_than_ranks": ("gpt2", {"vocab_size": 17, "n_inner": 7}),
    "gptj-tied": ("gptj", {"tie_word_embeddings": True, "n_inner": 72}),
    "opt-post_norm_projected": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 16}),
    "opt-projected_wide": ("opt", {"word_embed_proj_dim": 50, "tie_word_embeddings": False}),
    "opt-bare": ("opt", {"enable_bias": False, "layer_norm_elementwise_affine": False}),
    "opt-no_final_norm": ("opt", {"_remove_final_layer_norm": True}),
    "bloom-6_heads": ("bloom", {"hidden_size": 60, "n_head": 6}),
    "gpt_neox-no_bias": ("gpt_neox", {"attention_bias": False, "tie_word_embeddings": True}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-one_kv_head": ("llama", {"num_key_value_heads": 1, "head_dim": 20}),
    "llama-cut_groups": ("llama", {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}),
}

# Sizes that select each kernel variant: every head size class, long contexts and wide rows.
_LONG = {"max_position_embeddings": 1024}
LARGE = {
    "gpt2-head_64": ("gpt2", {"n_embd": 320, "n_head": 5, "n_positions": 1024, "vocab_size": 9001}),
    "bloom-head_80": ("bloom", {"hidden_size": 240, "n_head": 3}),
    "gpt_neo-head_128": ("gpt_neo", {**_LONG, "hidden_size": 256, "num_heads": 2, "window_size": 300}),
    "llama-head_160": ("llama", {**_LONG, "hidden_size": 64, "head_dim": 160}),
    "gptj-head_256": (
        "gptj",
        {"n_embd": 512, "n_head": 2, "rotary_dim": 64, "n_positions": 1024, "n_inner": 1100},
    ),
    "llama-group_12": (
        "llama",
        {**_LONG, "hidden_size": 2304, "num_attention_heads": 12, "num_key_value_heads": 1, "head_dim": 48},
    ),
    "llama-hidden_4400": ("llama", {**_LONG, "hidden_size": 4400, "head_dim": 128, "intermediate_size": 600}),
    "llama-hidden_8300": ("llama", {**_LONG, "hidden_size": 8300, "head_dim": 16}),
}

SPECIAL = {
    "opt-2048": ("opt", {"max_position_embeddings": 2048}),
    "llama-256": (
        "llama",
        {"hidden_size": 256, "num_hidden_layers": 4, "intermediate_size": 768, "num_attention_heads": 8},
    ),
    "llama-wide_mlp": ("llama", {"hidden_size": 512, "intermediate_size": 4400, "mlp_bias": True}),
    "llama-parts": (
        "llama",
        {"hidden_size": 4096, "head_dim": 16, "intermediate_size": 4200, "mlp_bias": True, "num_hidden_layers": 1},
    ),
    "llama-ungrouped": ("llama", {"num_key_value_heads": 4}),
    "gptj-12_heads": ("gptj", {"n_embd": 192, "n_head": 12, "n_inner": 700}),
    "bloom-vocabulary": ("bloom", {"vocab_size": 100_000}),
    "llama-4096": ("llama", {"hidden_size": 4096, "num_attention_heads": 8, "head_dim": 16}),
    "gpt2-vocabulary": ("gpt2", {"vocab_size": 20011}),
}


def fields_of(case):
    """The model type and every config field of a case."""
    if case in FAMILIES:
        model_type, fields = FAMILIES[case]
    else:
        family, changes = (SETTINGS | SHAPES | LARGE | SPECIAL)[case]
        model_type, fields = FAMILIES[family][0], FAMILIES[family][1] | changes
    return model_type, {"vocab_size": 131, "bos_token_id": None, "eos_token_id": None, **fields}
