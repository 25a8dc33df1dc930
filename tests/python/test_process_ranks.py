"""Ranks as real processes."""

import copy
import shutil
from pathlib import Path

import numpy as np
import pytest

import needs
import warm
from processes import LAUNCH, SCRIPTS, free_port, reports, run, run_ranks, start_by_hand
from reference import TOLERANCE, assert_matches, decode, save_word_tokenizer
from shardwise.distributed.job import Job, job_from_variables

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def with_tokenizer(reference, tmp_path_factory):
    folder = shutil.copytree(reference("gpt_neo").folder, tmp_path_factory.mktemp("neo"), dirs_exist_ok=True)
    save_word_tokenizer(folder)
    return folder


@pytest.mark.parametrize("ranks", [1, 2])
def test_deepspeeds_scripts_run_unedited(device, with_tokenizer, ranks):
    output, errors = run_ranks(device, ranks, SCRIPTS / "infer.py", with_tokenizer)
    found = reports(output)
    assert len(found) == ranks
    assert output.count("generated_text") == 2
    for name in ("half", "float"):
        assert len({rank[name]["text"] for rank in found}) == 1
        assert found[0][name]["text"].startswith("DeepSpeed is")
        assert len(found[0][name]["text"].split()) >= 50
    for rank in found:
        assert rank["float"]["error"] < TOLERANCE
        assert 0 < rank["half"]["error"] <= 2 * rank["half"]["half_error"]
    assert errors.count("shardwise: gpt_neo in") == 2
    assert errors.count("every rank loaded the whole model") == 2 * (ranks > 1)


@pytest.mark.parametrize("ranks", [1, 2])
def test_asking_for_nothing_changes_no_bit(device, reference, ranks):
    found = reports(run_ranks(device, ranks, SCRIPTS / "ask_for_nothing.py", reference("opt-2048").folder)[0])
    assert [rank["changed"] for rank in found] == [[]] * ranks
    assert found[0]["compared"] > 30


def check_process_group(device, reference, load, folder, ranks, **variables):
    shutil.copytree(reference("llama").folder, folder / "llama")
    retrained = copy.deepcopy(reference("llama").model)
    retrained.lm_head.weight.data *= 2
    retrained.save_pretrained(folder / "retrained")
    found = reports(run_ranks(device, ranks, SCRIPTS / "process_group.py", folder, **variables)[0])
    assert len(found) == ranks

    for name in ("sampled", "stopped", "fast", "slow", "ended", "interrupted"):
        assert all(rank[name] == found[0][name] for rank in found), name
    assert len(set(found[0]["sampled"])) > 5
    assert found[0]["stopped"][-1] % 4 == 0
    assert len(found[0]["interrupted"][0]) == 10
    assert len({rank["own_draw"] for rank in found}) == ranks

    threads = load(reference("llama"), tp=ranks)
    for number, rank in enumerate(found):
        assert max(*rank["errors"], rank["step_error"]) < TOLERANCE
        assert rank["weights"] == threads.memory()[number].weights
        assert np.array_equal(
            np.load(folder / f"bits-{ranks}-{number}.npy"), decode(threads, [reference("llama").prompt(9)], 4)[0][1]
        )
        for name in ("other_prompt", "other_option", "other_ids", "other_folder"):
            assert rank[name].startswith("InputError: ranks 0 and"), name
        assert "different dtypes" in rank["other_dtype"]
        assert "give all the same kv_cache_dtype" in rank["other_cache"]
        assert "different weights" in rank["other_weights"]
        assert "different weights" in rank["unseeded"]
        assert "has no config.json" in rank["one_fails"]
    assert_matches(load(folder / f"saved-{ranks}"), reference("llama"))
    return found[0]["summary"]


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_cannot_drift(device, reference, load, tmp_path, ranks):
    assert f"{ranks} ranks as processes" in check_process_group(device, reference, load, tmp_path, ranks)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize(("transport", "spin"), [(None, 1), ("host", 1), ("host", None)])
def test_each_gpu_transport_between_processes(device, reference, load, tmp_path, transport, spin):
    variables = {"SHARDWISE_GPU_TRANSPORT": transport, "SHARDWISE_GPU_SPIN": spin}
    summary = check_process_group(device, reference, load, tmp_path, 2, **variables)
    assert ("pinned host memory" if transport else "peer memory") in summary
    assert not spin or "ordered by" not in summary


def test_a_larger_world_forms_groups(device):
    found = reports(run_ranks(device, 4, SCRIPTS / "groups.py")[0])
    assert len(found) == 4
    for rank in found:
        assert max(rank["size"], rank["group"], rank["mpu"]) < TOLERANCE
        assert "4 processes, which cannot form groups of 3" in rank["uneven"]


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("never_loads", "RankTimeoutError: rank 0 waited 1 s for rank 1 to load"),
        ("never_calls", "RankTimeoutError: rank 0 waited 5 s for rank 1"),
        ("leaves", "rank 1 has closed its model or ended"),
        ("dies", "the process of rank 1 has ended"),
    ],
)
def test_a_missing_rank_is_named(device, reference, how, message):
    arguments = (reference("bloom").folder, device, how)
    results = start_by_hand(device, 2, SCRIPTS / "deserter.py", *arguments)
    assert results[0].returncode == 0, results[0].stderr
    found = reports("".join(result.stdout for result in results))
    assert message in found[0]["failure"]
    if how == "never_calls":
        assert all("rank 0 waited 5 s for rank 1" in rank["afterwards"] for rank in found)


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
def test_other_launchers(with_tokenizer, launcher):
    if launcher == "mpirun" and "Open MPI" not in (
        run(["mpirun", "--version"]).stdout if shutil.which("mpirun") else ""
    ):
        needs.skip("hosts", "Open MPI is not installed")
    start = {
        "torchrun": [
            warm.python(),
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            f"--master-port={free_port()}",
        ],
        "mpirun": ["mpirun", "-n", 2, "--oversubscribe", "--allow-run-as-root", warm.python()],
    }[launcher]
    result = run([*start, EXAMPLES / "meta_model.py", with_tokenizer], DS_ACCELERATOR="cpu", PYTHON_EXEC=warm.python())
    assert result.returncode == 0, result.stderr
    assert "2 ranks as processes" in result.stderr
    assert "every rank loaded" not in result.stderr
    assert result.stdout.count("DeepSpeed is") == 1


def test_the_pipeline_example(with_tokenizer):
    """Its ranks are no forks, so they share no addresses or hash seed, and tear PyTorch down."""
    result = run(
        [*LAUNCH, "--num_gpus", 2, EXAMPLES / "pipeline.py", with_tokenizer],
        DS_ACCELERATOR="cpu",
        CUDA_VISIBLE_DEVICES="",
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("DeepSpeed is") == 1


@pytest.mark.parametrize(
    ("variables", "job"),
    [
        ({}, None),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, None),
        (
            {
                "SLURM_PROCID": "5",
                "SLURM_STEP_NUM_TASKS": "8",
                "SLURM_LOCALID": "1",
                "SLURM_STEP_TASKS_PER_NODE": "4(x2)",
            },
            Job(5, 8, 1, 4),
        ),
        ({"PMI_RANK": "1", "PMI_SIZE": "2"}, Job(1, 2, 1, 2)),
        (
            {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"},
            Job(1, 2, 0, 2),
        ),
    ],
)
def test_launchers_variables(variables, job):
    assert job_from_variables(variables) == job


def test_a_rank_outside_its_world():
    with pytest.raises(ValueError, match="RANK='2'; it must be from 0 to 1"):
        job_from_variables({"RANK": "2", "WORLD_SIZE": "2"})


def test_where_deepspeed_is_installed_too(reference, tmp_path):
    """accelerate and transformers see its metadata, and then import these names."""
    (tmp_path / "deepspeed-0.19.6.dist-info").mkdir()
    (tmp_path / "deepspeed-0.19.6.dist-info/METADATA").write_text(
        "Metadata-Version: 2.1\nName: deepspeed\nVersion: 0.19.6\n"
    )
    (tmp_path / "deepspeed").mkdir()
    (tmp_path / "deepspeed/__init__.py").write_text("raise SystemExit('the real one was imported')")
    (tmp_path / "script.py").write_text(f"""
from deepspeed import DeepSpeedEngine, comm, init_inference
from deepspeed.accelerator import get_accelerator
from deepspeed.module_inject.replace_policy import HFGPT2LayerPolicy
from deepspeed.runtime.utils import see_memory_usage
import deepspeed.comm as dist, torch, transformers
from transformers.integrations import is_deepspeed_available
model = transformers.AutoModelForCausalLM.from_pretrained({str(reference("gpt2").folder)!r})
engine = init_inference(model, kernel_inject=True, injection_policy={{object: HFGPT2LayerPolicy}})
output = engine.generate(torch.ones(1, 1).long(), max_new_tokens=2)
print(is_deepspeed_available(), isinstance(engine, DeepSpeedEngine), output.shape)
""")
    result = run([*warm.launch(), "--num_gpus", 1, tmp_path / "script.py"], DS_ACCELERATOR="cpu")
    assert result.stdout == "True False torch.Size([1, 3])\n", result.stderr
