"""Reproducible logits keep their bits from release to release.

Running this file with a device's name adds the digests of its kernels to the stored ones.
"""

import hashlib
import json
import os
import re
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import transformers

import cases
import needs
from reference import decode
from shardwise import _core, devices
from shardwise.families import describe
from shardwise.model import Model

STORED = Path(__file__).with_name("stored") / "digests.json"
KERNELS = {"cpu": _core.cpu_kernel_sets(), "cuda:0": ["sm_60", "sm_80", "sm_90"]}
VARIABLES = {"cpu": "SHARDWISE_CPU_KERNELS", "cuda:0": "SHARDWISE_GPU_KERNELS"}
SETUPS = [("float32", None, 1), ("float16", None, 2), ("bfloat16", "int8", 3), ("float16", "int4", 2)]
CASES = [
    *("gpt_neo", "gptj", "gpt_neox", "llama-cut_groups", "gemma2", "gemma3_text", "mixtral", "qwen3_moe"),
    *("opt-post_norm_projected", "bloom-residual_after_norm", "falcon-alibi", "mpt-limit_and_scale", "phi3-long_rope"),
]


def weights(name, outputs, inputs):
    """From a generator's raw bits, which no release of NumPy changes."""
    bits = np.random.PCG64(zlib.crc32(name.encode())).random_raw(outputs * inputs)
    values = ((bits % 4096).astype(np.float32) / 4096 - 0.5 + name.endswith("norm.weight")).astype(np.float32)
    view = _core.SourceTensor(
        name, _core.Storage.borrow(values), _core.DType.float32, 0, [outputs, inputs], [inputs, 1]
    )
    return _core.TiledTensor([_core.Tile(view)])


def digests(device):
    """The kernels that ran, and a digest for each case."""
    found = {}
    for case in CASES:
        model_type, fields = cases.fields_of(case)
        config, digest = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(fields))), hashlib.md5()
        for dtype, quantize, tp in SETUPS:
            spec = describe(config)[1]
            tensors = {name: weights(name, *size) for name, size in spec.required_tensors().items()}
            spec.quantization = devices.parse_quantization(quantize)
            options = devices.engine_options(device=device, tp=tp, threads=1, reproducible=True)
            options.devices.dtype = devices.parse_dtype(dtype)
            with Model(_core.Engine(spec, tensors, options), spec, None, {}, {}) as model:
                for _, logits in decode(model, [list(range(126)), [7]], 4):
                    digest.update(logits.tobytes())
                sampled = model.generate([3, 1], max_new_tokens=8, do_sample=True, top_p=0.9, seed=5)
                digest.update(bytes(sampled.token_ids))
                kernels = re.search(r"\w+(?= kernels)", repr(model))[0]
        found[case] = digest.hexdigest()[:12]
    # Tensor cores round otherwise on each generation of cards.
    return kernels + ("" if device == "cpu" else f" on sm_{_core.describe_gpu(0).capability}"), found


@pytest.mark.parametrize(
    ("device", "kernels"), [(name[:4], kernels) for name in KERNELS for kernels in KERNELS[name]], indirect=["device"]
)
def test_the_stored_digests_hold(monkeypatch, device, kernels):
    monkeypatch.setenv(VARIABLES[device], kernels)
    (ran, found), stored = digests(device), json.loads(STORED.read_text())
    if ran not in stored:
        needs.skip("digests", f"none are stored for {ran}")
    assert found == stored[ran]


if __name__ == "__main__":
    device, stored = sys.argv[1], json.loads(STORED.read_text())
    for kernels in KERNELS[device]:
        os.environ[VARIABLES[device]] = kernels
        ran, found = digests(device)
        stored.setdefault(ran, found)
    STORED.write_text(json.dumps(stored, indent=1, sort_keys=True) + "\n")
