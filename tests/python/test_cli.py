"""The commands, and the benchmark's arithmetic."""

import json
import shutil
import subprocess
import sys

import pytest
import transformers
from typer.testing import CliRunner

import shardwise
from shardwise import _core
from shardwise.bench.run import linear_weight_bytes
from shardwise.bench.shapes import SHAPES
from shardwise.checkpoints.folder import make_config
from shardwise.cli import app
from shardwise.families import describe
from test_text import byte_level


@pytest.fixture(scope="module")
def folder(reference, tmp_path_factory):
    path = shutil.copytree(reference("gpt2-vocabulary").folder, tmp_path_factory.mktemp("cli"), dirs_exist_ok=True)
    transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level()).save_pretrained(path)
    return str(path)


def run(*arguments, **options):
    result = CliRunner().invoke(app, list(arguments), catch_exceptions=False, **options)
    assert result.exit_code == 0, result.output
    return result


def test_generate_prints_only_the_text(folder, device):
    with shardwise.load(folder, device=device) as model:
        expected = model.generate("[b]é", max_new_tokens=240, do_sample=True, temperature=3, seed=1).text
    flags = ["--device", f"{device},{device}", "--max-new-tokens", "240", "--temperature", "3", "--seed", "1"]
    result = run("generate", folder, "[b]é", *flags)
    assert expected
    assert result.stdout == expected + "\n"
    assert "2 ranks" in result.stderr
    assert run("generate", folder, "-", *flags, input="[b]é").stdout == result.stdout


def test_an_error_is_one_line_and_a_failing_status(folder):
    command = [sys.executable, "-m", "shardwise", "generate", folder, "Hi", "--tp", "9", "--device", "cpu"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.splitlines()[-1] == "error: tp=9 is more than the model's 4 attention heads; use tp=4 or fewer"
    assert "Traceback" not in result.stderr


def test_bench_reports_each_workload(folder, device):
    flags = ["--device", device, "--tp", "2", "--prompt-tokens", "8", "--new-tokens", "128"]
    rows = json.loads(run("bench", folder, *flags, "--batch", "1", "--batch", "3", "--compare", "--json").stdout)
    assert [(row["batch"], row["dtype"]) for row in rows] == [(1, "float32"), (3, "float32")]
    for row in rows:
        assert row["linear_weight_bytes"] == 4 * (2 * 12 * 32 * 32 + 20011 * 32)
        rate = 1000 * row["linear_weight_bytes"] / row["step_ms"]
        assert row["ceiling_share"] == pytest.approx(rate / row["read_ceiling_bytes_per_second"])
        assert row["transformers_step_ms"] is not None


def test_bench_needs_only_a_config_for_random_weights(folder, device, tmp_path):
    shutil.copy(f"{folder}/config.json", tmp_path)
    table = run("bench", str(tmp_path), "--random-weights", "--device", device, "--dtype", "bfloat16").stdout
    assert all(word in table for word in ("first token", "step", "ceiling", "bfloat16"))


@pytest.mark.parametrize(
    ("shape", "gigabytes"),
    list(zip(SHAPES, [0.247, 2.622, 5.290, 11.687, 15.009, 2.471], strict=True)),
)
def test_built_in_shapes_have_the_real_models_sizes(shape, gigabytes):
    _, spec = describe(make_config(*SHAPES[shape]))
    assert linear_weight_bytes(spec, _core.DType.float16) / 1e9 == pytest.approx(gigabytes, abs=5e-4)
