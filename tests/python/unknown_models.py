"""Tiny models of families that the engine lacks."""

import torch
import transformers

_DECODER = {
    "hidden_size": 48,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "pad_token_id": 130,
    "eos_token_id": None,
}
_SEED = _DECODER | {"head_dim": 8, "attention_bias": False}
_EXPERTS = {"intermediate_size": 24, "num_experts": 4, "num_experts_per_tok": 2}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 49, "num_layers": 2, "num_heads": 5, "decoder_start_token_id": 0}
_BART = {"d_model": 32} | {
    f"{stack}_{name}": value
    for stack in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 32}.items()
}
_ENCODER = {"hidden_size": 32, "intermediate_size": 49, "num_hidden_layers": 1, "num_attention_heads": 4}
_T5_POLICY = {"T5Block": ("SelfAttention.o", "EncDecAttention.o", "DenseReluDense.wo")}

# The model type, the head, the config, and a policy by the names of its classes.
CASES = {
    "t5": ("t5", "Seq2SeqLM", _T5, _T5_POLICY),
    "t5-gated": ("t5", "Seq2SeqLM", _T5 | {"feed_forward_proj": "gated-gelu"}, _T5_POLICY),
    "t5-untried": ("t5", "Seq2SeqLM", _T5, _T5_POLICY),
    "bart": (
        "bart",
        "Seq2SeqLM",
        _BART,
        {"BartEncoderLayer": ("out_proj", ".fc2"), "BartDecoderLayer": ("out_proj", ".fc2")},
    ),
    "electra": ("electra", "MaskedLM", _ENCODER, {"ElectraLayer": "output.dense"}),
    "electra-partly-untried": (  # No made-up input reaches its cross-attention.
        "electra",
        "CausalLM",
        _ENCODER | {"is_decoder": True, "add_cross_attention": True},
        {"ElectraLayer": "output.dense"},
    ),
    "seed_oss": (
        "seed_oss",
        "CausalLM",
        _SEED | {"attention_bias": True, "attention_out_bias": True, "mlp_bias": True},
        {},
    ),
    "seed_oss-one-key": ("seed_oss", "CausalLM", _SEED | {"num_key_value_heads": 1, "tie_word_embeddings": True}, {}),
    "seed_oss-mlp": ("seed_oss", "CausalLM", _SEED | {"mlp_bias": True}, {"SeedOssDecoderLayer": ["down_proj"]}),
    # A norm spans all heads.
    "flex_olmo": ("flex_olmo", "CausalLM", _DECODER | _EXPERTS | {"attention_bias": True}, {}),
    "cohere": ("cohere", "CausalLM", _DECODER | {"use_qk_norm": True}, {}),  # Its plan overlooks these norms.
    "olmoe": ("olmoe", "CausalLM", _DECODER | _EXPERTS, {}),
    "glm4": ("glm4", "CausalLM", _DECODER | {"head_dim": 8}, {}),  # The MLP's inputs are fused.
}
if transformers.__version__.startswith("4."):
    del CASES["olmoe"]  # It has no plan there.


def policy_for(model, names):
    classes = {type(module).__name__: type(module) for module in model.modules()}
    return {classes[name]: outputs for name, outputs in names.items()}


def _need_a_mask(_, __, given):
    assert "attention_mask" in given or "encoder_outputs" in given


def build(case):
    """The model, with biases and norms far from their initial values, and its policy."""
    model_type, head, fields, policy = CASES[case]
    config = transformers.AutoConfig.for_model(model_type, vocab_size=131, **fields)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config).eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if "norm" in name.lower() and name.endswith("weight"):
            parameter.data.uniform_(0.5, 1.5, generator=generator)
        else:
            parameter.data.normal_(0, 0.2, generator=generator)
    if case == "t5-untried":
        model.register_forward_pre_hook(_need_a_mask, with_kwargs=True)
    return model, policy_for(model, policy)


def inputs_for(model, device="cpu"):
    """Two rows, one of them padded, with ids from both ends of the vocabulary."""
    ids = torch.tensor([[129, 5, 9, 77, 65, 64, 3], [0, 0, 100, 4, 66, 12, 130]], device=device)
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    return inputs | ({"decoder_input_ids": ids[:, 2:]} if model.config.is_encoder_decoder else {})
