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

# No count of heads, groups or experts divides another, or the ranks, where the family allows that.
_ODD = {**_GROUPED, "hidden_size": 48, "num_attention_heads": 6, "head_dim": 8, "pad_token_id": None}
_ROUTED = {"num_experts_per_tok": 3, "moe_intermediate_size": 20}
_SHARED = {**_ROUTED, "num_experts": 7, "shared_expert_intermediate_size": 28}
_IN_GROUPS = {**_ROUTED, "n_routed_experts": 12, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
_DELTA = {
    **_ODD,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 10,
}
_LATENT = {
    **_USUAL,
    **_IN_GROUPS,
    "intermediate_size": 88,
    "num_attention_heads": 5,
    "num_key_value_heads": 5,
    "q_lora_rank": 20,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
}
_LOCAL_FIRST = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
_GEMMA_4 = {**_ODD, **_LOCAL_FIRST, "global_head_dim": 16, "pad_token_id": 0, "final_logit_softcapping": 2.0}
_ONE_RAW_KEY = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 20}
_NEMOTRON = {
    **_ODD,
    **_IN_GROUPS,
    "num_hidden_layers": 4,
    "hybrid_override_pattern": "ME*-",
    "mamba_num_heads": 6,
    "mamba_head_dim": 10,
    "n_groups": 3,
    "ssm_state_size": 12,
    "chunk_size": 16,
    "moe_shared_expert_intermediate_size": 28,
}
_LFM = {**_ODD, "layer_types": ["conv", "full_attention"]}
_MINISTRAL_ROPE = _YARN | {"rope_theta": 1e4, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.4}
# An index head that matches no key scores it 0. With many heads no two keys tie there, which transformers leaves open.
_QWEN_4 = _DELTA | {
    "partial_rotary_factor": 0.5,
    "hc_count": 3,
    "hc_lowrank": 20,
    "indexer_n_heads": 14,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 12,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
}
_NGRAMS = {
    "eos_token_id": 5,
    "ple_layer_ids": [1],
    "ple_embed_dim": 40,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 4,
}
_INDEXED = {"index_topk": 11, "index_n_heads": 22, "index_head_dim": 16}
_DEEPSEEK_V4 = {
    **_USUAL,
    **_ROUTED,
    **_INDEXED,
    "index_topk": 3,
    "num_hidden_layers": 3,
    "num_attention_heads": 16,
    "head_dim": 16,
    "partial_rotary_factor": 0.5,
    "q_lora_rank": 20,
    "o_groups": 8,
    "o_lora_rank": 12,
    "sliding_window": 9,
    "n_routed_experts": 7,
    "swiglu_limit": 1.5,
    "hc_mult": 3,
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
}

# Families with more kinds of blocks, or more switches. Older releases of transformers lack some.
RECENT = {
    "qwen3_5": ("qwen3_5_text", _DELTA),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA | _SHARED),
    "qwen3_next": ("qwen3_next", _DELTA | _SHARED | {"mlp_only_layers": [1]}),
    "gemma4": (
        "gemma4_text",
        _GEMMA_4
        | {
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 12,
            "vocab_size_per_layer_input": 131,
        },
    ),
    "gemma4-experts": ("gemma4_text", _GEMMA_4 | _ONE_RAW_KEY | _GEMMA_EXPERTS | {"hidden_size_per_layer_input": 0}),
    "gemma4_unified": ("gemma4_unified_text", _GEMMA_4 | _ONE_RAW_KEY),
    "gpt_oss": (
        "gpt_oss",
        {**_ODD, **_LOCAL_FIRST, "intermediate_size": 36, "num_local_experts": 7, "rope_scaling": _YARN},
    ),
    "deepseek_v3": ("deepseek_v3", _LATENT | {"first_k_dense_replace": 1}),
    "glm4_moe_lite": ("glm4_moe_lite", _LATENT | {"q_lora_rank": None, "n_group": 1, "topk_group": 1}),
    "nemotron_h": ("nemotron_h", _NEMOTRON),
    "lfm2": ("lfm2", _LFM | {"block_multiple_of": 12}),
    "lfm2_moe": ("lfm2_moe", _LFM | _ROUTED | {"num_experts": 7, "num_dense_layers": 1}),
    "glm4_moe": ("glm4_moe", _ODD | _IN_GROUPS | {"use_qk_norm": True, "attention_bias": True}),
    "minimax_m2": ("minimax_m2", {**_ODD, **_ROUTED, "intermediate_size": 20, "num_local_experts": 7, "rotary_dim": 4}),
    "qwen2_moe": ("qwen2_moe", _ODD | _SHARED),
    "llama4": (
        "llama4_text",
        {
            **_ODD,
            "intermediate_size": 20,
            "intermediate_size_mlp": 88,
            "num_local_experts": 5,
            "interleave_moe_layer_step": 2,
            "no_rope_layer_interval": 2,
            "attention_chunk_size": 11,
            "floor_scale": 7,
            "attn_scale": 0.4,
        },
    ),
    "ministral3": ("ministral3", _ODD | {"rope_parameters": _MINISTRAL_ROPE | {"factor": 16.0}}),
    "granite": (
        "granite",
        _ODD
        | {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 4.0},
    ),
    "smollm3": ("smollm3", _ODD | {"no_rope_layer_interval": 2}),
    "olmo2": ("olmo2", _ODD),
    "olmo3": ("olmo3", _ODD | _LOCAL_FIRST | {"rope_scaling": _YARN}),
    "qwen4": ("qwen4_text", _QWEN_4),
    "qwen4_moe": ("qwen4_moe_text", _QWEN_4 | _SHARED | _NGRAMS),
    "deepseek_v32": ("deepseek_v32", _LATENT | _INDEXED | {"first_k_dense_replace": 1}),
    "glm_moe_dsa": (
        "glm_moe_dsa",
        _LATENT | _INDEXED | {"num_hidden_layers": 3, "first_k_dense_replace": 1, "index_topk_pattern": "FFS"},
    ),
    "kimi_linear": (
        "kimi_linear",
        {name: value for name, value in _LATENT.items() if name != "n_routed_experts"}
        | {"num_local_experts": 12, "q_lora_rank": None, "pad_token_id": None}
        | {"layer_types": ["linear_attention", "full_attention"], "linear_num_heads": 5, "linear_head_dim": 12},
    ),
    "deepseek_v4": ("deepseek_v4", _DEEPSEEK_V4),
}
RECURRENT = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "nemotron_h", "lfm2", "lfm2_moe", "kimi_linear"]
RECURRENT += ["qwen4", "qwen4_moe"]
SPARSE = ["qwen4", "qwen4_moe", "deepseek_v32", "glm_moe_dsa", "deepseek_v4"]

# As SETTINGS and SHAPES below.
RECENT_SETTINGS = {
    "qwen3_5-half_rotary": ("qwen3_5", {"partial_rotary_factor": 0.5}),
    "qwen3_5-epsilon": ("qwen3_5", {"rms_norm_eps": 0.1}),
    "qwen3_next-unnormalized": ("qwen3_next", {"norm_topk_prob": False}),
    "gemma4-uncapped": ("gemma4", {"final_logit_softcapping": None}),
    "gemma4_unified-slower_rotary": (
        "gemma4_unified",
        {
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
                "full_attention": {
                    "rope_type": "proportional",
                    "rope_theta": 1e6,
                    "partial_rotary_factor": 0.5,
                    "factor": 3.0,
                },
            }
        },
    ),
    "gpt_oss-limit": ("gpt_oss", {"swiglu_limit": 0.5}),
    "deepseek_v3-yarn": ("deepseek_v3", {"rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 2.0}}),
    "deepseek_v3-halves": ("deepseek_v3", {"rope_interleave": False}),
    "deepseek_v3-epsilon": ("deepseek_v3", {"rms_norm_eps": 0.1}),
    "deepseek_v3-one_group": ("deepseek_v3", {"n_group": 1, "topk_group": 1}),
    "deepseek_v3-unnormalized": ("deepseek_v3", {"norm_topk_prob": False}),
    "nemotron_h-step_limits": ("nemotron_h", {"time_step_limit": [0.3, 0.8]}),
    "lfm2_moe-scaled": ("lfm2_moe", {"routed_scaling_factor": 2.0, "norm_topk_prob": False}),
    "qwen2_moe-normalized": ("qwen2_moe", {"norm_topk_prob": True}),
    "qwen2_moe-window": ("qwen2_moe", {"use_sliding_window": True, **_LOCAL_FIRST}),
    "llama4-no_norms": ("llama4", {"use_qk_norm": False, "rope_scaling": _YARN}),
    "llama4-yarn": ("llama4", {"rope_scaling": _YARN}),
    "llama4-untuned": ("llama4", {"attn_temperature_tuning": False}),
    "llama4-two_chosen": ("llama4", {"num_experts_per_tok": 2}),
    "ministral3-window": ("ministral3", {"sliding_window": 9}),
    "smollm3-window": ("smollm3", {"use_sliding_window": True, "sliding_window": 9}),
    "qwen4-budget": ("qwen4", {"indexer_budget": 32}),
    "qwen4-ratio": ("qwen4", {"indexer_compress_ratio": 3}),
    "qwen4-sigmoid_gate": ("qwen4", {"output_gate_type": "sigmoid"}),
    "qwen4_moe-separator": ("qwen4_moe", {"eos_token_id": [130, 7]}),
    "deepseek_v32-yarn": ("deepseek_v32", {"rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 2.0}}),
    "deepseek_v4-yarn": ("deepseek_v4", {"rope_scaling": _YARN}),
    "deepseek_v4-sigmoid": ("deepseek_v4", {"scoring_func": "sigmoid"}),
    "deepseek_v4-few_iterations": ("deepseek_v4", {"hc_sinkhorn_iters": 1, "hc_eps": 0.01}),
}
RECENT_SHAPES = {
    "qwen3_5-biased": (
        "qwen3_5",
        {"attention_bias": True, "tie_word_embeddings": True, "linear_conv_kernel_dim": 2, "linear_num_key_heads": 1},
    ),
    "gemma4-everything": ("gemma4", _ONE_RAW_KEY | _GEMMA_EXPERTS | {"attention_bias": True}),
    "gemma4-one_shared": ("gemma4", {"num_kv_shared_layers": 1}),
    "gpt_oss-no_bias": ("gpt_oss", {"attention_bias": False}),
    "deepseek_v3-biased": ("deepseek_v3", {"attention_bias": True, "n_shared_experts": 2, "first_k_dense_replace": 0}),
    "nemotron_h-latent": ("nemotron_h", {"moe_latent_size": 20, "use_conv_bias": False}),
    "nemotron_h-biased": (
        "nemotron_h",
        {"hybrid_override_pattern": "M-*M", "use_bias": True, "mlp_bias": True, "n_groups": 1, "conv_kernel": 3},
    ),
    "lfm2-biased": ("lfm2", {"conv_bias": True, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False}),
    "lfm2_moe-no_bias": ("lfm2_moe", {"use_expert_bias": False, "num_dense_layers": 0}),
    "glm4_moe-plain": ("glm4_moe", {"use_qk_norm": False, "attention_bias": False}),
    "qwen2_moe-no_bias": ("qwen2_moe", {"qkv_bias": False, "decoder_sparse_step": 2}),
    "llama4-biased": ("llama4", {"attention_bias": True}),
    "granite-biased": ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "qwen4_moe-two_tables": (
        "qwen4_moe",
        {
            "num_hidden_layers": 3,
            "layer_types": ["linear_attention", "full_attention", "linear_attention"],
            "ple_layer_ids": [1, 3],
            "ngram_size": 5,
            "ple_conv_kernel_size": 3,
            "seed": 5,
        },
    ),
    "kimi_linear-query_rank": ("kimi_linear", {"q_lora_rank": 20, "linear_conv_kernel_dim": 3}),
    "deepseek_v4-long_groups": (
        "deepseek_v4",
        {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 128}, "o_groups": 16},
    ),
    "olmo2-biased": ("olmo2", {"attention_bias": True, "num_key_value_heads": 1}),
}

# transformers 4 ignores or rejects their settings.
SINCE_TRANSFORMERS_5 = ("gpt_oss-limit", "llama4-no_norms", "llama4-yarn", "qwen2_moe-window")

# Text models that transformers gives a head only inside their wrapper.
_AXES = {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
HEADLESS = {
    "muse_glimmer": (
        "muse_glimmer_text",
        _ODD | {"sliding_window": 9, "final_logit_softcapping": 2.0, "output_multiplier": 0.7, "post_norm_eps": 0.1},
    ),
    "qwen2_5_vl": ("qwen2_5_vl_text", _ODD | _AXES),
    "qwen3_vl": ("qwen3_vl_text", _ODD | _AXES),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", _ODD | _AXES | _ROUTED | {"num_experts": 7, "mlp_only_layers": [0]}),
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

# Those that differ from another only in their name.
_RENAMED = {
    "xlm-roberta": ("xlm-roberta", ENCODERS["roberta"][1]),
    "qwen4_exp": ("qwen4_exp_text", RECENT["qwen4_moe"][1] | {"hc_count": 4}),
}
PLAIN = FAMILIES | RECENT | HEADLESS | ENCODERS | _RENAMED


def fields_of(case):
    """The model type and every config field of a case."""
    if case in PLAIN:
        model_type, fields = PLAIN[case]
    else:
        family, changes = (SETTINGS | SHAPES | RECENT_SETTINGS | RECENT_SHAPES | LARGE | SPECIAL)[case]
        model_type, fields = PLAIN[family][0], PLAIN[family][1] | changes
    return model_type, {"vocab_size": 131, "bos_token_id": None, "eos_token_id": None, **fields}
