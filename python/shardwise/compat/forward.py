"""The forward methods of a model that the engine has taken over, with transformers' arguments and outputs."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from transformers.modeling_outputs import (
    BaseModelOutputWithPast,
    BaseModelOutputWithPoolingAndCrossAttentions,
    CausalLMOutputWithPast,
)

from shardwise import _core
from shardwise.compat.cache import CACHE, EngineCache
from shardwise.compat.masks import text_positions
from shardwise.compat.runner import Inputs, Outputs, Runner
from shardwise.errors import ArgumentError, InputError, UnsupportedError
from shardwise.families.wrappers import WRAPPERS

_REFUSED = {
    "output_attentions": "the engine never forms attention maps; use transformers for those",
    "output_router_logits": "the engine keeps its routing to itself; set it to False",
    "head_mask": "the engine runs every head; omit it",
    "encoder_hidden_states": "the engine has no cross-attention; omit it",
    "encoder_attention_mask": "the engine has no cross-attention; omit it",
    **dict.fromkeys(
        ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
        "omit it, and mark packed sequences by position_ids with use_cache=False, or by a 4D attention_mask",
    ),
}
_MEDIA = ("pixel_values", "image_", "video_", "input_features", "mm_encoder_outputs")  # How their names start.
_MEDIA_MARKS = ("mm_token_type_ids", "token_type_ids")
_FOR_THE_LOSS = ("num_items_in_batch", "shift_labels", "ignore_index")
_FOR_TOKENS = ("input_ids", "inputs_embeds", "token_type_ids", "attention_mask", "position_ids", "cache_position")
_FOR_THE_CACHE = ("cache", "past_key_values", "use_cache")
_FOR_OUTPUTS = ("output_hidden_states", "return_dict", "logits_to_keep", "labels")
_HONOURED = frozenset((*_FOR_THE_LOSS, *_FOR_TOKENS, *_FOR_THE_CACHE, *_FOR_OUTPUTS, "is_causal"))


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
    positional = [name for name, entry in declared.items() if entry.kind is entry.POSITIONAL_OR_KEYWORD]
    return frozenset(declared), positional[1:]


def without_media(given: dict[str, Any], config: Any) -> dict[str, Any]:
    """Refuses images, video and audio. A processor also marks which tokens are such, and those marks are dropped."""
    if config.model_type not in WRAPPERS:
        return given
    # generate passes on what the towers made of no input.
    given = {name: value for name, value in given.items() if not (isinstance(value, Mapping) and not value)}
    for name, value in given.items():
        if value is not None and (name.startswith(_MEDIA) or (name in _MEDIA_MARKS and torch.as_tensor(value).any())):
            raise UnsupportedError(
                f"{name} is not supported: the engine runs only this model's text; for images, video or audio, "
                "call init_inference without replace_with_kernel_inject, quantisation, kv_cache_dtype and reproducible"
            )
    return {name: value for name, value in given.items() if name not in _MEDIA_MARKS}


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
        self.given = without_media(self.given, self._config)
        self._refuse_arguments()
        get = self.given.get
        token_types = get("token_type_ids") if "token_type_ids" in declared else None  # Other families ignore them.
        self.inputs = Inputs(
            ids=get("input_ids"),
            embeddings=get("inputs_embeds"),
            token_types=token_types,
            mask=self._in_rows(get("attention_mask")),
            positions=text_positions(self._in_rows(get("position_ids"))),
            cache_positions=get("cache_position"),
        )

    def _refuse_arguments(self) -> None:
        for name, value in self.given.items():
            if name not in _HONOURED and value is not False:
                advice = _REFUSED.get(name, "the engine does not know this argument; omit it")
                raise UnsupportedError(f"{name} is not supported: {advice}")
        for name in ("output_attentions", "output_router_logits"):  # The config can ask for them too.
            if self.setting(name):
                raise UnsupportedError(f"{name} is not supported: {_REFUSED[name]}")
        if not isinstance(states := self.given.get("output_hidden_states", False), bool):
            raise UnsupportedError(f"output_hidden_states={states!r} is not supported; give True, and index the result")
        if self.setting("output_hidden_states") and getattr(self._config, "tie_last_hidden_states", None) is False:
            raise UnsupportedError(
                "tie_last_hidden_states=False is not supported: the engine's last state is normalised; unset it"
            )

    def _in_rows(self, tensor: Any) -> Any:
        """For ids with more dimensions, as for multiple choice."""
        ids: Any = self.given.get("input_ids")
        is_nested = isinstance(ids, torch.Tensor) and ids.ndim > 2
        return tensor.flatten(0, -2) if is_nested and getattr(tensor, "shape", None) == ids.shape else tensor

    def setting(self, name: str) -> bool:
        config = self._config if hasattr(self._config, name) else self._config.get_text_config()
        return bool(self.given.get(name, getattr(config, name, False)))

    def _cache(self, runner: Runner) -> EngineCache | None:
        name = "cache" if "cache" in self.given else "past_key_values"
        if name not in self.given:
            return EngineCache(runner.engine) if self.setting("use_cache") and runner.spec.causal else None
        if not runner.spec.causal:
            raise UnsupportedError(f"{name} is not supported: an encoder has no cache; omit it")
        return EngineCache.adopt(self.given[name], runner.engine)

    def _may_be_packed(self, runner: Runner, cache: EngineCache | None) -> bool:
        positions, mask = self.inputs.positions, self.inputs.mask
        if not isinstance(positions, torch.Tensor):
            return False
        if mask is None and cache is None and (runner.separates_packed or runner.is_rigid):
            return True
        # Flash attention looks for packed sequences by itself, in more calls than the mask builder does.
        is_flash = "flash" in str(self._config._attn_implementation)
        if is_flash and (positions.diff() < 0).any() and (mask is None or (torch.is_tensor(mask) and mask.all())):
            raise UnsupportedError(
                "position_ids starts again within a row; to pack sequences, give use_cache=False and no "
                "attention_mask, or give a 4D attention_mask"
            )
        return False

    def run(self, runner: Runner, kept: Any, least: _core.HiddenStates) -> tuple[Outputs, dict[str, Any]]:
        """The results, and the output fields that the body and the head have in common."""
        is_causal = runner.spec.causal
        asked = self.given.get("is_causal", getattr(self._config, "is_causal", None))
        if asked is not None and bool(asked) != is_causal:
            raise UnsupportedError(f"is_causal={asked} is not supported: the engine keeps the model's own attention")
        cache = self._cache(runner)
        inputs = self.inputs
        if self._may_be_packed(runner, cache):
            inputs = dataclasses.replace(inputs, may_be_packed=True)
        shows_all = self.setting("output_hidden_states")
        hidden = _core.HiddenStates.ALL if shows_all else least
        found = runner.run(inputs, cache, kept=kept, hidden=hidden, extend=cache is not None)

        def shaped(result: torch.Tensor) -> torch.Tensor:
            is_nested = inputs.ids is not None and inputs.ids.ndim > 2
            return _guarded(result.unflatten(0, inputs.ids.shape[:-1]) if is_nested else result)

        logits, states = None if found.logits is None else shaped(found.logits), tuple(map(shaped, found.hidden_states))
        common = {CACHE: cache, "hidden_states": states if shows_all else None}
        return Outputs(logits, states, found.undefined, found.left_out), common

    def returned(self, output: Any) -> Any:
        return output if self.setting("return_dict") else output.to_tuple()


def body_forward(body: Any, runner: Runner, call: Call) -> Any:
    found, common = call.run(runner, None, _core.HiddenStates.LAST)
    return call.returned(BaseModelOutputWithPast(last_hidden_state=found.hidden_states[-1], **common))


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
    found, common = call.run(runner, None, _core.HiddenStates.LAST)
    states, pooler = found.hidden_states, getattr(body, "pooler", None)
    output = BaseModelOutputWithPoolingAndCrossAttentions(
        last_hidden_state=states[-1],
        pooler_output=None if pooler is None else pooler(states[-1]),
        hidden_states=common["hidden_states"],
    )
    return call.returned(output)


def _loss(model: Any, given: dict[str, Any], logits: torch.Tensor, found: Outputs) -> Any:
    """A prediction made at padding that attends to nothing has no defined value, so its label is ignored."""
    options = {name: given[name] for name in ("labels", *_FOR_THE_LOSS) if name in given}
    name, shift = ("shift_labels", 0) if "shift_labels" in given else ("labels", 1)
    ignored, labels = given.get("ignore_index", -100), given[name]
    if labels.numel() != found.undefined.size:
        raise InputError(f"{name} has shape {list(labels.shape)} for logits of {list(logits.shape)}; give one each")
    rows = labels.reshape(found.undefined.shape).clone()
    targets = rows[:, shift:]  # Column i is what position i predicts.
    undefined, left_out = (
        torch.from_numpy(mask[:, : targets.shape[1]]).to(labels.device) for mask in (found.undefined, found.left_out)
    )
    if (left_out & (targets != ignored)).any():
        raise UnsupportedError(
            f"{name} counts predictions made at padding whose position or id the engine has no embedding for; "
            f"set {name} to {ignored} where attention_mask is 0"
        )
    targets[undefined] = ignored
    options[name] = rows.view(labels.shape)
    return model.loss_function(logits=logits, vocab_size=logits.shape[-1], **options)


def causal_forward(model: Any, runner: Runner, call: Call) -> Any:
    keep = call.given.get("logits_to_keep", 0)
    kept = keep.cpu().numpy() if isinstance(keep, torch.Tensor) else slice(-keep, None)
    found, common = call.run(runner, kept, _core.HiddenStates.NONE)
    loss = _loss(model, call.given, found.logits, found) if "labels" in call.given else None
    return call.returned(CausalLMOutputWithPast(loss=loss, logits=found.logits, **common))
