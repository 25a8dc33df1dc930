"""init_inference's config, and DeepSpeed's other names."""

import copy
import json
import warnings

import pytest
import torch

import shardwise
from shardwise.compat.config import read_config


def read(config=None, **keywords):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        return read_config(config, keywords)


@pytest.mark.parametrize(
    "options",
    [
        {"mp_size": 2, "kernel_inject": True},
        {"tp": {"tp_size": 2}, "replace_with_kernel_inject": 1},
        {
            "mp_size": "2",
            "tensor_parallel": {"tp_size": "2"},
            "kernel_inject": True,
            "replace_with_kernel_inject": True,
        },
    ],
    ids=str,
)
def test_spellings(options):
    assert read(**options) == read(options) == read(tensor_parallel={"tp_size": 2}, replace_with_kernel_inject=True)


def test_fields_without_effect():
    from shardwise.module_inject.replace_policy import HFGPT2LayerPolicy

    assert read(injection_dict={object: HFGPT2LayerPolicy}).only_casts
    assert read() == read(
        args=None,
        ckpt_config={},
        dtype="auto",
        enable_cuda_graph=True,
        ep_size=1,
        expert_group=None,
        injection_policy_tuple=None,
        max_tokens=4096,
        module_key="module",
        moe={"enabled": False, "num_experts": [1], "type": "standard"},
        moe_type="standard",
        quant={"enabled": False, "qkv": {"enabled": True}, "weight": {"num_bits": 4}, "activation": {"q_groups": 2}},
        replace_method="auto",
        return_tuple=False,
        set_empty_params=False,
        tm=False,
        tp={"tp_size": "auto", "tp_grain_size": 16, "enabled": False},
        training_mp_size=4,
        transposed_mode=False,
        triton_autotune=True,
        use_triton=True,
        zero={"stage": 0, "offload_param": {"device": "none"}, "stage3_max_live_parameters": 1},
    )
    assert read(moe=True) == read()


@pytest.mark.parametrize(
    ("dtype", "names"),
    [
        (torch.half, "fp16 float16 half torch.float16"),
        (torch.float, "fp32 float32 float torch.float32"),
        (torch.bfloat16, "bf16 bfloat16 bfloat torch.bfloat16"),
    ],
)
def test_dtypes(dtype, names):
    assert {read(dtype=name).dtype for name in [dtype, *names.split()]} == {dtype}


def test_a_file_and_keywords_merge_and_nothing_is_changed(tmp_path):
    config = {"tensor_parallel": {"tp_size": 2}, "dtype": "fp16"}
    (tmp_path / "c.json").write_text("\ufeff" + json.dumps(config, indent=1).replace("\n", "\r\n"))
    before = copy.deepcopy(config)
    assert read(str(tmp_path / "c.json"), min_tokens=5) == read(config, dtype="fp16", min_out_tokens=5)
    assert config == before


@pytest.mark.parametrize(
    ("config", "keywords", "message"),
    [
        (2, {}, "config=2 is no dict"),
        ({"dtype": "fp16"}, {"dtype": "half"}, "dtype is given twice"),
        (None, {"mp_size": 2, "tp": {"tp_size": 4}}, "given twice, as 4 and as mp_size=2"),
        (None, {"mpsize": 2}, "did you mean mp_size"),
        (None, {"quantize_groups": 8}, "quantize_groups is not an option"),
        (None, {"quant": {"weight": {"bits": 8}}}, "bits is not an option of quant.weight"),
        (None, {"zero": {"stag": 3}}, "stag is not an option of zero"),
        (None, {"zero": {"offload_param": {"device": "disk"}}}, "offload_param.device='disk' is not supported"),
        (None, {"zero": {"offload_param": True}}, "zero.offload_param=True is no dict"),
        (None, {"tensor_parallel": 2}, "tensor_parallel=2 is no dict"),
        (None, {"mp_size": 0}, "tp_size=0 is not a rank count"),
        (None, {"dtype": "FP16"}, "dtype='FP16' is not supported"),
        (None, {"kernel_inject": "maybe"}, "no truth value"),
        (None, {"args": {"n_head": 2}}, "set model.config"),
        (None, {"set_empty_params": True}, "set_empty_params=True"),
        (None, {"transposed_mode": True}, "transposed_mode=True"),
        (None, {"keep_module_on_host": True, "mp_size": 2}, "omit it"),
        (None, {"mpu": 3}, "no get_model_parallel_group"),
    ],
)
def test_refusals(config, keywords, message):
    with pytest.raises(ValueError, match=message):
        read(config, **keywords)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mp_size": 2}, "mp_size is deprecated; use tensor_parallel.tp_size"),
        ({"quantization_setting": (True, 8)}, "quantization_setting has no effect"),
        ({"quant": {"weight": {"num_bits": 4}}}, "dtype=torch.int8"),
        ({"zero": {"stage": 3}}, "zero stage 3 has no effect without offload_param"),
        ({"zero": {"offload_param": {"device": "nvme", "nvme_path": "x"}}}, "must fit in host memory"),
        ({"checkpoint_config": {"checkpoint_dir": "x"}}, "top-level checkpoint"),
        ({"tp": {"enabled": False, "tp_size": 2}}, "enabled=False has no effect"),
    ],
)
def test_warnings_point_at_the_call(options, message):
    with pytest.warns(Warning, match=message) as caught, pytest.raises(TypeError, match="a PyTorch module"):
        shardwise.init_inference(None, **options)
    assert caught[0].filename == __file__


def test_other_names(monkeypatch, capsys):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    accelerator = shardwise.get_accelerator()
    assert (accelerator.device_name(), accelerator.device_count(), shardwise.comm.get_world_size()) == ("cpu", 1, 1)
    assert accelerator.max_memory_allocated() > 1e8
    shardwise.runtime.utils.see_memory_usage("quiet")
    shardwise.runtime.utils.see_memory_usage("loud", force=True)
    assert capsys.readouterr().out.startswith("loud\nProcess: ")
    assert tuple(map(int, shardwise.__version__.split(".")[:3])) >= (0, 10, 3)
    with pytest.raises(NotImplementedError, match="does not train"):
        shardwise.initialize(model=None, config={"train_batch_size": 8})
    with shardwise.OnDevice(dtype=torch.half, device="meta"):
        assert (torch.ones(1).dtype, torch.ones(1).device.type) == (torch.half, "meta")
    with shardwise.OnDevice(dtype=torch.half, enabled=False):
        assert (torch.ones(1).dtype, torch.ones(1).device.type) == (torch.float, "cpu")
