"""Adapters that PEFT writes."""

import copy
import json

import peft
import torch

from reference import Reference


def train(base, folder, *, safe=True, seed=1, **options):
    """An adapter of `base` whose every trainable value has moved."""
    model = copy.deepcopy(base.model)
    model.name_or_path = str(base.folder)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "lora_alpha": 5, **options})).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            start = 0 if "lora_" in name else parameter.data
            parameter.data.copy_(start + 0.15 * torch.randn(parameter.shape, generator=generator))
    model.save_pretrained(folder, safe_serialization=safe)
    return Reference(model, folder)


def configure(folder, **fields):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
