"""The forward methods of a model that the engine has taken over, with transformers' arguments and outputs."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from transformers.modeling_outputs import (
    BaseModelOutputWithPast,
    BaseModelOutputWithPoolingAndCrossAttentions,
    CausalLMOutputWithPast,
)

from shardwise import _core
from shardwise.compat.cache import CACHE, EngineCache
from shardwise.compat.runner import Inputs, Runner
from shardwise.errors import ArgumentError, UnsupportedError

_REFUSED = {
    "output_attentions": "the engine never forms attention maps; use transformers for those",
    "output_router_logits": "the engine keeps its routing to itself; set it to False",
    "head_mask": "the engine runs every head; omit it",
    "encoder_hidden_states": "the engine has no cross-attention; omit it",
    "encoder_attention_mask": "the engine has no cross-attention; omit it",
    "cu_seq_lens_q": "give sequences as rows of a batch instead of packing them",
}
_FOR_THE_LOSS = ("num_items_in_batch", "shift_labels", "ignore_index")


class _NoBackward(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, result: Callable[[], torch.Tensor]) -> torch.Tensor:
        return result()

    @staticmethod
    def backward(context: Any, *_: Any) -> NoReturn:
        raise UnsupportedError(
            "the engine has no backward pass; train the model with transformers, and wrap it afterwards"
        )


def _guarded(result: torch.Tensor) -> torch.Tensor:
    """Where transformers' result would have a gradient, ours has one that explains itself."""
    if not torch.is_grad_enabled():
        return result
    return _NoBackward.apply(torch.empty(0, device="cpu", requires_grad=True), lambda: result)


@functools.cache
def _parameters(forward: Callable[..., Any]) -> tuple[frozenset[str], list[str]]:
    """All of its names, and those that may be given by position."""
    declared = inspect.signature(forward).parameters
    return frozenset(declared), [name for name, entry in declared.items() if entry.kind is entry.POSITIONAL_OR_KEYWORD][
        1:
    ]


class Call:
    """One call's arguments by name. Their order differs between families and releases, so `original` supplies it."""

    def __init__(
        self, module: Any, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        declared, names = _parameters(original)
        positional = dict(zip(names, args, strict=False))
        if len(args) > len(names) or positional.keys() & kwargs.keys():
            raise ArgumentError(f"forward got too many arguments, or one twice; it takes {', '.join(names)}")
        self.given = {name: value for name, value in (positional | kwargs).items() if value is not None}
        self._config = module.config
        for name, advice in _REFUSED.items():
            if self.given.get(name, False) is not False or (name.startswith("output_") and self.setting(name)):
                raise UnsupportedError(f"{name} is not supported: {advice}")
        get = self.given.get
        token_types = get("token_type_ids") if "token_type_ids" in declared else None  # Other families ignore them.
        self.inputs = Inputs(
            get("input_ids"), get("inputs_embeds"), token_types, get("attention_mask"), get("position_ids")
        )

    def setting(self, name: str) -> bool:
        return bool(self.given.get(name, getattr(self._config, name, False)))

    def run(self, runner: Runner, kept: Any, least: _core.HiddenStates) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        """The logits, the hidden states, and the output fields that the body and the head have in common."""
        given = self.given.get("cache", self.given.get("past_key_values"))
        cache = None if given is None else EngineCache.adopt(given, runner.engine)
        if cache is None and self.setting("use_cache") and runner.spec.causal:
            cache = EngineCache(runner.engine)
        shows_all = self.setting("output_hidden_states")
        hidden = _core.HiddenStates.ALL if shows_all else least
        logits, found = runner.run(self.inputs, cache, kept=kept, hidden=hidden, extend=cache is not None)

        ids = self.inputs.ids
        nested = ids is not None and ids.ndim > 2  # As for multiple choice.
        logits, *states = (
            None if result is None else _guarded(result.unflatten(0, ids.shape[:-1]) if nested else result)
            for result in (logits, *found)
        )
        return logits, tuple(states), {CACHE: cache, "hidden_states": tuple(states) if shows_all else None}

    def returned(self, output: Any) -> Any:
        return output if self.setting("return_dict") else output.to_tuple()


def body_forward(body: Any, runner: Runner, call: Call) -> Any:
    _, states, common = call.run(runner, None, _core.HiddenStates.LAST)
    return call.returned(BaseModelOutputWithPast(last_hidden_state=states[-1], **common))


def _positions_after(pad_id: int, inputs: Inputs) -> torch.Tensor:
    if inputs.ids is None:
        return torch.arange(inputs.embeddings.shape[1]) + pad_id + 1
    is_real = inputs.ids != pad_id
    return (is_real.cumsum(-1) * is_real + pad_id).flatten(0, -2)


def encoder_forward(body: Any, runner: Runner, call: Call) -> Any:
    """The pooler stays in PyTorch."""
    inputs = call.inputs
    has_tokens = isinstance(inputs.embeddings if inputs.ids is None else inputs.ids, torch.Tensor)
    if runner.family.positions_follow_pad_id and inputs.positions is None and has_tokens:
        call.inputs = dataclasses.replace(inputs, positions=_positions_after(body.config.pad_token_id, inputs))
    _, states, common = call.run(runner, None, _core.HiddenStates.LAST)
    pooler = getattr(body, "pooler", None)
    output = BaseModelOutputWithPoolingAndCrossAttentions(
        last_hidden_state=states[-1],
        pooler_output=None if pooler is None else pooler(states[-1]),
        hidden_states=common["hidden_states"],
    )
    return call.returned(output)


def causal_forward(model: Any, runner: Runner, call: Call) -> Any:
    keep = call.given.get("logits_to_keep", 0)
    kept = keep.cpu().numpy() if isinstance(keep, torch.Tensor) else slice(-keep, None)
    logits, _, common = call.run(runner, kept, _core.HiddenStates.NONE)
    loss = None
    if "labels" in call.given:
        options = {name: call.given[name] for name in _FOR_THE_LOSS if name in call.given}
        loss = model.loss_function(logits=logits, labels=call.given["labels"], vocab_size=logits.shape[-1], **options)
    return call.returned(CausalLMOutputWithPast(loss=loss, logits=logits, **common))
