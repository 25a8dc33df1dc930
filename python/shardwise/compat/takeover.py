"""Turns the caller's model into a front on the engine, in place, by giving it a subclass of its own class."""

import functools
from typing import Any, NoReturn

import torch

from shardwise.compat import agreement, fast_path
from shardwise.compat.anatomy import Anatomy
from shardwise.compat.cache import CACHE, EngineCache
from shardwise.compat.forward import Call, body_forward, causal_forward, encoder_forward
from shardwise.compat.live import empty_out, give_back_memory
from shardwise.compat.runner import Runner
from shardwise.errors import StateError, UnsupportedError


def _refusal(what: str, advice: str) -> Any:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(f"{what} is not supported once the engine holds the model's weights; {advice}")

    return refuse


_TO_SAVE = "do it before init_inference, or save with save_mp_checkpoint_path"


class TakenOver:
    """What the model and its body have in common. In the order of methods it comes just before transformers' class."""

    _shardwise: Runner | None  # None if the hand-over broke off.
    device: torch.device
    dtype: torch.dtype

    @property
    def _runner(self) -> Runner:
        if self._shardwise is None:
            raise StateError(
                "init_inference failed after it had begun to free this model's weights; load the model again"
            )
        return self._shardwise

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
        with agreement.rank_0_randomness(self._runner):
            return super().generate(*args, **kwargs)  # type: ignore[misc]

    def _prepare_cache_for_generation(self, generation_config: Any, model_kwargs: Any, *_: Any, **__: Any) -> None:
        """There is one kind of cache, whichever cache_implementation was asked for."""
        if model_kwargs.get(CACHE) is not None:
            model_kwargs[CACHE] = EngineCache.adopt(model_kwargs[CACHE], self._runner.engine)
            model_kwargs[CACHE].is_private = False
        elif generation_config.use_cache is not False:
            model_kwargs[CACHE] = EngineCache(self._runner.engine, is_private=True)

    def _get_stopping_criteria(self, *args: Any, **kwargs: Any) -> Any:
        criteria = super()._get_stopping_criteria(*args, **kwargs)  # type: ignore[misc]
        return agreement.AgreedCriteria(self._runner, criteria) if self._runner.is_team else criteria

    def _has_plain_forward(self: Any) -> bool:
        """Otherwise somebody expects to see each step."""
        hooks = [*self._forward_hooks.values(), *self._forward_pre_hooks.values()]
        is_hooked = any(not getattr(hook, "__module__", "").startswith("shardwise.") for hook in hooks)
        return not (is_hooked or "forward" in vars(self) or self._is_customised)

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


def _give_class(module: Any, mixin: type, run: Any = None) -> None:
    """A caller's own subclass keeps its methods, and reaches ours through super()."""
    given = type(module)
    stock: Any = next(base for base in given.__mro__ if base.__module__.startswith("transformers."))
    members: dict[str, Any] = {"__module__": given.__module__}
    members["_is_customised"] = any(
        getattr(given, name, None) is not getattr(stock, name, None)
        for name in ("forward", "prepare_inputs_for_generation")
    )
    if run is not None:

        @functools.wraps(stock.forward)  # generate reads the signature.
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            return run(self, Call(self, stock.forward, args, kwargs))

        members["forward"] = torch.compiler.disable(forward)
    ours = type(stock.__name__, (mixin, stock), members)
    module.__class__ = ours if given is stock else type(given.__name__, (given, ours), {"__module__": given.__module__})
    if vars(module).pop("_hf_hook", None) is not None:  # accelerate's placement no longer applies.
        for name in ("forward", "_old_forward", "to", "cuda", "hf_device_map"):
            vars(module).pop(name, None)


def take_over(anatomy: Anatomy, runner: Runner | None, device: torch.device, dtype: torch.dtype) -> None:
    model, body = anatomy.model, anatomy.body
    empty_out(anatomy, device, dtype)
    if not anatomy.is_causal:
        model.to(device, dtype)
    give_back_memory()

    for name, module in anatomy.modules().items():
        module.register_state_dict_pre_hook(_refusal("state_dict", _TO_SAVE))
        module.register_load_state_dict_pre_hook(_refusal("load_state_dict", "do it before init_inference"))
        if module is not model and not any(inner is body for inner in module.modules()):
            module.forward = _refusal(
                f"calling {name} by itself", "call the model, with output_hidden_states if needed"
            )
    if runner is not None:
        anatomy.embedding.forward = runner.look_up

    model._shardwise = body._shardwise = runner
    run = body_forward if anatomy.spec.causal else encoder_forward
    _give_class(body, TakenOver, lambda self, call: run(self, self._runner, call))
    if anatomy.is_causal:
        _give_class(model, Generating, lambda self, call: causal_forward(self, self._runner, call))
    elif model is not body:
        _give_class(model, TakenOver)
