"""The kernels for layers of experts, at sizes that select each. test_families.py has their config options."""

import numpy as np
import pytest
import torch

from reference import load_with
from test_quantization import each_kernel_set
from test_reproducible import outcome


def clear_choices(theirs, prompt):
    """In 16 bits a near tie may go to another expert, in transformers too. The model has one layer."""
    with torch.no_grad():
        scores = theirs.model(torch.tensor([prompt]), output_router_logits=True).router_logits[0].sort().values
    return (scores[:, -2] - scores[:, -3] > scores.std() / 5).numpy()


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_every_kernel_for_experts(reference, monkeypatch, device, dtype, quantize):
    exact, narrow = (reference("mixtral-wide").quantized(quantize, each) for each in ("float32", dtype))
    prompt = exact.prompt(700 if device != "cpu" else 300)
    expected, clear = exact.logits(prompt), clear_choices(exact, prompt)
    assert clear.mean() > 0.5

    def miss(logits):
        return np.abs(logits - expected[: len(logits)])[clear[: len(logits)]].max(initial=0) / np.abs(expected).max()

    bound = 1e-4 if dtype == "float32" else 2 * miss(narrow.logits(prompt))
    for kernels in each_kernel_set(monkeypatch, device):
        with load_with(exact, device=device, tp=2, dtype=dtype, quantize=quantize) as model:
            for rows in (1, 4, 12, 40, 100, len(prompt)):
                assert miss(model.logits(prompt[:rows])) < bound, (kernels, rows)


@pytest.mark.parametrize(("dtype", "quantize"), [("float32", None), ("float16", None), ("bfloat16", "int8")])
def test_experts_are_reproducible_at_size(reference, monkeypatch, device, dtype, quantize):
    source, fixed = reference("mixtral-wide"), {"device": device, "reproducible": True, "dtype": dtype}
    prompt, crowd = source.prompt(400), [source.prompt(2, seed) for seed in range(20)]
    for kernels in each_kernel_set(monkeypatch, device):
        with load_with(source, step_rows=7, quantize=quantize, **fixed) as model:
            alone = outcome(model, prompt)
        with load_with(source, tp=3, quantize=quantize, **fixed) as model:
            assert outcome(model, prompt, crowd, 4) == alone, kernels


def test_a_lone_request_repeats_whatever_the_order_of_its_slots(reference, load):
    source = reference("mixtral-wide")
    model = load(source, dtype="float16")
    assert len({model.logits(source.prompt(900)).tobytes() for _ in range(4)}) == 1
