"""Tiny drafters with random weights: each one's arithmetic in plain PyTorch, and its checkpoint as published.

A drafter has `folder`, and `logits(ids, drafts)`: a row for each of `drafts`, where `ids` are the final tokens and
each draft follows from those before it. `tokens[column]` is the token that a column of those logits stands for.
"""

import contextlib
import copy
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn import functional

from cases import fields_of
from reference import Reference, randomised, require_type

# Deep enough that EAGLE-3's usual layers (2, 4 and 5) differ, with heads for two ranks or three.
DEEP = {"num_hidden_layers": 8, "hidden_size": 48, "num_attention_heads": 6}
MTP_FAMILIES = ["deepseek_v3", "glm4_moe", "glm4_moe_lite", "qwen3_5", "qwen3_5_moe", "deepseek_v32", "glm_moe_dsa"]
MTP_ON_STREAMS = ["qwen4", "qwen4_moe"]

# Unlike any target's, so that a drafter which took one of these from its target would show.
_LAYER = {
    "intermediate_size": 80,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "hidden_act": "silu",
    "attention_bias": False,
    "rms_norm_eps": 0.01,
    "max_position_embeddings": 256,
}
_ROPE_THETA = 300.0


def build_variant(case, **changes):
    """The model of a case, with other config fields."""
    model_type, fields = fields_of(case)
    require_type(model_type)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(fields | changes))
    return randomised(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def _save(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


def _rms_norm(x, weight, epsilon):
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight


def _rotate(x):
    """Rotary positions for [heads, rows, width], from position 0."""
    width = x.shape[-1]
    angles = torch.arange(x.shape[1])[:, None] * _ROPE_THETA ** (-torch.arange(0, width, 2) / width)
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin()], dim=-1)


class _Heads:
    """What EAGLE-3 and DFlash share. `weights` has the names of speculators, without `.weight`."""

    def __init__(self, target, folder, layer_ids, layers, draft_vocab):
        self.target, self.folder, self.layer_ids, self.layers = target.model, folder, list(layer_ids), layers
        self.hidden, self.vocabulary = self.target.config.hidden_size, self.target.config.vocab_size
        self.generator, self.weights, self.maps = torch.Generator().manual_seed(1), {}, {}
        self.tokens = torch.arange(self.vocabulary)
        if draft_vocab:
            self.tokens = torch.randperm(self.vocabulary, generator=self.generator)[:draft_vocab].sort().values
            drafted = torch.isin(torch.arange(self.vocabulary), self.tokens)
            self.maps = {"d2t": self.tokens - torch.arange(draft_vocab), "t2d": drafted}
        self.add_matrix("fc", self.hidden, len(self.layer_ids) * self.hidden)
        self.add_norm("norm")

    def add_matrix(self, name, outputs, inputs):
        self.weights[name] = torch.randn(outputs, inputs, generator=self.generator) * 1.1 / inputs**0.5

    def add_norm(self, name, width=None):
        self.weights[name] = torch.rand(width or self.hidden, generator=self.generator) + 0.5

    def add_layer(self, index, inputs, head_norms):
        name, width, inner = f"layers.{index}", _LAYER["head_dim"], _LAYER["intermediate_size"]
        queries, keys = _LAYER["num_attention_heads"] * width, _LAYER["num_key_value_heads"] * width
        for part, outputs in (("q", queries), ("k", keys), ("v", keys)):
            self.add_matrix(f"{name}.self_attn.{part}_proj", outputs, inputs)
        self.add_matrix(f"{name}.self_attn.o_proj", self.hidden, queries)
        self.add_matrix(f"{name}.mlp.gate_proj", inner, self.hidden)
        self.add_matrix(f"{name}.mlp.up_proj", inner, self.hidden)
        self.add_matrix(f"{name}.mlp.down_proj", self.hidden, inner)
        self.add_norm(f"{name}.input_layernorm")
        self.add_norm(f"{name}.post_attention_layernorm")
        if head_norms:
            self.add_norm(f"{name}.self_attn.q_norm", width)
            self.add_norm(f"{name}.self_attn.k_norm", width)

    def tensors(self):
        return {f"{name}.weight": weight for name, weight in self.weights.items()} | self.maps

    def layer_config(self, model_type, *, old_rope=False):
        rope = {"rope_parameters": {"rope_type": "default", "rope_theta": _ROPE_THETA}}
        sizes = {"hidden_size": self.hidden, "vocab_size": self.vocabulary, "num_hidden_layers": self.layers}
        rope = {"rope_theta": _ROPE_THETA, "rope_scaling": None} if old_rope else rope
        return _LAYER | sizes | rope | {"model_type": model_type, "tie_word_embeddings": False}

    def speculators_config(self, algorithm, architecture, layer_config, drafts):
        return {
            "architectures": [architecture],
            "speculators_model_type": algorithm,
            "speculators_version": "0.9.0",
            "speculators_config": {
                "algorithm": algorithm,
                "default_proposal_method": "greedy",
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": drafts}],
                "verifier": {"name_or_path": None, "architectures": [type(self.target).__name__]},
            },
            "transformer_layer_config": layer_config,
            "draft_vocab_size": len(self.tokens),
            "target_hidden_size": None,
            "dtype": "float32",
        }

    def features(self, ids):
        """The target's states as they enter each of `layer_ids`."""
        states = self.target.base_model(torch.tensor([ids]), output_hidden_states=True, use_cache=False).hidden_states
        return [states[layer][0] for layer in self.layer_ids]

    def embed(self, ids):
        return self.weights.get("embed_tokens", self.target.get_input_embeddings().weight)[ids]

    def head(self, x):
        return x @ self.weights.get("lm_head", self.target.get_output_embeddings().weight).T

    def project(self, name, x):
        return x @ self.weights[name].T

    def norm(self, name, x):
        return _rms_norm(x, self.weights[name], _LAYER["rms_norm_eps"])

    def layer(self, index, residual, inputs, *, causal=True, window=None):
        """`inputs` is normalised, with a row for every position from 0. `residual` has the last rows, which attend."""
        name = f"layers.{index}"
        query, key, value = (
            self.project(f"{name}.self_attn.{part}_proj", inputs).unflatten(1, (-1, _LAYER["head_dim"])).transpose(0, 1)
            for part in "qkv"
        )
        if f"{name}.self_attn.q_norm" in self.weights:
            query, key = self.norm(f"{name}.self_attn.q_norm", query), self.norm(f"{name}.self_attn.k_norm", key)
        key, value = (each.repeat_interleave(len(query) // len(key), dim=0) for each in (_rotate(key), value))
        behind = torch.arange(len(inputs))[:, None] - torch.arange(len(inputs))
        hidden = (behind.abs() >= (window or len(inputs))) | ((behind < 0) & causal)
        scores = (_rotate(query) @ key.mT / _LAYER["head_dim"] ** 0.5).masked_fill(hidden, -torch.inf)
        mixed = (scores.softmax(-1) @ value).transpose(0, 1).flatten(1)[-len(residual) :]
        residual = residual + self.project(f"{name}.self_attn.o_proj", mixed)
        x = self.norm(f"{name}.post_attention_layernorm", residual)
        x = functional.silu(self.project(f"{name}.mlp.gate_proj", x)) * self.project(f"{name}.mlp.up_proj", x)
        return residual + self.project(f"{name}.mlp.down_proj", x)


class Eagle3(_Heads):
    """`layout` is "speculators", or "midlayer" as the authors and SpecForge publish. `switches` are config fields.

    `layer_ids` name the layers whose inputs are read. Without them the config names none, and means the usual three.
    """

    def __init__(
        self,
        target,
        folder,
        layout="speculators",
        *,
        layer_ids=None,
        layers=1,
        draft_vocab=None,
        own_table=False,
        model_type="llama",
        switches=(),
    ):
        depth = target.model.config.num_hidden_layers
        super().__init__(target, folder, layer_ids or (2, depth // 2, depth - 3), layers, draft_vocab)
        self.switches = set(switches)
        for index in range(layers):
            self.add_layer(index, self.hidden if index else 2 * self.hidden, head_norms=model_type == "qwen3")
        self.add_norm("layers.0.hidden_norm")
        self.add_matrix("lm_head", len(self.tokens), self.hidden)
        if own_table:
            self.add_matrix("embed_tokens", self.vocabulary, self.hidden)
        if "norm_before_fc" in switches:
            self.add_norm("input_norm", len(self.layer_ids) * self.hidden)
        for index in range(len(self.layer_ids) if "fc_norm" in switches else 0):
            self.add_norm(f"fc_norm.{index}")
        {"speculators": self.save_speculators, "midlayer": self.save_midlayer}[layout](model_type, layer_ids)

    def save_speculators(self, model_type, layer_ids):
        config = self.speculators_config("eagle3", "Eagle3DraftModel", self.layer_config(model_type), drafts=3)
        for name in ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"):
            config[name] = name in self.switches
        _save(self.folder, config | {"eagle_aux_hidden_state_layer_ids": layer_ids}, self.tensors())

    def save_midlayer(self, model_type, layer_ids):
        """SpecForge's ids name the layers whose outputs are read."""
        config = self.layer_config(model_type, old_rope=True) | dict.fromkeys(self.switches, True)
        config |= {"architectures": ["LlamaForCausalLMEagle3"], "torch_dtype": "float32"}
        if layer_ids:
            outputs = [layer - 1 for layer in layer_ids]
            config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": outputs, "use_aux_hidden_state": True}
        tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in self.tensors().items()}
        _save(self.folder, config | {"draft_vocab_size": len(self.tokens)}, tensors)

    @torch.no_grad()
    def logits(self, ids, drafts):
        features = self.features(ids[:-1])
        if "fc_norm" in self.switches:
            features = [self.norm(f"fc_norm.{index}", feature) for index, feature in enumerate(features)]
        joined = torch.cat(features, dim=1)
        states = self.project("fc", self.norm("input_norm", joined) if "norm_before_fc" in self.switches else joined)
        rows = []
        for count in range(len(drafts)):
            embedded = self.norm("layers.0.input_layernorm", self.embed([*ids[1:], *drafts[:count]]))
            normed = self.norm("layers.0.hidden_norm", states)
            residual = normed if "norm_before_residual" in self.switches else states
            x = self.layer(0, residual, torch.cat([embedded, normed], dim=1))
            for index in range(1, self.layers):
                x = self.layer(index, x, self.norm(f"layers.{index}.input_layernorm", x))
            final = self.norm("norm", x[-1:])
            states = torch.cat([states, final if "norm_output" in self.switches else x[-1:]])
            rows.append(self.head(final))
        return torch.cat(rows)


class DFlash(_Heads):
    """DFlash, or DSpark if there is a `markov_rank`. `layout` is "z-lab", "speculators", "deepspec" or "transformers".

    `layer_ids` name the layers whose inputs are read. With a `window`, the first of the two layers slides: a row sees
    the keys that are less than `window` away. `causal` is None for the layout's rule, by which that layer is causal,
    except in transformers'. Otherwise it holds for both layers.
    """

    def __init__(
        self,
        target,
        folder,
        layout="z-lab",
        *,
        layer_ids=(1, 3, 4, 7),
        block_size=5,
        draft_vocab=None,
        window=None,
        causal=None,
        markov_rank=0,
        sample_from_anchor=False,
    ):
        super().__init__(target, folder, layer_ids, 2, draft_vocab)
        self.block_size, self.markov_rank, self.sample_from_anchor = block_size, markov_rank, sample_from_anchor
        self.most_drafts, self.mask_token = block_size - (not sample_from_anchor), self.vocabulary - 2
        self.windows, self.stated_causal = [window, None], causal
        self.causal = [bool(window) and layout != "transformers", False] if causal is None else [causal, causal]
        for index in range(self.layers):
            self.add_layer(index, self.hidden, head_norms=True)
        self.add_norm("hidden_norm")
        if draft_vocab or layout == "deepspec":
            self.add_matrix("lm_head", len(self.tokens), self.hidden)
        if layout == "deepspec":
            self.add_matrix("embed_tokens", self.vocabulary, self.hidden)
        if markov_rank:
            self.add_matrix("markov_head.markov_w1", self.vocabulary, markov_rank)
            self.add_matrix("markov_head.markov_w2", len(self.tokens), markov_rank)
            self.add_matrix("confidence_head.proj", 1, self.hidden + markov_rank)
            self.maps["confidence_head.proj.bias"] = torch.ones(1)
        getattr(self, f"save_{layout.replace('-', '_')}")()

    def qwen3_config(self, **options):
        kinds = ["sliding_attention" if window else "full_attention" for window in self.windows]
        sliding = {"layer_types": kinds, "sliding_window": self.windows[0], "use_sliding_window": any(self.windows)}
        return self.layer_config("qwen3", **options) | sliding

    def block_config(self):
        """Outside speculators, ids name the layers whose outputs are read."""
        return {"mask_token_id": self.mask_token, "target_layer_ids": [layer - 1 for layer in self.layer_ids]}

    def whole_config(self, architecture, **options):
        return self.qwen3_config(**options) | {
            "architectures": [architecture],
            "block_size": self.block_size,
            "num_target_layers": self.target.config.num_hidden_layers,
            "dtype": "float32",
        }

    def markov_config(self):
        confidence = {"enable_confidence_head": True, "confidence_head_with_markov": True}
        return confidence | {"markov_rank": self.markov_rank, "markov_head_type": "vanilla"}

    def save_z_lab(self):
        assert not self.sample_from_anchor
        config = self.whole_config("DFlashDraftModel", old_rope=True) | {"dflash_config": self.block_config()}
        config["auto_map"] = {"AutoModel": "dflash.DFlashDraftModel"}
        if self.stated_causal is not None:
            config["is_causal"] = self.stated_causal
        _save(self.folder, config, self.tensors())

    def save_speculators(self):
        assert not self.stated_causal
        kind = ("dspark", "DSparkDraftModel") if self.markov_rank else ("dflash", "DFlashDraftModel")
        config = self.speculators_config(*kind, self.qwen3_config(), self.most_drafts) | {
            "aux_hidden_state_layer_ids": self.layer_ids,
            "block_size": self.block_size,
            "mask_token_id": self.mask_token,
            "sample_from_anchor": self.sample_from_anchor,
            "sliding_window_non_causal": self.stated_causal is False,
        }
        _save(self.folder, config | (self.markov_config() if self.markov_rank else {}), self.tensors())

    def save_deepspec(self):
        assert self.sample_from_anchor
        config = self.whole_config("Qwen3DSparkModel") | self.block_config() | {"num_anchors": 512}
        heads = self.markov_config() if self.markov_rank else {"markov_rank": 0, "enable_confidence_head": False}
        _save(self.folder, config | heads, self.tensors())

    def save_transformers(self):
        """Its `sliding_window` is the greatest distance that is seen."""
        config = self.layer_config("muse_glimmer_assistant") | self.block_config()
        config |= {"architectures": ["MuseGlimmerAssistantModel"], "block_size": self.block_size, "dtype": "float32"}
        config |= {"layer_types": self.qwen3_config()["layer_types"], "sliding_window": (self.windows[0] or 2049) - 1}
        config |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
        for name in ("vocab_size", "attention_bias", "tie_word_embeddings"):
            del config[name]
        renamed = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}
        _save(self.folder, config, {renamed.get(name, name): tensor for name, tensor in self.tensors().items()})

    def block(self, ids):
        return [ids[-1]] + [self.mask_token] * (self.block_size - 1)

    @torch.no_grad()
    def logits(self, ids, drafts):
        """The whole block runs, however few of its drafts are checked."""
        context = self.norm("hidden_norm", self.project("fc", torch.cat(self.features(ids[:-1]), dim=1)))
        x = self.embed(self.block(ids))
        for index in range(self.layers):
            inputs = torch.cat([context, self.norm(f"layers.{index}.input_layernorm", x)])
            x = self.layer(index, x, inputs, causal=self.causal[index], window=self.windows[index])
        logits = self.head(self.norm("norm", x))[-self.most_drafts :][: len(drafts)]
        if self.markov_rank:
            previous = self.weights["markov_head.markov_w1"][[ids[-1], *drafts[:-1]]]
            logits = logits + self.project("markov_head.markov_w2", previous)
        return logits


class Mtp:
    """A model of one of MTP_FAMILIES, saved with its prediction head. `target` is its `Reference`, in the same folder.

    Qwen's files have a tensor an expert, or with `fused_experts` one for all.
    """

    def __init__(self, case, folder, *, fused_experts=False, **changes):
        self.is_qwen = case.startswith("qwen")
        count = {"mtp_num_hidden_layers" if self.is_qwen else "num_nextn_predict_layers": 1}
        self.target, self.folder = Reference.saved(build_variant(case, **changes), folder), folder
        config = self.target.model.config
        self.tokens = torch.arange(config.vocab_size)

        # A model of one layer is the head's block and its last norm. Rolled, it shares no weight with the target.
        one_layer = {"layer_types": ["full_attention"]} if self.is_qwen else {"first_k_dense_replace": 0}
        one_layer |= {"mlp_layer_types": ["sparse"]} if case == "glm4_moe_lite" else {}
        one_layer |= {"index_topk_pattern": "F"} if case == "glm_moe_dsa" else {}
        one_layer |= {"ple_layer_ids": []} if case == "qwen4_moe" else {}
        self.block = build_variant(case, **changes | one_layer | {"num_hidden_layers": 1})
        for tensor in self.block.state_dict().values():
            tensor.copy_(tensor.roll(3))
        generator, hidden = torch.Generator().manual_seed(1), config.hidden_size
        self.token_norm = torch.rand(hidden, generator=generator) + 0.5
        self.state_norm = torch.rand(getattr(config, "hc_count", 1) * hidden, generator=generator) + 0.5
        self.join = torch.randn(hidden, 2 * hidden, generator=generator) / (2 * hidden) ** 0.5

        stored = json.loads((folder / "config.json").read_text())
        stored.pop("num_mtp_layers", None)
        _save(folder, stored | count, load_file(folder / "model.safetensors") | self.tensors(fused_experts))

    def tensors(self, fused_experts):
        with tempfile.TemporaryDirectory() as scratch:
            self.block.save_pretrained(scratch)
            saved = load_file(Path(scratch) / "model.safetensors")
        model = self.target.model
        if self.is_qwen:
            prefix, layer, own = "mtp.", "mtp.layers.0.", self.qwens_ends()
            own |= {"pre_fc_norm_embedding": self.token_norm, "pre_fc_norm_hidden": self.state_norm}
        else:
            prefix = layer = f"model.layers.{model.config.num_hidden_layers}."
            own = {"eh_proj": self.join, "enorm": self.token_norm, "hnorm": self.state_norm}
            own |= {"embed_tokens": model.get_input_embeddings().weight, "shared_head.head": model.lm_head.weight}
            own["shared_head.norm"] = self.block.model.norm.weight
        source = self.block.state_dict() if fused_experts else saved
        tensors = {layer + name.partition(".layers.0.")[2]: source[name] for name in source if ".layers.0." in name}
        return tensors | {f"{prefix}{name}.weight": tensor.detach() for name, tensor in own.items()}

    def qwens_ends(self):
        return {"fc": self.join, "norm": self.block.model.norm.weight}

    def norm(self, x, weight):
        return _rms_norm(x, weight + self.is_qwen, self.target.model.config.rms_norm_eps)

    @torch.no_grad()
    def logits(self, ids, drafts):
        """Each state has passed its last norm: the target's, and those that the head hands on."""
        model = self.target.model
        states, rows = model.model(torch.tensor([ids[:-1]]), use_cache=False).last_hidden_state[0], []
        for count in range(len(drafts)):
            embedded = model.get_input_embeddings().weight[[*ids[1:], *drafts[:count]]]
            x = torch.cat([self.norm(embedded, self.token_norm), self.norm(states, self.state_norm)], 1) @ self.join.T
            state = self.block.model(inputs_embeds=x[None], use_cache=False).last_hidden_state[0, -1:]
            states = torch.cat([states, state])
            rows.append(model.lm_head(state))
        return torch.cat(rows)


def last_streams(model, ids, first_streams=None):
    """What a Qwen4 model's last mixer reads, and its logits."""
    seen, body = [], model.model
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(body.hyper_connection_mixer.register_forward_pre_hook(lambda _, given: seen.extend(given)))
        if first_streams is not None:
            hooks.enter_context(body.layers[0].register_forward_pre_hook(lambda *_: first_streams[None]))
        logits = model(torch.tensor([ids]), use_cache=False).logits
    return seen[0][0], logits[0]


class MtpOnStreams(Mtp):
    """The same for one of MTP_ON_STREAMS. A state is all the streams."""

    def qwens_ends(self):
        mixer = self.block.model.hyper_connection_mixer.state_dict()
        own = dict(zip(("fc_embedding", "fc_hidden"), self.join.chunk(2, 1), strict=True))
        own |= {"hyper_connection_mixer." + name.removesuffix(".weight"): weight for name, weight in mixer.items()}
        return {name: weight.contiguous() for name, weight in own.items()}

    @torch.no_grad()
    def logits(self, ids, drafts):
        model, (of_token, of_state) = self.target.model, self.join.chunk(2, 1)
        self.block.lm_head, state_norm = model.lm_head, self.state_norm.view(-1, len(of_state))
        states, rows = last_streams(model, ids[:-1])[0], []
        for count in range(len(drafts)):
            tokens = [*ids[1:], *drafts[:count]]
            embedded = self.norm(model.get_input_embeddings().weight[tokens], self.token_norm) @ of_token.T
            x = self.norm(states.view(-1, *state_norm.shape), state_norm) @ of_state.T + embedded[:, None]
            streams, logits = last_streams(self.block, tokens, x.flatten(1))
            states = torch.cat([states, streams[-1:]])
            rows.append(logits[-1:])
        return torch.cat(rows)


@dataclass
class DraftModel:
    """A whole smaller model."""

    reference: Reference

    @property
    def folder(self):
        return self.reference.folder

    @property
    def tokens(self):
        return torch.arange(self.reference.model.config.vocab_size)

    def logits(self, ids, drafts):
        return torch.from_numpy(self.reference.logits([*ids, *drafts[:-1]])[-len(drafts) :])


_SPARK = {"markov_rank": 16, "sample_from_anchor": True}

# Heads for a target with the sizes of DEEP, as (class, layout, options).
HEADS = {
    "eagle3-midlayer": (Eagle3, "midlayer", {"draft_vocab": 50}),
    "eagle3-midlayer_ids": (
        Eagle3,
        "midlayer",
        {"layer_ids": [1, 3, 7], "own_table": True, "switches": ["fc_norm", "norm_output"]},
    ),
    "eagle3-speculators": (
        Eagle3,
        "speculators",
        {"draft_vocab": 50, "own_table": True, "switches": ["norm_before_residual"]},
    ),
    "eagle3-norm_before_fc": (Eagle3, "speculators", {"layer_ids": [0, 3, 6, 7], "switches": ["norm_before_fc"]}),
    "eagle3-fc_norm": (Eagle3, "speculators", {"switches": ["fc_norm"]}),
    "eagle3-norm_output": (Eagle3, "speculators", {"switches": ["norm_output", "norm_before_residual"]}),
    "eagle3-two_qwen3_layers": (Eagle3, "speculators", {"layers": 2, "model_type": "qwen3"}),
    "dflash-z_lab": (DFlash, "z-lab", {}),
    "dflash-sliding": (DFlash, "z-lab", {"window": 11}),
    "dflash-sliding_both_ways": (DFlash, "z-lab", {"window": 11, "causal": False}),
    "dflash-causal": (DFlash, "z-lab", {"causal": True}),
    "dflash-speculators": (DFlash, "speculators", {"draft_vocab": 50}),
    "dflash-speculators_sliding": (DFlash, "speculators", {"window": 11}),
    "dflash-transformers": (DFlash, "transformers", {"window": 11}),
    "dflash-deepspec": (DFlash, "deepspec", {"sample_from_anchor": True}),
    "dspark-deepspec": (DFlash, "deepspec", _SPARK),
    "dspark-speculators": (DFlash, "speculators", _SPARK | {"draft_vocab": 50, "window": 11, "causal": False}),
    "dspark-after_anchor": (DFlash, "speculators", _SPARK | {"sample_from_anchor": False}),
}


def build_heads(name, target, folder, **changes):
    """One of HEADS, saved in `folder`. `target` is a `Reference`."""
    kind, layout, options = HEADS[name]
    return kind(target, folder, layout, **options | changes)
