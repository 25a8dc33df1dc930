"""The kernels for layers of experts, at sizes that select each. test_families.py has their config options."""

import numpy as np
import pytest
import torch
import transformers

import needs
from processes import SCRIPTS, run_ranks
from reference import Reference, load_with
from test_quantization import KERNELS, bounds_in_16_bits, each_kernel_set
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

    bounds = {False: 1e-4} if dtype == "float32" else bounds_in_16_bits(narrow, quantize, device, prompt, miss)
    for kernels in each_kernel_set(monkeypatch, device):
        for flag, bound in bounds.items():
            with load_with(exact, device=device, tp=2, dtype=dtype, quantize=quantize, reproducible=flag) as model:
                for rows in (1, 4, 12, 40, 100, len(prompt)):
                    assert miss(model.logits(prompt[:rows])) < bound, (kernels, flag, rows)


@pytest.mark.parametrize(("dtype", "quantize"), [("float32", None), ("float16", None), ("bfloat16", "int8")])
def test_experts_are_reproducible_at_size(reference, monkeypatch, device, dtype, quantize):
    source, fixed = reference("mixtral-wide"), {"device": device, "reproducible": True, "dtype": dtype}
    prompt, crowd = source.prompt(400), [source.prompt(2, seed) for seed in range(20)]
    for kernels in each_kernel_set(monkeypatch, device):
        with load_with(source, max_batched_tokens=7, quantize=quantize, **fixed) as model:
            alone = outcome(model, prompt)
        with load_with(source, tp=3, quantize=quantize, **fixed) as model:
            assert outcome(model, prompt, crowd, 4) == alone, kernels


def test_a_lone_request_repeats_whatever_the_order_of_its_slots(reference, load):
    source = reference("mixtral-wide")
    model = load(source, dtype="float16")
    assert len({model.logits(source.prompt(900)).tobytes() for _ in range(4)}) == 1


def tied_experts(only=None):
    """Rounding alone decides between the last two of 80 experts, which outnumber the hidden state's columns.

    That state's halves are equal, and so are the two router rows if their halves are swapped. The others never win.
    """
    torch.manual_seed(0)
    sizes = {"vocab_size": 131, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 80, "num_experts_per_tok": 1}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(initializer_range=0.2, **sizes)).eval()
    layer, table = model.requires_grad_(False).model.layers[0], model.model.embed_tokens.weight
    layer.self_attn.o_proj.weight.zero_()
    table[:, 0] = 1
    table[:, 32:] = table[:, :32]
    router = layer.mlp.gate.weight
    router[:78], router[:78, 0] = 0, -9
    router[79] = router[78].roll(32)
    for weights in () if only is None else layer.mlp.experts.parameters():
        weights[78:] = weights[only].clone()
    return model.bfloat16().float()


def test_ranks_with_unlike_kernels_choose_the_same_experts(device, tmp_path):
    variable, kernels = KERNELS[device]
    if len(kernels) == 1:
        needs.skip("simd", "this processor has one set of kernels")
    Reference.saved(tied_experts(), tmp_path)
    output, _ = run_ranks(device, 2, SCRIPTS / "unlike.py", tmp_path, device, variable, kernels[0], kernels[-1])
    assert len(set(output.splitlines())) == 1
    logits = np.load(tmp_path / "logits-0.npy")
    either = np.stack([Reference(tied_experts(only), tmp_path).logits(list(range(131))) for only in (78, 79)])
    misses = np.abs(either - logits).max(axis=2) / np.abs(either[0] - either[1]).max(axis=1)
    assert misses.min(axis=0).max() < 0.1  # Half of each expert would miss both by about 0.5.
    assert set(misses.argmin(axis=0)) == {0, 1}
