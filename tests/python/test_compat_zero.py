"""ZeRO-Inference: `initialize` with stage 3, and `offload_param` in init_inference."""

import argparse
import copy
import json

import pytest
import torch

import shardwise
import unknown_models
from processes import LAUNCH, SCRIPTS, reports, run, run_ranks
from reference import TOLERANCE
from shardwise.compat import inference
from shardwise.compat.streaming import HostWeight, place
from shardwise.errors import ConfigError, StateError, UnsupportedError

STAGE_3 = {"zero_optimization": {"stage": 3}}
OFFLOAD = {"stage": 3, "offload_param": {"device": "cpu", "pin_memory": True}}
GREEDY = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def initialize(device, monkeypatch):
    """On the test's device. It starts torch.distributed, which later tests would take for a launcher."""
    if device == "cpu":
        monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    engines = []

    def initialize_model(model, config=STAGE_3, **arguments):
        engine, *others = shardwise.initialize(model=model, config=config, **arguments)
        engines.append(engine)
        assert others == [None, None, None]
        return engine

    yield initialize_model
    for engine in engines:
        engine.destroy()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture
def offloaded(monkeypatch):
    """Whether each engine on a GPU was allowed to offload."""
    allowed, load = [], inference._Loading._load_live

    def load_live(self, anatomy, watch, options, drafting):
        allowed.extend([options.devices.offload] if options.devices.on_gpu else [])
        return load(self, anatomy, watch, options, drafting)

    monkeypatch.setattr(inference._Loading, "_load_live", load_live)
    return allowed


def assert_runs_like(model, plain, device):
    inputs = unknown_models.inputs_for(plain, device)
    real = inputs.get("decoder_input_ids", inputs["input_ids"]) != 0
    expected, found = plain.to(device)(**inputs).logits[real], model(**inputs).logits[real]
    assert model.device == found.device == torch.device(device)
    assert (found - expected).abs().max() < TOLERANCE * expected.abs().max()
    inputs.pop("decoder_input_ids", None)
    assert torch.equal(model.generate(**inputs, **GREEDY), plain.generate(**inputs, **GREEDY))


def host_weights(model):
    return [name for name, parameter in model.named_parameters() if isinstance(parameter, HostWeight)]


def matrices(model):
    return [name for name, parameter in model.named_parameters() if parameter.ndim > 1]


@pytest.mark.parametrize("zero", [OFFLOAD, {"offload_param": {"device": "cpu"}}, {"cpu_offload_param": True}], ids=str)
@pytest.mark.filterwarnings("error:zero stage")
def test_offload_param_selects_the_engine_and_offloading(wrap, reference, device, offloaded, zero):
    engine = wrap(reference("llama"), tp=1, replace_with_kernel_inject=False, zero=zero)
    assert engine.module.num_parameters() == 0
    assert offloaded == [True] * (device != "cpu")
    assert_runs_like(engine, copy.deepcopy(reference("llama").model), device)


def test_without_offload_param_nothing_is_offloaded(wrap, reference, device, offloaded):
    wrap(reference("llama"), tp=1, zero={"offload_param": {"device": "none", "pin_memory": True}})
    assert offloaded == [False] * (device != "cpu")


@pytest.mark.parametrize("zero", [OFFLOAD, {"stage": 3, "stage3_prefetch_bucket_size": "auto"}], ids=str)
def test_initialize_gives_the_model_to_the_engine(initialize, reference, device, offloaded, passes, zero):
    model, plain = copy.deepcopy(reference("opt").model).train(), copy.deepcopy(reference("opt").model)
    config = {"zero_optimization": zero, "fp16": {"enabled": "auto"}, "train_batch_size": 1, "steps_per_print": 9}
    engine = initialize(model, config, model_parameters=model.parameters())
    assert isinstance(engine, shardwise.DeepSpeedEngine)
    assert engine.module.eval() is model
    assert (engine.local_rank, engine.world_size, torch.distributed.get_rank()) == (0, 1, 0)
    assert offloaded == [True] * (device != "cpu")
    model.generate(torch.tensor([[5, 6]], device=device), synced_gpus=True, **GREEDY)
    assert not passes
    assert_runs_like(engine, plain, device)


def test_a_benchmarks_hooks_and_attributes_work(initialize, reference, device):
    model = initialize(copy.deepcopy(reference("bloom").model)).module
    with pytest.warns(UserWarning, match="set_kv_cache_offload has no effect"):
        model.set_kv_cache_offload(True, 6, False, False)
    model.stage, stages = "prefill", []
    model.register_forward_pre_hook(lambda module, _: stages.append(module.stage))
    model.register_forward_hook(lambda module, *_: setattr(module, "stage", "decode"))
    model.generate(torch.tensor([[5, 6]], device=device), min_new_tokens=6, **GREEDY)
    assert stages == ["prefill"] + ["decode"] * 5


def test_the_config_gives_the_type_and_the_quantisation(initialize, reference, tmp_path, capsys):
    quantization = {"weight_quantization": {"quantized_initialization": {"num_bits": 8, "group_size": 64}}}
    (tmp_path / "c.json").write_text(json.dumps(STAGE_3 | quantization | {"bf16": {"enabled": True}}))
    args = argparse.Namespace(deepspeed_config=str(tmp_path / "c.json"))
    with pytest.warns(UserWarning, match="ignores group_size"):
        engine = initialize(copy.deepcopy(reference("llama-256").model), None, args=args)
    assert engine.dtype == torch.bfloat16
    assert "llama in bfloat16 with int8 weights" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ({}, {"optimizer": object()}, "initialize's optimizer is for training"),
        ({}, {"lr_scheduler": object()}, "initialize's lr_scheduler is for training"),
        ({}, {"training_data": [1]}, "initialize's training_data is for training"),
        ({}, {"mpu": object()}, "mpu is not supported"),
        ({}, {"config_params": {"fp16": {}}}, "got 2 configs"),
        ({"optimizer": {"type": "Adam"}}, {}, '"optimizer" is for training'),
        ({"hybrid_engine": {"enabled": True}}, {}, '"hybrid_engine" is for training'),
        ({"zero_optimization": {"stage": 2}}, {}, "stage=2 is for training"),
        ({"zero_optimization": None}, {}, "stage=0 is for training"),
        ({"zero_optimization": {"stage": 3, "offload_params": {}}}, {}, "did you mean offload_param"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, {}, "enable one"),
        ({"fp16": True}, {}, "fp16=True is no dict"),
        ({"amp": {"enabled": True}}, {}, "enable fp16 or bf16"),
        ({"tensor_parallel": {"autotp_size": 2}}, {}, "autotp_size=2"),
        ({"weight_quantization": {"post_init_quant": {"fc": {}}}}, {}, "use quantized_initialization"),
        ({"weight_quantization": {"quantized_initialization": {"num_bits": 3}}}, {}, "num_bits=3; use 4 or 8"),
    ],
)
def test_initialize_refuses(config, arguments, message):
    with pytest.raises(shardwise.Error, match=message):
        shardwise.initialize(model=torch.nn.Linear(2, 2), config=STAGE_3 | config, **arguments)
    assert not torch.distributed.is_initialized()


def test_a_model_without_its_weights_is_refused(initialize):
    with pytest.raises(ConfigError, match="load the weights with from_pretrained"):
        initialize(torch.nn.Linear(2, 2, device="meta"))
    partitioned = torch.nn.Linear(2, 2)
    partitioned.weight.ds_id = 0
    with pytest.raises(StateError, match="DeepSpeed has partitioned"):
        initialize(partitioned)


@pytest.mark.parametrize("runs_in", ["engine", "pytorch"])
def test_training_afterwards_is_refused(initialize, reference, device, runs_in):
    model = copy.deepcopy(reference("llama").model) if runs_in == "engine" else unknown_models.build("cohere")[0]
    engine, ids = initialize(model), torch.tensor([[5, 6, 7]], device=device)
    with torch.enable_grad():
        loss = engine(ids, labels=ids).loss
    for action in (lambda: engine.backward(loss), engine.step, lambda: engine.save_checkpoint("x")):
        with pytest.raises(UnsupportedError, match="does not train"):
            action()
    with pytest.raises(RuntimeError, match="no backward pass" if runs_in == "engine" else "does not require grad"):
        loss.backward()


@pytest.mark.parametrize("case", ["t5", "hooked"])
@pytest.mark.parametrize("mode", ["asked", "fits", "too_large"])
def test_pytorch_runs_other_models_and_offloads_them_on_a_gpu(
    initialize, reference, device, monkeypatch, capsys, case, mode
):
    model = unknown_models.build(case)[0] if case == "t5" else copy.deepcopy(reference("llama").model)
    if case == "hooked":
        model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: 2 * output)
    if mode == "too_large":
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (1000, 1 << 30))
    plain = copy.deepcopy(model)
    engine = initialize(model, {"zero_optimization": OFFLOAD} if mode == "asked" else STAGE_3)
    streams, line = device != "cpu" and mode != "fits", capsys.readouterr().err
    assert "run whole by PyTorch" in line
    assert ("stay in host memory" in line) == streams
    assert host_weights(model) == (matrices(plain) if streams else [])
    assert engine.device == torch.device(device)
    assert_runs_like(model, plain, device)


def test_what_needs_the_engine_is_refused_for_other_models(initialize, wrap):
    model, policy = unknown_models.build("t5")
    with pytest.raises(UnsupportedError, match="without weight_quantization"):
        initialize(model, STAGE_3 | {"weight_quantization": {"quantized_initialization": {"num_bits": 4}}})
    with pytest.raises(UnsupportedError, match="omit offload_param, or set tp_size to 1"):
        wrap(model, injection_policy=policy, zero=OFFLOAD)


@pytest.mark.parametrize("case", ["t5", "bart", "flex_olmo", "seed_oss-one-key"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_host_weights_give_the_models_results(device, case, mode):
    model, plain = unknown_models.build(case)[0], unknown_models.build(case)[0]
    held = place(model, torch.device(device), None, streams=True, pin=device != "cpu")
    assert host_weights(model) == matrices(plain)
    assert held == sum(plain.get_parameter(name).nbytes for name in matrices(plain))
    with mode():
        assert_runs_like(model.to(device), plain, device)


def test_host_weights_refuse_changes_and_copies(device, wrap, tmp_path):
    model = unknown_models.build("t5")[0]
    place(model, torch.device(device), torch.bfloat16, streams=True, pin=False)
    weight = model.shared.weight
    assert (weight.dtype, weight[3].host.shape) == (torch.bfloat16, (32,))
    changes = weight.zero_, weight.data.view(-1).zero_, model.float, lambda: torch.add(weight, 1, out=weight)
    for change in (*changes, lambda: copy.deepcopy(model), lambda: model.save_pretrained(tmp_path)):
        with pytest.raises(UnsupportedError, match="an offloaded weight"):
            change()
    with pytest.raises(StateError, match="offloaded already"):
        wrap(model, tp=1)


def test_offloaded_weights_take_no_room_on_the_gpu(gpu):
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(16)))
    inputs, size = torch.ones(1, 1024), model[0].weight.nbytes
    expected = model(inputs)
    copy.deepcopy(model[0]).to(gpu)(inputs.to(gpu))  # cuBLAS takes its workspace.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = shardwise.init_inference(model, zero=OFFLOAD)(inputs.to(gpu)).cpu()
    assert torch.cuda.max_memory_allocated() - before < 3 * size
    assert (found - expected).abs().max() < TOLERANCE * expected.abs().max()


def test_each_rank_generates_for_its_own_prompt(device, reference, tmp_path):
    unknown_models.build("t5")[0].save_pretrained(tmp_path)
    models = f"CausalLM={reference('llama').folder}", f"Seq2SeqLM={tmp_path}"
    output, errors = run_ranks(device, 2, SCRIPTS / "zero_inference.py", *models)
    first, second = reports(output)
    for head in ("CausalLM", "Seq2SeqLM"):
        for rank in (first[head], second[head]):
            assert rank["error"] < TOLERANCE
            assert rank["synced"] == rank["expected"]
            assert rank["edited"] == 1
        assert second[head]["alone"] == second[head]["expected"] != first[head]["expected"]
    for rank in (first, second):
        assert "ranks 0 and 1 have weights of different shapes" in rank["unlike"]
        assert "does not train" in rank["trainer"]
    assert errors.count("of weights a rank") == 1


def test_hf_config_works_if_transformers_is_imported_last(tmp_path):
    (tmp_path / "script.py").write_text(
        "import deepspeed, sys\n"
        "assert 'torch' not in sys.modules\n"
        "from transformers.integrations import HfDeepSpeedConfig, is_deepspeed_zero3_enabled\n"
        f"held = HfDeepSpeedConfig({STAGE_3})\n"
        "print(held.config, is_deepspeed_zero3_enabled())\n"
    )
    result = run([*LAUNCH, "--num_gpus", 1, tmp_path / "script.py"])
    assert result.stdout == f"{STAGE_3} False\n", result.stderr
