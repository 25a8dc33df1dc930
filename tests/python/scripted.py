"""A real model that gives scripted replies: a two-layer GPT-2 whose weights are worked out, not trained.

    folder = scripted.save(tmp_path, "hermes", {
        "Paris": scripted.reply("hermes", reasoning="Look it up.", calls=[("get_weather", {"city": "Paris"})]),
        "sunny": "It is a fine day.",
    })

Each key is a cue: a word that becomes one token. The model gives the reply of the last cue in the prompt, or the
first reply if there is none, and then its end token. A reply is raw text with its markers spelled out, at a token a
byte. It follows the generation prompt, whichever that is, at any temperature. The script goes by position, so a
grammar that forbids a scripted token gets another in its place, and the script goes on.
"""

import json

import numpy as np
from safetensors.numpy import save_file

from reply_styles import STYLES, anchors, reply

__all__ = ["CONTEXT", "STYLES", "reply", "save"]

CONTEXT = 16384
_CUES, _BITS, _HALF, _HEADS = 15, 10, 64, 4
_GATE = 2048  # Longer than any reply.
_SHARP = 32  # Makes the softmax pick one position, and GELU act as ReLU.
_EPSILON = 2.0**60  # Dwarfs the variance, so that a layer norm only scales.

# The features of the residual stream.
_CUE_KEY, _ANCHOR_KEY, _START, _DISTANCE = range(4)
_OWN_CUE, _LAST_CUE, _CUE, _CODE = (
    slice(4 + index * _CUES, 4 + index * _CUES + size) for index, size in enumerate([_CUES] * 3 + [_BITS])
)


def _written(features):
    """Each feature is stored with its negative, so that a layer norm's mean is zero."""
    return np.concatenate([features, -features], axis=-1)


def _read(weights):
    return _written(weights.T).T / 2


def _code(tokens):
    return (np.asarray(tokens)[..., None] >> np.arange(_BITS) & 1) * 2.0 - 1


def _attention(key, moves):
    """One head attends to the position with the highest `key`, and adds features there to features here."""
    width, features = 2 * _HALF, np.arange(_HALF)
    inward, bias, outward = np.zeros((_HALF, 3 * width)), np.zeros(3 * width), np.zeros((width, _HALF))
    bias[0], inward[key, width] = _SHARP * (width / _HEADS) ** 0.5, 1
    pairs = [(*pair, sign) for a, b, sign in moves for pair in np.c_[features[a], features[b]]]
    for slot, (source, target, sign) in enumerate(pairs):
        inward[source, 2 * width + slot], outward[slot, target] = 1, sign
    return {"attn.c_attn.weight": _read(inward), "attn.c_attn.bias": bias, "attn.c_proj.weight": _written(outward)}


def _lookup(scripts, units):
    """Two ramps make a step, at which the code of one token changes into that of the next."""
    inward, bias, outward = np.zeros((_HALF, units)), np.zeros(units), np.zeros((units, _HALF))
    unit = 0
    for cue, script in enumerate(scripts):
        for place, change in enumerate(np.diff(_code(script), axis=0, prepend=0)):
            for offset, sign in ((0.75, 1), (0.25, -1)):
                inward[_DISTANCE, unit], bias[unit] = 1, offset - place - (_GATE if cue else 0)
                inward[_CUE, unit] = np.eye(_CUES)[cue] - (0 if cue else 1)
                outward[unit, _CODE] = sign * change * 4
                unit += 1
    return {
        "mlp.c_fc.weight": _read(inward) * _SHARP,
        "mlp.c_fc.bias": bias * _SHARP,
        "mlp.c_proj.weight": _written(outward),
    }


def _weights(vocabulary, cues, starts, scripts, units):
    width = 2 * _HALF
    tokens, places = np.zeros((vocabulary, _HALF)), np.zeros((CONTEXT, _HALF))
    places[:, [_CUE_KEY, _ANCHOR_KEY, _START, _DISTANCE]] = np.arange(CONTEXT)[:, None]
    tokens[:, _CODE] = _code(range(vocabulary))
    tokens[cues, _CUE_KEY] = tokens[starts, _ANCHOR_KEY] = CONTEXT
    tokens[cues, _OWN_CUE] = np.eye(_CUES)[: len(cues)] * _GATE
    tokens[starts, _START] = range(len(starts))

    norm, shown = np.full(width, _EPSILON**0.5), np.zeros(_HALF)
    shown[_CODE] = 1
    empty = {"ln_1.weight": norm, "ln_2.weight": norm, **_lookup([], units)}
    empty |= {f"{name}.bias": np.zeros(width) for name in ("ln_1", "ln_2", "attn.c_proj", "mlp.c_proj")}
    layers = [
        empty | _attention(_CUE_KEY, [(_OWN_CUE, _LAST_CUE, 1)]),
        empty | _attention(_ANCHOR_KEY, [(_LAST_CUE, _CUE, 1), (_START, _DISTANCE, -1)]) | _lookup(scripts, units),
    ]
    weights = {"wte.weight": _written(tokens), "wpe.weight": _written(places)}
    weights |= {"ln_f.weight": norm * np.tile(shown, 2), "ln_f.bias": np.zeros(width)}
    weights |= {f"h.{index}.{name}": value for index, layer in enumerate(layers) for name, value in layer.items()}
    return {f"transformer.{name}": np.ascontiguousarray(value, np.float32) for name, value in weights.items()}


def save(folder, style, replies):
    """`style` is a key of STYLES. Load the folder in float32, which is the default on the CPU."""
    tokenizer = STYLES[style].tokenizer(replies)
    end = tokenizer.eos_token_id
    scripts = [[*tokenizer.encode(text), end] for text in replies.values()]
    assert len(scripts) <= _CUES
    assert max(map(len, scripts)) < _GATE / 2
    units = -(-2 * sum(map(len, scripts)) // 64) * 64
    cues = tokenizer.convert_tokens_to_ids(list(replies))
    tokenizer.save_pretrained(folder)
    weights = _weights(len(tokenizer), cues, anchors(tokenizer), scripts, units)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "torch_dtype": "float32"}
    config |= {"vocab_size": len(tokenizer), "n_positions": CONTEXT, "n_embd": 2 * _HALF, "n_inner": units}
    config |= {"n_layer": 2, "n_head": _HEADS, "layer_norm_epsilon": _EPSILON, "bos_token_id": end, "eos_token_id": end}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
