"""What a model has to read and compute, at least."""

from shardwise import _core

_TABLES = ("layer_tokens", "ngram_table", "token_experts", "pool_positions", "index_positions")
_NO_PRODUCTS = (*_TABLES, "conv", "conv_query", "conv_key", "conv_value", "ngram_conv")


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


def _keys_seen(tokens: int, window: int = 0, *, chunked: bool = False, ratio: int = 1) -> int:
    """By all of a prompt's tokens, if `ratio` of them share a key."""
    window = window or tokens
    return sum(place % window + 1 if chunked else min((place + 1) // ratio, window) for place in range(tokens))


def _mixing_products(spec: _core.ModelSpec, tokens: int) -> int:
    """Those between tokens. Latent attention counts as expanded, and a scan as one token after another."""
    total = sum(own.heads * own.head_dim * _keys_seen(tokens, ratio=own.ratio) for own in spec.indexers if own.heads)
    for block in spec.attentions:
        window = block.window or block.indexer.top_k * block.indexer.ratio
        total += 2 * block.heads * block.head_dim * _keys_seen(tokens, window, chunked=block.chunked)
    for latent in spec.latent_attentions:
        width = latent.key_dim + 2 * len(latent.rotary.frequencies) + latent.value_dim
        total += latent.heads * width * _keys_seen(tokens, latent.indexer.top_k)
    for own in spec.compressed_attentions:
        pooled = _keys_seen(tokens, own.indexer.top_k, ratio=own.ratio) if own.ratio else 0
        total += 2 * own.heads * own.head_dim * (_keys_seen(tokens, own.window) + pooled)
    for scan in spec.scans:
        passes = 3 if scan.rule == _core.ScanRule.GATED_DELTA else 2  # The delta rule reads its state twice.
        total += passes * scan.heads * scan.key_dim * scan.value_dim * tokens
    return total


def prefill_operations(spec: _core.ModelSpec, tokens: int) -> int:
    """The multiplications and additions of one prompt, with the output head for its last token alone."""
    in_layers = _linear_weights(spec, "layers.")
    return 2 * (tokens * in_layers + _linear_weights(spec) - in_layers + _mixing_products(spec, tokens))
