"""What a model has to read and compute, at least."""

from shardwise import _core

_NO_PRODUCTS = ("layer_tokens", "conv", "conv_query", "conv_key", "conv_value")  # A table, and convolutions' taps.


def streamed_matrices(spec: _core.ModelSpec) -> list[str]:
    """What a decode step must read: every matrix but the embedding tables, and only as many experts as it chooses."""
    tables = {"positions.weight"} if spec.tied_head else {"positions.weight", "tokens.weight"}
    matrices = (name for name, (_, inputs) in spec.required_tensors().items() if inputs > 1 and name not in tables)
    names = [name for name in matrices if name.split(".")[-2] not in _NO_PRODUCTS]
    top_k = max((block.top_k for block in spec.moes), default=0)
    return [name for name in names if ".experts." not in name or int(name.split(".")[3]) < top_k]


def _linear_weights(spec: _core.ModelSpec, prefix: str = "") -> int:
    sizes = spec.required_tensors()
    return sum(sizes[name][0] * sizes[name][1] for name in streamed_matrices(spec) if name.startswith(prefix))


def linear_weight_bytes(spec: _core.ModelSpec, dtype: _core.DType) -> int:
    sizes = spec.stored_bytes(dtype)
    return sum(sizes[name] + sizes.get(name.removesuffix("weight") + "scales", 0) for name in streamed_matrices(spec))


def _keys_seen(block: _core.AttentionSpec, tokens: int) -> int:
    window = block.window or tokens
    return sum(place % window + 1 if block.chunked else min(place + 1, window) for place in range(tokens))


def _mixing_products(spec: _core.ModelSpec, tokens: int) -> int:
    """Those between tokens. Latent attention counts as expanded, and a scan as one token after another."""
    total = sum(2 * block.heads * block.head_dim * _keys_seen(block, tokens) for block in spec.attentions)
    for latent in spec.latent_attentions:
        width = latent.key_dim + 2 * len(latent.rotary.frequencies) + latent.value_dim
        total += latent.heads * width * tokens * (tokens + 1) // 2
    for scan in spec.scans:
        passes = 3 if scan.rule == _core.ScanRule.GATED_DELTA else 2  # The delta rule reads its state twice.
        total += passes * scan.heads * scan.key_dim * scan.value_dim * tokens
    return total


def prefill_operations(spec: _core.ModelSpec, tokens: int) -> int:
    """The multiplications and additions of one prompt, with the output head for its last token alone."""
    in_layers = _linear_weights(spec, "layers.")
    return 2 * (tokens * in_layers + _linear_weights(spec) - in_layers + _mixing_products(spec, tokens))
