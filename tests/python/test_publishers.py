"""Other people's readers check the layouts that publishers.py writes itself."""

import pytest
import torch

from publishers import FORMS, compress, in_layout, pack_words, require_library, transposed_integers

NAME = "layer.up_proj"


@pytest.fixture
def written(tmp_path):
    """A matrix's tensors as compressed-tensors has them and as the form has them, and its expanded weight."""
    require_library()

    def write(form):
        weight = torch.randn(136, 256, generator=torch.Generator().manual_seed(0))
        parts, expanded = compress({NAME: weight}, FORMS[form], tmp_path)
        own = {f"{NAME}.{part}": tensor for part, tensor in in_layout(parts[NAME], FORMS[form]).items()}
        return parts[NAME], own, expanded[NAME]

    return write


def test_awq(written):
    parts, own, _ = written("awq")
    from compressed_tensors.entrypoints.convert import AutoAWQConverter

    read = AutoAWQConverter().process(own)
    for part in ("weight_packed", "weight_scale", "weight_zero_point"):
        assert torch.equal(read[f"{NAME}.{part}"], parts[part])


def test_modelopt(written):
    parts, own, _ = written("modelopt-nvfp4")
    from compressed_tensors.entrypoints.convert import ModelOptNvfp4Converter

    read = ModelOptNvfp4Converter(targets=[NAME]).process(own)
    for part in ("weight_packed", "weight_scale", "weight_global_scale"):
        assert torch.allclose(read[f"{NAME}.{part}"].float(), parts[part].float(), rtol=2**-22, atol=0)  # Two inverses.


def test_fp8_blocks(written):
    _, own, expanded = written("fp8-block")
    from compressed_tensors.entrypoints.convert import FP8BlockDequantizer

    assert torch.equal(FP8BlockDequantizer(dtype=torch.float32).process(own)[f"{NAME}.weight"], expanded)


def test_gpt_oss(written):
    _, own, expanded = written("mxfp4")
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    read = convert_moe_packed_tensors(own[f"{NAME}.blocks"][None], own[f"{NAME}.scales"][None], dtype=torch.float32)
    assert torch.equal(read[0].T, expanded)


@pytest.mark.parametrize(
    ("form", "weights", "zeros"),
    [
        ("gptq-32", [0x1A3C5E70, 0x4D6F81A3, 0x92B4D6F8, 0xC5E7092B], [0x0CA86420, 0x20CA8642]),
        ("gptq-8", [0x150E0700, 0xF8F1EAE3, 0x312A231C, 0x140D06FF], [0x06040200, 0x000C0A08]),
    ],
)
def test_gptq(form, weights, zeros):
    """The words are those that auto-round 0.16 packs for these codes, and reads back."""
    require_library()
    bits, rows = FORMS[form].scheme["weights"]["num_bits"], torch.arange(32)[:, None]
    codes, points = (torch.arange(32 * 32).view(32, 32) * 7 + rows * 3) % (1 << bits), rows * 2 % 14 + 1
    parts = {"weight_packed": pack_words(codes, bits), "weight_zero_point": pack_words(points.T, bits).T}
    parts |= {"weight_scale": torch.ones(32, 1), "weight_shape": torch.tensor([32, 32])}
    own = transposed_integers(parts, FORMS[form])
    assert (own["qweight"][:2, :2].flatten().long() % 2**32).tolist() == weights
    assert (own["qzeros"][0, :2].long() % 2**32).tolist() == zeros
