"""DeepSpeed's OnDevice."""

import contextlib
from typing import Any

import torch


class OnDevice:
    """New tensors get this device and floating-point type. A model built on "meta" takes no memory, and
    `init_inference` fills it from `checkpoint=`.
    """

    def __init__(self, dtype: torch.dtype | None, device: Any = "meta", enabled: bool = True) -> None:
        self.dtype, self.device, self.enabled = dtype, device, enabled
        self._undo: list[contextlib.ExitStack] = []

    def __enter__(self) -> None:
        with contextlib.ExitStack() as undo:
            if self.enabled:
                undo.enter_context(torch.device(self.device))
            if self.enabled and self.dtype is not None and self.dtype.is_floating_point:
                undo.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(self.dtype)
            self._undo.append(undo.pop_all())

    def __exit__(self, *_: object) -> None:
        self._undo.pop().close()
