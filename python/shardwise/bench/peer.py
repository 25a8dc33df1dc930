"""transformers as the peer: eager PyTorch, with random weights of the same shape."""

from typing import Any

from shardwise import _core
from shardwise.bench.timing import Generate
from shardwise.extras import require_torch


def transformers_generate(config: Any, devices: _core.DeviceOptions) -> Generate:
    """The whole model on the first rank's device. It is freed with the returned function."""
    torch = require_torch("comparing with transformers")
    from transformers import AutoModelForCausalLM, GenerationConfig

    if devices.threads:
        torch.set_num_threads(devices.threads)
    device = torch.device(devices.names[0])
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, devices.dtype.name)).eval()
    model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)

    def generate(prompts: list[list[int]], new_tokens: int) -> object:
        ids = torch.tensor(prompts, device=device)
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, min_new_tokens=new_tokens
        )
        return output.tolist()  # Waits for the device.

    return generate
