"""Ways in which people change a loaded Llama. Each takes the model and pytest's monkeypatch, for what is global."""

import copy
import types

import torch
import transformers
from torch.nn.utils import parametrize, prune
from transformers.models.llama import modeling_llama as llama


def last(model):
    return model.model.layers[-1]


class _Doubled(torch.nn.Module):
    def forward(self, weight):
        return 2 * weight


class _LeakyMLP(llama.LlamaMLP):
    def forward(self, x):
        return super().forward(x) + x


class _ShiftedWeight(torch.nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
        return result + 1 if function is torch.nn.functional.linear else result


def _late_rotary(model, patch):
    """No short trial would show it."""
    original = llama.apply_rotary_pos_emb

    def rotate(q, k, *args, **kwargs):
        return original(q * (1 + (q.shape[2] > 20)), k, *args, **kwargs)

    patch.setattr(llama, "apply_rotary_pos_emb", rotate)


def _hook_for_all(model, patch):
    patch.setitem(torch.nn.modules.module._global_forward_hooks, -1, lambda m, _, out: out / 2 if is_mlp(m) else None)


def is_mlp(module):
    return isinstance(module, llama.LlamaMLP)


def _attention_function(model, patch):
    def blunt(module, query, *args, **kwargs):
        return llama.eager_attention_forward(module, query / 4, *args, **kwargs)

    patch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", blunt)
    model.config._attn_implementation = "sdpa"


def _bias(model, _):
    projection = last(model).self_attn.o_proj
    projection.bias = torch.nn.Parameter(torch.linspace(-1, 1, projection.out_features))


def _weight_class(model, _):
    last(model).mlp.up_proj.weight = _ShiftedWeight(last(model).mlp.up_proj.weight.data)


def _method(model, _):
    last(model).mlp.forward = types.MethodType(lambda self, x: self.down_proj(self.up_proj(x)), last(model).mlp)


def _drop_layer(model, _):
    del model.model.layers[-1]


def _new_head(model, _):
    model.lm_head = torch.nn.Sequential(copy.copy(model.lm_head), torch.nn.Tanh())


EDITS = {
    "activation": lambda model, _: setattr(last(model).mlp, "act_fn", torch.nn.Tanh()),
    "attention function": _attention_function,
    "bias": _bias,
    "class": lambda model, _: setattr(last(model).mlp, "__class__", _LeakyMLP),
    "class method": lambda _, patch: patch.setattr(llama.LlamaRMSNorm, "forward", lambda self, x: self.weight * x),
    "dropped layer": _drop_layer,
    "epsilon": lambda model, _: setattr(model.model.norm, "variance_epsilon", 3.0),
    "frequencies": lambda model, _: model.model.rotary_emb.inv_freq[1:].mul_(3),
    "function at length": _late_rotary,
    "head": _new_head,
    "hook": lambda model, _: last(model).self_attn.q_proj.register_forward_hook(lambda *call: call[2].flip(-1)),
    "hook for all": _hook_for_all,
    "hook on the body": lambda model, _: model.model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"input_ids": kwargs["input_ids"] // 2}), with_kwargs=True
    ),
    "instance method": _method,
    "parametrization": lambda model, _: parametrize.register_parametrization(model.lm_head, "weight", _Doubled()),
    "pruning": lambda model, _: prune.l1_unstructured(last(model).mlp.down_proj, "weight", 0.6),
    "pytorch function": lambda _, patch: patch.setattr(torch, "rsqrt", torch.reciprocal),  # Only the trial sees it.
    "scale": lambda model, _: setattr(last(model).self_attn, "scaling", 2.0),
    "weight class": _weight_class,
}
