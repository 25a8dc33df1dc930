"""Tries a layout on a few tokens before any weight is cut, since names and shapes do not show what a module does.

The model runs once as it is. It runs again with only this rank's heads and columns, and what then reaches the end of
each block must be this rank's part of what reached it before.
"""

import contextlib
import functools
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import torch

from shardwise.compat.split.blocks import BlockError
from shardwise.compat.split.layout import Layout, Side, owner_of


def sample_inputs(model: Any) -> dict[str, torch.Tensor]:
    config, name, generator = model.config, model.main_input_name, torch.Generator().manual_seed(0)
    ids = torch.tensor([[5, 9, 7, 4, 8, 6]])
    if name == "pixel_values":
        size = config.image_size if isinstance(config.image_size, tuple | list) else [config.image_size] * 2
        main = torch.randn(1, config.num_channels, *size, generator=generator).to(model.dtype)
    elif name == "input_features":
        main = torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions, generator=generator).to(model.dtype)
    else:
        main = ids
    inputs = {name: main} | ({"decoder_input_ids": ids} if getattr(config, "is_encoder_decoder", False) else {})
    return {name: tensor.to(model.device) for name, tensor in inputs.items()}


def _is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    # Both come from the same inputs, so they differ by a rounding or two.
    tolerance = max(1e-4, 4 * torch.finfo(expected.dtype).eps)
    actual, expected = (tensor.float().nan_to_num(0, 0, 0) for tensor in (actual, expected))
    return not expected.numel() or bool((actual - expected).abs().max() <= tolerance * expected.abs().max())


class _Rehearsal:
    def __init__(self, model: torch.nn.Module, layout: Layout, rank: int) -> None:
        self._model, self._layout, self._rank = model, layout, rank
        self._cuts = {path: cut for path, cut in layout.cuts.items() if not cut.is_alone}
        self._seen: dict[str, deque[torch.Tensor]] = defaultdict(deque)
        self._latest = "the model"
        self.reached: set[str] = set()

    def _record(self, path: str, _: Any, args: tuple[torch.Tensor]) -> None:
        self._seen[path].append(args[0].clone())

    def _narrow(self, path: str, _: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
        self._latest = path
        self.reached.add(path)
        return output[..., self._cuts[path].spans[self._rank]].contiguous()

    def _compare(self, path: str, _: Any, args: tuple[torch.Tensor]) -> torch.Tensor:
        whole = self._seen[path].popleft()
        self.reached.add(path)
        if not _is_close(args[0], whole[..., self._cuts[path].spans[self._rank]]):
            raise BlockError(f"in a trial, other values reached {path} than in the whole model")
        return whole

    def run_whole(self) -> None:
        with contextlib.ExitStack() as undo:
            for path, cut in self._cuts.items():
                if cut.side is Side.INPUTS:
                    hook = functools.partial(self._record, path)
                    undo.enter_context(self._model.get_submodule(path).register_forward_pre_hook(hook))
            self._model(**sample_inputs(self._model))

    def run_share(self) -> None:
        model, rank = self._model, self._rank
        changes: dict[str, Any] = {path: sizes[rank] for path, sizes in self._layout.sizes.items()}
        for path, spans in self._layout.head_tables.items():
            changes[path] = torch.nn.Parameter(model.get_parameter(path)[..., spans[rank]])
        with contextlib.ExitStack() as undo:
            for path, value in changes.items():
                owner, name = owner_of(model, path)
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            for path, cut in self._cuts.items():
                module = model.get_submodule(path)
                if cut.side is Side.INPUTS:
                    undo.enter_context(module.register_forward_pre_hook(functools.partial(self._compare, path)))
                else:
                    undo.enter_context(module.register_forward_hook(functools.partial(self._narrow, path)))
            try:
                model(**sample_inputs(model))
            except BlockError:
                raise
            except Exception as error:
                reason = str(error).partition("\n")[0]
                raise BlockError(f"in a trial, the model failed on a part of {self._latest} ({reason})") from error


@contextlib.contextmanager
def rehearsing(model: torch.nn.Module) -> Iterator[None]:
    """In eval mode, and without a trace in the random state."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]), contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        yield


def rehearse(model: torch.nn.Module, layout: Layout, rank: int) -> set[str]:
    """Raises BlockError if the layout is wrong. Returns the cuts that no made-up input reaches."""
    in_blocks = {path for path, cut in layout.cuts.items() if not cut.is_alone}
    if not in_blocks:
        return set()
    rehearsal = _Rehearsal(model, layout, rank)
    with rehearsing(model):
        start = torch.get_rng_state()
        try:
            rehearsal.run_whole()
        except Exception:
            return in_blocks
        torch.set_rng_state(start)
        rehearsal.run_share()
    return in_blocks - rehearsal.reached
