"""Turns the caller's model into a front on the engine, in place, by giving it a subclass of its own class."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from shardwise.compat import agreement, fast_path
from shardwise.compat.anatomy import Anatomy
from shardwise.compat.cache import CACHE, EngineCache
from shardwise.compat.equivalence.code import is_stock
from shardwise.compat.equivalence.structure import is_own_method, own_hooks
from shardwise.compat.forward import Call, body_forward, causal_forward, encoder_forward, without_media
from shardwise.compat.live import empty_out, give_back_memory
from shardwise.compat.runner import Runner, skipping_padding
from shardwise.compat.sealing import Sealed, Watch, seal
from shardwise.errors import StateError, UnsupportedError

# What transformers' loop calls in each step, and the engine's loop would not.
_STEP_METHODS = ("__call__", "_prefill", "_update_model_kwargs_for_generation", "prepare_inputs_for_generation")


def _refusal(what: str, advice: str) -> Any:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(f"{what} is not supported once the engine holds the model's weights; {advice}")

    return refuse


_TO_SAVE = "do it before init_inference, or save with save_mp_checkpoint_path"


class TakenOver(Sealed):
    """What the model and its body have in common. In the order of methods it comes just before transformers' class."""

    _shardwise: Runner | None  # None if the hand-over broke off.
    _watch: Watch
    device: torch.device
    dtype: torch.dtype

    @property
    def _runner(self) -> Runner:
        if self._shardwise is None:
            raise StateError(
                "init_inference failed after it had begun to free this model's weights; load the model again"
            )
        return self._shardwise

    def _checked_runner(self) -> Runner:
        """For anything that computes."""
        runner = self._runner
        self._watch.check(self)
        return runner

    def tie_weights(self: Any, *_: Any, **__: Any) -> None:
        """Evaluation harnesses call it on any model. Weights that were tied still are."""
        if self.config.tie_word_embeddings and not self._runner.spec.tied_head:
            _refusal("tying the head to the token table", "do it before init_inference")()

    def _apply(self, convert: Any, recurse: bool = True) -> Any:
        """Behind to(), cuda(), half() and the like."""
        asked = convert(torch.empty(0, device=self.device, dtype=self.dtype))
        if asked.dtype != self.dtype:
            _refusal(f"a cast to {asked.dtype}", "give the dtype to init_inference")()
        if asked.device != self.device:
            _refusal(f"a move from {self.device} to {asked.device}", "move the inputs instead")()
        return self

    save_pretrained = _refusal("save_pretrained", _TO_SAVE)
    __reduce_ex__ = _refusal("copying or pickling", _TO_SAVE)
    resize_token_embeddings = _refusal("resize_token_embeddings", "do it before init_inference")
    set_input_embeddings = _refusal("set_input_embeddings", "do it before init_inference")
    set_output_embeddings = _refusal("set_output_embeddings", "do it before init_inference")


class Generating(TakenOver):
    """The hooks into transformers' generate."""

    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("synced_gpus"):  # It is for ranks that fetch each other's weights, and would cost our own loop.
            kwargs["synced_gpus"] = False
        with agreement.rank_0_randomness(self._checked_runner()), skipping_padding():
            return super().generate(*args, **without_media(kwargs, self.config))  # type: ignore[misc]

    def _prepare_cache_for_generation(self, generation_config: Any, model_kwargs: Any, *_: Any, **__: Any) -> None:
        """There is one kind of cache, whichever cache_implementation was asked for."""
        if generation_config.is_assistant:
            self._check_drafts()
        if model_kwargs.get(CACHE) is not None:
            model_kwargs[CACHE] = EngineCache.adopt(model_kwargs[CACHE], self._runner.engine)
            model_kwargs[CACHE].is_private = False
        elif generation_config.use_cache is not False:
            model_kwargs[CACHE] = EngineCache(self._runner.engine, is_private=True)

    def _check_drafts(self) -> None:
        """At the start, since only a draft that is rejected would otherwise fail."""
        if self._runner.spec.is_recurrent:
            raise UnsupportedError(
                "a model with recurrent layers cannot take back drafted tokens; "
                "leave out assistant_model, prompt_lookup_num_tokens and any other assisted generation, "
                "and pass speculate to init_inference"
            )

    def _get_candidate_generator(self, *args: Any, **kwargs: Any) -> Any:
        self._check_drafts()
        return super()._get_candidate_generator(*args, **kwargs)  # type: ignore[misc]

    def _get_stopping_criteria(self, *args: Any, **kwargs: Any) -> Any:
        criteria = super()._get_stopping_criteria(*args, **kwargs)  # type: ignore[misc]
        return agreement.AgreedCriteria(self._runner, criteria) if self._runner.is_multiprocess else criteria

    def _has_plain_forward(self: Any) -> bool:
        """Otherwise somebody expects to see each step."""
        hooks = [*self._forward_hooks.values(), *self._forward_pre_hooks.values()]
        is_hooked = any(not getattr(hook, "__module__", "").startswith("shardwise.") for hook in hooks)
        steps = [super()._sample, *(getattr(self, name, None) for name in _STEP_METHODS)]  # type: ignore[misc]
        is_ours = getattr(self.forward, "__func__", None) is type(self)._engine_forward
        return is_ours and not is_hooked and all(map(is_stock, steps))

    def _sample(
        self,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        recipe = None
        if streamer is None and not synced_gpus and self._has_plain_forward():
            recipe = fast_path.Recipe.read(
                input_ids, logits_processor, stopping_criteria, generation_config, model_kwargs
            )
        if agreement.all_agree(self._runner, "loop", recipe is not None) and recipe is not None:
            padding = generation_config._pad_token_tensor
            return fast_path.generate(self._runner, recipe, input_ids, 0 if padding is None else int(padding))
        return super()._sample(  # type: ignore[misc]
            input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer, **model_kwargs
        )


def _stock_class(module: Any) -> Any:
    return next(base for base in type(module).__mro__ if base.__module__.startswith("transformers."))


def _give_class(module: Any, mixin: type, forward: Callable[..., Any] | None = None) -> None:
    """A caller's own subclass keeps its methods, and reaches ours through super()."""
    given, stock = type(module), _stock_class(module)
    for name in [name for name in vars(module) if is_own_method(module, name)]:  # It would hide ours.
        del vars(module)[name]
    members: dict[str, Any] = {"__module__": given.__module__}
    if forward is not None:  # generate reads the signature.
        members["forward"] = members["_engine_forward"] = torch.compiler.disable(
            functools.wraps(stock.forward)(forward)
        )
    ours = type(stock.__name__, (mixin, stock), members)
    module.__class__ = ours if given is stock else type(given.__name__, (given, ours), {"__module__": given.__module__})
    if vars(module).pop("_hf_hook", None) is not None:  # accelerate's placement no longer applies.
        for name in ("forward", "_old_forward", "to", "cuda", "hf_device_map"):
            vars(module).pop(name, None)


def _on_the_engine(module: Any, run: Callable[[Any, Runner, Call], Any]) -> Callable[..., Any]:
    original = _stock_class(module).forward

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return run(self, self._checked_runner(), Call(self, original, args, kwargs))

    return forward


def _reading_the_first_token(model: Any) -> Callable[..., Any] | None:
    """transformers' own classifiers of a sequence have no use for an encoder's padding, which saves its cost."""
    stock = _stock_class(model)
    if not stock.__name__.endswith(("ForSequenceClassification", "ForMultipleChoice")):
        return None

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        body = self.base_model
        readers = [part for part in (getattr(body, "pooler", None), self.classifier) if part is not None]
        sees_padding = (
            len(args) > 3
            or kwargs.get("output_hidden_states")
            or self.config.output_hidden_states
            or any(map(own_hooks, (body, *readers)))
            or "forward" in vars(body)
            or not all(is_stock(owner.forward) for owner in (stock, *readers))
        )
        with contextlib.nullcontext() if sees_padding else skipping_padding():
            return stock.forward(self, *args, **kwargs)

    return forward


def take_over(anatomy: Anatomy, runner: Runner | None, watch: Watch, device: torch.device, dtype: torch.dtype) -> None:
    model, body, modules = anatomy.model, anatomy.body, anatomy.modules()
    empty_out(anatomy, device, dtype)
    torch.nn.Module.to(model, device, dtype)  # accelerate's own `to` would object.
    watch.note_held_weights(model)
    give_back_memory()

    around = anatomy.around(body)
    for name, module in modules.items():
        module.register_state_dict_pre_hook(_refusal("state_dict", _TO_SAVE))
        module.register_load_state_dict_pre_hook(_refusal("load_state_dict", "do it before init_inference"))
        if module not in around:
            module.forward = _refusal(
                f"calling {name} by itself", "call the model, with output_hidden_states if needed"
            )
    if runner is not None:
        anatomy.embedding.forward = runner.look_up

    model._shardwise = body._shardwise = runner
    model._watch = body._watch = watch
    _give_class(body, TakenOver, _on_the_engine(body, body_forward if anatomy.spec.causal else encoder_forward))
    if anatomy.is_causal:
        _give_class(model, Generating, _on_the_engine(model, causal_forward))
    elif model is not body:
        _give_class(model, TakenOver, None if anatomy.spec.causal else _reading_the_first_token(model))
    seal(anatomy, modules, watch)
