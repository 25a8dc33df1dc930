"""What init_inference returns."""

import time
from typing import Any

import torch

from shardwise.compat.runner import Runner
from shardwise.errors import StateError
from shardwise.results import RankMemory


class InferenceEngine(torch.nn.Module):  # type: ignore[misc]
    """`module` is the model that was passed in. Any attribute that the engine lacks is the model's."""

    def __init__(self, module: torch.nn.Module, runner: Runner | None) -> None:
        super().__init__()
        self.training = module.training
        self._runner = runner  # None if PyTorch runs the model.
        self._times: list[float] | None = None
        self._compiled = False
        self.module = module

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("__"):
                raise
            return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name in ("module", *vars(self)) or hasattr(type(self), name) or "module" not in self._modules
        if name in ("config", "generation_config") or (not is_own and hasattr(self.module, name)):  # Who reads it.
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def memory(self) -> list[RankMemory]:
        """What each rank of this process holds now."""
        if self._runner is None:
            return [RankMemory(sum(parameter.nbytes for parameter in self.module.parameters()), 0, 0)]
        return [RankMemory._of(use) for use in self._runner.engine.memory()]

    def profile_model_time(self, use_cuda_events: bool = True) -> None:
        """Starts timing each forward pass, and each step of `generate`."""
        if self._times is not None:
            return
        times = self._times = []
        if self._runner is not None:
            self._runner.times = times
        starts: list[float] = []

        def now() -> float:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            return 1000 * time.perf_counter()

        def before(*_: Any) -> None:
            starts.append(now())

        def after(*_: Any) -> None:
            times.append(now() - starts.pop())

        self.module.register_forward_pre_hook(before)
        self.module.register_forward_hook(after)

    def model_times(self) -> list[float]:
        """The milliseconds of each pass since the last call."""
        if self._times is None:
            raise StateError("model_times has nothing to report; call profile_model_time first")
        taken = self._times.copy()
        self._times.clear()
        return taken

    def destroy(self) -> None:
        """Frees the engine. The model cannot be used afterwards, unless PyTorch runs it."""
        if self._runner is not None:
            self._runner.engine.close()

    def compile(self, backend: Any = "inductor", compile_kwargs: dict[str, Any] | None = None, **options: Any) -> None:
        """Applies torch.compile to a model that PyTorch runs. The engine's kernels are compiled already."""
        if self._runner is None and not self._compiled:
            self.module.compile(backend=backend, **(compile_kwargs or {}), **options)
        self._compiled = True

    @property
    def is_compiled(self) -> bool:
        return self._compiled
