"""What a model has to read and compute, at least."""

from shardwise import _core


def streamed_matrices(spec: _core.ModelSpec) -> list[str]:
    """What a decode step must read: every matrix but the embedding tables, and only as many experts as it chooses."""
    tables = {"positions.weight"} if spec.tied_head else {"positions.weight", "tokens.weight"}
    names = [name for name, (_, inputs) in spec.required_tensors().items() if inputs > 1 and name not in tables]
    top_k = max((block.top_k for block in spec.moes), default=0)
    return [name for name in names if ".experts." not in name or int(name.split(".")[3]) < top_k]


def _linear_weights(spec: _core.ModelSpec, prefix: str = "") -> int:
    sizes = spec.required_tensors()
    return sum(sizes[name][0] * sizes[name][1] for name in streamed_matrices(spec) if name.startswith(prefix))


def linear_weight_bytes(spec: _core.ModelSpec, dtype: _core.DType) -> int:
    sizes = spec.stored_bytes(dtype)
    return sum(sizes[name] for name in streamed_matrices(spec))


def prefill_operations(spec: _core.ModelSpec, tokens: int) -> int:
    """The multiplications and additions of one prompt, with the output head for its last token alone."""
    in_layers = _linear_weights(spec, "layers.")
    shapes = [(block.window or tokens, block.heads * block.head_dim) for block in spec.attentions]
    scores = sum(min(seen, window) * width for window, width in shapes for seen in range(1, tokens + 1))
    return 2 * (tokens * in_layers + _linear_weights(spec) - in_layers + 2 * scores)
