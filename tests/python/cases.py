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

_GROUPED = {**_USUAL, "intermediate_size": 88, "num_key_value_heads": 2}
_QWEN = {**_GROUPED, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
_GEMMA = {**_GROUPED, "head_dim": 12, "query_pre_attn_scalar": 5, "sliding_window": 9, "final_logit_softcapping": 2.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_LONG_ROPE = {"type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.5, 2.0, 3.0, 4.0]}
_BERT = {**_USUAL, "intermediate_size": 88, "type_vocab_size": 3, "layer_norm_eps": 0.01}

# Those that DeepSpeed has kernels for.
FIRST_FAMILIES = {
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
    "llama": ("llama", _GROUPED),
}
FAMILIES = FIRST_FAMILIES | {
    "mistral": ("mistral", {**_GROUPED, "sliding_window": 9, "head_dim": 12}),
    "qwen2": ("qwen2", _QWEN),
    "qwen3": ("qwen3", {**_QWEN, "head_dim": 20}),
    "gemma2": ("gemma2", {**_GEMMA, "attn_logit_softcapping": 1.5}),
    "gemma3_text": ("gemma3_text", {**_GEMMA, "layer_types": ["sliding_attention", "full_attention"]}),
    "phi": ("phi", _GROUPED),
    "phi3": ("phi3", {**_GROUPED, "sliding_window": 9, "pad_token_id": None}),
    "falcon": ("falcon", _USUAL),
    "mpt": ("mpt", {"d_model": 32, "n_heads": 4, "n_layers": 2, "max_seq_len": 256, "use_cache": True}),
    "gpt_bigcode": ("gpt_bigcode", _GPT2),
    "starcoder2": ("starcoder2", {**_GROUPED, "sliding_window": 9}),
    "codegen": ("codegen", {**_GPT2, "n_embd": 64, "n_head": 8, "rotary_dim": 4}),
    "mixtral": ("mixtral", {**_GROUPED, "num_local_experts": 5, "sliding_window": 9}),
    "qwen3_moe": (
        "qwen3_moe",
        {**_GROUPED, "num_experts": 40, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "mlp_only_layers": [0]},
    ),
}
ENCODERS = {
    "bert": ("bert", _BERT),
    "roberta": ("roberta", {**_BERT, "pad_token_id": 1}),
    "distilbert": (
        "distilbert",
        {"dim": 32, "n_heads": 4, "n_layers": 2, "hidden_dim": 88, "max_position_embeddings": 700},
    ),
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
    "llama-yarn": ("llama", {"rope_scaling": _YARN}),
    "qwen2-tuned_yarn": (
        "qwen2",
        {"rope_scaling": _YARN | {"beta_fast": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False}},
    ),
    "phi-yarn": ("phi", {"rope_scaling": _YARN | {"attention_factor": 1.5}}),
    "phi3-long_rope": ("phi3", {"rope_scaling": _LONG_ROPE, "original_max_position_embeddings": 68}),
    "phi3-partial_rotary": ("phi3", {"partial_rotary_factor": 0.5}),
    "gemma3_text-linear_rope": ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma3_text-local_base": ("gemma3_text", {"rope_local_base_freq": 50.0}),
    "gemma2-uncapped": ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    "mistral-no_window": ("mistral", {"sliding_window": None}),
    "qwen2-no_window": ("qwen2", {"use_sliding_window": False}),
    "mpt-limit_and_scale": ("mpt", {"attn_config": {"clip_qkv": 0.5, "softmax_scale": 0.7}}),
    "gpt_bigcode-unscaled": ("gpt_bigcode", {"scale_attn_weights": False}),
    "mixtral-all_chosen": ("mixtral", {"num_experts_per_tok": 5}),
    "qwen3_moe-normalized": ("qwen3_moe", {"norm_topk_prob": True}),
    "llama-epsilon": ("llama", {"rms_norm_eps": 0.1}),
    "llama-gelu": ("llama", {"hidden_act": "gelu"}),
}

# Other tensors, and sizes that divide nothing.
SHAPES = {
    "gpt2-5_heads": ("gpt2", {"n_embd": 40, "n_head": 5, "n_inner": 50}),
    "gpt2-untied": ("gpt2", {"tie_word_embeddings": False, "reorder_and_upcast_attn": True}),
    "gpt2-narrower_than_ranks": ("gpt2", {"vocab_size": 17, "n_inner": 7}),
    "gptj-narrower_than_ranks": ("gptj", {"n_inner": 20}),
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
    "qwen3-biased": ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
    "gemma2-biased": ("gemma2", {"attention_bias": True, "tie_word_embeddings": False}),
    "phi-head_norms": ("phi", {"qk_layernorm": True}),
    "falcon-grouped": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2, "bias": True}),
    "falcon-one_norm": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2, "num_ln_in_parallel_attn": 1}),
    "falcon-alibi": (
        "falcon",
        {"alibi": True, "multi_query": False, "parallel_attn": False, "hidden_size": 96, "num_attention_heads": 12},
    ),
    "mpt-6_heads": ("mpt", {"d_model": 48, "n_heads": 6}),
    "gpt_bigcode-all_heads": ("gpt_bigcode", {"multi_query": False}),
    "starcoder2-no_bias": ("starcoder2", {"use_bias": False}),
    "qwen3_moe-every_other": (
        "qwen3_moe",
        {"decoder_sparse_step": 2, "num_hidden_layers": 4, "moe_intermediate_size": 8},
    ),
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
    "gemma3_text-five_windows": (
        "gemma3_text",
        {"num_hidden_layers": 6, "layer_types": None, "sliding_window": 100, "max_position_embeddings": 2048},
    ),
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
    "llama-dynamic_rope": (
        "llama",
        {"max_position_embeddings": 32, "rope_scaling": {"rope_type": "dynamic", "factor": 4.0}},
    ),
    "mixtral-wide": (
        "mixtral",
        {"hidden_size": 320, "intermediate_size": 720, "max_position_embeddings": 1024, "num_hidden_layers": 1},
    ),
    "bloom-256_residual_after_norm": ("bloom", {"hidden_size": 256, "apply_residual_connection_post_layernorm": True}),
    "falcon-256_two_norms": ("falcon", {"hidden_size": 256, "new_decoder_architecture": True, "num_kv_heads": 2}),
    "gemma2-256": ("gemma2", {"hidden_size": 256}),
    "opt-256_post_norm": ("opt", {"hidden_size": 256, "do_layer_norm_before": False}),
    "mixtral-256": ("mixtral", {"hidden_size": 256}),
    "bert-head_80": ("bert", {"hidden_size": 240, "num_attention_heads": 3, "max_position_embeddings": 600}),
    "llama-ungrouped": ("llama", {"num_key_value_heads": 4}),
    "gptj-12_heads": ("gptj", {"n_embd": 192, "n_head": 12, "n_inner": 700}),
    "bloom-vocabulary": ("bloom", {"vocab_size": 100_000}),
    "llama-4096": ("llama", {"hidden_size": 4096, "num_attention_heads": 8, "head_dim": 16}),
    "gpt2-vocabulary": ("gpt2", {"vocab_size": 20011}),
}

# For the worst error in 16 bits. A choice among experts would make that a matter of luck; test_experts.py covers it.
SMOOTH_FAMILIES = [*(name for name in FAMILIES if name not in ("mixtral", "qwen3_moe")), "mixtral-all_chosen"]


def fields_of(case):
    """The model type and every config field of a case."""
    plain = FAMILIES | ENCODERS
    if case in plain:
        model_type, fields = plain[case]
    else:
        family, changes = (SETTINGS | SHAPES | LARGE | SPECIAL)[case]
        model_type, fields = plain[family][0], plain[family][1] | changes
    return model_type, {"vocab_size": 131, "bos_token_id": None, "eos_token_id": None, **fields}
