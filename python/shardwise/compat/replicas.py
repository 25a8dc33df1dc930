"""Gives every process the same weights, as ZeRO does by keeping only one copy of them."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch

from shardwise import comm
from shardwise.errors import ConfigError


def _host_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)


def copy_from_rank(source: int, tensors: Sequence[torch.Tensor]) -> None:
    """All ranks call it. Only tensors that differ are sent, so usually none is."""
    if not comm.is_initialized() or comm.get_world_size() == 1:
        return
    group = torch.distributed.new_group(backend="gloo")  # The script's own may take only tensors on a GPU.
    try:
        forms = [(tuple(tensor.shape), str(tensor.dtype)) for tensor in tensors]
        found: list[Any] = [None] * comm.get_world_size()
        mine = forms, [zlib.crc32(_host_bytes(tensor).numpy()) for tensor in tensors]
        torch.distributed.all_gather_object(found, mine, group)
        for rank, (theirs, _) in enumerate(found):
            if theirs != found[source][0]:
                raise ConfigError(
                    f"ranks {source} and {rank} have weights of different shapes or types; "
                    "load the same model on every rank"
                )
        for index, tensor in enumerate(tensors):
            if len({checksums[index] for _, checksums in found}) > 1:
                values = _host_bytes(tensor).clone()
                torch.distributed.broadcast(values, source, group)
                tensor.data = values.view(tensor.dtype).view(tensor.shape).to(tensor.device)
    finally:
        torch.distributed.destroy_process_group(group)
