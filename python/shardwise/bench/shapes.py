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
    "qwen3-30b-a3b-half": ("qwen3_moe", {"num_hidden_layers": 24, "head_dim": 128, "norm_topk_prob": True}),
}
