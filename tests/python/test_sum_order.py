"""The order of additions does not depend on the ranks, the threads or the batch."""

import numpy as np
import pytest

from reference import decode, load_with

CASES = ["llama-256", "gptj-12_heads"]


def decoded_bits(reference, prompts, **options):
    with load_with(reference, **options) as model:
        return decode(model, prompts, 70)[0][1].view(np.uint32)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("case", CASES)
def test_decoding_has_the_same_bits_on_any_ranks(reference, device, case, dtype):
    def bits(**options):
        return decoded_bits(reference(case), [[5]], device=device, dtype=dtype, **options)

    alone = bits(tp=1, reproducible=True)
    for tp in (2, 3, 4, 5, 7, 8):
        np.testing.assert_array_equal(bits(tp=tp, reproducible=True), alone)
    assert (bits(tp=3, reproducible=True, even_cuts=True) != alone).any()  # With the same kernels, other cuts show.


@pytest.mark.parametrize(("dtype", "batch"), [("float32", 7), ("bfloat16", 7), ("bfloat16", 13), ("bfloat16", 30)])
@pytest.mark.parametrize("case", CASES)
def test_decoding_has_the_same_bits_in_a_batch(reference, device, case, dtype, batch):
    options = {"device": device, "dtype": dtype, "reproducible": True}
    together = decoded_bits(reference(case), [[5 + row] for row in range(batch)], **options)
    np.testing.assert_array_equal(together, decoded_bits(reference(case), [[5]], **options))
